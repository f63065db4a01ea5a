"""Losses that run away, and losses that rise or fall for a good reason."""

import itertools

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import CosineAnnealingWarmRestarts, ExponentialLR, LambdaLR, OneCycleLR
from torch.utils.data import DataLoader, TensorDataset

from lightning_gradguard import GradGuard, GradGuardError, LoopGuard
from lightning_gradguard.finding import FIRST_SIGN
from tests.checks.programs import Classifier, Regressor, assert_healthy, each_step, loader_of, mlp, records, train
from tests.harness import DEVICE, assert_untouched, fit


class WarmUpWithNoCap(Regressor):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return each_step(optimizer, LambdaLR(optimizer, lambda step: (step + 1) / 5))


class TargetsFromItself(Classifier):
    """Q-learning with a discount above 1, and no target network."""

    def loss(self, batch):
        target = batch[2][:, 0] + 1.5 * self(batch[0].roll(1, 0)).amax(1).detach()
        return F.mse_loss(self(batch[0]).gather(1, batch[1][:, None])[:, 0], target)


class WrongSign(Classifier):
    def loss(self, batch):
        return -super().loss(batch)


class LogitsForLogProbabilities(Classifier):
    def loss(self, batch):
        return F.nll_loss(self(batch[0]), batch[1])


class TooHighFromTheStart(Classifier):
    """The loss is thrown up at once, and `tanh` keeps it from running further."""

    rate = 1.0

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4))

    def on_train_epoch_end(self):
        self.log("done", float(self.current_epoch))


@pytest.mark.parametrize(
    "build", [WarmUpWithNoCap, TargetsFromItself, WrongSign, LogitsForLogProbabilities, TooHighFromTheStart]
)
def test_a_runaway_is_one_alarm_with_its_start_and_rate(build):
    finding = train(build(), epochs=8, guard=GradGuard(ignore="loss_input_mismatch")).only("divergence")
    assert f"began at step {finding.evidence[FIRST_SIGN]['global_step']}, at a learning rate" in finding.summary


def test_a_schedule_that_grows_undoes_what_was_learnt():
    class Growing(Classifier):
        def __init__(self):
            super().__init__()
            self.net = mlp(4, nn.ReLU(), nn.Linear(32, 32))

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9)
            return each_step(optimizer, ExponentialLR(optimizer, 1.006))

    finding, aftermath = train(Growing(), batches=800, epochs=1).alarms
    assert (finding.kind, finding.severity) == ("divergence", "warning") and finding.global_step > 100
    assert aftermath.kind == "zero_gradient" and aftermath.evidence[FIRST_SIGN] == finding.evidence[FIRST_SIGN]


def test_no_op_is_blamed_for_a_rate_that_is_too_high():
    class Gaussian(Classifier):
        rate = 3.0

        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 2))

        def loss(self, batch):
            mean, log_variance = self(batch[0]).unbind(1)
            return (mean.square() + log_variance.exp() - log_variance).mean()

    assert "learning rate of 3" in train(Gaussian()).only("divergence").summary


def test_an_error_tells_its_story_from_the_first_sign():
    class Deep(Regressor):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 1))

    x, label, y = records(16 * 100)
    x[16 * 40 + 5, 2] = -9999
    saver = L.pytorch.callbacks.ModelCheckpoint("saved", every_n_train_steps=1, save_top_k=-1)
    outcome = fit(Deep(), loader_of(x, label, y), callbacks=[saver], enable_checkpointing=True)
    assert isinstance(outcome.error, GradGuardError)
    error = outcome.error.finding
    assert error.evidence[FIRST_SIGN]["global_step"] == 40
    assert "intact" not in error.weights
    assert error.evidence["checkpoint"].endswith("step=40.ckpt")


class SharpLikelihood(Regressor):
    """A summed log-likelihood falls far below zero as the variance shrinks."""

    def __init__(self):
        super().__init__()
        self.net, self.log_scale = nn.Linear(8, 256), nn.Parameter(torch.full((), -1.0))

    def loss(self, batch):
        error = (self(batch[0]) - 0.02 * batch[2]) / self.log_scale.exp()
        return (error.square() / 2 + self.log_scale).sum(1).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


class AnnealedPenalty(Classifier):
    def loss(self, batch):
        return super().loss(batch) + self.global_step * (1 + self(batch[0]).square().mean())


class PenaltySetByACallback(Classifier):
    weight = 0.0

    def loss(self, batch):
        return super().loss(batch) + self.weight * (1 + self(batch[0]).square().mean())

    def configure_callbacks(self):
        class Raise(L.Callback):
            def on_train_epoch_end(self, trainer, module):
                module.weight += 20

        return Raise()


class PenaltyInABuffer(Classifier):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.tensor(0.2))

    def loss(self, batch):
        self.weight.mul_(1.04).clamp_(max=100)
        return super().loss(batch) + self.weight * (1 + self(batch[0]).square().mean())


class Restarts(Classifier):
    rate = 0.1

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return each_step(optimizer, CosineAnnealingWarmRestarts(optimizer, 50))


class OneCycle(Classifier):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        return each_step(optimizer, OneCycleLR(optimizer, 0.5, total_steps=240))


@pytest.mark.parametrize(
    "build", [SharpLikelihood, AnnealedPenalty, PenaltySetByACallback, PenaltyInABuffer, Restarts, OneCycle]
)
def test_healthy_course(build):
    assert_healthy(build, epochs=6)


