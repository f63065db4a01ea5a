"""Exceptions: explaining them, and letting the other ranks know."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable

import torch

from lightning_gradguard.checks.graph import conflict_findings as inplace_conflict
from lightning_gradguard.checks.graph import cut_findings, cut_search
from lightning_gradguard.checks.graph import freed_findings as graph_freed
from lightning_gradguard.checks.graph import saved_tensors as graph_search
from lightning_gradguard.checks.nonfinite import value_search
from lightning_gradguard.checks.nonfinite.state import StateWatch
from lightning_gradguard.checks.scaler import misuse as scaling
from lightning_gradguard.checks.scaler.misuse import GradScalerCheck
from lightning_gradguard.engine.remedy import Remedy
from lightning_gradguard.engine.run import Run
from lightning_gradguard.finding import Finding, GradGuardError
from lightning_gradguard.replay.sandbox import is_out_of_memory
from lightning_gradguard.replay.snapshot import Step
from lightning_gradguard.support import devices
from lightning_gradguard.trace.graph import FREED_MESSAGE
from lightning_gradguard.trace.writes import CONFLICT_MESSAGE, Complaint

_CUT_MESSAGE = "does not require grad and does not have a grad_fn"
# After these, a replay would fail in the same way or worse, and no NaN is behind them.
_NOT_NUMERIC = (
    StopIteration,
    OSError,
    ImportError,
    NameError,
    AttributeError,
    TypeError,
    KeyError,
    NotImplementedError,
)
_COMMUNICATION = ("gloo", "nccl", "connection", "cuda error")
_INTACT = "weights are intact: the step failed before its update"


class Failures:
    def __init__(self, run: Run, state: StateWatch, scaling: GradScalerCheck) -> None:
        self._run, self._state, self._scaling = run, state, scaling
        self._seen: BaseException | None = None

    def on_error(self, error: Exception, *, explain: bool = True) -> None:
        """Add the diagnosis to the user's own exception, as a note."""
        if error is self._seen or isinstance(error, GradGuardError | StopIteration):
            return
        run, self._seen = self._run, error
        run.peers.begin_failure()
        explain = explain and not devices.has_failed(run.host.device)
        own = run.attempt("the explanation of errors", self._explain, error) if explain else None
        if own is not None and run.policy.ignores(own):
            own = None
        finding = run.peers.end_failure(own and run.in_context(own))
        if finding is not None:
            # A launcher may kill this process before it prints its traceback, and the note with it.
            # And tools that prettify tracebacks often drop notes.
            at_risk = run.peers.world_size > 1 or sys.excepthook is not sys.__excepthook__
            shows = at_risk and finding.rank == run.peers.rank
            run.reporter.publish(finding, show=shows, again=True)
            run.reporter.annotate(error, finding)
        run.peers.release(abort=own is not None)

    def _explain(self, error: Exception) -> Finding | None:
        run, message, step = self._run, str(error), self._run.window.latest
        why = run.why_no_replay(step)
        finding: Finding | None
        if CONFLICT_MESSAGE in message:
            finding = self._search("inplace_conflict", why, lambda step: graph_search.conflict(run, step, error))
            finding = finding or inplace_conflict.unlocated(Complaint.of(message), self._excuse(why))
        elif FREED_MESSAGE in message:
            finding = self._search("graph_freed", why, lambda step: graph_search.freed(run, step))
            finding = finding or graph_freed.unlocated(self._excuse(why))
        elif _CUT_MESSAGE in message:
            finding = self._search("graph_cut", why, self._loud_cut) or _unlocated_cut(self._excuse(why))
        elif any(text in message for text in scaling.MESSAGES):
            wanted = run.policy.wants("scaler_misuse", "optimizer_without_gradients")
            finding = run.diagnose("scaler_misuse", self._scaling.explain_error, error, step) if wanted else None
        else:
            return self._numeric(error, why)
        return None if finding is None else run.stamp(finding)

    def _search(self, kind: str, why_not: str | None, search: Callable[[Step], Finding | None]) -> Finding | None:
        step = self._run.window.latest
        if step is None or why_not is not None or not self._run.policy.wants(kind):
            return None
        return self._run.diagnose(kind, search, step)

    def _excuse(self, why: str | None) -> str:
        return why or self._run.replay_failure or "it did not recur in a replay"

    def _numeric(self, error: Exception, why: str | None) -> Finding | None:
        run = self._run
        lost = isinstance(error, torch.distributed.DistError) if torch.distributed.is_available() else False
        lost |= isinstance(error, RuntimeError) and any(word in str(error).lower() for word in _COMMUNICATION)
        if lost or isinstance(error, _NOT_NUMERIC) or is_out_of_memory(error):
            return None
        finding = self._search("nonfinite_forward", why, lambda step: value_search.behind_exception(run, step, error))
        if finding is None:
            return None
        if poisons := self._state.new_poison():
            finding = self._state.explain_weights(poisons)
            self._state.condemn(poisons)
            return finding
        if run.policy.options(finding.kind).action != "warn":
            Remedy.put_buffers_back(run.window.steps)
        return dataclasses.replace(finding, weights=_INTACT)

    def _loud_cut(self, step: Step) -> Finding | None:
        run = self._run
        trainable = [p for p, was in step.trainable if was] or [
            p for p in run.module_index.parameters.values() if p.requires_grad
        ]
        if not trainable:
            help = (
                "unfreeze what should train with `requires_grad_(True)`; an adapter loaded for inference comes frozen"
            )
            return cut_findings.without_cut("every parameter has `requires_grad=False`", help)
        if not step.grad_enabled:
            help = "look for `torch.set_grad_enabled(False)` in a hook or at import time, and use it as a `with` block"
            return cut_findings.without_cut("gradients were already turned off when the step began", help)
        found, cuts = cut_search.search(run, step, trainable, None, lambda graph_cut: False)
        if found:
            return cut_findings.as_raised(found[0].finding(run))
        if cuts.losses and (constant := cuts.losses[-1].constant) is not None:
            help = (
                "for a batch with nothing to learn from, return None, or a zero that is attached, as `0 * output.sum()`"
            )
            origin = run.locator.span(constant, "the loss starts here as a constant, and nothing attached is added")
            return cut_findings.without_cut("no parameter's value reaches the loss", help, origin)
        if cuts.losses and not cuts.losses[-1].leaves:
            help = "check that the modules that feed this loss are not frozen, or toggled off"
            return cut_findings.without_cut("no trainable parameter was seen to feed the loss", help, known=False)
        return None


def _unlocated_cut(why: str) -> Finding:
    help = "look between the model and the loss for `argmax`, `.item()`, `.detach()`, NumPy or `torch.tensor(...)`"
    return cut_findings.without_cut(why, help, known=False)
