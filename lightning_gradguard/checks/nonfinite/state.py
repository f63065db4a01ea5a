"""`nonfinite_state`: when to scan weights, buffers and optimizer state for NaN and infinity, and how to respond."""

from __future__ import annotations

import dataclasses
import math
import zlib
from collections import deque
from collections.abc import Sequence
from functools import partial

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.data.outliers import with_outlier
from lightning_gradguard.checks.nonfinite import state_findings, state_search
from lightning_gradguard.checks.roles import Check, Findings
from lightning_gradguard.finding import Finding, with_notes
from lightning_gradguard.gate.numbers import Numbers
from lightning_gradguard.gate.roles import Alarm, Restorer, Rule, Undoing
from lightning_gradguard.gate.update import Update
from lightning_gradguard.monitor.module_index import is_from_torch
from lightning_gradguard.monitor.optimizers import could_overflow, is_fragile
from lightning_gradguard.monitor.weights import Poison
from lightning_gradguard.replay.replayer import NotRun
from lightning_gradguard.replay.step import Step

KIND = "nonfinite_state"


class StateRule(Rule, Restorer, Check):
    """Checks small buffers at every update, and all state on inspected steps and when it may have gone non-finite."""

    name = "the scan of the weights"
    width, is_local = 2, True

    def __init__(self, context: Context) -> None:
        self._wanted, self._context, self._weights = context.policy.wants(KIND), context, context.weights
        self._host, self._index, self._step_buffer = context.host, context.module_index, context.step_buffer
        self._at_start: set[str] = set()  # what was non-finite before the first update, and has not been reported
        self._clean_step: int | None = None
        self._updates: deque[Update] = deque(maxlen=2)
        self._buffers: list[Poison] = []  # that have turned non-finite in the pending update's steps
        self._uncopied: list[Poison] = []  # running statistics that the last scan found, and no snapshot has
        self._fragile: dict[int, bool] = {}  # by optimizer
        self.has_bad_buffers = False  # on any rank

    def begin_step(self, step: Step) -> Findings:
        """Scan the state that the fit begins with. Errors wait, since the first forward may initialise a weight."""
        self.is_measuring |= self.inspecting  # which may find new buffers
        if self._clean_step is not None:
            return None
        self._clean_step, poisons = step.moment.global_step, self._weights.scan().unexplained
        self._at_start = {poison.label for poison in poisons if poison.stops_training and self._wanted}
        harmless = [poison for poison in poisons if not poison.stops_training]
        doubtful = [p for p in harmless if self._weights.is_statistic(p) or (p.role == "parameter" and p.values.nan)]
        self._weights.accept(harmless)
        self._weights.accept(doubtful, is_sure=False)
        return [dataclasses.replace(state_findings.from_the_start(doubtful), severity="warning")] if doubtful else None

    def before_update(self, update: Update) -> None:
        self.is_measuring = bool(update.buffers or self._at_start or self._buffers or self._uncopied)

    def measure(self, update: Update) -> Sequence[float]:
        self._buffers, self._uncopied, checksum = [], [], 0
        norms = update.stats.other_norms if update.buffers and update.stats is not None else None
        if norms is not None and (self._weights.known or not math.isfinite(sum(norms))):
            self._buffers = self._weights.among_buffers(update.buffers, norms)
        for poison in self._buffers:
            checksum += 1 + zlib.crc32(f"{poison.name} {poison.values.word}".encode())
        return checksum, bool(self._at_start and self.new_poison())

    def test(self, update: Update, total: Numbers, sums: Sequence[float]) -> Alarm | None:
        (buffers, weights), stats = sums, update.stats
        self.has_bad_buffers = bool(buffers)
        if update not in self._updates:  # an update can be tested more than once
            self._updates.append(update)
        if self.inspecting or update.index not in self._fragile:
            self._fragile[update.index] = is_fragile(update.optimizer)
        # Scan after an update that could overflow, or that has no statistics and so goes ahead unchecked.
        if self.watching != (stats is None or could_overflow(update.optimizer, stats, self._fragile[update.index])):
            self.watching = not self.watching
        # Buffers that turn bad along with the loss have its cause.
        has_other_cause = total.gradients or total.loss
        if not (weights or total.learning_rate or ((buffers or total.too_large) and not has_other_cause)):
            return None
        if not self._wanted:
            self._weights.accept(self._buffers, is_sure=False)
            return None
        signature = KIND, total.signature, buffers, bool(weights)
        explain = partial(self._explain, update, total)

        def itemize(chosen: Finding, is_fresh: bool) -> list[Finding]:
            return [own] if total.too_large and (own := self._explain_overflow(update)).samples else []

        return Alarm(total.finding(), explain, total.harmful, signature, itemize=itemize)

    def after_decision(self, finding: Finding | None, *, is_undone: bool) -> None:
        if is_undone:
            return
        if finding is not None and finding.severity == "error":
            self._condemn(self._buffers)
        else:
            self._weights.accept(self._buffers, is_sure=finding is None)

    def restore(self, undoing: Undoing) -> list[str]:
        """Repair the buffers that are still non-finite after the steps' snapshots have been restored."""
        poisons, self._uncopied = [*self._buffers, *self._uncopied], []
        mended = [state_search.mend(self._context, poison) for poison in poisons]
        if not all(mended):
            self._condemn([poison for poison, how in zip(poisons, mended, strict=True) if how is None])
            return []
        put_back = ["poisoned buffers were put back"] * self.has_bad_buffers
        return put_back + ["running statistics with no copy were reset"] * ("reset" in mended)

    def after_update(self, update: Update) -> Findings:
        is_due = (self.watching or self.inspecting) and self._wanted and not (update.is_cancelled or update.overflowed)
        if is_due and not (self._weights.is_let_through or self._weights.condemned):
            return self.scan(just_updated=True, by_update=self.watching)
        return None

    def before_checkpoint(self) -> Findings:
        return self.scan() if self._wanted else None

    def end_fit(self) -> Findings:
        return self.before_checkpoint() if self._clean_step is not None else None

    def scan(
        self, *, just_updated: bool = False, by_update: bool = False, outside: Step | None = None
    ) -> list[Finding]:
        """Scan all state, and return the new findings. ``outside`` is a step that updated weights unguarded."""
        was_let_through, poisons = self._weights.is_let_through, self._weights.scan().unexplained
        weights = [poison for poison in poisons if poison.role != "buffer"]
        read = {name for name, _, _ in self._step_buffer.recorder.copied_buffers} if just_updated else set()
        buffers = [poison for poison in poisons if poison.role == "buffer" and poison.name not in read]
        self._at_start &= {poison.label for poison in weights}
        if was_let_through:
            return []
        if not poisons:
            self._clean_step = self._host.moment().global_step
        if weights and outside is not None and not self._at_start:
            was_ruined = bool(self._weights.condemned)
            self._condemn(weights)
            return [] if was_ruined else [state_findings.outside_step(weights, outside)]
        if weights:
            return [self.condemn_weights(weights, just_updated=just_updated, by_update=by_update)]
        found = self._explain_buffers(buffers) if buffers else None
        if found is not None and found.severity != "info":
            self._condemn(buffers)
        else:
            self._weights.accept(buffers, is_sure=found is None)
        return [] if found is None else [found]

    def new_poison(self) -> list[Poison]:
        """Scan the state, and return the weights and optimizer state that are newly non-finite, but no buffers."""
        self._index.refresh()
        found, read = self._weights.scan().unexplained, {poison.name for poison in self._buffers}
        poisons = [poison for poison in found if poison.role != "buffer"]
        self._uncopied = [poison for poison in found if self._weights.is_statistic(poison) and poison.name not in read]
        self._at_start &= {poison.label for poison in poisons}
        return poisons

    def condemn_weights(
        self,
        poisons: list[Poison],
        *,
        just_updated: bool = False,
        by_update: bool = False,
        during: Update | None = None,
    ) -> Finding:
        """Return the finding on non-finite weights, and mark them so that they are not reported again."""
        initial, steps = [poison for poison in poisons if poison.label in self._at_start], self._step_buffer.steps
        self._condemn(poisons)
        if initial:
            finding = state_findings.from_the_start(initial)
            return steps[0].moment.stamp(finding) if steps else finding
        if during and during.steps and during.stats and (during.is_partly_applied or not during.stats.parameters):
            return state_findings.outside_step(poisons, during.steps[-1])
        replayer, written = self._context.replayer, None
        if not by_update:
            with replayer.ending_run(replayer.errors_end_run):
                search = partial(state_search.writer_of, self._context, poisons, just_updated, self._clean_step)
                written = replayer.search(KIND, search)
        found = (
            written or self._blame_last_update(poisons, just_updated) or state_findings.since(poisons, self._clean_step)
        )
        return _with_reason(found, written)

    def _explain(self, update: Update, total: Numbers) -> Finding | None:
        if poisons := self.new_poison():
            return self.condemn_weights(poisons)
        if update.stats is not None and not all(map(math.isfinite, update.stats.learning_rates)):
            return state_findings.learning_rate(update.index, update.stats.learning_rates)
        if total.too_large:
            return self._explain_overflow(update)
        finding = self._explain_buffers(self._buffers) if self._buffers else None
        if finding is not None and finding.severity == "error" and total.overflow:
            return dataclasses.replace(finding, severity="warning")  # the scaler skips the step, and they are put back
        return finding

    def _explain_overflow(self, update: Update) -> Finding:
        origin = self._context.locator.span(update.site, "this step would write it", op="step")
        finding = state_findings.foreseen(self._index.names_of(update.too_large), update, origin)
        return with_outlier(self._context, finding, update.steps)

    def _blame_last_update(self, poisons: list[Poison], certain: bool) -> Finding | None:
        update = next((update for update in reversed(self._updates) if update.was_applied), None)
        if update is None or update.stats is None or not (update.steps and update.stats.parameters):
            return None
        # torch's own optimizers are scanned whenever they could overflow, so their unscanned steps are sound.
        if not certain and is_from_torch(update.optimizer):
            return None
        origin = self._context.locator.span(update.site, "this step wrote it", op="step") if certain else None
        made = state_findings.after_update(poisons, update.optimizer, update.index, update.stats.norm, origin, certain)
        return update.steps[-1].moment.stamp(made)

    def _condemn(self, poisons: Sequence[Poison]) -> None:
        self._weights.condemn(poisons)
        self._at_start = set()

    def _explain_buffers(self, poisons: list[Poison]) -> Finding | None:
        """Return the finding on non-finite buffers, or None if the values are deliberate, as a mask or bound is."""
        context, statistics = self._context, any(map(self._weights.is_statistic, poisons))
        if not statistics and state_search.look_deliberate(context, poisons):
            return None
        step = state_search.last_clean_step(context, poisons[0]) or self._step_buffer.latest
        verdict = None
        if step is not None and context.replayer.why_not(step) is None:
            verdict = context.replayer.search(KIND, state_search.buffers_writer, context, step, poisons)
            if verdict:
                return verdict if isinstance(verdict, Finding) else None
        finding = _with_reason(state_findings.since(poisons, self._clean_step), verdict)
        finding = finding if step is None else step.moment.stamp(finding)
        if statistics:
            return finding
        # Hooks reset bounds to infinity and fill tables with NaN for "not measured yet".
        return dataclasses.replace(finding, severity="info") if any(p.values.nan for p in poisons) else None


def _with_reason(finding: Finding, search: object) -> Finding:
    """Return the finding, with a note on the reason if the search for the write could not be run."""
    return (
        with_notes(finding, f"the write was not looked for: {search.reason}") if isinstance(search, NotRun) else finding
    )
