"""Tensors from inference mode that training needs, and those that it can use."""

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.checks.programs import Classifier, assert_healthy, data, train
from tests.harness import QUIET


class Probe(Classifier):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(8, 8).requires_grad_(False)

    def forward(self, x):
        with torch.inference_mode():
            features = self.encoder(x)  # origin
        return self.net(features)


class ClassWeightsOfEachEpoch(Classifier):
    @torch.inference_mode()
    def on_train_epoch_start(self):
        self.balance = torch.ones(4) + self.current_epoch  # origin

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1], weight=self.balance)


class CachedMask(Classifier):
    mask = None

    def forward(self, x):
        if self.mask is None:
            self.mask = torch.ones(4)  # origin
        return self.net(x) * self.mask

    def validation_step(self, batch, batch_idx):
        self.loss(batch)


class CounterMadeInInferenceMode(Classifier):
    def on_train_start(self):
        with torch.inference_mode():
            self.seen = torch.zeros(4, device=self.device)  # origin

    def loss(self, batch):
        self.seen.add_(batch[1].bincount(minlength=4))
        return super().loss(batch)


class AugmentedOnTheDevice(Classifier):
    @torch.inference_mode()  # origin
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch[0].flip(0), batch[1].flip(0)]


def assert_explained(outcome):
    outcome.located("inference_tensor", "error")
    assert type(outcome.error) is RuntimeError and "inference_tensor" in "".join(outcome.error.__notes__)


@pytest.mark.parametrize("build", [Probe, ClassWeightsOfEachEpoch, CounterMadeInInferenceMode, AugmentedOnTheDevice])
def test_where_it_was_made_is_named(build):
    assert_explained(train(build(), 3))


def test_a_cache_filled_by_a_validation_before_the_fit():
    L.Trainer(accelerator="cpu", **QUIET).validate(model := CachedMask(), data(1), verbose=False)
    assert_explained(train(model, 3))


class ClonedFeatures(Probe):
    def forward(self, x):
        with torch.inference_mode():
            features = self.encoder(x)
        return self.net(features.clone())


class OffsetThatIsNeverSaved(Probe):
    def forward(self, x):
        with torch.inference_mode():
            offset = self.encoder(x)[:, :4]
        return self.net(x) + offset


@pytest.mark.parametrize("build", [ClonedFeatures, OffsetThatIsNeverSaved])
def test_healthy_use(build):
    assert_healthy(build, 10)
