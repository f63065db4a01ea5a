"""A skip means that `step` does not run, whatever the optimizer is and however it is reached."""

import contextlib
import copy
import types
from functools import partial

import numpy as np
import pytest
import pytorch_optimizer
import schedulefree
import torch
from torch import nn

from lightning_gradguard import GradGuard, GradGuardError
from tests.harness import FIXED_SCALE, Model, assert_untouched, batches, fit, fp16, is_finite, mse, normed, state_of


def schedule_free(cls, parameters):
    optimizer = cls(parameters, lr=0.01)
    optimizer.train()
    return optimizer


THIRD_PARTY = {
    "schedule-free AdamW": partial(schedule_free, schedulefree.AdamWScheduleFree),
    "schedule-free SGD": partial(schedule_free, schedulefree.SGDScheduleFree),
    "Lookahead": lambda parameters: pytorch_optimizer.Lookahead(torch.optim.Adam(parameters, lr=0.01), k=3),
    "Ranger21": partial(pytorch_optimizer.Ranger21, num_iterations=20),
    **{name: getattr(pytorch_optimizer, name) for name in ("SOAP", "Lamb", "AdaBelief", "Adan", "MADGRAD", "AdEMAMix")},
}


def manual_step(model, batch, take=lambda model: model.optimizers().step()):
    model.optimizers().zero_grad()
    model.manual_backward(mse(model, batch))
    take(model)


def assert_exact(build, at=3, guard=None, **options):
    """A run that skips a batch ends as one that never saw it."""
    data, outcomes = batches(9, spoil=at), []
    for given, each in ((data, guard or GradGuard("skip")), (data[:at] + data[at + 1 :], False)):
        torch.manual_seed(0)
        outcomes.append(fit(build(), given, each, **{name: make() for name, make in options.items()}))
    skipped, never_seen = outcomes
    assert never_seen.error is None and skipped.error is None, skipped.describe()
    assert state_of(skipped) == state_of(never_seen)
    return skipped.only("nonfinite_input")


@pytest.mark.parametrize("route", ["automatic", "manual", "scaler"])
@pytest.mark.parametrize("name", THIRD_PARTY)
def test_skip_is_exact_for_third_party_optimizers(name, route):
    def build():
        step = manual_step if route == "manual" else mse
        return Model(step, lambda m: THIRD_PARTY[name](m.parameters()), manual=route == "manual", net=normed())

    options = {"plugins": lambda: fp16(**FIXED_SCALE)["plugins"]} if route == "scaler" else {}
    assert assert_exact(build, **options).weights.startswith("weights are intact: the update is skipped")


class Counting(torch.optim.SGD):
    """Its rate depends on how often `step` has run, and it has no use for a closure."""

    def __init__(self, model):
        super().__init__(model.parameters(), lr=0.1)

    def step(self, closure=None):
        self.param_groups[0]["lr"] *= 0.8
        super().step()


def raw(model):
    return model.optimizers(use_pl_optimizer=False)


def with_late_scheduler(model, batch):
    if model.index == 3:
        torch.optim.lr_scheduler.StepLR(raw(model), 100)
    manual_step(model, batch, lambda model: raw(model).step())


def rebinding(model):
    optimizer = raw(model)
    optimizer.step = types.MethodType(type(optimizer).step, optimizer)
    optimizer.step()


def wrapping(model):
    if model.index == 1:
        inner = raw(model).step
        raw(model).step = lambda *args, **kwargs: inner(*args, **kwargs)
    raw(model).step()


def replacing(model, batch):
    if model.index == 1:
        model.trainer.optimizers = [Counting(model)]
    manual_step(model, batch, lambda model: raw(model).step())


def momentum(model):
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=0.1)


@pytest.mark.parametrize(
    ("step", "optimizer"),
    [
        (manual_step, Counting),
        (partial(manual_step, take=lambda model: raw(model).step()), Counting),
        (with_late_scheduler, Counting),
        (partial(manual_step, take=wrapping), Counting),
        (partial(manual_step, take=rebinding), momentum),
        (replacing, momentum),
    ],
)
def test_skip_holds_however_the_optimizer_is_reached(step, optimizer):
    assert_exact(lambda: Model(step, optimizer, manual=True))


