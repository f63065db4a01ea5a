"""Real fp16 with a real GradScaler: every way to misuse it, optimizers with no gradients, and a falling scale."""

import contextlib
import copy
import pickle

import lightning as L
import pytest
import torch
from torch import nn

from lightning_gradguard import GradGuard, GradGuardError
from tests.harness import (
    DEVICE,
    Model,
    Runs,
    assert_untouched,
    batches,
    fit,
    fp16,
    is_finite,
    mse,
    normed,
    one_each,
    sgd,
)


def fused(model):
    return torch.optim.Adam(model.parameters(), lr=0.01, fused=True)


def scaler_of(model):
    return model.trainer.precision_plugin.scaler


def backward(model, batch):
    optimizer = model.optimizers()
    optimizer.zero_grad()
    model.manual_backward(mse(model, batch))
    return optimizer


def raised(outcome, kind, message, *, line=True):
    finding = (outcome.located if line else outcome.only)(kind, "error")
    assert message in str(outcome.error) and kind in outcome.error.__notes__[0]
    return finding


@pytest.mark.parametrize(("optimizer", "message"), [(sgd, "for this optimizer"), (fused, "prior to update")])
class TestNoInfChecks:
    @pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad=True")
    def test_cut_graph(self, optimizer, message):
        def step(model, batch):
            return torch.tensor([mse(model, batch)], device=DEVICE, requires_grad=True).sum()  # origin

        assert raised(fit(Model(step, optimizer), **fp16()), "optimizer_without_gradients", message).origin.line

    def test_optimizer_that_the_loss_does_not_reach(self, optimizer, message):
        model = Model(optimizers=lambda m: optimizer(m.spare), spare=nn.Linear(1, 1))
        finding = raised(fit(model, **fp16()), "optimizer_without_gradients", message, line=False)
        assert (finding.evidence["reason"], finding.optimizer, finding.origin) == ("unreached", 0, None)

    def test_gradients_cleared_after_backward(self, optimizer, message):
        class Clearing(Model):
            def on_after_backward(self):
                if self.index == 4:
                    self.zero_grad()  # origin

        finding = raised(fit(Clearing(optimizers=optimizer), **fp16()), "optimizer_without_gradients", message)
        assert (finding.evidence["reason"], finding.batch_idx) == ("cleared", 4) and finding.origin.line

    def test_stale_parameters(self, optimizer, message):
        model = Model(optimizers=lambda m: optimizer(copy.deepcopy(m.net)))
        assert (
            raised(fit(model, **fp16()), "optimizer_without_gradients", message, line=False).evidence["reason"]
            == "stale"
        )


def test_fused_optimizers_gradients_cleared_before_its_step():
    class Clearing(L.Callback):
        def on_before_optimizer_step(self, trainer, model, optimizer):
            optimizer.zero_grad()  # origin

    outcome = fit(Model(optimizers=fused), callbacks=[Clearing()], **fp16())
    assert raised(outcome, "optimizer_without_gradients", "prior to update").origin.line


def wrong_toggle(model, batch):
    first, second = model.optimizers()
    model.toggle_optimizer(first)  # origin
    model.manual_backward(model.other(model.net(batch[0])).mean())
    second.step()
    model.untoggle_optimizer(first)


@pytest.mark.parametrize("options", [dict, fp16])
def test_wrong_optimizer_toggled(options):
    model = Model(wrong_toggle, one_each("net", "other"), manual=True, other=nn.Linear(1, 1))
    finding = fit(model, batches(12), **options()).located("optimizer_without_gradients")
    assert (finding.optimizer, finding.evidence["reason"]) == (1, "toggled")


def test_step_before_any_backward():
    outcome = fit(Model(lambda m, b: m.optimizers().step(), manual=True), **fp16())  # origin
    assert raised(outcome, "optimizer_without_gradients", "_scale is None").evidence["reason"] == "no backward"


