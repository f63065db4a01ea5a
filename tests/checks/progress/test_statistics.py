"""What `GradientMonitor` logs, read back from real loggers."""

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from lightning_gradguard import GradGuard, GradientMonitor
from tests.harness import Model, batches, column, fit, fp16, mse, normed, one_each


class Measuring(Model):
    """Keeps the true norms: unscaled, and before clipping."""

    def on_after_backward(self):
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        norm = nn.utils.get_total_norm([parameter.grad for parameter in self.parameters()])
        self.norms = [*self.norms, float(norm) / (scaler.get_scale() if scaler else 1)]


@pytest.mark.parametrize("kind", ["clipped", "scaled", "fused"])
def test_norm_is_unscaled_and_unclipped(kind):
    model = Measuring(optimizers=lambda m: torch.optim.Adam(m.parameters(), fused=kind == "fused"), norms=[])
    options = {"gradient_clip_val": 0.01} if kind == "clipped" else fp16(init_scale=64.0)
    fit(model, guard=GradientMonitor(), logger=CSVLogger("."), log_every_n_steps=3, **options)
    first, second = model.norms[:3], model.norms[3:]
    assert column("gradguard/grad_norm") == pytest.approx([first[-1], second[-1]], rel=1e-5)
    assert column("gradguard/grad_norm_max") == pytest.approx([max(first), max(second)], rel=1e-5)
    assert column("gradguard/grad_norm_mean") == pytest.approx([sum(first) / 3, sum(second) / 3], rel=1e-5)
    assert column("gradguard/loss_scale") == ([] if kind == "clipped" else [64, 64])
    assert column("step") == [2, 5]


@pytest.mark.parametrize("where", ["torch's function", "Lightning's method", "a hook"])
def test_norm_is_from_before_the_users_own_clipping(where):
    class Clipping(Measuring):
        def on_after_backward(self):
            super().on_after_backward()
            if where == "a hook":
                nn.utils.clip_grad_norm_(self.parameters(), 0.01)

    def step(model, batch):
        model.zero_grad()
        model.manual_backward(mse(model, batch))
        if where == "torch's function":
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        else:
            model.clip_gradients(model.optimizers(), 0.01, "norm")
        model.optimizers().step()

    model = Clipping(norms=[]) if where == "a hook" else Clipping(step, manual=True, norms=[])
    fit(model, guard=GradientMonitor(), logger=CSVLogger("."), log_every_n_steps=1)
    assert min(model.norms) > 0.1 and column("gradguard/grad_norm") == pytest.approx(model.norms, rel=1e-4)


def test_guard_logs_by_option_to_tensorboard():
    logger, guard = TensorBoardLogger("."), GradGuard("skip", log_statistics=True, log_depth=2)
    fit(Model(net=normed()), batches(spoil=2), guard, logger=logger, log_every_n_steps=2)
    events = EventAccumulator(logger.log_dir).Reload()

    def logged(name):
        return [event.value for event in events.Scalars(f"gradguard/{name}")]

    assert logged("skipped_steps") == [0, 1, 1] and logged("active") == [1, 1, 1]
    parts = torch.tensor([logged(f"grad_norm/net.{index}") for index in (0, 1, 3)])
    assert parts.norm(dim=0).tolist() == pytest.approx(logged("grad_norm"), rel=1e-5)


def test_each_optimizer_has_its_own_norm():
    def step(model, batch):
        model.zero_grad()
        model.manual_backward(mse(model, batch) + 3 * model.other.bias.sum())
        for optimizer in model.optimizers():
            optimizer.step()

    model = Model(step, one_each("net", "other"), manual=True, other=nn.Linear(1, 1))
    fit(model, guard=GradientMonitor(), logger=CSVLogger("."), log_every_n_steps=3)
    assert column("gradguard/grad_norm_optimizer1") == [3, 3] and len(column("gradguard/grad_norm_optimizer0")) == 2


def test_monitor_only_logs():
    outcome = fit(Model(), batches(spoil=2), GradientMonitor(), logger=CSVLogger("."), log_every_n_steps=1)
    outcome.assert_silent()
    assert len(column("gradguard/grad_norm")) == 2


def test_guard_logs_nothing_by_default():
    fit(Model(lambda m, b: m.log("one", 1.0) or mse(m, b)), logger=CSVLogger("."), log_every_n_steps=1)
    assert column("one") and not column("gradguard/active")
