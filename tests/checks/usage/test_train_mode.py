"""Evaluations that draw dropout masks or move running statistics."""

import copy

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_gradguard import LoopGuard
from tests.checks.programs import Classifier, data, mlp, records
from tests.harness import DEVICE, assert_untouched, fit, line_of

KIND = "train_mode_evaluation"


class Validated(Classifier):
    def __init__(self):
        super().__init__()
        self.net = mlp(4, nn.BatchNorm1d(32), nn.Dropout(0.3))

    def validation_step(self, batch, batch_idx):
        self.log("score", self.loss(batch))


class WithoutAFlag(Validated):
    def forward(self, x):
        return self.net(F.dropout(x, 0.2))  # origin


class FusedAttention(Validated):
    def forward(self, x):
        x = x.view(-1, 1, 2, 4)
        x = F.scaled_dot_product_attention(x, x, x, dropout_p=0.2)  # origin
        return self.net(x.flatten(1))


class BuiltInForward(Validated):
    def forward(self, x):
        return self.net(nn.Dropout(0.2)(x))  # origin


class SwitchedInTheStep(Validated):
    def validation_step(self, batch, batch_idx):
        self.net.train()  # origin
        super().validation_step(batch, batch_idx)
        self.net.eval()


class SwitchedInAHook(Validated):
    def on_validation_epoch_start(self):
        self.train()  # origin


class ScoredInAHook(Validated):
    def on_train_epoch_end(self):
        x, label, _ = (part.to(self.device) for part in records(32, seed=3))
        guesses = self(x).argmax(1)  # origin
        self.log("accuracy", (guesses == label).float().mean())


@pytest.mark.parametrize(
    "build", [WithoutAFlag, FusedAttention, BuiltInForward, SwitchedInTheStep, SwitchedInAHook, ScoredInAHook]
)
def test_mistake_is_told_once_with_its_line(build):
    fit(build(), data(4), validation=data(2, seed=2), max_epochs=2).located(KIND, "warning")


def test_callback_scores_the_model():
    class Scores(L.Callback):
        def on_train_epoch_end(self, trainer, model):
            with torch.no_grad():
                model.loss([part.to(model.device) for part in records(32, seed=3)])

    assert [each.kind for each in fit(Validated(), data(4), callbacks=[Scores()]).alarms] == [KIND]


class AlwaysOn(Validated):
    def forward(self, x):
        return self.net(F.dropout(x, 0.2, training=True))


class Variational(Validated):
    def forward(self, x):
        return self.net(x + 0.1 * torch.randn_like(x))


class MonteCarlo(Classifier):
    def __init__(self):
        super().__init__()
        self.net = mlp(4, nn.Dropout(0.3))

    def validation_step(self, batch, batch_idx):
        self.train()
        self.log("score", sum(self.loss(batch) for _ in range(3)) / 3)
        self.eval()


class StatisticsPutBack(Validated):
    def validation_step(self, batch, batch_idx):
        before = copy.deepcopy(self.net[1].state_dict())
        self.net[1].train()
        super().validation_step(batch, batch_idx)
        self.net[1].eval().load_state_dict(before)


class Samples(Validated):
    def on_train_epoch_end(self):
        with torch.no_grad():
            self.pictures = self(torch.randn(8, 8, device=self.device)).tanh()


class TrainsInAHook(Validated):
    def on_train_epoch_end(self):
        self.loss([part.to(self.device) for part in records(32, seed=3)]).backward()
        self.zero_grad()


@pytest.mark.parametrize("build", [AlwaysOn, Variational, MonteCarlo, StatisticsPutBack, Samples, TrainsInAHook])
def test_look_alike_is_left_alone(build):
    assert_untouched(build, data(4), validation=data(2, seed=2), max_epochs=2)


def looped(evaluate, passes=1):
    model, training, held_out = Validated().net.to(DEVICE), data(4), data(3, seed=2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with LoopGuard() as guard:
        for _ in range(2):
            model.train()
            for x, label, _ in training:
                guard.begin_step(x, label)
                optimizer.zero_grad()
                F.cross_entropy(model(x.to(DEVICE)), label.to(DEVICE)).backward()
                optimizer.step()
            model.train(not evaluate)
            for _ in range(passes):
                for x, _, _ in held_out:
                    with torch.no_grad():
                        model(x.to(DEVICE))  # origin
    assert not model._forward_hooks and not model._forward_pre_hooks
    return guard.findings


def test_plain_loop_that_forgets_eval():
    (finding,) = looped(evaluate=False)
    assert finding.kind == KIND and "# origin" in line_of(finding.origin)
    assert looped(evaluate=True) == []


@pytest.mark.parametrize("on_its_batch", [False, True])
def test_plain_loop_that_scores_inside_its_step(on_its_batch):
    model, (x, label, _) = mlp(4, nn.Dropout(0.3)).to(DEVICE), (part.to(DEVICE) for part in records(64))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with LoopGuard() as guard:
        for rows, targets in [(x[:32], label[:32])] * 3:
            guard.begin_step(rows, targets)
            optimizer.zero_grad()
            F.cross_entropy(model(rows), targets).backward()
            optimizer.step()
            with torch.no_grad():
                F.cross_entropy(model(rows if on_its_batch else x[32:]), label[32:])  # origin
    assert [(f.kind, "# origin" in line_of(f.origin)) for f in guard.findings] == [(KIND, True)] * (not on_its_batch)
