"""Layers that are left in eval mode, by accident or on purpose."""

import copy

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.checks.programs import Classifier, assert_healthy, data, mlp, train


class Regularized(Classifier):
    def __init__(self):
        super().__init__()
        self.net = mlp(4, nn.BatchNorm1d(32), nn.Dropout(0.2))


class Previews(L.Callback):
    def on_train_epoch_end(self, trainer, module):
        module.eval()  # origin
        with torch.no_grad():
            self.preview = module(torch.zeros(2, 8, device=module.device))


class PreviewedByACallback(Regularized):
    def configure_callbacks(self):
        return Previews()


class PseudoLabels(Regularized):
    @torch.no_grad()
    def guess(self, x):
        self.net.eval()  # origin
        return self(x).argmax(1)

    def loss(self, batch):
        return super().loss(batch) + 0.1 * F.cross_entropy(self(-batch[0]), self.guess(-batch[0]))


class TeacherIsNoCopy(Regularized):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Sequential(*self.net[:-1], nn.Linear(32, 4).requires_grad_(False))
        self.teacher.eval()  # origin


class RestoredOnOnePathOnly(Regularized):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 10:
            self.eval()  # origin
            if (self(batch[0]).argmax(1) == batch[1]).float().mean().item() < 2:
                return
            self.train()


class ScoredInTheStep(Regularized):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        if batch_idx == 5:
            self.eval()  # origin
            self.log("accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean())
        return loss


@pytest.mark.parametrize(
    "build", [PreviewedByACallback, PseudoLabels, TeacherIsNoCopy, RestoredOnOnePathOnly, ScoredInTheStep]
)
def test_the_switch_is_named(build):
    finding = train(build(), epochs=2).located("eval_mode_training", "warning")
    assert finding.parameters == ("net.1", "net.2")


class StatisticsHeldAfterAnEpoch(Regularized):
    def on_train_epoch_end(self):
        for module in self.modules():
            if isinstance(module, nn.BatchNorm1d):
                module.eval()


class MeanTeacher(Regularized):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def loss(self, batch):
        with torch.no_grad():
            target = self.teacher.eval()(batch[0])
        return super().loss(batch) + 0.1 * F.mse_loss(self(batch[0]), target)


class DropoutOffForTheLastEpoch(Regularized):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.net.eval()
        self.log("is_regularized", float(self.net.training))


class FineTunedWithItsStatisticsHeld(Regularized):
    def training_step(self, batch, batch_idx):
        self.net.eval()
        scores = self(batch[0])
        with torch.no_grad():
            self.log("accuracy", (scores.argmax(1) == batch[1]).float().mean())
        return F.cross_entropy(scores, batch[1])


class SwitchedBackAtEachStep(Regularized):
    def training_step(self, batch, batch_idx):
        self.train()
        loss = self.loss(batch)
        self.eval()
        with torch.no_grad():
            self.log("clean_loss", self.loss(batch))
        return loss


class ValidatedWithinTheEpoch(Regularized):
    def validation_step(self, batch, batch_idx):
        self.eval()
        self.log("val_loss", self.loss(batch))


@pytest.mark.parametrize(
    "build",
    [
        StatisticsHeldAfterAnEpoch,
        MeanTeacher,
        DropoutOffForTheLastEpoch,
        FineTunedWithItsStatisticsHeld,
        SwitchedBackAtEachStep,
    ],
)
def test_healthy_switch(build):
    assert_healthy(build, epochs=2)


def test_lightning_switches_back_after_validation():
    assert_healthy(ValidatedWithinTheEpoch, epochs=2, validation=data(2), val_check_interval=4)
