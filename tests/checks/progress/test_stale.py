"""Gradients that are cleared never or too soon, and programs that handle their gradients by hand."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_gradguard import GradGuard
from tests.checks.programs import Classifier, Manual, assert_healthy, mlp, train
from tests.harness import reports


class ClearedBeforeTheStep(Manual):
    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        self.manual_backward(self.loss(batch))
        optimizer.zero_grad(set_to_none=False)  # origin
        optimizer.step()


class AccumulatedButClearedInEveryBatch(Manual):
    def training_step(self, batch, batch_idx):
        self.net.zero_grad()  # origin
        self.manual_backward(self.loss(batch) / 4)
        if batch_idx % 4 == 3:
            self.optimizers().step()


class ClearedInAHook(Classifier):
    def on_before_optimizer_step(self, optimizer):
        optimizer.zero_grad(set_to_none=False)  # origin


class ClearedByHand(Manual):
    def training_step(self, batch, batch_idx):
        for half in zip(batch[0].chunk(2), batch[1].chunk(2), strict=True):
            for parameter in self.parameters():
                parameter.grad = None  # origin
            self.manual_backward(self.loss(half))
        self.optimizers().step()


class ClearedBetweenTwoTerms(Manual):
    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        optimizer.zero_grad()  # origin
        self.manual_backward(self(batch[0]).square().mean())
        optimizer.step()


@pytest.mark.parametrize(
    "build",
    [ClearedBeforeTheStep, AccumulatedButClearedInEveryBatch, ClearedInAHook, ClearedByHand, ClearedBetweenTwoTerms],
)
def test_the_clearing_line_is_named(build):
    train(build(), epochs=1).located("stale_gradient", "warning")


def test_clearing_by_hand_undoes_lightnings_accumulation():
    class Tidy(Classifier):
        def training_step(self, batch, batch_idx):
            self.zero_grad()  # origin
            return self.loss(batch)

    train(Tidy(), epochs=1, accumulate_grad_batches=4).located("stale_gradient", "warning")
    assert_healthy(Tidy, epochs=1)


def test_a_fault_that_no_single_step_shows_has_no_repro():
    train(ClearedBeforeTheStep(), epochs=1, guard=GradGuard(save_repro=True)).located("stale_gradient")
    assert [path.name for path in reports()[0].parent.iterdir()] == ["finding.json"]


class OnlyTheNetworkIsCleared(Manual):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def training_step(self, batch, batch_idx):
        self.net.zero_grad()
        self.manual_backward(F.cross_entropy(self.scale * self(batch[0]), batch[1]))
        self.optimizers().step()


class HookThatClearsNothing(Classifier):
    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        pass


@pytest.mark.parametrize(("build", "count"), [(OnlyTheNetworkIsCleared, 1), (HookThatClearsNothing, 4)])
def test_what_is_never_cleared_is_named(build, count):
    finding = train(build(), epochs=1).only("stale_gradient", "warning")
    assert "never cleared" in finding.summary and len(finding.parameters) == count


class SharpnessAware(Manual):
    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        for is_ascent in (True, False):
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            if is_ascent:
                moves = [0.05 * p.grad for p in self.parameters()]
            for parameter, move in zip(self.parameters(), moves, strict=True):
                parameter.data.add_(move, alpha=1 if is_ascent else -1)
        optimizer.step()


class Adversarial(Manual):
    def training_step(self, batch, batch_idx):
        x, optimizer = batch[0].clone(), self.optimizers()
        for _ in range(3):
            optimizer.zero_grad()
            self.manual_backward(F.cross_entropy(self(x.requires_grad_()), batch[1]))
            x = (x + 0.01 * x.grad.sign()).detach()
        optimizer.step()


class Gan(Manual):
    """The generator's pass leaves gradients in the critic, which are cleared unused."""

    def __init__(self):
        super().__init__()
        self.net, self.critic = mlp(8), mlp(1)

    def training_step(self, batch, batch_idx):
        generator, critic = self.optimizers()
        fake = self(torch.randn_like(batch[0]))
        self.update(critic, F.softplus(self.critic(fake.detach())) + F.softplus(-self.critic(batch[0])))
        self.update(generator, F.softplus(-self.critic(fake)))

    def update(self, optimizer, loss):
        optimizer.zero_grad()
        self.manual_backward(loss.mean())
        optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters()) for part in (self.net, self.critic)]


class GanClearedInPlace(Gan):
    def update(self, optimizer, loss):
        optimizer.zero_grad(set_to_none=False)
        self.manual_backward(loss.mean())
        optimizer.step()


class AccumulatedAndClearedInPlace(Manual):
    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch) / 4)
        if batch_idx % 4 == 3:
            self.optimizers().step()
            for parameter in self.parameters():
                parameter.grad.data.zero_()


class GradientsThatDecay(Manual):
    """Momentum, kept in the gradients themselves."""

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        self.optimizers().step()
        for parameter in self.parameters():
            parameter.grad.data.mul_(0.5)


class Surgery(Manual):
    def training_step(self, batch, batch_idx):
        optimizer, gradients = self.optimizers(), []
        for loss in (self.loss(batch), self(batch[0]).square().mean()):
            optimizer.zero_grad()
            self.manual_backward(loss)
            gradients.append([parameter.grad.clone() for parameter in self.parameters()])
        for parameter, first, second in zip(self.parameters(), *gradients, strict=True):
            parameter.grad = first + second * (first * second > 0)
        optimizer.step()


class OneTermIsMeasuredFirst(Manual):
    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        self.log("task_norm", nn.utils.clip_grad_norm_(self.parameters(), 1e9))
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch) + self(batch[0]).square().mean())
        optimizer.step()


@pytest.mark.parametrize(
    "build",
    [
        SharpnessAware,
        Adversarial,
        Gan,
        GanClearedInPlace,
        AccumulatedAndClearedInPlace,
        GradientsThatDecay,
        Surgery,
        OneTermIsMeasuredFirst,
    ],
)
def test_healthy_handling(build):
    assert_healthy(build, epochs=1)


class ClippedInEveryBatch(Manual):
    max_grad_norm = 1.0

    def training_step(self, batch, batch_idx):
        self.zero_grad()  # origin
        self.manual_backward(self.loss(batch) / 4)
        nn.utils.clip_grad_norm_(self.parameters(), self.max_grad_norm)
        if batch_idx % 4 == 3:
            self.optimizers().step()


class ReadUnderAnyName(Manual):
    def training_step(self, batch, batch_idx):
        optimizer, kept = self.optimizers(), []
        for half in zip(batch[0].chunk(2), batch[1].chunk(2), strict=True):
            optimizer.zero_grad()
            self.manual_backward(self.loss(half))
            kept.append([getattr(parameter, "gr" + "ad") / 2 for parameter in self.parameters()])
        for parameter, *parts in zip(self.parameters(), *kept, strict=True):
            setattr(parameter, "gr" + "ad", sum(parts))
        optimizer.step()


def test_whether_gradients_are_read_is_observed():
    train(ClippedInEveryBatch(), epochs=1).located("stale_gradient", "warning")
    assert_healthy(ReadUnderAnyName, epochs=1)
