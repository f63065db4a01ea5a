"""The search for the line that made a weight or a buffer non-finite, and for a buffer's last finite copy."""

from __future__ import annotations

import dataclasses
from types import CodeType
from typing import Literal

from torch import Tensor

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.nonfinite import state_findings
from lightning_gradguard.finding import Finding, with_notes
from lightning_gradguard.monitor.weights import Poison
from lightning_gradguard.replay.replayable import Moment
from lightning_gradguard.replay.stage import Stage
from lightning_gradguard.replay.step import Step
from lightning_gradguard.support.tensors import IdentityMap, Summary, is_nonfinite, storage_of, tensors_in
from lightning_gradguard.trace.hazards import Hazard, hazard_of
from lightning_gradguard.trace.observer import Observer, Op, OpCall
from lightning_gradguard.trace.provenance import Cause, Provenance
from lightning_gradguard.trace.writes import Write, Writes

# Ops whose result is not finite if an operand is not.
_ARITHMETIC = ("add", "sub", "mul", "div", "lerp", "addcmul", "addcdiv")
_STORES = ("copy", "fill", "index_put", "index_add", "index_copy", "scatter_add")


class _Stores(Observer):
    """Follows each NaN or infinity that a replay computes into the tensors that store it.

    Those tensors may be non-finite already, and `Provenance` would then give the older cause.
    """

    def __init__(self, stage: Stage) -> None:
        self._rows = stage.rows()
        self._provenance = Provenance(stage.places, self._rows)
        self._spoiled: IdentityMap[tuple[Op, Cause]] = IdentityMap()  # by storage
        self._given: list[Cause | None] = []  # to the running op, for each result
        self._hazard: Hazard | None = None
        stage.observe(self._provenance, self)

    def before_op(self, call: OpCall) -> None:
        self._given, self._hazard, name = [], None, call.op.name.removeprefix("_foreach_").rstrip("_")
        if call.op.node is not None or name not in (*_ARITHMETIC, *_STORES):
            return
        lists = [arg for arg in call.args if isinstance(arg, list | tuple) and call.op.name.startswith("_foreach_")]
        for operands in zip(*lists, strict=True) if lists else [call.inputs]:
            stored = (self.into(t) for t in tensors_in(operands) if not any(t is target for target in call.written))
            self._given.append(next((cause for _, cause in filter(None, stored)), None))
        self._hazard = hazard_of(call.op.name, call.args, self._rows) if call.written else None

    def after_op(self, call: OpCall) -> None:
        for result, cause in zip(call.outputs, self._given, strict=False):
            if cause is None and self._hazard is not None and self._hazard.topic in ("division", "division_number"):
                cause = Cause("computed", Summary.of(result), call.op, hazard=self._hazard)
            if cause is not None and self._spoiled.get(storage_of(result)) is None:
                self._spoiled.set(storage_of(result), (call.op, cause))

    def into(self, tensor: Tensor) -> tuple[Op, Cause] | None:
        """Return the op that stored a non-finite value in this tensor, and the cause, which may be the same op."""
        if not is_nonfinite(tensor):
            return None
        writer, cause = self._provenance.writer_of(tensor), self._provenance.cause_of(tensor)
        if writer is not None and cause is not None and cause.how == "computed" and not cause.is_mask:
            return self._spoiled.get(storage_of(tensor)) or (writer, cause)
        return self._spoiled.get(storage_of(tensor))


def writer_of(context: Context, poisons: list[Poison], in_this_step: bool, clean_step: int | None) -> Finding | None:
    """Replay the last steps, and return a finding on the line that made a weight non-finite, if one is found.

    The old weights are lost, but a write may store a bad value again, or be the only one besides the optimizer's.
    """
    step, tensor = context.step_buffer.latest, poisons[0].tensor
    if step is None or context.replayer.why_not(step) is not None:
        return None
    before = None if in_this_step else context.step_buffer.before(step)
    earlier = before if before is not None and context.replayer.why_not(before) is None else step
    between = {each: not in_this_step and (each is not step or bool(step.updates)) for each in (earlier, step)}
    lines: dict[tuple[CodeType, int | None], tuple[Write, Moment]] = {}
    is_read, memory = in_this_step, tensor.detach()  # the step may rebind its `.data`
    for replayed, goes_on in between.items():
        with context.replayer.open(replayed) as stage:
            writes = Writes(stage.tracer, stage.places)
            stage.observe(writes)
            _run(stage, goes_on)
            for write in writes.writes_to(tensor):
                frame = write.stack.user_frame(context.module_index.ownership)
                is_read |= any(writes.is_read_after(t, dataclasses.replace(write, time=0)) for t in (tensor, memory))
                # Had the last step read it after this write, the poison would have shown in that step.
                early = writes.is_read_after(tensor, write) or write.stack.depth_of(_is_batch_start)
                if frame is not None and write.route in ("op", "data"):
                    # The last call of a chain is kept, since it spans all of it.
                    _, moment = lines.get(line := (frame.code, frame.position[0]), (write, None))
                    lines[line] = write, moment or (step.moment if early else earlier.moment)
    rebound = next((write for write, _ in lines.values() if write.name == ".data ="), None)
    for replayed, goes_on in between.items() if lines else ():
        if stored := context.replayer.attempt(_store_into, context, replayed, goes_on, tensor):
            writer = rebound or stored[0]
            made = state_findings.written_by(poisons, writer.stack, writer.name, context.locator, stored[1])
            return (step if writer.stack.depth_of(_is_batch_start) else replayed).moment.stamp(made)
    if len(lines) != 1:
        return None
    write, moment = next(iter(lines.values()))
    finding = state_findings.written_by(poisons, write.stack, write.name, context.locator, None)
    # What no step reads may have been poisoned at any time since the last scan.
    return moment.stamp(finding) if is_read else state_findings.with_last_clean(finding, clean_step)


