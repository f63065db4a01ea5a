"""`inplace_conflict` and `graph_freed`: autograd's errors about saved tensors, and the replays that explain them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from lightning_gradguard.checks.graph import attached_batch, conflict_findings, freed_findings
from lightning_gradguard.core.check import Check, Findings
from lightning_gradguard.finding import Finding, Span
from lightning_gradguard.options import Policy
from lightning_gradguard.replay.replayer import Replayer
from lightning_gradguard.replay.stage import Stage
from lightning_gradguard.replay.step import Step
from lightning_gradguard.trace import syntax
from lightning_gradguard.trace.graph import FREED_MESSAGE, Passes, saved_tensor_error
from lightning_gradguard.trace.writes import CONFLICT_MESSAGE, Complaint, Writes

_DID_NOT_RECUR = "it did not recur in a replay of this step and the one before it"
_COMPILED = "it did not recur when the step ran uncompiled; a compiled graph saves other tensors than eager code does"


class SavedTensorCheck(Check):
    """Explains the two errors. With `audit`, it also replays inspected steps for the writes that torch cannot see."""

    name = "the check of saved tensors"
    due = False

    def __init__(self, policy: Policy, replayer: Replayer) -> None:
        self._policy, self._replayer = policy, replayer
        self._audits = policy.wants("inplace_conflict") and policy.options("inplace_conflict").audit
        self._audited: Step | None = None

    def begin_step(self, step: Step) -> None:
        self._audited = step if self._audits else None

    def end_batch(self) -> Findings:
        replayer, step, self._audited = self._replayer, self._audited, None
        if step is None or replayer.why_not(step) is not None:
            return None
        return replayer.search("inplace_conflict", _audit, replayer, step)

    def explain_error(self, error: Exception, in_step: bool) -> Finding | None:
        replayer, step, message = self._replayer, self._replayer.kept.latest, str(error)
        if not in_step or not (CONFLICT_MESSAGE in message or FREED_MESSAGE in message):
            return None
        why, kind = replayer.why_not(step), "inplace_conflict" if CONFLICT_MESSAGE in message else "graph_freed"
        if step is not None and why is None and self._policy.wants(kind):
            search = partial(_conflict, error=error) if CONFLICT_MESSAGE in message else _freed
            if (finding := replayer.search(kind, search, replayer, step)) is not None:
                return finding
        why = why or replayer.failure or _DID_NOT_RECUR
        if CONFLICT_MESSAGE in message:
            return conflict_findings.unlocated(Complaint.of(message), why)
        return freed_findings.unlocated(why)


@dataclass
class _Recurrence:
    """A replay that has met the error again."""

    stage: Stage
    passes: Passes
    writes: Writes
    message: str
    earlier_passes: int  # how many of them belong to the batch before
    earlier_ops: int


@dataclass(frozen=True)
class _Carried:
    """A tensor that brought a spoiled graph into the step."""

    name: str
    assignments: list[Span]
    used: tuple[Span, ...]


def _replay(
    replayer: Replayer, step: Step, message: str, explain: Callable[[_Recurrence, list[_Carried]], Finding | None]
) -> tuple[Finding | None, list[_Carried]]:
    """Replay the step alone, then after the one before it, since a replay never enters a graph older than itself."""
    carried: list[_Carried] = []
    earlier = replayer.kept.before(step)
    for lead_in in (None, earlier if replayer.why_not(earlier) is None else step):
        with replayer.open(lead_in or step) as stage, contextlib.closing(Passes()) as passes:
            writes = Writes(stage.tracer, stage.places)
            stage.observe(passes, writes)
            if lead_in is not None:
                stage.run(hooks=True)
                passes.close()
                stage.run_hooks_between_batches()
            before = len(passes.passes), len(stage.tracer.ops)
            error = stage.run(hooks=True, step=None if lead_in is None else step)
            if lead_in is None:
                carried = list(_spoiled_attributes(replayer, stage, message))
            recurred = error is not None and message in str(error) and passes.node is not None
            if recurred and (finding := explain(_Recurrence(stage, passes, writes, str(error), *before), carried)):
                return finding, carried
    return None, carried


def _spoiled_attributes(replayer: Replayer, stage: Stage, message: str) -> Iterator[_Carried]:
    modules = dict(replayer.module_index.modules)
    for tensor, _, stack in stage.detacher.carried:
        if id(tensor) in stage.attributes.tensors and saved_tensor_error(tensor, message) is not None:
            name = stage.attributes.tensors[id(tensor)][0]
            path, _, attribute = name.partition("[")[0].rpartition(".")
            assignments = syntax.assignments_to(type(modules[path]), attribute) if path in modules else []
            own = [span for span in assignments if replayer.module_index.ownership.owns_file(span.file or "")]
            yield _Carried(name, own, replayer.locator.related(stack, f"`{name}` is used here", "used"))


def _why_not(replayer: Replayer) -> str:
    return _COMPILED if replayer.host.compiled else _DID_NOT_RECUR


def _conflict(replayer: Replayer, step: Step, error: Exception) -> Finding:
    complaint = Complaint.of(str(error))

    def explain(again: _Recurrence, _: list[_Carried]) -> Finding | None:
        found = again.writes.conflict_at(again.passes.node, Complaint.of(again.message))
        if found is None:
            return None
        earlier = found.saver.index < again.earlier_ops
        return conflict_findings.finding_for(found, complaint, replayer.locator, earlier_batch=earlier)

    finding, carried = _replay(replayer, step, CONFLICT_MESSAGE, explain)
    if finding is None and carried:
        return conflict_findings.in_carried_graph(complaint, carried[0].name, carried[0].used)
    return finding or conflict_findings.unlocated(complaint, _why_not(replayer))


def _freed(replayer: Replayer, step: Step) -> Finding:
    def explain(again: _Recurrence, carried: list[_Carried]) -> Finding | None:
        found, failing = again.passes.freed_by(), again.passes.unfinished
        if found is None or failing is None:
            return None
        earlier, shared = found
        maker = again.stage.tracer.maker_of(shared)
        if again.passes.passes.index(earlier) >= again.earlier_passes:
            return freed_findings.within_step(earlier, failing, shared, maker, replayer.locator)
        return freed_findings.across_batches(
            carried[0].name if len(carried) == 1 else None, earlier, maker, replayer.locator
        )

    finding, carried = _replay(replayer, step, FREED_MESSAGE, explain)
    finding = finding or attached_batch.finding_for(replayer, step)
    if finding is None and carried:
        return freed_findings.made_outside(carried[0].name, carried[0].assignments, carried[0].used)
    return finding or freed_findings.unlocated(_why_not(replayer))


def _audit(replayer: Replayer, step: Step) -> list[Finding]:
    """The conflicts that torch cannot see."""
    with replayer.open(step) as stage:
        writes = Writes(stage.tracer, stage.places, audit=True)
        stage.observe(writes)
        stage.run(hooks=True)
    first_of_each = {found.write.stack.frames: found for found in reversed(writes.silent)}
    return [
        conflict_findings.finding_for(found, None, replayer.locator, earlier_batch=False)
        for found in first_of_each.values()
    ]
