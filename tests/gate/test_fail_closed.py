"""Whichever part of the guard fails, a NaN update is not applied, and no finding says more than was checked."""

import contextlib
import gc
import json
import os
import pkgutil
import sys
import zlib
from functools import partial
from pathlib import Path
from types import FunctionType

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

import lightning_gradguard
from lightning_gradguard import AutogradGuard, GradGuard, GradGuardError, LoopGuard, NonFiniteGuard, ScalerGuard
from lightning_gradguard.finding import Finding
from lightning_gradguard.gate.decide import Situation, decide
from lightning_gradguard.kinds import KINDS
from tests.harness import Model, batches, fit, fp16, mse, normed, reports

PACKAGE = Path(lightning_gradguard.__file__).parent
CONTROL_PATH = ("session", "gate", "frontends")  # all of their functions are broken in each program
ONE_IN = 12  # of the others, each of which is broken in one program at most
FIRED = []
NOT_NEEDED_FOR_A_SKIP = [
    "checks.inspection:Inspector._inspect",
    "checks.nonfinite.value_search:triage",
    "checks.nonfinite.values:nonfinite_fields",
    "finding.text:render",
    "monitor.history:History.as_evidence",
    "monitor.module_index:ModuleIndex.refresh",
    "monitor.weights:Weights.scan",
    "replay.recorder:Recorder.end",
    "replay.recorder:Recorder.keep_arguments",
    "replay.recorder:Recorder.keep_state",
    "replay.replayer:Replayer.why_not",
    "replay.sandbox:Sandbox._rewind",
    "replay.step_buffer:StepBuffer.begin",
    "replay.step_buffer:StepBuffer.restore_buffers",
    "replay.step_buffer:StepBuffer.take_for",
    "replay.undo:UndoLog.before_op",
    "report.files:save",
    "session:make_parts",
    "trace.provenance:Provenance.after_op",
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


def looped(net, action="skip"):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    with LoopGuard(action) as guard:
        for x, y in batches(5, spoil=3):
            guard.begin_step(x, y)
            optimizer.zero_grad()
            (net(x) - y).square().mean().backward()
            optimizer.step()
    return guard


PROGRAMS = {
    "automatic": lambda net: fit(Model(net=net), batches(5, spoil=3)),
    "manual": lambda net: fit(Model(manual, manual=True, net=net), batches(5, spoil=3), GradGuard("skip")),
    "plain loop": looped,
}


def in_a_child(action):
    """Return what an action returns in a forked process, since a broken guard may not clean up after itself."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            with os.fdopen(writer, "w") as pipe:
                json.dump(action(), pipe)
        finally:
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        answer = pipe.read()
    os.waitpid(child, 0)
    return json.loads(answer or "null")


def functions_called_by(program):
    """The package's functions and methods that a program calls, by name."""

    def record():
        codes = set()
        sys.setprofile(lambda frame, event, _: event == "call" and codes.add(id(frame.f_code)))
        program(normed())
        sys.setprofile(None)
        return list(codes)

    codes = set(in_a_child(record))
    functions = [each for each in gc.get_objects() if type(each) is FunctionType and id(each.__code__) in codes]
    own = [each for each in functions if Path(each.__code__.co_filename).is_relative_to(PACKAGE)]
    return {f"{f.__module__}:{f.__qualname__}": f for f in own if "<" not in f.__code__.co_qualname}


def always_fails(*args, **kwargs):
    __import__("sys").modules["tests.gate.test_fail_closed"].FIRED.append(True)
    raise ZeroDivisionError("injected")


def run_with_broken(function, program):
    """Return whether the failure fired, and whether the weights are finite."""
    net = normed()
    function.__code__ = always_fails.__code__.replace(co_freevars=function.__code__.co_freevars)
    with contextlib.suppress(Exception):
        program(net)
    return bool(FIRED), all(parameter.isfinite().all() for parameter in net.parameters())


@pytest.mark.cpu(reason="it forks, which a process that has run backward on a GPU cannot")
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", PROGRAMS)
def test_weights_stay_finite_whichever_function_fails(name):
    PROGRAMS[name](normed())  # so that what is called only once in a process is not on the list
    functions, turn = functions_called_by(PROGRAMS[name]), list(PROGRAMS).index(name)
    chosen = [
        path
        for path in functions
        if path.partition(":")[0].split(".")[1] in CONTROL_PATH or zlib.crc32(path.encode()) % ONE_IN == turn
    ]
    outcomes = {path: in_a_child(partial(run_with_broken, functions[path], PROGRAMS[name])) for path in chosen}
    assert len(outcomes) > 100
    assert {path: outcome for path, outcome in outcomes.items() if outcome != [True, True]} == {}


@pytest.mark.parametrize("part", NOT_NEEDED_FOR_A_SKIP)
def test_failure_to_index_record_or_explain_does_not_end_a_skipping_run(part, monkeypatch):
    calls = break_part(monkeypatch, part)
    outcome = fit(Model(), batches(spoil=3), GradGuard("skip"))
    assert outcome.error is None and outcome.trainer.global_step == 6 and outcome.model.net.weight.isfinite().all()
    assert any(finding.kind.startswith("nonfinite") for finding in outcome.alarms)
    guard = looped(net := nn.Linear(4, 1))
    assert any(finding.kind.startswith("nonfinite") for finding in guard.findings)
    assert calls and net.weight.isfinite().all()


@pytest.mark.parametrize("action", ["raise", "skip", "stop"])
def test_guard_that_cannot_start_still_stops_a_nonfinite_update(action, monkeypatch):
    calls = break_part(monkeypatch, "session:Session.__init__")
    outcome = fit(Model(), batches(spoil=3), GradGuard(action))
    assert isinstance(outcome.error, GradGuardError) and outcome.model.index == 3
    with pytest.raises(GradGuardError):
        looped(net := nn.Linear(4, 1), action)
    assert calls and net.weight.isfinite().all() and outcome.model.net.weight.isfinite().all()


def test_routine_overflow_is_no_fault_when_the_fused_read_fails(monkeypatch):
    break_part(monkeypatch, "gate.update:launch_stats")
    outcome = fit(Model(), batches(12), **fp16(init_scale=2.0**20))
    assert outcome.error is None and [finding.kind for finding in outcome.alarms] == ["internal_error"]


@pytest.mark.parametrize("part", ["replay.recorder:Recorder.keep_arguments", "gate.update:launch_stats"])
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
    break_part(monkeypatch, "monitor.weights:Weights.scan")
    assert fit(Model(), batches(spoil=3)).error.finding.weights == "stopped before the update"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("action", ["raise", "skip"])
def test_no_explanation_lets_a_harmful_update_through(kind, action):
    options = GradGuard(action)._options
    for severity in ("info", "warning", "error"):
        finding = Finding(kind, severity, "", "", "observed")
        verdicts = {
            (can_skip, over): decide(finding, options, Situation(True, can_skip, over)).action
            for can_skip in (False, True)
            for over in (None, "too many")
        }
        may_skip = action == "skip" and KINDS[kind].cured_by_skip == "yes"
        assert verdicts == dict.fromkeys(verdicts, "stop") | {(True, None): "skip" if may_skip else "stop"}


def test_one_guards_warning_does_not_switch_off_anothers_veto():
    outcome = fit(Model(), batches(spoil=0), NonFiniteGuard(), [ScalerGuard("warn")], **fp16(init_scale=0.0))
    assert isinstance(outcome.error, GradGuardError) and outcome.model.net.weight.isfinite().all()


def test_deferred_run_survives_steps_that_cannot_be_kept(monkeypatch):
    calls = break_part(monkeypatch, "replay.step_buffer:StepBuffer.begin", lambda: getattr(model, "index", 0) > 8)
    outcome = fit(model := Model(), batches(16), GradGuard(sync="deferred"))
    assert calls and outcome.error is None and [finding.kind for finding in outcome.alarms] == ["internal_error"]