@pytest.mark.parametrize("seed", [0, 4])
def test_a_noisy_loss_with_nothing_to_learn_is_healthy(seed):
    torch.manual_seed(seed)
    x, label, y = records(120, seed)
    noise = DataLoader(TensorDataset(x, label, 3 * torch.randn_like(y)), batch_size=2, shuffle=True)
    model = Regressor()
    model.rate = 1e-4
    fit(model, noise, max_epochs=12).assert_silent()


def test_data_sorted_from_small_to_large_is_healthy():
    class Robust(Classifier):
        def loss(self, batch):
            return F.l1_loss(self(batch[0])[:, :1], batch[2])

    x, label, y = records(16 * 200)
    assert_untouched(Robust, loader_of(x, label, y * torch.logspace(0, 2.3, len(y))[:, None]))


def with_rate(build, factor):
    class Scheduled(build):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return each_step(optimizer, LambdaLR(optimizer, factor))

    return Scheduled


class Deep(Classifier):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 4))


@pytest.mark.parametrize("build", [Classifier, Deep])
def test_jump_of_the_rate_is_the_start_and_is_shown(build):
    outcome = train(with_rate(build, lambda step: 300 if step >= 150 else 1)(), batches=400, epochs=1)
    finding = next(finding for finding in outcome.alarms if finding.kind == "divergence")
    assert finding.global_step == 150 and "jumped from 0.01 to 3" in finding.evidence[FIRST_SIGN]["text"]


def test_plain_loop_that_keeps_counts_is_warned_too():
    net, seen = mlp(4, nn.ReLU(), nn.Linear(32, 32)).to(DEVICE), 0
    optimizer = torch.optim.SGD(net.parameters(), lr=0.02, momentum=0.9)
    schedule = ExponentialLR(optimizer, 1.006)
    with LoopGuard() as guard:
        for x, label, _ in loader_of(*records(16 * 720)):
            guard.begin_step(x, label)
            optimizer.zero_grad()
            F.cross_entropy(net(x.to(DEVICE)), label.to(DEVICE)).backward()
            optimizer.step()
            schedule.step()
            seen += len(x)
    assert ("divergence", "warning") in [(finding.kind, finding.severity) for finding in guard.findings]


def test_raw_inputs_are_named_and_standardizing_them_cures():
    x, label, y = records(16 * 40)
    assert "`batch[0]`" in fit(Regressor(), loader_of(100 + 30 * x, label, y)).error.finding.help
    fit(Regressor(), loader_of(x, label, y)).assert_silent()


class Ramp(Classifier):
    def __init__(self):
        super().__init__()
        self.clock = itertools.count()

    def loss(self, batch):
        weight = min(max(next(self.clock) - 150, 0) / 50, 4)
        return super().loss(batch) + weight * F.cross_entropy(self(batch[0]), batch[1], label_smoothing=0.3)


class TermSwitchedOn(Classifier):
    def loss(self, batch):
        return super().loss(batch) + (self.global_step >= 150) * F.mse_loss(
            self(batch[0]), torch.randn_like(batch[2]).expand(-1, 4)
        )


class LabelsTurnNoisy(Classifier):
    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1].roll(int(self.global_step >= 150)))


class OfflineValues(Classifier):
    def __init__(self):
        super().__init__()
        self.net, self.target = mlp(1), mlp(1).requires_grad_(False)

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx % 20 == 0:
            self.target.load_state_dict(self.net.state_dict())

    def loss(self, batch):
        goes_on = torch.rand_like(batch[2]) > 0.1
        return F.mse_loss(self(batch[0]), 1 + 0.99 * goes_on * self.target(batch[0].roll(1, 0)))


@pytest.mark.parametrize("warm_up", [1, 100, 300])
@pytest.mark.parametrize("build", [Ramp, TermSwitchedOn, LabelsTurnNoisy, OfflineValues])
def test_objective_that_changes_is_no_divergence(build, warm_up):
    outcome = train(with_rate(build, lambda step: min(1, (step + 1) / warm_up))(), batches=40, epochs=15)
    assert outcome.error is None and "divergence" not in [finding.kind for finding in outcome.alarms], (
        outcome.describe()
    )


def test_fall_from_a_plateau_at_the_end_of_a_flat_warm_up_is_no_relapse():
    class Flat(Classifier):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return each_step(optimizer, torch.optim.lr_scheduler.ConstantLR(optimizer, 0.003, 100))

    assert_healthy(Flat, batches=12, epochs=20)


@pytest.mark.parametrize("is_lifted", [True, False])
def test_noisy_loss_that_gives_back_a_level_it_has_held(is_lifted):
    noise, weight = torch.randn(80, generator=torch.Generator().manual_seed(0)), torch.ones(8, 8, device=DEVICE)
    model = nn.ParameterList([weight])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with LoopGuard() as guard:
        for step in range(400):
            guard.begin_step()
            level = max(5.6 - step / 14, 1.0) if step < 112 else 2.9
            loss = 1e-3 * (model[0] - model[0].detach()).sum() + level + 0.35 * noise[step // 8]
            optimizer.param_groups[0]["lr"] = 0.01 * (1 + 3 * (is_lifted and step > 104))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            model[0].data *= 1.02 if 104 < step < 190 else 1
    assert [f.kind for f in guard.findings if f.severity != "info"] == ["divergence"] * is_lifted