def test_step_that_cannot_be_cancelled_stops_the_run_first():
    outcome = fit(
        Model(partial(manual_step, take=rebinding), Counting, manual=True), batches(spoil=3), GradGuard("skip")
    )
    assert "cannot be skipped safely" in outcome.error.finding.notes[-1] and is_finite(outcome.model)


@pytest.mark.parametrize("optimizer_of", [raw, lambda model: model.optimizers()])
def test_cancelled_step_still_returns_its_closures_loss(optimizer_of):
    losses = []

    def step(model, batch):
        def closure():
            model.zero_grad()
            model.manual_backward(loss := mse(model, batch))
            return loss

        losses.append(optimizer_of(model).step(closure=closure).isfinite().item())

    fit(Model(step, manual=True), batches(5, spoil=3), GradGuard("skip", replay=False))
    assert losses == [True, True, True, False, True]


@pytest.mark.parametrize("options", [dict, fp16])
def test_gradients_are_zeros_after_a_skip_and_no_step_hook_runs(options):
    norms, hooks = [], []

    class Logging(Model):
        def on_train_start(self):
            self.trainer.optimizers[0].register_step_post_hook(lambda *_: hooks.append(self.index))

        def on_train_batch_end(self, *_):
            norms.append(self.net.weight.grad.norm().item())

    assert fit(Logging(), batches(5, spoil=3), GradGuard("skip"), **options()).error is None
    assert [norm == 0 for norm in norms] == [False, False, False, True, False] and hooks == [0, 1, 2, 4]


class MasterSGD(torch.optim.SGD):
    def __init__(self, model):
        self.live = list(model.parameters())
        self.masters = [nn.Parameter(parameter.detach().clone()) for parameter in self.live]
        super().__init__(self.masters, lr=0.01, momentum=0.9)

    def zero_grad(self, set_to_none=True):
        for parameter in self.live + self.masters:
            parameter.grad = None

    def step(self, closure):
        closure()
        for live, master in zip(self.live, self.masters, strict=True):
            master.grad = live.grad.clone()
        super().step()
        for live, master in zip(self.live, self.masters, strict=True):
            live.data.copy_(master)


def test_master_copies_are_guarded_through_the_models_gradients():
    assert_exact(lambda: Model(optimizers=MasterSGD))

    def step(model, batch):
        return (model.net(batch[0]) * (model.index != 3)).square().sqrt().sum()  # origin

    assert is_finite((outcome := fit(Model(step, MasterSGD))).model) and outcome.located("nonfinite_backward")


def sam(model):
    return pytorch_optimizer.SAM(model.parameters(), torch.optim.SGD, lr=0.01)


def two_steps(model, batch):
    model.manual_backward(mse(model, batch))
    model.optimizers().first_step(zero_grad=True)
    model.manual_backward(mse(model, batch))
    model.optimizers().second_step(zero_grad=True)


def in_backward(model):
    each = {parameter: torch.optim.Adam([parameter], lr=0.05) for parameter in model.parameters()}

    def step(parameter):
        each[parameter].step()
        each[parameter].zero_grad()

    for parameter in each:
        parameter.register_post_accumulate_grad_hook(step)
    return torch.optim.SGD(model.parameters(), lr=0.0)


def beside_a_placeholder(model, batch):
    mse(model, batch).backward()
    model.own.step()
    model.own.zero_grad()
    model.optimizers().step()


def with_placeholder():
    model = Model(beside_a_placeholder, lambda m: torch.optim.Adam([m.dummy]), True, dummy=nn.Parameter(torch.zeros(1)))
    model.own = torch.optim.Adam(model.net.parameters())
    return model


OUT_OF_REACH = {
    "SAM": lambda: Model(two_steps, sam, manual=True),
    "in backward": lambda: Model(optimizers=in_backward),
    "placeholder": with_placeholder,
}


@pytest.mark.parametrize("build", [*OUT_OF_REACH.values(), lambda: Model(optimizers=MasterSGD)])
def test_unusual_ways_of_stepping_raise_no_alarm(build):
    assert_untouched(build, batches(40))


