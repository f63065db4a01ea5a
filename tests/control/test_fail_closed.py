"""Whichever part of the guard fails, a NaN update is not applied, and no finding says more than was checked."""

import contextlib
import inspect
import pkgutil
from pathlib import Path

import numpy as np
import pytest
from lightning.pytorch.callbacks import LambdaCallback

from lightning_gradguard import AutogradGuard, GradGuard, GradGuardError, checks
from lightning_gradguard.checks.roles import Check
from lightning_gradguard.finding import POISONED, Finding
from lightning_gradguard.gate.decide import Situation, decide
from lightning_gradguard.kinds import KINDS
from tests.harness import Model, batches, fit, fp16, mse, normed, reports

PARTS = [
    "core.control:assess",
    "core.control:decide",
    "core.dispatch:Checks.measure",
    "core.control:UpdateControl._record",
    "core.control:UpdateControl._respond",
    "core.control:UpdateControl._described",
    "core.dispatch:Checks.judge",
    "core.explanations:Explanations.of",
    "core.reporter:Reporter.in_context",
    "core.reporter:Reporter.conclude",
    "core.skips:Skips.refusal",
    "core.skips:Skips.note_skip",
    "core.update:launch_stats",
    "core.update:Update.read_again",
    "core.update:Update.clear_gradients",
    "core.inspection:Inspector._inspect",
    "engine:as_scalar",
    "monitor.history:History.as_evidence",
    "monitor.state:StateScanner.scan",
    "replay.recorder:Recorder.keep_arguments",
    "replay.recorder:Recorder.keep_state",
    "replay.recorder:Recorder.end",
    "replay.replayer:Replayer.why_not",
    "replay.sandbox:Sandbox._rewind",
    "replay.step_buffer:StepBuffer.begin",
    "replay.step_buffer:StepBuffer.feeding",
    "replay.step_buffer:StepBuffer.restore_buffers",
    "replay.undo:UndoLog.before_op",
    "trace.provenance:Provenance.after_op",
    "checks.nonfinite.values:nonfinite_fields",
    "checks.nonfinite.value_search:triage",
    "report.files:save",
    "report.text:render",
    "report.publisher:Publisher.error_for",
]
EVENTS = [
    f"{cls.__module__.removeprefix('lightning_gradguard.')}:{cls.__name__}.{name}"
    for cls in vars(checks).values()
    if inspect.isclass(cls) and cls is not Check and issubclass(cls, Check)
    for name, member in vars(cls).items()
    if name in vars(Check) and inspect.isfunction(member) and name != "__init__"
]


def break_part(monkeypatch, path, when=lambda: True):
    module, _, name = path.partition(":")
    owner, _, attribute = name.rpartition(".")
    home = pkgutil.resolve_name(f"lightning_gradguard.{module}:{owner}".rstrip(":"))
    original, calls = getattr(home, attribute), []

    def broken(*args, **kwargs):
        if when():
            calls.append(path)
            raise ZeroDivisionError("injected")
        return original(*args, **kwargs)

    monkeypatch.setattr(home, attribute, broken)
    return calls


def manual(model, batch):
    model.zero_grad()
    model.manual_backward(mse(model, batch))
    model.optimizers(use_pl_optimizer=False).step()


@pytest.mark.parametrize("part", PARTS + EVENTS)
def test_weights_stay_finite_whichever_part_fails(part, monkeypatch):
    calls = break_part(monkeypatch, part)
    for action, model in (("raise", Model()), ("skip", Model()), ("skip", Model(manual, manual=True))):
        outcome = fit(model, batches(5, spoil=3), GradGuard(action))
        assert all(parameter.isfinite().all() for parameter in model.parameters()), outcome.describe()
        assert isinstance(outcome.error, GradGuardError) or (action == "skip" and outcome.error is None)
        assert model.index == (4 if outcome.error is None else 3)
        assert sum(finding.kind == "internal_error" for finding in outcome.alarms) <= 2
    assert calls or part in EVENTS


