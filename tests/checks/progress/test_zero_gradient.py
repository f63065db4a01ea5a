"""Gradients that are exactly zero for good, and those that are so for a while or on purpose."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.checks.programs import Classifier, Regressor, assert_healthy, mlp, train


class Quantized(Classifier):
    def forward(self, x):
        hidden = torch.round(4 * self.net[0](x)) / 4  # origin
        return self.net[1:](hidden)


class Binarized(Classifier):
    def forward(self, x):
        weight = self.net[0].weight.sign()  # origin
        return self.net[1:](F.linear(x, weight, self.net[0].bias))


class TemperatureBeyondItsClamp(Classifier):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(5.0))

    def forward(self, x):
        return self.net(x) / self.temperature.clamp(0.01, 2)  # origin


class RawPixelsIntoTanh(Classifier):
    def forward(self, x):
        hidden = torch.tanh(self.net[0](1e7 + x))  # origin
        return self.net[2](hidden)


class SoftmaxOverTheWrongAxis(Classifier):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(8, 1, bias=False)

    def forward(self, x):
        attention = self.score(x).softmax(-1)  # origin
        return self.net(attention * x)


class GateAtItsKink(Classifier):
    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return self.net(x) + x[:, :4] * self.gate.relu()  # origin


class SquaredGate(GateAtItsKink):
    def forward(self, x):
        return self.net(x) + x[:, :4] * self.gate**2  # origin


@pytest.mark.parametrize(
    ("build", "parameters"),
    [
        (Quantized, {"net.0.weight", "net.0.bias"}),
        (Binarized, {"net.0.weight"}),
        (TemperatureBeyondItsClamp, {"temperature"}),
        (SoftmaxOverTheWrongAxis, {"score.weight"}),
        (GateAtItsKink, {"gate"}),
        (SquaredGate, {"gate"}),
        (RawPixelsIntoTanh, {"net.0.weight", "net.0.bias"}),
    ],
)
def test_the_flat_op_is_named(build, parameters):
    assert set(train(build()).located("zero_gradient", "warning").parameters) == parameters


def test_cross_entropy_over_one_logit():
    class OneLogit(Regressor):
        def loss(self, batch):
            return F.cross_entropy(self(batch[0]), (batch[2] > 0).float())  # origin

    assert len(train(OneLogit()).located("zero_gradient", "warning").parameters) == 4


def test_both_halves_of_an_adapter_start_at_zero():
    class Adapted(Classifier):
        def __init__(self):
            super().__init__()
            self.down, self.up = nn.Parameter(torch.zeros(8, 2)), nn.Parameter(torch.zeros(2, 4))

        def forward(self, x):
            return self.net(x) + x @ self.down @ self.up

    assert set(train(Adapted()).only("zero_gradient", "warning").parameters) == {"down", "up"}


class IdleExpert(Classifier):
    def __init__(self):
        super().__init__()
        self.rare = mlp()

    def forward(self, x):
        return torch.where(x[:, :1] > 6, self.rare(x), self.net(x))


class HeadThatIsTurnedOnLater(Classifier):
    def __init__(self):
        super().__init__()
        self.head = mlp(1)

    def loss(self, batch):
        return super().loss(batch) + (self.current_epoch >= 2) * F.mse_loss(self.head(batch[0]), batch[2])


class PenaltiesThatAreMet(IdleExpert):
    forward = Classifier.forward

    def loss(self, batch):
        excess = self.rare(batch[0]).abs() - 200
        return super().loss(batch) + excess.relu().amax() + F.softplus(excess).mean()


class ScaleThatReachesItsCap(Classifier):
    rate = 0.05

    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(0.0))

    def forward(self, x):
        return F.normalize(self.net(x)) * self.log_scale.exp().clamp(max=3)


class FreeBits(Classifier):
    """A penalty below its floor teaches nothing, as is meant."""

    def __init__(self):
        super().__init__()
        self.prior = mlp(1)

    def loss(self, batch):
        return super().loss(batch) + self.prior(batch[0]).square().mean().clamp(min=3.0)


class Solved(Classifier):
    def loss(self, batch):
        return F.cross_entropy(self(batch[0]) + 10 * self.global_step * F.one_hot(batch[1], 4), batch[1])


class FloorAsOneOfTwoRoutes(Classifier):
    def forward(self, x):
        hidden = self.net[0](x)
        return self.net[1:](hidden - 0.1 * hidden.floor())


class StraightThroughWithALearntStep(Classifier):
    def __init__(self):
        super().__init__()
        self.size = nn.Parameter(torch.tensor(0.2))

    def forward(self, x):
        scaled = self.net[0](x) / self.size
        return self.net[1:]((scaled + (scaled.round() - scaled).detach()) * self.size)


@pytest.mark.parametrize(
    "build",
    [
        IdleExpert,
        HeadThatIsTurnedOnLater,
        ScaleThatReachesItsCap,
        FreeBits,
        PenaltiesThatAreMet,
        Solved,
        FloorAsOneOfTwoRoutes,
        StraightThroughWithALearntStep,
    ],
)
def test_healthy_zeros(build):
    assert_healthy(build)


def test_a_cap_that_was_reached_before_the_run_was_resumed():
    train(ScaleThatReachesItsCap()).trainer.save_checkpoint("capped.ckpt")
    train(ScaleThatReachesItsCap(), epochs=6, ckpt_path="capped.ckpt").assert_silent()


def test_flat_op_is_told_within_thirty_updates():
    outcome = train(Quantized(), batches=200, epochs=1)
    assert outcome.located("zero_gradient").global_step < 30


def test_gradients_that_cancel_are_not_called_dead():
    class Critic(Classifier):
        def loss(self, batch):
            x = batch[0].clone().requires_grad_()
            (slope,) = torch.autograd.grad(self(x).sum(), x, create_graph=True)
            return self(x.detach()).mean() - self(x.detach()).mean() + (slope.norm(dim=1) - 1).square().mean()

    train(Critic()).assert_silent()
