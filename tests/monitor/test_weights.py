"""What a finding says of the weights and buffers was scanned, and is true."""

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_gradguard import GradGuard
from tests.harness import Model, assert_untouched, batches, fit, is_finite, mse, normed, sgd


def with_one_rate(cls, at, rate):
    def optimizers(model):
        optimizer = cls(model.parameters(), lr=1e-3)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rate / 1e-3 if step == at else 1)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    return optimizers


@pytest.mark.parametrize("at", [1, 19, 40])
@pytest.mark.parametrize("cls", [torch.optim.SGD, torch.optim.Adam])
def test_update_that_ruins_the_weights_is_blamed_and_not_the_op_that_overflows(cls, at):
    finding = fit(Model(optimizers=with_one_rate(cls, at, 1e30)), batches(60)).only("divergence")
    assert f"began at step {at}, at a learning rate of 1e+30" in finding.summary
    assert f"not to be trusted since step {at}:" in finding.weights


def test_jump_that_no_update_accounts_for_is_not_dated_to_one():
    def scale(trainer, model, *_):
        model.net.weight.data *= 1e30 if trainer.global_step == 27 else 1

    finding = fit(Model(), batches(40), None, [LambdaCallback(on_train_batch_end=scale)]).alarms[0]
    assert finding.origin is None and finding.summary.endswith("at some point from step 27 on")


def test_bad_record_right_after_a_jump_is_named_and_the_weights_are_not_vouched_for():
    finding = fit(Model(optimizers=with_one_rate(torch.optim.Adam, 30, 50)), batches(40, spoil=31)).only(
        "nonfinite_input"
    )
    assert finding.samples == (2,) and "not to be trusted since step 30" in finding.weights


def test_checkpoint_of_weights_that_have_jumped_is_not_the_one_to_resume_from():
    def save(trainer, *_):
        if trainer.global_step in (25, 31):
            trainer.save_checkpoint(f"{trainer.global_step}.ckpt")

    model, callback = Model(optimizers=with_one_rate(torch.optim.Adam, 30, 50)), LambdaCallback(on_train_batch_end=save)
    assert fit(model, batches(40, spoil=31), None, [callback]).error.finding.evidence["checkpoint"].endswith("25.ckpt")


def test_weights_that_grow_at_their_usual_rate_are_intact():
    net = nn.Linear(4, 1)
    nn.init.zeros_(net.weight)
    model = Model(
        lambda m, b: (m.net(b[0]) - 500).square().mean(), lambda m: torch.optim.Adam(m.parameters(), 1.0), net=net
    )
    assert fit(model, batches(20, spoil=18)).error.finding.weights.startswith("weights are intact")
    assert net.bias > 10


def test_error_that_poisoned_weights_cause_says_that_they_are():
    def step(model, batch):
        return -(batch[1] * torch.distributions.Normal(model.net(batch[0]), 1.0).mean).mean()

    data = batches(6)
    data[3][1][0] = torch.nan
    outcome = fit(Model(step), data, GradGuard("warn"))
    assert isinstance(outcome.error, ValueError)
    assert outcome.alarms[-1].global_step == 4 and outcome.alarms[-1].weights.startswith("poisoned")


def with_codebook(first_write=0):
    def step(model, batch):
        if model.index >= first_write:
            model.codes.data.mul_(0.99).add_(batch[0].mean(), alpha=0.01)
        return mse(model, batch)

    model = Model(step)
    model.register_buffer("codes", torch.randn(512, 64))
    return model


@pytest.mark.parametrize("action", ["raise", "skip"])
def test_large_buffer_that_is_written_through_data_is_put_back(action):
    outcome = fit(with_codebook(), batches(12, spoil=8), GradGuard(action))
    assert is_finite(outcome.model) and outcome.only("nonfinite_input").weights.startswith("weights are intact")
    assert_untouched(with_codebook)


def test_buffer_that_could_not_be_put_back_is_called_poisoned():
    outcome = fit(with_codebook(first_write=6), batches(12, spoil=8))
    assert not is_finite(outcome.model)
    assert outcome.error.finding.weights.startswith("poisoned: the weights are finite, but not `codes`")


def test_model_that_cannot_be_walked_is_protected_and_not_vouched_for():
    class Opaque(Model):
        is_closed = False

        def named_parameters(self, *args, **kwargs):
            if self.is_closed:
                raise RuntimeError("no")
            return super().named_parameters(*args, **kwargs)

    net, close = normed(), LambdaCallback(on_train_start=lambda _, model: setattr(model, "is_closed", True))
    outcome = fit(Opaque(optimizers=lambda _: sgd(net), net=net), batches(spoil=3), GradGuard("skip"), [close])
    assert outcome.error is None and all(parameter.isfinite().all() for parameter in net.parameters())
    assert [finding.weights for finding in outcome.alarms if finding.severity == "error"] == ["the update is skipped"]
