"""The guard is never the outage, and leaves no trace."""

import copy
import os
import pickle
import signal
import time
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.tuner import Tuner
from torchmetrics import MeanMetric

from lightning_gradguard import GradGuard, GradGuardError
from lightning_gradguard.checks.graph import missing_grads
from tests.harness import QUIET, Model, batches, fit, fp16, is_finite, loader, mse, normed, scheduled, state_of

CALLS = 0


def in_replay(act):
    """A step that does something else when it is run for the second time on one batch."""

    def step(model, batch):
        mark = Path(f"ran{model.index}")
        if mark.exists():
            act()
        mark.touch()
        return mse(model, batch)

    return Model(step, net=normed())


def kinds(outcome):
    return [finding.kind for finding in outcome.alarms]


def test_check_that_throws_is_reported_once_and_the_others_go_on(monkeypatch):
    monkeypatch.setattr(missing_grads.MissingGradCheck, "review", lambda *_: 1 / 0)
    outcome = fit(Model(), batches(spoil=4))
    assert kinds(outcome) == ["internal_error", "nonfinite_input"]
    assert "ZeroDivisionError" in outcome.alarms[0].summary and outcome.trainer.global_step == 4


def spin():
    while True:
        try:
            time.sleep(1000)
        except Exception:
            continue


@pytest.mark.parametrize(
    ("act", "reason"), [(spin, "time limit"), (lambda: torch.empty(2**60, dtype=torch.int8), "memory")]
)
def test_replay_that_cannot_finish_costs_only_the_line(act, reason):
    outcome = fit(in_replay(act), batches(spoil=3), GradGuard("skip", time_limit=0.5))
    assert kinds(outcome) == ["internal_error", "nonfinite_forward"] and reason in outcome.alarms[1].notes[0]
    assert outcome.error is None and outcome.trainer.global_step == 6 and is_finite(outcome.model)


def test_unwritable_report_dir(capsys):
    Path("taken").write_text("a file, where a folder is wanted")
    outcome = fit(Model(), batches(spoil=3), GradGuard(report_dir="taken/reports"))
    assert kinds(outcome) == ["nonfinite_input", "internal_error"] and isinstance(outcome.error, GradGuardError)
    assert "error[nonfinite_input]" in capsys.readouterr().err


def patched(trainer, model):
    """The methods that an instance shadows, and the hooks on its optimizers. A scheduler's own wrapper is no patch."""
    owners = [trainer, trainer.strategy, trainer.precision_plugin, model, *trainer.optimizers, *trainer.callbacks]
    owners += filter(None, [getattr(trainer.precision_plugin, "scaler", None)])
    shadows = [
        value for owner in owners for name, value in vars(owner).items() if callable(getattr(type(owner), name, 0))
    ]
    hooks = [h for o in trainer.optimizers for h in (*o._optimizer_step_pre_hooks, *o._optimizer_step_post_hooks)]
    return hooks + [
        value for value in shadows if "lr_scheduler" not in getattr(getattr(value, "__code__", 0), "co_filename", "")
    ]


def test_ctrl_c_during_a_diagnosis_ends_the_run_and_restores_the_model():
    model = in_replay(lambda: os.kill(os.getpid(), signal.SIGINT))
    trainer = L.Trainer(accelerator="cpu", max_epochs=1, callbacks=[GradGuard()], **QUIET)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(SystemExit):
            trainer.fit(model, loader(batches(spoil=3)))
    finally:
        signal.signal(signal.SIGINT, handler)
    assert trainer.interrupted and not patched(trainer, model) and "log" not in vars(model)
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert torch.autograd._engine_run_backward is torch.autograd.graph._engine_run_backward


@pytest.mark.parametrize("step", [mse, lambda m, b: mse(m, b) / 0, lambda m, b: mse(m, b).detach()])
def test_every_wrapper_comes_off(step):
    outcome = fit(Model(step, scheduled(torch.optim.SGD)), batches(30), **fp16())
    assert not patched(outcome.trainer, outcome.model)
    assert outcome.trainer.optimizers[0].step._wrapped_by_lr_sched


def test_wrappers_of_manual_optimization_come_off_and_were_there():
    during = []

    def step(model, batch):
        during.extend(patched(model.trainer, model))
        model.manual_backward(mse(model, batch))
        model.optimizers().step()

    outcome = fit(Model(step, scheduled(torch.optim.SGD), manual=True), **fp16())
    assert during and not patched(outcome.trainer, outcome.model)


def test_model_and_guard_can_be_copied_mid_run():
    guard, copies = GradGuard(), []

    def duplicate(trainer, model, *_):
        copies.append((copy.deepcopy(model), pickle.loads(pickle.dumps(guard)), pickle.dumps(trainer.optimizers[0])))

    fit(Model(), guard=guard, callbacks=[LambdaCallback(on_train_batch_end=duplicate)]).assert_silent()
    assert len(copies) == 6 and b"gradguard" not in copies[-1][2]


def test_replay_leaves_no_side_effect(capsys):
    def step(model, batch):
        global CALLS
        CALLS += 1
        model.calls += 1
        model.queue.append(torch.rand(1).item())
        model.big.add_(1)
        model.average.update(1.0)
        model.log("count", 1.0, on_epoch=True, on_step=False, reduce_fx="sum", batch_size=1)
        model.shadow.data = model.shadow.data + 1
        print("step")
        return mse(model, batch)

    def run(guard):
        global CALLS
        CALLS = 0
        torch.manual_seed(0)
        model = Model(step, calls=0, queue=[], average=MeanMetric(), shadow=torch.nn.Parameter(torch.zeros(1), False))
        model.register_buffer("big", torch.zeros(2**15))
        outcome = fit(model, batches(8, spoil=5), guard)
        counts = CALLS, model.calls, float(model.average.weight), float(outcome.trainer.callback_metrics["count"])
        return counts, model.queue, state_of(outcome), capsys.readouterr().out

    guard = GradGuard("warn")
    assert run(guard) == run(False) and guard.findings[0].certainty == "reproduced"


def test_learning_rate_finder_may_diverge():
    guard, model = GradGuard(), Model(lr=0.01)
    trainer = L.Trainer(accelerator="cpu", max_epochs=1, callbacks=[guard], **QUIET)
    Tuner(trainer).lr_find(
        model, loader(batches(30)), max_lr=1e30, num_training=30, early_stop_threshold=None, update_attr=False
    )
    assert not guard.findings


def test_same_trainer_fits_again_after_a_stop():
    outcome = fit(Model(), batches(spoil=range(6)) * 4, **fp16())
    assert isinstance(outcome.error, GradGuardError)
    outcome.trainer.precision_plugin.scaler.update(1024.0)
    outcome.trainer.fit_loop.max_epochs = 2
    steps, weights = outcome.trainer.global_step, state_of(outcome)
    outcome.trainer.fit(outcome.model, loader(batches(24)))
    assert is_finite(outcome.model) and outcome.trainer.global_step >= steps + 24 and state_of(outcome) != weights
    assert outcome.trainer.precision_plugin.scaler.get_scale() == 1024
