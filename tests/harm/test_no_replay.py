"""A run that has not failed is not replayed while it trains; with `replay=False`, no run ever is."""

import math
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_gradguard import GradGuard, GradGuardError
from tests.harness import Model, assert_untouched, batches, fit, fp16, is_finite, mse, one_each


def counted(step):
    """A file is the one thing that no sandbox takes back."""

    def counting(model, batch):
        with open("calls", "a") as file:
            file.write(".")
        return step(model, batch)

    return counting


def calls():
    return len(Path("calls").read_text())


def calls_while_training(model, data, guard=None, **options):
    seen = []
    outcome = fit(model, data, guard, [LambdaCallback(on_train_epoch_end=lambda *_: seen.append(calls()))], **options)
    return outcome, seen[-1]


def by_clock(model, batch):
    z = model.branch(batch[0])
    if model.global_step < 20:
        z = z.detach()
    return mse(model, batch) + z.mean()


def by_flag(model, batch):
    with torch.set_grad_enabled(not model.frozen):
        z = model.branch(batch[0])
    return mse(model, batch) + z.mean()


def by_argument(model, batch):
    def features(hold):
        return model.branch(batch[0]).detach() if hold else model.branch(batch[0])

    return mse(model, batch) + features(model.index < 20).mean()


def in_turns(model, batch):
    z = model.branch(batch[0])
    return mse(model, batch) + (z.detach() if model.global_step % 30 >= 5 else z).mean()


def by_index(model, batch):
    z = model.branch(batch[0])
    return mse(model, batch) + [z.detach(), z][model.global_step >= 20].mean()


def by_outside_flag(model, batch):
    z = model.branch(batch[0])
    return mse(model, batch) + (z.detach() if model.held else z).mean()


class Thawing(Model):
    def on_train_batch_start(self, batch, batch_idx):
        self.frozen = batch_idx < 20


@pytest.mark.parametrize("step", [by_clock, by_flag, by_argument, by_index, by_outside_flag, in_turns, mse])
def test_warm_up_or_unused_layer_is_neither_replayed_nor_reported(step):
    release = LambdaCallback(on_train_batch_start=lambda _, model, batch, index: setattr(model, "held", index < 20))
    assert_untouched(lambda: Thawing(counted(step), branch=nn.Linear(4, 1)), batches(32), callbacks=[release])
    assert calls() == 2 * 32


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("steps", [1, 2, 5])
def test_short_run_with_an_unused_layer_is_not_replayed_at_all(steps, compiled):
    if compiled:
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    fit(Model(counted(mse), spare=nn.Linear(1, 1)), fast_dev_run=steps).assert_silent()
    assert calls() == steps


def detached(model, batch):
    if model.index % 5 == 0:
        model.log("progress", float(model.index))
    return mse(model, batch) + model.branch(batch[0]).detach().mean()  # origin


def test_plain_cut_is_named_from_live_steps():
    finding = fit(Model(counted(detached), branch=nn.Linear(4, 1)), batches(30)).located("graph_cut")
    assert (finding.batch_idx, finding.certainty, calls()) == (9, "observed", 30)


def test_cut_that_cannot_be_followed_is_named_after_the_last_step():
    model = Model(counted(detached), branch=nn.Linear(4, 1), net=torch.compile(nn.Linear(4, 1), backend="eager"))
    outcome, during = calls_while_training(model, batches(14))
    assert outcome.located("graph_cut").certainty == "reproduced" and during == 14


def test_cut_under_a_condition_that_never_turns_is_named_after_the_last_step():
    def step(model, batch):
        z = model.branch(batch[0])
        return mse(model, batch) + (z.detach() if z.numel() else z).mean()  # origin

    outcome, during = calls_while_training(Model(counted(step), branch=nn.Linear(4, 1)), batches(14))
    assert outcome.located("graph_cut").batch_idx == 13 and during == 14


def clipping(limit):
    def step(model, batch):
        model.zero_grad()
        model.manual_backward(mse(model, batch))
        model.clip_gradients(model.optimizers(), limit(model), "norm")  # origin
        model.optimizers().step()

    return Model(counted(step), manual=True, limit=1)


def test_clip_at_a_setting_is_named_from_live_steps():
    assert fit(clipping(lambda model: model.limit), **fp16()).located("scaler_misuse").batch_idx == 0
    assert calls() == 6


def test_clip_at_a_computed_limit_is_named_after_the_last_step():
    outcome, during = calls_while_training(clipping(lambda model: model.limit / 2), batches(), **fp16())
    assert outcome.located("scaler_misuse").certainty == "reproduced" and during == 6


def test_optimizer_that_waits_through_a_warm_up_is_not_replayed():
    def step(model, batch):
        model.zero_grad()
        if model.index >= 15:
            model.manual_backward(mse(model, batch))
        model.optimizers().step()

    fit(Model(counted(step), one_each("net"), manual=True), batches(20)).assert_silent()
    assert calls() == 20


def test_gradients_that_the_program_repairs_itself_are_not_replayed():
    class Repairing(Model):
        def on_before_optimizer_step(self, optimizer):
            for parameter in self.parameters():
                parameter.grad.nan_to_num_(0, 0, 0)

    step = counted(lambda m, b: (m.net(b[0]) * (m.index % 2)).square().sqrt().sum())
    fit(Repairing(step)).assert_silent()
    assert calls() == 6


def test_bounds_that_are_reset_to_infinity_are_not_replayed():
    class Resetting(Model):
        def on_train_batch_start(self, batch, batch_idx):
            self.lowest.fill_(math.inf if batch_idx % 2 else 0)
            self.mask.copy_(torch.tensor([1.0, batch_idx % 2]).log())

    model = Resetting(counted(mse))
    model.register_buffer("lowest", torch.zeros(()))
    model.register_buffer("mask", torch.zeros(2))
    fit(model).assert_silent()
    assert calls() == 6


def test_audit_replays_as_asked():
    fit(Model(counted(mse)), guard=GradGuard(audit=True)).assert_silent()
    assert calls() == 6 + 3


def no_slope(model, batch):
    return (model.net(batch[0]) * (model.index % 4 != 3)).square().sqrt().sum()  # origin


def test_without_replays_the_run_is_still_stopped():
    outcome = fit(Model(counted(mse)), batches(spoil=3), GradGuard(replay=False, save_repro=True))
    notes = " ".join(outcome.only("nonfinite_forward").notes)
    assert "replay=False" in notes and "batch[0]" in notes and calls() == 4
    assert isinstance(outcome.error, GradGuardError) and is_finite(outcome.model)


def test_without_replays_a_fault_that_returns_is_named_from_a_live_step():
    outcome = fit(Model(counted(no_slope)), batches(12), GradGuard("skip", replay=False))
    assert [(f.batch_idx, f.certainty) for f in outcome.alarms] == [(3, "unlocated"), (7, "observed")]
    assert outcome.alarms[1].origin.op == "sqrt" and calls() == 12 and is_finite(outcome.model)


@pytest.mark.parametrize(
    "step", [lambda m, b: mse(m, b).detach(), lambda m, b: m.net(b[0]).exp().mul_(2).sum(), lambda m, b: int(math.nan)]
)
def test_without_replays_an_exception_runs_nothing_twice(step):
    outcome = fit(Model(counted(step)), guard=GradGuard(replay=False))
    assert calls() == 1 and not isinstance(outcome.error, GradGuardError | None)
    assert all(finding.certainty == "unlocated" for finding in outcome.alarms)