def test_update_after_lightnings_own():
    def step(model, batch):
        backward(model, batch).step()
        scaler_of(model).update()  # origin

    assert raised(fit(Model(step, manual=True), **fp16()), "scaler_misuse", "prior to update").origin.line


def test_update_after_stepping_the_wrapper_through_the_scaler():
    def step(model, batch):
        scaler_of(model).step(backward(model, batch))  # origin
        scaler_of(model).update()  # origin

    outcome = fit(Model(step, manual=True), **fp16())
    assert {finding.kind for finding in outcome.alarms} == {"scaler_misuse"} and outcome.error.__notes__


def test_raw_optimizer_unscaled_before_the_step():
    def step(model, batch):
        optimizer = backward(model, batch)
        scaler_of(model).unscale_(optimizer.optimizer)  # origin
        optimizer.step()

    assert raised(fit(Model(step, manual=True), **fp16()), "scaler_misuse", "already been called").origin.line


def test_callback_unscales_again():
    class Unscaling(L.Callback):
        def on_before_optimizer_step(self, trainer, model, optimizer):
            scaler_of(model).unscale_(optimizer)  # origin

    assert raised(fit(Model(), callbacks=[Unscaling()], **fp16()), "scaler_misuse", "already been called").origin.line


def test_caught_error_leaves_the_step_unfinished():
    class Failing(Model):
        def on_before_optimizer_step(self, optimizer):
            if self.index == 1:
                raise LookupError

    def step(model, batch):
        with contextlib.suppress(LookupError):
            backward(model, batch).step()  # origin

    finding = raised(fit(Failing(step, manual=True), **fp16()), "scaler_misuse", "already been called")
    assert "never reached" in finding.summary and finding.origin.line


def test_trainable_half_weights():
    finding = raised(fit(Model().half(), **fp16()), "scaler_misuse", "unscale FP16", line=False)
    assert finding.parameters == ("net.weight", "net.bias")


def two_backwards(overflow):
    def step(model, batch):
        model.zero_grad()
        model.manual_backward(mse(model, batch) * (1e4 if overflow and model.index == 2 else 1))
        model.manual_backward(model.other(batch[0]).float().mean())
        for optimizer in model.optimizers():
            optimizer.step()  # origin

    return Model(step, one_each("net", "other"), manual=True, other=nn.Linear(4, 1))


def wrapper_unscaled(model, batch):
    optimizer = backward(model, batch)
    scaler_of(model).unscale_(optimizer)  # origin
    optimizer.step()


def plain_second_backward(model, batch):
    optimizer = backward(model, batch)
    model.net.weight.square().sum().backward()  # origin
    optimizer.step()


def two_steps(model, batch):
    optimizer = backward(model, batch)
    optimizer.step()
    optimizer.step()  # origin


def clipped(model, batch):
    optimizer = backward(model, batch)
    model.clip_gradients(optimizer, 1.0, "norm")  # origin
    optimizer.step()


def clamped_through_data(model, batch):
    optimizer = backward(model, batch)
    model.net.weight.grad.data.clamp_(-1, 1)  # origin
    optimizer.step()


class ClipsAfterBackward(Model):
    def on_after_backward(self):
        nn.utils.clip_grad_norm_(self.parameters(), 1.0)  # origin


@pytest.mark.parametrize(
    ("build", "scaler", "factor"),
    [
        (lambda: two_backwards(overflow=True), {}, 2),
        (lambda: two_backwards(overflow=False), {"growth_interval": 5}, 0.5),
        (lambda: Model(wrapper_unscaled, manual=True), {}, 1 / 1024),
        (lambda: Model(plain_second_backward, manual=True), {}, 1 / 1024),
        (lambda: Model(two_steps, manual=True), {}, 1 / 1024),
        (lambda: Model(clipped, manual=True), {}, 1 / 1024),
        (lambda: Model(clamped_through_data, manual=True), {}, 1 / 1024),
        (ClipsAfterBackward, {}, 1 / 1024),
    ],
)
def test_silent_misuse_gives_the_line_and_the_size_of_the_error(build, scaler, factor):
    outcome = fit(build(), **fp16(**scaler))
    assert outcome.located("scaler_misuse", "warning").evidence["factor"] == factor
    assert outcome.error is None


