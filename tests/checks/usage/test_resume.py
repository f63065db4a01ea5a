"""Runs that resume from a checkpoint which was written without the guard."""

import pytest
import torch
from lightning.pytorch.callbacks import WeightAveraging
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR

from lightning_gradguard import LoopGuard
from tests.checks.programs import Classifier, data, each_step, mlp
from tests.harness import DEVICE, fit

KIND = "resume_mismatch"


def resumed(first, second=None, callbacks=list):
    fit(first(), data(10), False, callbacks(), max_epochs=2).trainer.save_checkpoint("saved.ckpt")
    return fit((second or first)(), data(10), None, callbacks(), ckpt_path="saved.ckpt", max_epochs=4)


class InitializedAtTheStart(Classifier):
    def on_train_start(self):
        nn.init.xavier_uniform_(self.net[0].weight)  # origin


class InitializedByTheFirstBatch(Classifier):
    is_ready = False

    def training_step(self, batch, batch_idx):
        if not self.is_ready:
            self.is_ready = True
            self.net[0].weight.data = batch[0].repeat(2, 1)  # origin
        return self.loss(batch)


class StateCleared(Classifier):
    def on_train_start(self):
        self.trainer.optimizers[0].state.clear()  # origin


class OwnWarmUp(Classifier):
    seen = 0

    def on_train_batch_start(self, batch, batch_idx):
        self.seen += 1
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.01 * min(self.seen / 10, 1)  # origin


class RateSetFromTheConfig(Classifier):
    def on_train_start(self):
        self.trainer.optimizers[0].param_groups[0]["lr"] = self.rate  # origin

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return each_step(optimizer, ExponentialLR(optimizer, 0.9))


@pytest.mark.parametrize(
    "build", [RateSetFromTheConfig, InitializedAtTheStart, InitializedByTheFirstBatch, StateCleared, OwnWarmUp]
)
def test_hook_undoes_the_checkpoint(build):
    resumed(build).located(KIND, "warning")


class Lenient(Classifier):
    def __init__(self):
        super().__init__()
        self.strict_loading = False


class SavedWithAPrefix(Lenient):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {f"module.{key}": value for key, value in checkpoint["state_dict"].items()}


class HeadLeftOut(Lenient):
    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["net.2.weight"]


@pytest.mark.parametrize(("build", "count"), [(SavedWithAPrefix, 4), (HeadLeftOut, 1)])
def test_weights_that_were_never_loaded(build, count):
    assert len(resumed(build).only(KIND).parameters) == count


class Heads(Classifier):
    order = "ab"

    def __init__(self):
        super().__init__()
        self.net = nn.ModuleDict([(name, nn.Linear(8, 4, bias=False)) for name in self.order])

    def forward(self, x):
        return self.net["a"](x) + 9 * self.net["b"](x)


def test_moments_of_another_parameter_are_found_without_names():
    finding = resumed(Heads, type("Swapped", (Heads,), {"order": "ba"})).only(KIND)
    assert set(finding.parameters) == {"net.a.weight", "net.b.weight"}


class DropsAtTheResume(Classifier):
    def on_train_epoch_start(self):
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.01 * 0.1 ** (self.current_epoch // 2)


class Scheduled(Classifier):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return each_step(optimizer, LambdaLR(optimizer, lambda step: 0.8 ** (step % 20)))


class Normalized(Classifier):
    def on_train_batch_start(self, batch, batch_idx):
        self.net[0].weight.data /= self.net[0].weight.data.norm()


class RenamedByAHook(SavedWithAPrefix):
    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {key.removeprefix("module."): v for key, v in checkpoint["state_dict"].items()}


@pytest.mark.parametrize("build", [Classifier, Heads, DropsAtTheResume, Scheduled, Normalized, RenamedByAHook])
def test_look_alike_is_left_alone(build):
    resumed(build).assert_silent()


def test_checkpoint_of_averaged_weights():
    resumed(Classifier, callbacks=lambda: [WeightAveraging()]).assert_silent()


@pytest.mark.parametrize("restores_schedule", [False, True])
def test_plain_loop(restores_schedule):
    def train(saved):
        net = mlp().to(DEVICE)
        optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
        schedule = LambdaLR(optimizer, lambda step: 0.9**step)
        for part, state in zip((net, optimizer, schedule)[: 2 + restores_schedule], saved, strict=False):
            part.load_state_dict(state)
        with LoopGuard() as guard:
            for x in torch.randn(12, 8, 8, device=DEVICE):
                guard.begin_step(x)
                optimizer.zero_grad()
                net(x).square().mean().backward()
                optimizer.step()
                schedule.step()
        return [part.state_dict() for part in (net, optimizer, schedule)], [each.kind for each in guard.findings]

    saved, before = train(())
    assert (before, train(saved)[1]) == ([], [] if restores_schedule else [KIND])


def test_own_scheduler_that_builds_on_the_restored_rate_is_no_fault():
    class Decaying(Classifier):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.schedule.step()

        def configure_optimizers(self):
            self.schedule = ExponentialLR(optimizer := super().configure_optimizers(), 0.95)
            return optimizer

    resumed(Decaying).assert_silent()
