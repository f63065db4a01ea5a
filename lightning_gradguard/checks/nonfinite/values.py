"""From the symptoms that the ranks have agreed on to this rank's own account of them."""

from __future__ import annotations

import dataclasses
import math

from lightning_gradguard.checks.nonfinite import state_findings as nonfinite_state
from lightning_gradguard.checks.nonfinite import value_search
from lightning_gradguard.checks.nonfinite.state import StateWatch
from lightning_gradguard.checks.progress import spike as gradient_spike
from lightning_gradguard.checks.scaler import collapse as scale_collapse
from lightning_gradguard.core.live import Live
from lightning_gradguard.core.symptoms import Symptoms
from lightning_gradguard.engine.run import Run, Update
from lightning_gradguard.finding import Finding, with_notes
from lightning_gradguard.monitor.overflows import LOWEST_USEFUL_SCALE, Overflows
from lightning_gradguard.monitor.spikes import Spike
from lightning_gradguard.replay.snapshot import Step
from lightning_gradguard.support import words


class Diagnosis:
    def __init__(self, run: Run, state: StateWatch, live: Live) -> None:
        self._run, self._state, self._live = run, state, live

    def of_fault(self, update: Update, total: Symptoms, overflows: Overflows, *, collapsing: bool) -> Finding | None:
        run, reading, finding = self._run, update.reading, None
        poisons = self._state.new_poison()
        # Sharded ranks replay together, even if one of them has its answer already.
        if (total.in_values or collapsing) and (run.host.sharded or not poisons):
            finding = self._of_values(update, total, overflows, collapsing=collapsing)
        if poisons:
            finding = self._state.explain_weights(poisons)
            self._state.condemn(poisons)
        elif reading is not None and not all(map(math.isfinite, reading.learning_rates)):
            finding = run.stamp(nonfinite_state.learning_rate(update.index, reading.learning_rates))
        elif update.poisoned_buffers and not (total.gradients or total.loss):
            finding = self._of_buffers(update, total) or finding
        return finding

    def _of_buffers(self, update: Update, total: Symptoms) -> Finding | None:
        finding = self._state.explain_buffers(update.poisoned_buffers)
        if finding is not None and finding.severity == "error" and total.overflow:
            return dataclasses.replace(finding, severity="warning")  # the scaler skips the step, and they are put back
        return finding

    def _of_values(self, update: Update, total: Symptoms, overflows: Overflows, *, collapsing: bool) -> Finding | None:
        run, reading = self._run, update.reading
        steps = run.window.feeding(update.index)
        why = run.why_no_replay(steps[-1] if steps else None, together=True)
        finding = self._locate(steps, update, why, collapsing=collapsing)
        scale = reading.scale if reading is not None and reading.scale is not None else 1.0
        if finding is None:
            if scale >= LOWEST_USEFUL_SCALE and not total.in_values:
                return None  # a lower scale may yet cure it
            finding = value_search.unlocated(run, steps, why or run.replay_failure)
        if finding.kind != "nonfinite_state" and reading is not None:
            spoiled = reading.spoiled or (update.final or reading).spoiled
            finding = dataclasses.replace(
                finding, parameters=run.module_index.names_of(spoiled), optimizer=update.index
            )
        if collapsing or (
            update.scaler is not None and scale < LOWEST_USEFUL_SCALE and run.policy.wants("scale_collapse")
        ):
            return scale_collapse.finding_for(finding, scale, overflows)
        return _graded(finding, update, total)

    def _locate(self, steps: list[Step], update: Update, why_not: str | None, *, collapsing: bool) -> Finding | None:
        run, kind = self._run, "nonfinite_forward"
        for step, harm in self._live.harms:
            # Live gradients are scaled, so under a scaler they also overflow for no fault of the step's.
            if step in steps and (harm.reached == "the loss" or update.scaler is None):
                return run.diagnose(kind, value_search.explain, run, harm, step, update.optimizer, replayed=False)
        if why_not is not None:
            return None
        scale = LOWEST_USEFUL_SCALE if collapsing else 1.0
        finding = run.diagnose(kind, value_search.locate, run, steps, update.optimizer, scale=scale)
        if run.host.sharded and run.peers.world_size > 1 and run.sandbox.was_interrupted:
            # The peers are inside collectives that this rank will never join.
            run.peers.begin_failure()
            failure = value_search.unlocated(run, steps, run.replay_failure)
            run.stop_alone(run.peers.end_failure(failure) or failure)
        return finding

    def of_spike(self, update: Update, spike: Spike) -> Finding | None:
        run, reading = self._run, update.reading
        if reading is None:
            return None
        ranked = sorted(zip(reading.norms, reading.parameters, strict=True), key=lambda pair: -pair[0])
        largest = run.module_index.names_of(parameter for norm, parameter in ranked if norm >= ranked[0][0] / 3)
        # The gradients of a window are mixed, so its largest loss is the best guide to the batch.
        steps = run.window.feeding(update.index)
        step = max(steps, key=lambda step: abs(sum(step.losses)), default=None)
        loss = sum(step.losses) if step is not None and step.losses else None
        finding = gradient_spike.finding_for(spike, update.index, largest, loss, None if step is None else step.batch)
        if sharers := ["batches"] * (len(steps) > 1) + ["ranks"] * (run.peers.world_size > 1):
            finding = with_notes(
                finding, f"of the {words.listing(sharers)} behind this gradient, this had the largest loss"
            )
        return run.stamp(finding, None if step is None else step.moment)


def _graded(finding: Finding, update: Update, total: Symptoms) -> Finding:
    """An error only if going on would harm the run."""
    if total.gradients or (total.buffers and not total.overflow):
        return finding
    if total.overflow:
        note = "the scaler skips this step, but no scale can cure it, so the run learns nothing from such batches"
    elif not total.masked:
        note = "the gradients are finite all the same"
    elif update.edited_late:
        note = "a hook repaired the gradients before the step"
        if not total.loss:
            return dataclasses.replace(with_notes(finding, note), severity="info")
    else:
        note = "clipping by value turned the gradients finite again"
    return dataclasses.replace(with_notes(finding, note), severity="warning")