def test_raw_step_is_stopped_before_it_applies_scaled_gradients():
    model = Model(lambda m, b: backward(m, b).optimizer.step(), manual=True)  # origin
    before = model.net.weight.clone()
    outcome = fit(model, **fp16())
    assert outcome.located("scaler_misuse", "error").evidence["factor"] == 1024
    assert isinstance(outcome.error, GradGuardError) and torch.equal(model.net.weight, before)


def alternating(model, batch):
    for optimizer, net in zip(model.optimizers(), (model.net, model.other), strict=True):
        optimizer.zero_grad(set_to_none=model.set_to_none)
        model.manual_backward((model.net(batch[0]) * model.other(batch[0]) + net(batch[0])).float().square().mean())
        optimizer.step()


def scale_aware_clip(model, batch):
    optimizer = backward(model, batch)
    nn.utils.clip_grad_norm_(model.parameters(), 0.1 * scaler_of(model).get_scale())
    optimizer.step()


def surgery(model, batch):
    optimizer = backward(model, batch)
    model.net.bias.grad.mul_(0.5)
    optimizer.step()


def accumulating(model, batch):
    model.manual_backward(mse(model, batch))
    if model.index % 3 == 2:
        model.optimizers().step()
        model.optimizers().zero_grad()


@pytest.mark.parametrize(
    "build",
    [
        lambda: Model(alternating, one_each("net", "other"), manual=True, other=nn.Linear(4, 1), set_to_none=True),
        lambda: Model(alternating, one_each("net", "other"), manual=True, other=nn.Linear(4, 1), set_to_none=False),
        lambda: Model(scale_aware_clip, manual=True),
        lambda: Model(surgery, fused, manual=True),
        lambda: Model(accumulating, manual=True),
        lambda: Model(lambda m, b: None if m.index % 4 == 1 else mse(m, b)),
    ],
)
def test_sound_uses_are_left_alone(build):
    assert_untouched(build, batches(18), plugins=lambda: fp16(init_scale=2.0**17, growth_interval=3)["plugins"])


def own_scaler(clip_first):
    def step(model, batch):
        optimizer = model.optimizers(use_pl_optimizer=False)
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16):
            loss = mse(model, batch)
        model.scaler.scale(loss).backward()
        if not clip_first:
            model.scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # origin
        model.scaler.step(optimizer)
        model.scaler.update()
        model.stored = pickle.dumps(copy.deepcopy(model.scaler)) if model.index == 4 else b""
        assert b"gradguard" not in model.stored

    return Model(step, manual=True, scaler=torch.amp.GradScaler(DEVICE, init_scale=2.0**17, growth_interval=3))


def test_scaler_that_the_module_owns():
    assert "scale" not in vars(assert_untouched(lambda: own_scaler(False), batches(12)).model.scaler)
    fit(own_scaler(True)).located("scaler_misuse", "warning")
    assert fit(own_scaler(False), batches(8, spoil=6)).only("nonfinite_input", "warning").samples == (2,)


@pytest.mark.parametrize("optimizer", [sgd, fused])
def test_routine_overflows_start_no_replay(optimizer):
    runs = Runs()

    def step(model, batch):
        runs.note()
        return mse(model, batch)

    fit(Model(step, optimizer), batches(40), **fp16(init_scale=2.0**24, growth_interval=2)).assert_silent()
    assert runs.count == 40


def test_loss_that_needs_a_scale_below_one_is_no_collapse():
    assert_untouched(
        lambda: Model(lambda m, b: m.net(b[0]).float().sum() * 5e4, lambda m: torch.optim.Adam(m.parameters())),
        batches(24),
        plugins=lambda: fp16()["plugins"],
    )


