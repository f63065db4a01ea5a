"""The advice on poisoned weights, buffers, optimizer state and learning rates."""

import math

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from tests.checks.cures import advised, assert_trains
from tests.harness import Model, adam, batches, fit, fp16, mse

KIND = "nonfinite_state"


def test_weights_that_are_bad_from_the_start():
    sound, model = Model().state_dict(), Model()
    model.load_state_dict(sound | {"net.bias": torch.tensor([math.nan])})
    advised(fit(model), KIND, "check the checkpoint that was loaded", "is initialised")
    model.net.reset_parameters()
    assert_trains(model)
    model.load_state_dict(sound)
    assert_trains(model)


def with_a_blank_column():
    return [[x * torch.tensor([0.0, 1, 1, 1]), y] for x, y in batches(4)]


def with_epsilon(eps):
    return Model(optimizers=lambda m: torch.optim.Adam(m.parameters(), lr=0.01, eps=eps))


def test_epsilon_that_is_zero_in_fp16():
    data = with_a_blank_column()
    advised(fit(with_epsilon(1e-8), data, precision="16-true"), KIND, "`eps=1e-4` or more", "mixed precision or bf16")
    assert_trains(with_epsilon(1e-4), data, precision="16-true")
    assert_trains(with_epsilon(1e-8), data, **fp16())
    assert_trains(with_epsilon(1e-8), data, precision="bf16-true")


@pytest.mark.parametrize(("precision", "eps"), [("32-true", "1e-8"), ("bf16-true", "1e-8"), ("16-true", "1e-4")])
def test_epsilon_that_is_zero_in_every_type(precision, eps):
    finding = advised(fit(with_epsilon(0.0), with_a_blank_column(), precision=precision), KIND, f"use `eps={eps}`")
    assert "bf16" not in finding.help
    assert_trains(with_epsilon(float(eps)), with_a_blank_column(), precision=precision)


def test_gradient_too_large_to_square():
    data = batches(4, spoil=2, value=1e11)
    advised(fit(Model(optimizers=adam), data), KIND, "`gradient_clip_val`", "an outlier in this batch")
    assert_trains(Model(optimizers=adam), data, gradient_clip_val=1.0)
    assert_trains(Model(optimizers=adam), batches(4))


def test_division_in_the_optimizer():
    class Normalised(torch.optim.SGD):
        @torch.no_grad()
        def step(self, closure):
            closure()
            for parameter in self.param_groups[0]["params"]:
                parameter -= 0.01 * parameter.grad / parameter.grad.norm().clamp_min(self.defaults["dampening"])

    def build(floor):
        return Model(optimizers=lambda m: Normalised(m.parameters(), dampening=floor))

    data = batches(4)
    data[2][0].zero_()
    advised(fit(build(0.0), data), KIND, "any division in the optimizer's update")
    assert_trains(build(1e-6), data)


@pytest.mark.parametrize("setting", ["lr", "weight_decay"])
def test_setting_that_overflows_the_weights(setting):
    def build(value):
        settings = {"lr": 10.0, setting: value}
        return Model(lambda m, b: 100 * m.net(b[0]).mean(), lambda m: torch.optim.SGD(m.parameters(), **settings))

    advised(fit(build(3e38)), KIND, "the learning rate, weight decay")
    assert_trains(build(0.01))


def test_write_that_was_not_seen_and_the_earlier_checkpoint():
    class Resetting(L.Callback):
        def on_train_epoch_start(self, trainer, model):
            model.net.bias.data /= 1 - trainer.current_epoch

    saving = {"enable_checkpointing": True, "max_epochs": 2}
    outcome = fit(Model(), callbacks=[Resetting(), ModelCheckpoint("saved", "good")], **saving)
    advised(outcome, KIND, "writes to it outside the optimizer", "resume from an earlier checkpoint")
    assert_trains(Model(), ckpt_path="saved/good.ckpt", max_epochs=2)


def test_update_out_of_reach():
    def build(tests):
        def step(model, batch):
            model.zero_grad()
            model.manual_backward(mse(model, batch))
            if not tests or all(p.grad.isfinite().all() for p in model.parameters()):
                torch.optim.SGD(model.parameters(), lr=0.01).step()

        return Model(step, lambda m: None, manual=True)

    advised(fit(build(False), batches(4, spoil=2)), KIND, "test the gradients with `isfinite`")
    assert_trains(build(True), batches(4, spoil=2))


def keeping(store, kept="buffer"):
    """``store`` gets what is kept, and the targets of some rows. Batch 3 has none."""

    def step(model, batch):
        with torch.no_grad():
            store(model.kept, batch[1][: 0 if model.index == 3 else 8])
        return mse(model, (batch[0], batch[1].nan_to_num()))

    model = Model(step)
    if kept == "buffer":
        model.register_buffer("kept", torch.zeros(()))
    else:
        model.kept = nn.Parameter(torch.zeros(()), requires_grad=False)
    return model


def test_side_effect_gets_the_advice_on_its_cause():
    advised(fit(keeping(lambda t, y: t.lerp_(y.mean(), 0.1))), KIND, "x.sum() / max(x.numel(), 1)")
    assert_trains(keeping(lambda t, y: t.lerp_(y.sum() / max(y.numel(), 1), 0.1)))


def test_side_effect_whose_cause_is_past():
    model = keeping(lambda t, y: t.lerp_(y.sum() / len(y), 0.1), "parameter")
    advised(fit(model, batches(7)), KIND, "a floor under any divisor", "leave out empty groups")
    assert_trains(keeping(lambda t, y: t.lerp_(y.sum() / max(len(y), 1), 0.1), "parameter"), batches(7))
    assert_trains(keeping(lambda t, y: len(y) and t.lerp_(y.sum() / len(y), 0.1), "parameter"), batches(7))


def test_side_effect_that_stores_a_bad_record():
    data = batches(3)
    data[1][1][0] = math.nan
    advised(fit(keeping(lambda t, y: t.add_(y.sum())), data), KIND, "repair these records", "select the finite")
    assert_trains(keeping(lambda t, y: t.add_(y[y.isfinite()].sum())), data)
    assert_trains(keeping(lambda t, y: t.add_(y.sum())), batches(3))


@pytest.mark.cpu(reason="the overflow depends on how the CPU kernel sums")
def test_fill_value_in_batch_norm():
    def build(clean):
        return Model(lambda m, b: mse(m, (m.norm(clean(b[0])), b[1])), norm=nn.BatchNorm1d(4, affine=False))

    data = batches(4, spoil=2, value=1e30)
    advised(fit(build(lambda x: x), data), KIND, "mask fill values and normalise")
    assert_trains(build(lambda x: x.masked_fill(x == 1e30, 0)), data)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    ("broken", "cured"),
    [
        (lambda step: np.minimum(np.float64(step) / 0, 1), lambda step: min(step / 1, 1)),
        (lambda step: (1 - step / 2) ** 0.9, lambda step: max(1 - step / 2, 0) ** 0.9),
    ],
)
def test_schedule(broken, cured):
    def build(factor):
        def optimizers(model):
            schedule = torch.optim.lr_scheduler.LambdaLR(optimizer := adam(model), factor)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

        return Model(optimizers=optimizers)

    advised(fit(build(broken)), KIND, "a warm-up of length zero", "past the end of a decay")
    assert_trains(build(cured))