def _store_into(context: Context, step: Step, goes_on: bool, tensor: Tensor) -> tuple[Op, Cause] | None:
    """Replay a step, and return the op that stores a non-finite value in the tensor, with that value's cause."""
    with context.replayer.open(step) as stage:
        stores = _Stores(stage)
        _run(stage, goes_on)
        return stores.into(tensor)


def _run(stage: Stage, goes_on: bool) -> None:
    """Replay a step with its hooks and, if ``goes_on`` is set, the hooks between it and the next batch."""
    stage.run(hooks=True)
    if goes_on:
        stage.run_hooks_between_batches()


def with_earlier_writer(context: Context, finding: Finding, step: Step) -> Finding:
    """Add the write that made a buffer or attribute non-finite before ``step``, if the previous batch repeats it."""
    before, name = context.step_buffer.before(step), finding.parameters[0]
    if before is None or context.replayer.why_not(before) is not None:
        return finding
    with context.replayer.open(before) as stage:
        stores = _Stores(stage)
        _run(stage, True)
        named = dict(context.step_buffer.recorder.survey().tensors.values()) | context.module_index.buffers()
        stored = stores.into(named[name]) if name in named else None
    if stored is None:
        return finding
    op, cause = stored
    finding = state_findings.with_writer(finding, cause.values.word, op.stack, op.name, context.locator, cause)
    if op.stack.depth_of(_is_batch_start):
        return finding
    return with_notes(finding, f"it was written in batch {before.moment.batch_idx}")


def look_deliberate(context: Context, poisons: list[Poison]) -> bool:
    """Return whether each buffer is an additive mask, or is named in a function that spells out its NaN or inf."""
    beside = context.assignments().beside

    def is_deliberate(poison: Poison) -> bool:
        return poison.is_mask or poison.name.rpartition(".")[2] in beside["nan" if poison.values.nan else "inf"]

    return all(map(is_deliberate, poisons))


def buffers_writer(context: Context, step: Step, poisons: list[Poison]) -> Finding | Literal["deliberate"] | None:
    with context.replayer.open(step) as stage:
        provenance = Provenance(stage.places, stage.rows())
        stage.observe(provenance)
        _run(stage, step is not context.step_buffer.latest or bool(step.updates))
        buffers = context.module_index.buffers()
        made = [
            (writer, cause, poison)
            for poison in poisons
            if (buffer := buffers.get(poison.name)) is not None
            and (writer := provenance.writer_of(buffer)) is not None
            and (cause := provenance.cause_of(buffer)) is not None
        ]
    harmful = [entry for entry in made if not (entry[1].is_mask or entry[1].how == "written")]
    if not harmful:
        return "deliberate" if made else None
    writer, cause, first = min(harmful, key=lambda entry: entry[0].index)
    ordered = [first, *(poison for _, _, poison in harmful if poison is not first)]
    return step.moment.stamp(state_findings.written_by(ordered, writer.stack, writer.name, context.locator, cause))


def last_clean_step(context: Context, poison: Poison) -> Step | None:
    step_buffer = context.step_buffer
    for step in reversed([*filter(None, [step_buffer.previous]), *step_buffer.steps]):
        for _, saved in step.state.saved_buffers([poison.name]) if step.state is not None else ():
            if not (Summary.of(saved).nan if poison.values.nan else is_nonfinite(saved)):
                return step
    return None


def mend(context: Context, poison: Poison) -> Literal["put back", "reset"] | None:
    """Make a buffer finite from its last finite copy, or by resetting its statistics. Return how, or None.

    The bad value may predate the dropped steps, or lie in a new or lazy module that had no statistics to copy yet.
    """
    index = context.module_index

    def is_mended() -> bool:
        buffer = index.buffers().get(poison.name)
        return buffer is None or not (buffer.isnan().any() if poison.values.nan else is_nonfinite(buffer))

    if is_mended():
        return "put back"
    if (step := last_clean_step(context, poison)) is not None and step.state is not None:
        step.state.restore_buffers({poison.name})
        return "put back"
    getattr(index.owner_of(poison.name), "reset_running_stats", lambda: None)()
    return "reset" if is_mended() else None


def _is_batch_start(code: CodeType) -> bool:
    return code.co_name == "on_train_batch_start"