def test_forward_overflow_names_its_op_and_puts_buffers_back():
    def step(model, batch):
        return model.net(batch[0]).float().mean()  # origin

    outcome = fit(Model(step, net=normed()), batches(8, spoil=4, value=1e6), **fp16())
    assert "bf16" in outcome.located("nonfinite_forward", "warning").help
    assert outcome.error is None and is_finite(outcome.model)


def no_slope(first, every=1):
    def step(model, batch):
        z = model.net(batch[0]).float()
        bad = model.index >= first and model.index % every == 0
        return mse(model, batch) + (z - z.detach() + (not bad)).sqrt().mean()  # origin

    return step


@pytest.mark.parametrize("optimizer", [sgd, fused])
@pytest.mark.parametrize("first", [0, 10])
def test_collapse_is_stopped_while_the_scale_is_still_useful(optimizer, first):
    outcome = fit(Model(no_slope(first), optimizer), batches(40), **fp16())
    assert outcome.located("scale_collapse", "error").evidence["scale"] >= 1
    assert isinstance(outcome.error, GradGuardError) and is_finite(outcome.model)


def test_scale_that_sinks_by_single_skips_is_warned_of_and_then_stopped():
    outcome = fit(Model(no_slope(3, every=3)), batches(90), **fp16())
    assert [(f.kind, f.severity) for f in outcome.alarms] == [("scale_collapse", s) for s in ("warning", "error")]
    assert outcome.alarms[0].origin.op == "sqrt" and is_finite(outcome.model)


def test_scale_of_zero_does_not_get_past_the_guard():
    outcome = fit(Model(), guard=GradGuard(ignore="scale_collapse"), **fp16(init_scale=0.0))
    assert isinstance(outcome.error, GradGuardError) and is_finite(outcome.model)


def step_all(loss):
    def step(model, batch):
        model.zero_grad()
        model.manual_backward(loss(model, batch))
        for optimizer in model.optimizers():
            optimizer.step()

    return step


def test_frozen_optimizer_with_no_scaler_is_reported_when_it_lasts():
    model = Model(step_all(mse), one_each("net", "other"), manual=True, other=nn.Linear(4, 1).requires_grad_(False))
    finding = fit(model, batches(12)).only("optimizer_without_gradients", "warning")
    assert (finding.optimizer, finding.evidence["reason"]) == (1, "frozen")


@pytest.mark.parametrize("start", [15, 10_000])
def test_optimizer_that_waits_for_its_turn_is_no_fault(start):
    step = step_all(lambda m, b: mse(m, b) + (m.other(b[0]).mean() if m.global_step >= 2 * start else 0))
    assert_untouched(lambda: Model(step, one_each("net", "other"), manual=True, other=nn.Linear(4, 1)), batches(20))


def test_clipping_that_begins_after_a_warm_up_is_found_at_once():
    def step(model, batch):
        for optimizer, net in zip(model.optimizers(), (model.net, model.critic), strict=True):
            optimizer.zero_grad()
            model.manual_backward(net(batch[0]).square().mean())
            if model.index >= 6 and net is model.net:
                nn.utils.clip_grad_norm_(net.parameters(), 1.0)  # origin
            optimizer.step()

    model = Model(step, one_each("net", "critic"), manual=True, critic=nn.Linear(4, 1))
    assert fit(model, batches(9), **fp16(init_scale=256.0)).located("scaler_misuse", "warning").batch_idx == 6


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("hook", ["on_before_optimizer_step", "configure_gradient_clipping"])
def test_clip_in_a_hook_meets_scaled_gradients_only_under_a_fused_optimizer(hook, fused):
    def clip(self, *args, **kwargs):
        torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0)  # origin

    model = type("Clipping", (Model,), {hook: clip})(optimizers=lambda m: torch.optim.SGD(m.parameters(), fused=fused))
    outcome = fit(model, batches(12), **fp16())
    outcome.located("scaler_misuse", "warning") if fused else outcome.assert_silent()
