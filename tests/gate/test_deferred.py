"""`sync="deferred"` reads a step late, and keeps every promise of the eager read."""

import weakref
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_gradguard import GradGuard, GradGuardError, GradientMonitor
from tests.harness import (
    DEVICE,
    Model,
    assert_untouched,
    batches,
    fit,
    fp16,
    is_finite,
    loader,
    mse,
    normed,
    scheduled,
    state_of,
    twice,
)

deferred = partial(GradGuard, sync="deferred")
OPTIMIZERS = {
    f"{name}-{kernel}": scheduled(cls, **options, **{kernel: True})
    for name, cls, options in [
        ("adam", torch.optim.Adam, {"amsgrad": True}),
        ("adamw", torch.optim.AdamW, {}),
        ("sgd", torch.optim.SGD, {}),
        ("momentum", torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
    ]
    for kernel in ("fused", "foreach")
}
each_optimizer = pytest.mark.parametrize("optimizers", OPTIMIZERS.values(), ids=OPTIMIZERS)
SETTINGS = [{}, {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2}]
BAD = 13  # a batch whose update is deferred under each of them


def ages_of_reads(model, guard, **options):
    """For each read that batches 10 to 15 make, how many batches earlier its tensor was made."""
    made, ages, now = {}, [], [0]

    class Reads(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            is_read = getattr(func, "__name__", "") in ("item", "tolist", "__bool__", "__float__", "numpy")
            if is_read and 10 <= now[0] < 16 and (birth := made.get(id(args[0]))) and birth[0]() is args[0]:
                ages.append(now[0] - birth[1])
            if isinstance(result, torch.Tensor) and not any(result is argument for argument in args):
                made[id(result)] = weakref.ref(result), now[0]
            return result

    clock = LambdaCallback(on_train_batch_start=lambda *args: now.__setitem__(0, args[-1]))
    with Reads():
        fit(model, batches(18), guard, [clock], **options).assert_silent()
    return ages


@each_optimizer
@pytest.mark.parametrize("options", SETTINGS)
@pytest.mark.parametrize("action", ["raise", "skip"])
def test_a_healthy_step_reads_nothing_that_it_wrote(optimizers, options, action):
    ages = ages_of_reads(Model(optimizers=optimizers, net=normed()), deferred(action), **options)
    assert ages and 0 not in ages


def test_the_eager_read_is_of_the_same_step():
    assert ages_of_reads(Model(), GradGuard(sync="eager")) == ages_of_reads(Model(), GradGuard()) == [0] * 6


@pytest.mark.parametrize("guard", [partial(deferred, "warn"), partial(GradientMonitor, sync="deferred")])
def test_any_optimizer_is_deferred_where_no_veto_is_needed(guard):
    assert ages_of_reads(Model(optimizers=scheduled(torch.optim.RMSprop)), guard()) == [1] * 6


@pytest.mark.parametrize("net", [normed, partial(nn.Linear, 4, 1)])
def test_a_fused_optimizer_under_a_scaler_is_deferred(net):
    model = Model(optimizers=OPTIMIZERS["adamw-fused"], net=net())
    assert ages_of_reads(model, deferred(), **fp16(init_scale=8.0)) == [1] * 6


class Subclassed(torch.optim.Adam):
    pass


@pytest.mark.parametrize("cls", [torch.optim.RMSprop, Subclassed])
def test_an_optimizer_with_no_exact_veto_stays_eager(cls):
    assert 0 in ages_of_reads(Model(optimizers=scheduled(cls)), deferred())


@each_optimizer
@pytest.mark.parametrize("options", [*SETTINGS, {"precision": "bf16-true"}])
def test_a_healthy_run_is_bit_identical(optimizers, options):
    assert_untouched(lambda: Model(optimizers=optimizers, net=normed()), batches(24), deferred(), **options)


def test_a_finite_gradient_whose_norm_overflows_is_applied():
    def step(model, batch):
        return mse(model, batch) * (1e25 if model.index == BAD else 1)

    guard = deferred(ignore="gradient_spike, divergence")
    assert_untouched(lambda: Model(step), batches(18), guard, gradient_clip_val=1.0)


def test_a_buffer_that_is_filled_with_infinity_on_purpose_cancels_nothing():
    def step(model, batch):
        model.best.fill_(torch.inf if model.index >= BAD else model.index)
        return mse(model, batch)

    def build():
        model = Model(step)
        model.register_buffer("best", torch.zeros(()))
        return model

    assert_untouched(build, batches(18), deferred("skip"))


def both_modes(build, data, action, **options):
    return [twice(build, data, GradGuard(action, sync=sync), **options)[1] for sync in ("eager", "deferred")]


@each_optimizer
@pytest.mark.parametrize("options", SETTINGS)
def test_a_skip_is_exact(optimizers, options):
    data = batches(20, spoil=[BAD, 19])
    eager, late = both_modes(lambda: Model(optimizers=optimizers, net=normed()), data, "skip", **options)
    assert late.error is None and state_of(late) == state_of(eager) and is_finite(late.model)
    assert [(f.kind, f.batch_idx, f.samples) for f in late.alarms] == [("nonfinite_input", BAD, (2,))]


@pytest.mark.parametrize("action", ["raise", "skip"])
def test_a_scaler_and_running_statistics_end_as_they_do_eagerly(action):
    def build():
        return Model(optimizers=OPTIMIZERS["adamw-fused"], net=normed())

    eager, late = both_modes(build, batches(18, spoil=BAD), action, plugins=lambda: fp16(init_scale=8.0)["plugins"])
    assert state_of(late) == state_of(eager) and is_finite(late.model)
    assert [(f.kind, f.batch_idx) for f in late.alarms] == [(f.kind, f.batch_idx) for f in eager.alarms] != []


def test_a_skip_takes_only_its_own_batch_out_of_a_logged_mean():
    def step(model, batch):
        model.log("loss", loss := mse(model, batch), on_epoch=True, on_step=False, batch_size=8)
        return loss

    eager, late = both_modes(lambda: Model(step), batches(18, spoil=[BAD]), "skip")
    assert late.trainer.callback_metrics["loss"] == eager.trainer.callback_metrics["loss"]


def sqrt_of_zero(model, batch):
    output = model.net(batch[0])
    return (output * (model.index != BAD)).square().sum().sqrt()  # origin


@each_optimizer
@pytest.mark.parametrize("action", ["raise", "stop"])
def test_the_finding_names_the_step_and_the_weights_are_those_before_it(optimizers, action):
    eager, late = both_modes(lambda: Model(sqrt_of_zero, optimizers, net=normed()), batches(18), action)
    finding = late.located("nonfinite_backward", "error")
    assert (finding.batch_idx, finding.global_step) == (BAD, BAD) and "intact" in finding.weights
    assert isinstance(late.error, GradGuardError) == (action == "raise")
    assert state_of(late) == state_of(eager) and late.model.index == BAD + 1


def test_under_warn_the_step_and_the_field_are_named():
    finding = fit(Model(), batches(18, spoil=BAD), deferred("warn")).alarms[0]
    assert finding.batch_idx == BAD and 'sync="eager"' in str(finding) and "batch[0]" in str(finding)


@pytest.mark.parametrize("weights_only", [False, True])
def test_no_checkpoint_holds_what_a_pending_verdict_rejects(tmp_path, weights_only):
    saver = ModelCheckpoint(tmp_path / "saved", every_n_train_steps=BAD + 1, save_weights_only=weights_only)
    outcome = fit(Model(net=normed()), batches(18, spoil=BAD), deferred("skip"), [saver], enable_checkpointing=True)
    saved = torch.load(saver.best_model_path, weights_only=False)["state_dict"]
    assert outcome.error is None and all(value.isfinite().all() for value in saved.values())


def test_no_validation_sees_it():
    class Validated(Model):
        def validation_step(self, batch, batch_idx):
            seen.append(is_finite(self))

    seen, options = [], {"val_check_interval": BAD + 1, "num_sanity_val_steps": 0, "validation": loader(batches(1))}
    fit(Validated(net=normed()), batches(18, spoil=BAD), deferred("skip"), **options)
    assert seen == [True]


def test_a_fault_in_the_last_step_is_reported():
    outcome = fit(Model(), batches(18, spoil=BAD), deferred(), max_steps=BAD + 1)
    assert isinstance(outcome.error, GradGuardError) and is_finite(outcome.model)


def test_an_exception_in_the_next_step_does_not_hide_it():
    def step(model, batch):
        if model.index == BAD + 1:
            raise KeyError("later")
        return mse(model, batch)

    outcome = fit(Model(step), batches(18, spoil=BAD), deferred())
    assert outcome.error.finding.batch_idx == BAD and isinstance(outcome.error.__cause__, KeyError)


def test_weights_that_cannot_be_backed_up_are_still_protected():
    def build():
        model = Model()
        model.net.weight = nn.Parameter(torch.randn(1, 8, device=DEVICE)[:, ::2])
        model.cpu = lambda: model  # moving it back after the fit would make it contiguous
        return model

    eager, late = both_modes(build, batches(18, spoil=BAD), "skip")
    assert not late.model.net.weight.is_contiguous() and late.model.net.weight.equal(eager.model.net.weight)


def test_a_mode_that_does_not_exist_is_refused():
    with pytest.raises(ValueError, match="Did you mean 'deferred'"):
        GradGuard(sync="defered")
