"""`inplace_conflict` and `graph_freed`: autograd's errors about saved tensors, and the replays that explain them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.graph import attached_batch, conflict_findings, freed_findings
from lightning_gradguard.checks.roles import Check, Explainer, Findings
from lightning_gradguard.finding import Finding, Span
from lightning_gradguard.replay.stage import Stage
from lightning_gradguard.replay.step import Step
from lightning_gradguard.source import syntax
from lightning_gradguard.trace.graph import FREED_MESSAGE, Passes, saved_tensor_error
from lightning_gradguard.trace.writes import CONFLICT_MESSAGE, Complaint, Writes

_DID_NOT_RECUR = "it did not recur in a replay of this step and the one before it"
_COMPILED = "it did not recur when the step ran uncompiled; a compiled graph saves other tensors than eager code does"


class SavedTensorCheck(Check, Explainer):
    """Explains errors about saved tensors. With `audit`, it replays inspected steps for writes that torch misses."""

    name = "the check of saved tensors"

    def __init__(self, context: Context) -> None:
        self._policy, self._context = context.policy, context
        self._audits = context.policy.wants("inplace_conflict") and context.policy.options("inplace_conflict").audit
        self._audited: Step | None = None

    def begin_step(self, step: Step) -> None:
        self._audited = step if self._audits else None

    def end_batch(self) -> Findings:
        context, step, self._audited = self._context, self._audited, None
        if step is None or context.replayer.why_not(step) is not None:
            return None
        return context.replayer.search("inplace_conflict", _audit, context, step) or None

    def explain(self, error: Exception, step: Step | None) -> Finding | None:
        context, message = self._context, str(error)
        if step is None or not (CONFLICT_MESSAGE in message or FREED_MESSAGE in message):
            return None
        why, kind = context.replayer.why_not(step), "inplace_conflict" if CONFLICT_MESSAGE in message else "graph_freed"
        if why is None and self._policy.wants(kind):
            search = partial(_conflict, error=error) if CONFLICT_MESSAGE in message else _freed
            if isinstance(result := context.replayer.search(kind, search, context, step), Finding):
                return result
            why = result.reason
        why = why or _DID_NOT_RECUR
        if CONFLICT_MESSAGE in message:
            return conflict_findings.unlocated(Complaint.of(message), why)
        return freed_findings.unlocated(why)


@dataclass
class _Recurrence:
    """A replay in which the error occurred again."""

    stage: Stage
    passes: Passes
    writes: Writes
    message: str
    earlier_passes: int  # how many of them belong to the batch before
    earlier_ops: int


@dataclass(frozen=True)
class _Carried:
    """A tensor attribute that brought a freed or overwritten graph into the step."""

    name: str
    assignments: list[Span]
    used: tuple[Span, ...]


def _replay(
    context: Context, step: Step, message: str, explain: Callable[[_Recurrence, list[_Carried]], Finding | None]
) -> tuple[Finding | None, list[_Carried]]:
    """Replay the step alone, then after the one before it, since a replay never enters a graph older than itself."""
    carried: list[_Carried] = []
    earlier = context.step_buffer.before(step)
    for lead_in in (None, earlier if context.replayer.why_not(earlier) is None else step):
        with context.replayer.open(lead_in or step) as stage, contextlib.closing(Passes()) as passes:
            writes = Writes(stage.tracer, stage.places)
            stage.observe(passes, writes)
            if lead_in is not None:
                stage.run(hooks=True)
                passes.close()
                stage.run_hooks_between_batches()
            before = len(passes.passes), len(stage.tracer.ops)
            error = stage.run(hooks=True, step=None if lead_in is None else step)
            if lead_in is None:
                carried = list(_spoiled_attributes(context, stage, message))
            recurred = error is not None and message in str(error) and passes.node is not None
            if recurred and (finding := explain(_Recurrence(stage, passes, writes, str(error), *before), carried)):
                return finding, carried
    return None, carried


def _spoiled_attributes(context: Context, stage: Stage, message: str) -> Iterator[_Carried]:
    modules = dict(context.module_index.modules)
    for tensor, _, stack in stage.detacher.carried:
        if id(tensor) in stage.attributes.tensors and saved_tensor_error(tensor, message) is not None:
            name = stage.attributes.tensors[id(tensor)][0]
            path, _, attribute = name.partition("[")[0].rpartition(".")
            assignments = syntax.assignments_to(type(modules[path]), attribute) if path in modules else []
            own = [span for span in assignments if context.module_index.ownership.owns_file(span.file or "")]
            yield _Carried(name, own, context.locator.related(stack, f"`{name}` is used here", "used"))


def _why_not(context: Context) -> str:
    return _COMPILED if context.host.compiled else _DID_NOT_RECUR


def _conflict(context: Context, step: Step, error: Exception) -> Finding:
    complaint = Complaint.of(str(error))

    def explain(again: _Recurrence, _: list[_Carried]) -> Finding | None:
        found = again.writes.conflict_at(again.passes.node, Complaint.of(again.message))
        if found is None:
            return None
        earlier = found.saver.index < again.earlier_ops
        return conflict_findings.finding_for(found, complaint, context.locator, earlier_batch=earlier)

    finding, carried = _replay(context, step, CONFLICT_MESSAGE, explain)
    if finding is None and carried:
        return conflict_findings.in_carried_graph(complaint, carried[0].name, carried[0].used)
    return finding or conflict_findings.unlocated(complaint, _why_not(context))


def _freed(context: Context, step: Step) -> Finding:
    def explain(again: _Recurrence, carried: list[_Carried]) -> Finding | None:
        found, failing = again.passes.freed_by(), again.passes.unfinished
        if found is None or failing is None:
            return None
        earlier, shared = found
        maker = again.stage.tracer.maker_of(shared)
        if again.passes.passes.index(earlier) >= again.earlier_passes:
            return freed_findings.within_step(earlier, failing, shared, maker, context.locator)
        return freed_findings.across_batches(
            carried[0].name if len(carried) == 1 else None, earlier, maker, context.locator
        )

    finding, carried = _replay(context, step, FREED_MESSAGE, explain)
    finding = finding or attached_batch.finding_for(context, step)
    if finding is None and carried:
        return freed_findings.made_outside(carried[0].name, carried[0].assignments, carried[0].used)
    return finding or freed_findings.unlocated(_why_not(context))


def _audit(context: Context, step: Step) -> list[Finding]:
    """Replay a step, and return findings on the writes to saved tensors that torch cannot see."""
    with context.replayer.open(step) as stage:
        writes = Writes(stage.tracer, stage.places, audit=True)
        stage.observe(writes)
        stage.run(hooks=True)
    first_of_each = {found.write.stack.frames: found for found in reversed(writes.silent)}
    return [
        conflict_findings.finding_for(found, None, context.locator, earlier_batch=False)
        for found in first_of_each.values()
    ]