@pytest.mark.parametrize("action", ["raise", "skip"])
@pytest.mark.parametrize("name", OUT_OF_REACH)
def test_update_out_of_reach_is_reported_in_its_own_batch(name, action):
    outcome = fit(OUT_OF_REACH[name](), batches(60, spoil=50), GradGuard(action))
    finding = outcome.alarms[0]
    assert isinstance(outcome.error, GradGuardError) and len(outcome.alarms) == 1 and outcome.model.index == 50
    assert (finding.kind, finding.batch_idx, finding.weights[:8]) == ("nonfinite_state", 50, "poisoned")


@pytest.mark.parametrize("bad_pass", [0, 1])
def test_sam_with_a_closure_is_never_called_skipped_once_it_has_moved_the_weights(bad_pass):
    def step(model, batch):
        def backward(number):
            model.manual_backward(loss := mse(model, batch) / ((model.index, number) != (4, bad_pass)))
            return loss

        model.zero_grad()
        backward(0)
        model.optimizers().step(closure=partial(backward, 1))

    outcome = fit(Model(step, sam, manual=True), batches(8), GradGuard("skip"))
    (finding,) = outcome.alarms
    assert (finding.batch_idx, finding.kind, is_finite(outcome.model)) == (4, "nonfinite_forward", True)
    assert ("is cut short" if bad_pass else "intact: the update is skipped") in finding.weights


@pytest.mark.parametrize("affine", [True, False])
def test_statistics_of_a_layer_that_joins_later_are_not_left_poisoned(affine):
    class Growing(Model):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 5:
                self.net.append(nn.BatchNorm1d(1, affine=affine).to(self.device))
                if affine:
                    self.trainer.optimizers[0].add_param_group({"params": self.net[1].parameters()})

    outcome = fit(Growing(net=nn.Sequential(nn.Linear(4, 1))), batches(12, spoil=8), GradGuard("skip"))
    assert outcome.error is None and is_finite(outcome.model)
    assert ("put back" if affine else "were reset") in outcome.only("nonfinite_input").weights


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_buffers_that_cannot_be_written_to_survive_a_skip(tmp_path):
    (tmp_path / "table").write_bytes(bytes(64))

    def build():
        model = Model(lambda m, b: mse(m, b) + m.rows.sum() + m.table.sum(), net=normed())
        model.register_buffer("rows", torch.arange(4.0).expand(3, 4), persistent=False)
        model.register_buffer("table", torch.from_numpy(np.memmap(tmp_path / "table", "f4", "r")), persistent=False)
        return model

    assert_exact(build)


def test_warn_reports_again_once_the_program_has_restored_its_weights():
    class Recovering(Model):
        def on_train_batch_end(self, *_):
            if not is_finite(self):
                self.load_state_dict(good)

    def step(model, batch):
        return (model.net(batch[0]) * (model.index != 9)).square().sqrt().sum()

    model = Recovering(step, lambda m: torch.optim.SGD(m.parameters(), lr=0.01))
    good = copy.deepcopy(model.state_dict())
    alarms = fit(model, batches(12, spoil=4), GradGuard("warn")).alarms
    assert [(f.kind, f.batch_idx) for f in alarms] == [("nonfinite_input", 4), ("nonfinite_backward", 9)]


def test_program_that_goes_over_to_updates_by_hand_is_reported_in_its_own_batch():
    def take(model):
        if model.index < 8:
            return model.optimizers().step()
        for parameter in model.parameters():
            parameter.data -= 0.01 * parameter.grad
        return None

    outcome = fit(Model(partial(manual_step, take=take), manual=True), batches(60, spoil=50))
    assert outcome.only("nonfinite_state").batch_idx == outcome.model.index == 50


class Tolerant(torch.optim.SGD):
    """Steps whatever its closure raises, after trying it ``tries`` times."""

    def __init__(self, model, catches=BaseException, tries=1):
        super().__init__(model.parameters(), lr=0.01, momentum=0.9)
        self.catches, self.tries = catches, tries

    def step(self, closure):
        for _ in range(self.tries):
            with contextlib.suppress(self.catches):
                closure()
                break
        super().step()


