"""A run that has not failed is not replayed, unless it is audited; with `replay=False`, no run ever is."""

import math

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_gradguard import GradGuard, GradGuardError
from tests.harness import Model, Runs, assert_untouched, batches, fit, fp16, is_finite, line_of, mse, one_each


@pytest.fixture(autouse=True)
def fresh_count():
    global RUNS
    RUNS = Runs()


def counted(step):
    def counting(model, batch):
        RUNS.note()
        return step(model, batch)

    return counting


def calls():
    return RUNS.count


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


def scored(model, x, labels=None):
    logits, loss = model.net(x) + model.branch(x).detach(), None  # origin
    if labels is not None:
        loss = (logits - labels).square().mean()
    return loss


def test_optional_labels_do_not_make_a_cut_a_warm_up():
    model = Model(lambda model, batch: scored(model, *batch), branch=nn.Linear(4, 1))
    assert fit(model, batches(12)).located("graph_cut").severity == "warning"


def test_plain_cut_is_named_from_live_steps():
    finding = fit(Model(counted(detached), branch=nn.Linear(4, 1)), batches(30)).located("graph_cut")
    assert (finding.batch_idx, finding.certainty, calls()) == (9, "observed", 30)


def unfollowable():
    return Model(counted(detached), branch=nn.Linear(4, 1), net=torch.compile(nn.Linear(4, 1), backend="eager"))


def test_beside_compiled_code_the_parameters_are_named_in_one_line(capsys):
    outcome = fit(unfollowable(), batches(14))
    (finding,) = outcome.guard.findings
    assert (finding.severity, finding.parameters, calls()) == ("info", ("branch.weight", "branch.bias"), 14)
    (line,) = capsys.readouterr().err.splitlines()
    assert "`branch.weight` and `branch.bias` got no gradient in 14 steps" in line and "audit=True" in line


def test_audit_names_that_cut_after_the_last_step():
    outcome, during = calls_while_training(unfollowable(), batches(14), GradGuard(audit=True))
    assert outcome.located("graph_cut").certainty == "reproduced" and during == 14 + 3


def test_cut_under_a_condition_that_has_not_turned_is_a_suspicion(capsys):
    outcome = fit(Model(counted(by_clock), branch=nn.Linear(4, 1)), batches(14))
    (finding,) = outcome.guard.findings
    assert (finding.severity, finding.certainty, calls()) == ("info", "suspected", 14)
    assert "z.detach()" in line_of(finding.origin) and "after a warm-up" in capsys.readouterr().err


def test_unrelated_condition_does_not_excuse_a_cut():
    def step(model, batch):
        loss = mse(model, batch) + model.branch(batch[0]).detach().mean()  # origin
        if loss < model.best:
            model.best = loss.item()
        return loss

    assert fit(Model(step, branch=nn.Linear(4, 1), best=math.inf), batches(14)).located("graph_cut").batch_idx == 9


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


def test_clip_at_a_computed_limit_is_suspected_if_that_is_tiny_once_unscaled():
    finding = fit(clipping(lambda model: model.limit / 2), **fp16()).located("scaler_misuse")
    assert finding.certainty == "suspected" and calls() == 6


def test_clip_at_a_computed_limit_is_otherwise_left_to_an_audit():
    fit(clipping(lambda model: model.limit * 20.0), **fp16()).assert_silent()
    assert calls() == 6
    audited = fit(clipping(lambda model: model.limit * 20.0), guard=GradGuard(audit=True), **fp16())
    assert audited.located("scaler_misuse").certainty == "reproduced"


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
