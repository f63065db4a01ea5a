"""Weights that get gradients and do not move, by accident or on purpose."""

import pytest
import torch
from torch.nn import functional as F
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, StepLR

from tests.checks.programs import Classifier, Manual, assert_healthy, each_step, mlp, train


class DecayCountedInEpochs(Classifier):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return each_step(optimizer, LambdaLR(optimizer, lambda step: max(0.0, 1 - step / 5)))


class WarmUpThatIsNeverStepped(Manual):
    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return each_step(optimizer, LambdaLR(optimizer, lambda step: min(1.0, step / 10)))


class EpochDecayAtEveryStep(Classifier):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return each_step(optimizer, StepLR(optimizer, 2, 0.1))


class TimestampAsAWeight(Classifier):
    def __init__(self):
        super().__init__()
        self.onset = torch.nn.Parameter(torch.tensor(1.7e9))

    def loss(self, batch):
        return super().loss(batch) + (self.onset - 1.7001e9).abs()


class HookThatForgetsToStep(Classifier):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer_closure()


class TwoPlayers(Manual):
    def __init__(self):
        super().__init__()
        self.critic = mlp(1)

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(self.loss(batch) + F.mse_loss(self.critic(batch[0]), batch[2]))
        for optimizer in self.due():
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters()) for part in (self.net, self.critic)]


class SecondStepForgotten(TwoPlayers):
    def due(self):
        return self.optimizers()[:1]


@pytest.mark.parametrize(
    ("build", "part", "words"),
    [
        (DecayCountedInEpochs, "net.", "has been 0"),
        (WarmUpThatIsNeverStepped, "net.", "has been 0"),
        (EpochDecayAtEveryStep, "net.", "did not change"),
        (TimestampAsAWeight, "onset", "did not change"),
        (HookThatForgetsToStep, "net.", "has not stepped"),
        (SecondStepForgotten, "critic.", "has not stepped"),
    ],
)
def test_the_reason_is_given(build, part, words):
    finding = train(build(), epochs=5).only("stalled_update", "warning")
    assert words in finding.summary
    assert finding.parameters and all(name.startswith(part) for name in finding.parameters)


class SecondPlayerJoinsLate(TwoPlayers):
    def due(self):
        return self.optimizers()[: 1 + (self.current_epoch >= 4)]


class SecondPlayerWaitsForALowLoss(TwoPlayers):
    has_joined = False

    def due(self):
        return self.optimizers() if self.has_joined else self.optimizers()[:1]

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.has_joined = self.loss(batch).item() < 0.01


class SecondPlayerStepsOnceAnEpoch(TwoPlayers):
    def due(self):
        return self.optimizers()[: 1 + self.trainer.is_last_batch]


class WarmUpByEpochFromZero(Classifier):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [LambdaLR(optimizer, lambda epoch: epoch / 5)]


class CosineByEpochThroughZero(Classifier):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [CosineAnnealingLR(optimizer, 2)]


class HeldForTheFirstEpochs(Classifier):
    def on_before_optimizer_step(self, optimizer):
        for parameter in self.parameters() if self.current_epoch < 3 else ():
            parameter.grad.zero_()


class BiasAtItsConstraint(Classifier):
    """Projection onto a constraint that is active puts the bias back where it was."""

    def on_train_batch_end(self, *_):
        self.net[0].bias.data.zero_()


@pytest.mark.parametrize(
    "build",
    [
        SecondPlayerJoinsLate,
        SecondPlayerWaitsForALowLoss,
        SecondPlayerStepsOnceAnEpoch,
        WarmUpByEpochFromZero,
        CosineByEpochThroughZero,
        HeldForTheFirstEpochs,
        BiasAtItsConstraint,
    ],
)
def test_healthy_rest(build):
    assert_healthy(build, epochs=5)