class Rewording(Tolerant):
    def step(self, closure):
        try:
            closure()
        except BaseException as error:
            raise RuntimeError("the closure failed") from error
        torch.optim.SGD.step(self)


class ByHand(Tolerant):
    """It takes every gradient to be there."""

    def step(self, closure):
        with contextlib.suppress(BaseException):
            closure()
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= 0.01 * parameter.grad


def step_with_closure(optimizer_of, model, batch):
    def closure():
        model.zero_grad()
        model.manual_backward(loss := mse(model, batch))
        return loss

    optimizer_of(model).step(closure=closure)


@pytest.mark.parametrize(
    "optimizer",
    [partial(Tolerant, catches=Exception), Tolerant, partial(Tolerant, tries=2), Rewording, ByHand],
    ids=["Exception", "BaseException", "retry", "rewording", "by hand"],
)
@pytest.mark.parametrize(
    "step",
    [mse, partial(step_with_closure, Model.optimizers), partial(step_with_closure, raw)],
    ids=["automatic", "manual", "raw"],
)
def test_optimizer_that_catches_its_closures_errors_applies_no_bad_update(step, optimizer):
    def build():
        return Model(step, optimizer, manual=step is not mse, net=normed())

    guard = GradGuard("skip", max_consecutive_skips=1)
    assert assert_exact(build, guard=guard).weights.startswith("weights are intact")
    stopped = fit(build(), batches(spoil=3))
    assert isinstance(stopped.error, GradGuardError) and is_finite(stopped.model)
    assert stopped.only("nonfinite_input").batch_idx == stopped.model.index == 3
    assert stopped.model.net[0].weight.grad.isnan().any()  # left for a debugger


def test_weights_that_move_in_a_cancelled_step_are_not_passed_over():
    class Decaying(Tolerant):
        def step(self, closure):
            super().step(closure)
            with torch.no_grad():
                self.param_groups[0]["params"][0].mul_(0.99)

    outcome = fit(Model(optimizers=Decaying), batches(spoil=3), GradGuard("skip"))
    assert outcome.error is None and is_finite(outcome.model)
    assert [finding.kind for finding in outcome.alarms] == ["nonfinite_input", "internal_error"]
    assert "`Decaying.step` caught" in outcome.alarms[1].summary


def test_optimizer_that_undoes_its_first_move_on_any_error_still_can():
    class Careful(torch.optim.SGD):
        def step(self, closure):
            closure()
            self.shift(0.5)
            try:
                closure()
            finally:
                self.shift(-0.5)
            super().step()

        @torch.no_grad()
        def shift(self, by):
            for parameter in self.param_groups[0]["params"]:
                parameter += by * (parameter.grad is not None)

    def step(model, batch):
        model.passes += 1
        return mse(model, batch) * (torch.nan if model.passes == 6 else 1.0)

    model = Model(step, lambda m: Careful(m.parameters(), lr=1e-6), passes=0)
    before = model.net.bias.item()
    outcome = fit(model, guard=GradGuard("skip", replay=False))
    assert outcome.error is None and len(outcome.alarms) == 1, outcome.describe()
    assert model.net.bias.item() == pytest.approx(before, abs=1e-3)


@pytest.mark.parametrize("action", ["raise", "skip"])
def test_optimizer_that_another_steps_inside_its_own_step(action):
    def optimizers(model):
        class Outer(torch.optim.SGD):
            def step(self, closure=None):
                super().step(closure)
                inner.step()

        inner = torch.optim.SGD(model.other.parameters(), lr=0.01)
        return [Outer(model.net.parameters(), lr=0.01), inner]

    def step(model, batch):
        model.zero_grad()
        model.manual_backward(mse(model, batch) + (model.other(batch[0]) * (model.index != 3)).abs().sqrt().mean())
        model.optimizers()[0].step()

    outcome = fit(Model(step, optimizers, manual=True, other=torch.nn.Linear(4, 1)), guard=GradGuard(action))
    assert [(finding.kind, finding.optimizer) for finding in outcome.alarms] == [("nonfinite_backward", 1)]
    assert is_finite(outcome.model) and (outcome.error is None) == (action == "skip")
