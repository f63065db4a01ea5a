"""Replays that explain autograd's errors about saved tensors: overwritten, or freed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from lightning_gradguard.checks.graph import conflict_findings as inplace_conflict
from lightning_gradguard.checks.graph import freed_findings as graph_freed
from lightning_gradguard.engine.run import Run
from lightning_gradguard.finding import Finding, Span
from lightning_gradguard.replay.sandbox import Stage
from lightning_gradguard.replay.snapshot import Step
from lightning_gradguard.trace import syntax
from lightning_gradguard.trace.graph import FREED_MESSAGE, Passes, saved_tensor_error
from lightning_gradguard.trace.writes import CONFLICT_MESSAGE, Complaint, Writes

_DID_NOT_RECUR = "it did not recur in a replay of this step and the one before it"
_COMPILED = "it did not recur when the step ran uncompiled; a compiled graph saves other tensors than eager code does"


@dataclass
class _Recurrence:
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
    run: Run, step: Step, message: str, explain: Callable[[_Recurrence, list[_Carried]], Finding | None]
) -> tuple[Finding | None, list[_Carried]]:
    """Replay the step alone, then after the one before it, since a replay never enters a graph older than itself."""
    carried: list[_Carried] = []
    for lead_in in (None, run.window.before(step) or step):
        with run.sandbox.open(lead_in or step) as stage, contextlib.closing(Passes()) as passes:
            writes = Writes(stage.tracer, stage.places)
            stage.observe(passes, writes)
            if lead_in is not None:
                stage.run(hooks=True)
                passes.close()
                stage.run_hooks_between_batches()
            before = len(passes.passes), len(stage.tracer.ops)
            error = stage.run(hooks=True, step=None if lead_in is None else step)
            if lead_in is None:
                carried = list(_spoiled_attributes(run, stage, message))
            recurred = error is not None and message in str(error) and passes.node is not None
            if recurred and (finding := explain(_Recurrence(stage, passes, writes, str(error), *before), carried)):
                return finding, carried
    return None, carried


def _spoiled_attributes(run: Run, stage: Stage, message: str) -> Iterator[_Carried]:
    modules = dict(run.module_index.modules)
    for tensor, _, stack in stage.detacher.carried:
        if id(tensor) in stage.attributes.tensors and saved_tensor_error(tensor, message) is not None:
            name = stage.attributes.tensors[id(tensor)][0]
            path, _, attribute = name.partition("[")[0].rpartition(".")
            assignments = syntax.assignments_to(type(modules[path]), attribute) if path in modules else []
            own = [span for span in assignments if run.module_index.ownership.owns_file(span.file or "")]
            yield _Carried(name, own, run.locator.related(stack, f"`{name}` is used here", "used"))


def _why_not(run: Run) -> str:
    return _COMPILED if run.host.compiled else _DID_NOT_RECUR


def conflict(run: Run, step: Step, error: Exception) -> Finding:
    complaint = Complaint.of(str(error))

    def explain(again: _Recurrence, _: list[_Carried]) -> Finding | None:
        found = again.writes.conflict_at(again.passes.node, Complaint.of(again.message))
        if found is None:
            return None
        earlier = found.saver.index < again.earlier_ops
        return inplace_conflict.finding_for(found, complaint, run.locator, earlier_batch=earlier)

    finding, carried = _replay(run, step, CONFLICT_MESSAGE, explain)
    if finding is None and carried:
        return inplace_conflict.in_carried_graph(complaint, carried[0].name, carried[0].used)
    return finding or inplace_conflict.unlocated(complaint, _why_not(run))


def freed(run: Run, step: Step) -> Finding:
    def explain(again: _Recurrence, carried: list[_Carried]) -> Finding | None:
        found, failing = again.passes.freed_by(), again.passes.unfinished
        if found is None or failing is None:
            return None
        earlier, shared = found
        maker = again.stage.tracer.maker_of(shared)
        if again.passes.passes.index(earlier) >= again.earlier_passes:
            return graph_freed.within_step(earlier, failing, shared, maker, run.locator)
        return graph_freed.across_batches(carried[0].name if len(carried) == 1 else None, earlier, maker, run.locator)

    finding, carried = _replay(run, step, FREED_MESSAGE, explain)
    if finding is None and carried:
        return graph_freed.made_outside(carried[0].name, carried[0].assignments, carried[0].used)
    return finding or graph_freed.unlocated(_why_not(run))


def audit(run: Run, step: Step) -> list[Finding]:
    """The conflicts that torch cannot see."""
    with run.sandbox.open(step) as stage:
        writes = Writes(stage.tracer, stage.places, audit=True)
        stage.observe(writes)
        stage.run(hooks=True)
    first_of_each = {found.write.stack.frames: found for found in reversed(writes.silent)}
    return [
        inplace_conflict.finding_for(found, None, run.locator, earlier_batch=False) for found in first_of_each.values()
    ]