@pytest.mark.parametrize("part", [part for part in PARTS if part.startswith(("replay", "trace", "checks", "report"))])
def test_failure_to_explain_does_not_end_a_skipping_run(part, monkeypatch):
    break_part(monkeypatch, part)
    outcome = fit(Model(), batches(spoil=3), GradGuard("skip"))
    assert outcome.error is None and outcome.trainer.global_step == 6
    assert any(finding.kind.startswith("nonfinite") for finding in outcome.alarms)


def test_routine_overflow_is_no_fault_when_the_fused_read_fails(monkeypatch):
    break_part(monkeypatch, "core.update:launch_stats")
    outcome = fit(Model(), batches(12), **fp16(init_scale=2.0**20))
    assert outcome.error is None and [finding.kind for finding in outcome.alarms] == ["internal_error"]


@pytest.mark.parametrize("part", ["replay.recorder:Recorder.keep_arguments", "core.update:launch_stats"])
def test_part_that_fails_on_one_step_is_back_for_the_next(part, monkeypatch):
    model = Model(index=-1)
    break_part(monkeypatch, part, lambda: model.index == 1)
    alarms = fit(model, batches(spoil=4)).alarms
    assert [(f.kind, f.samples) for f in alarms] == [("internal_error", ()), ("nonfinite_input", (2,))]


@pytest.mark.parametrize("dtype", [">f4", np.longdouble, np.complex64, object, "U3", "datetime64[s]"])
def test_any_numpy_field_leaves_the_diagnosis_whole(dtype):
    data = [{"pair": pair, "extra": np.ones(8, int).astype(dtype)} for pair in batches(spoil=3)]
    assert fit(Model(lambda m, b: mse(m, b["pair"])), data).only("nonfinite_input").samples == (2,)


def test_program_that_catches_the_error_is_told_a_few_times_and_stays_protected():
    def step(model, batch):
        with contextlib.suppress(RuntimeError):
            manual(model, batch)

    outcome = fit(Model(step, manual=True), batches(80, spoil=range(1, 80, 2)))
    assert len(outcome.alarms) == len(reports()) == 3 and outcome.model.net.weight.isfinite().all()


def test_ignored_internal_error_is_neither_listed_nor_printed(capsys):
    Path("taken").touch()
    guard = GradGuard("skip", report_dir="taken/reports", ignore=["internal_error"])
    fit(Model(), batches(spoil=3), guard).only("nonfinite_input")
    assert "internal_error" not in capsys.readouterr().err


@pytest.mark.parametrize(("guard", "vouched"), [(AutogradGuard, False), (GradGuard, True)])
def test_checkpoint_is_called_clean_only_if_it_was_scanned(guard, vouched):
    def step(model, batch):
        return mse(model, batch) if model.index < 4 else mse(model, batch).detach()  # origin

    save = LambdaCallback(on_train_batch_end=lambda trainer, *_: trainer.save_checkpoint("saved.ckpt"))
    assert ("checkpoint" in fit(Model(step), None, guard(), [save]).located("graph_cut").evidence) == vouched
    resumed = fit(Model(lambda m, b: mse(m, b).detach()), None, guard(), ckpt_path="saved.ckpt", max_epochs=2)
    assert ("checkpoint" in resumed.alarms[0].evidence) == vouched


def test_weights_are_called_intact_only_if_they_were_scanned(monkeypatch):
    assert "intact" in fit(Model(net=normed()), batches(spoil=3)).error.finding.weights
    break_part(monkeypatch, "monitor.state:StateScanner.scan")
    assert fit(Model(), batches(spoil=3)).error.finding.weights == "stopped before the update"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("action", ["raise", "skip"])
def test_no_explanation_lets_a_harmful_update_through(kind, action):
    options = GradGuard(action)._options
    for severity in ("info", "warning", "error"):
        for weights in ("", POISONED):
            finding = Finding(kind, severity, "", "", "observed", weights=weights)
            verdicts = {
                (can_skip, over): decide(finding, options, Situation(True, can_skip, over)).action
                for can_skip in (False, True)
                for over in (None, "too many")
            }
            may_skip = action == "skip" and not weights and KINDS[kind].cured_by_skip == "yes"
            assert verdicts == dict.fromkeys(verdicts, "stop") | {(True, None): "skip" if may_skip else "stop"}
