"""Finding the line that poisoned a weight or a buffer, and the last clean copy of a buffer."""

from __future__ import annotations

from types import CodeType
from typing import Literal

from lightning_gradguard.checks.nonfinite import state_findings
from lightning_gradguard.finding import Finding
from lightning_gradguard.monitor.state import Poison
from lightning_gradguard.replay.replayable import Moment
from lightning_gradguard.replay.replayer import Replayer
from lightning_gradguard.replay.step import Step
from lightning_gradguard.support.tensors import Summary, is_nonfinite
from lightning_gradguard.trace.provenance import Provenance
from lightning_gradguard.trace.stack import Frame
from lightning_gradguard.trace.writes import Write, Writes


def writer_of(replayer: Replayer, poisons: list[Poison], in_this_step: bool) -> Finding | None:
    """The weights are past replaying. But if just one line besides the optimizer writes to them, it did."""
    step, tensor = replayer.kept.latest, poisons[0].tensor
    if step is None or replayer.why_not(step) is not None:
        return None
    before = None if in_this_step else replayer.kept.before(step)
    earlier = before if before is not None and replayer.why_not(before) is None else step
    lines: dict[Frame, tuple[Write, Moment]] = {}
    for replayed in dict.fromkeys((earlier, step)):
        with replayer.open(replayed) as stage:
            writes = Writes(stage.tracer, stage.places)
            stage.observe(writes)
            stage.run(hooks=True)
            if not in_this_step and (replayed is not step or step.updates):
                stage.run_hooks_between_batches()
            for write in writes.writes_to(tensor):
                frame = write.stack.user_frame(replayer.module_index.ownership)
                # Had the last step read it after this write, the poison would have shown in that step.
                early = writes.is_read_after(tensor, write) or write.stack.depth_of(_is_batch_start)
                if frame is not None and write.route in ("op", "data"):
                    lines.setdefault(frame, (write, step.moment if early else earlier.moment))
    if len({(frame.code, frame.position[0]) for frame in lines}) != 1:
        return None
    write, moment = next(iter(lines.values()))
    return moment.stamp(state_findings.written_by(poisons, write.stack, write.name, replayer.locator, None))


def look_deliberate(replayer: Replayer, poisons: list[Poison]) -> bool:
    """With no replay: each is an additive mask, or a function that names it also spells out its NaN or infinity."""
    beside = replayer.assignments().beside

    def is_deliberate(poison: Poison) -> bool:
        values = poison.values
        is_mask = values.nonfinite == values.negative_inf and values.lowest == values.highest == 0
        return is_mask or poison.name.rpartition(".")[2] in beside["nan" if values.nan else "inf"]

    return all(map(is_deliberate, poisons))


def buffers_writer(replayer: Replayer, step: Step, poisons: list[Poison]) -> Finding | Literal["deliberate"] | None:
    with replayer.open(step) as stage:
        provenance = Provenance(stage.places, stage.rows())
        stage.observe(provenance)
        stage.run(hooks=True)
        if step is not replayer.kept.latest or step.updates:
            stage.run_hooks_between_batches()
        buffers = replayer.module_index.buffers()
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
    return step.moment.stamp(state_findings.written_by(ordered, writer.stack, writer.name, replayer.locator, cause))


def last_clean_step(replayer: Replayer, poison: Poison) -> Step | None:
    kept = replayer.kept
    for step in reversed([*filter(None, [kept.previous]), *kept.steps]):
        saved = None if step.state is None else step.state.saved_buffer(poison.name)
        if saved is not None and not (Summary.of(saved).nan if poison.values.nan else is_nonfinite(saved)):
            return step
    return None


def mend(replayer: Replayer, poison: Poison) -> Literal["put back", "reset"] | None:
    """Poison may predate the dropped steps, or lie in a new or lazy module that had no statistics to copy yet."""
    index = replayer.module_index

    def is_mended() -> bool:
        buffer = index.buffers().get(poison.name)
        return buffer is None or not (buffer.isnan().any() if poison.values.nan else is_nonfinite(buffer))

    if is_mended():
        return "put back"
    if (step := last_clean_step(replayer, poison)) is not None and step.state is not None:
        step.state.restore_buffers({poison.name})
        return "put back"
    getattr(index.owner_of(poison.name), "reset_running_stats", lambda: None)()
    return "reset" if is_mended() else None


def _is_batch_start(code: CodeType) -> bool:
    return code.co_name == "on_train_batch_start"
