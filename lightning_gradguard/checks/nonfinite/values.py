"""The rule that objects to an update whose loss or gradient is not finite."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.nonfinite import state_search, value_search
from lightning_gradguard.checks.nonfinite.state import StateRule
from lightning_gradguard.checks.roles import Check
from lightning_gradguard.finding import Finding, with_notes
from lightning_gradguard.gate.numbers import Numbers
from lightning_gradguard.gate.roles import Alarm, Rule
from lightning_gradguard.gate.update import Update
from lightning_gradguard.kinds import VALUE_KINDS
from lightning_gradguard.monitor.layout import BatchLayout
from lightning_gradguard.replay.replayer import NotRun
from lightning_gradguard.replay.step import Step
from lightning_gradguard.support.nested import nonfinite_fields
from lightning_gradguard.trace.nonfinite import Harm, NonFiniteDetector
from lightning_gradguard.trace.places import Places
from lightning_gradguard.trace.provenance import Provenance
from lightning_gradguard.trace.rows import Rows

KIND = "nonfinite_forward"  # whose options hold until the cause is known
_TRACED_STEPS = 50
_APPLIED = 'the update had spoiled the weights when its numbers were read; `sync="eager"` would locate the cause'
_REPAIRED = "a hook repaired the gradients before the step"


class ValueRule(Rule, Check):
    """Locates a non-finite loss or gradient by replay. Failing that, it traces the next steps in case it returns."""

    name, tests_sound_updates = "the check for non-finite values", False

    def __init__(self, context: Context, state: StateRule) -> None:
        self._context, self._state, self._host = context, state, context.host
        self._peers, self._follower = context.peers, context.follower
        self._is_refused = False  # the last replay was abandoned, since it could have harmed the program
        self._unlocated = 0
        self._steps_to_trace = 0
        self._has_traced = False  # once in a fit, since traced steps are slow
        self._detector: NonFiniteDetector | None = None
        self._harms: dict[Step, Harm] = {}  # seen in live steps

    def begin_step(self, step: Step) -> None:
        self._detector, self.watching = None, bool(self._steps_to_trace or self._harms)
        if self._harms:
            self._harms = {kept: self._harms[kept] for kept in self._context.step_buffer.steps if kept in self._harms}
        if self._steps_to_trace:
            self._steps_to_trace -= 1
            if (tracer := self._follower.request(ops=True)) is not None:
                rows = Rows(self._follower.batch, BatchLayout(self._follower.batch, step.draws))
                provenance = Provenance(Places(self._host.module_index, self._follower.batch), rows)
                found = partial(self._found, step)
                self._detector = NonFiniteDetector(tracer, provenance, self._host.optimizers, found, at_loss=True)
                tracer.observers += [rows, provenance, self._detector]

    def after_backward(self, loss: Tensor) -> None:
        if self._detector is not None and self._follower.has_followed:
            self._detector.inspect_gradients()

    def _found(self, step: Step) -> None:
        if self._detector is not None and (harm := self._detector.harm) is not None:
            self._harms.setdefault(step, harm)
            if self._host.scaler is None or harm.reached == "the loss":
                self._steps_to_trace = 0

    def test(self, update: Update, total: Numbers, sums: Sequence[float]) -> Alarm | None:
        # With no loss scale to blame, gradients that an engine drops are a fault like any other.
        is_dropped = bool(total.overflow) and update.scaler is None and not (update.stats and update.stats.scale)
        if not (total.gradients or total.masked or total.loss or is_dropped):
            return None
        is_stuck = is_dropped and self._is_stuck(update)
        fallback = total.finding()
        explain: Callable[[], Finding | None] = partial(self._explain, update, total, is_stuck)
        if update.edited_late and not (total.gradients or total.loss or total.overflow or self._state.has_bad_buffers):
            # The program expects this, so the run has not failed and is not replayed.
            fallback = dataclasses.replace(
                total.finding(_REPAIRED), severity="info", summary="a gradient was not finite"
            )
            explain = partial(self._naming_gradients, fallback, update)
        # The rest comes from the sums alone, since it decides which exchanges the ranks make.
        return Alarm(
            fallback,
            explain,
            total.harmful,
            (*total.signature, is_stuck),
            lambda: any(nonfinite_fields(step.batch) for step in update.steps),
            itemize=partial(self._itemize, update, total),
        )

    def after_decision(self, finding: Finding | None, *, is_undone: bool) -> None:
        if finding and finding.certainty == "unlocated" and finding.kind in VALUE_KINDS and finding.severity != "info":
            self._unlocated += 1
            is_due = self._unlocated >= (1 if self._context.replayer.never or self._is_refused else 2)
            if is_due and not (self._has_traced or self._host.replays_together):
                self._has_traced = True
                self._steps_to_trace, self.watching = _TRACED_STEPS, True

    def _is_stuck(self, update: Update) -> bool:
        """Return whether an engine has dropped so many updates in a row that the run makes no progress."""
        most = self._context.policy.options(KIND).max_consecutive_skips
        earlier = (entry for entry in reversed(self._context.history.entries) if entry.optimizer == update.index)
        return sum(1 for _ in itertools.takewhile(lambda entry: not entry.was_applied, earlier)) >= most

    def _explain(self, update: Update, total: Numbers, is_stuck: bool) -> Finding | None:
        """Return the finding on a non-finite update. It is an error only if going on would harm the run."""
        finding = self.cause_of(update, scale=1.0, certain=True)
        harms = total.gradients or (self._state.has_bad_buffers and not total.overflow)
        if finding is None or self.is_about_weights(finding) or harms:
            return finding
        if any(step.failure for step in update.steps):
            return finding
        if is_stuck:
            return with_notes(finding, f"{update.skipper} has skipped every one of the last steps, so nothing trains")
        if total.overflow:
            no_cure = ", but no scale can cure it" * bool(update.stats is None or update.stats.scale)
            note = f"{update.skipper} skips this step{no_cure}, so the run learns nothing from such batches"
        elif not total.masked:
            note = "the gradients are finite all the same"
        else:
            note = _REPAIRED if update.edited_late else "clipping by value turned the gradients finite again"
        return dataclasses.replace(with_notes(finding, note), severity="warning")

    def is_about_weights(self, finding: Finding) -> bool:
        """Return whether a finding from `cause_of` says that the weights themselves are not finite."""
        condemned = self._context.weights.condemned
        return finding.kind == "nonfinite_state" and any(role != "buffer" for role in condemned.values())

    def _itemize(self, update: Update, total: Numbers, finding: Finding, is_fresh: bool) -> list[Finding]:
        is_own, began = is_fresh and finding.rank == self._peers.rank, (finding.epoch, finding.batch_idx)
        known = next((step for step in update.steps if is_own and step.moment[:2] == began), None)
        return list(value_search.bad_batches(self._context, update, finding, known, any_bad_loss=bool(total.loss)))

    def cause_of(self, update: Update, *, scale: float, certain: bool) -> Finding | None:
        """Return why an update is not finite at a loss ``scale``. With ``certain``, there is always a finding."""
        is_in_step = self._peers.in_agreement or self._peers.world_size == 1
        with self._context.replayer.with_whole_weights() if is_in_step else contextlib.nullcontext():
            return self._cause_of(update, scale, certain)

    def _cause_of(self, update: Update, scale: float, certain: bool) -> Finding | None:
        if update.was_applied and update.stats is not None and update.stats.spoiled:
            return self._naming_gradients(value_search.unlocated(self._context, update.steps, _APPLIED), update)
        context, poisons, together = self._context, self._state.new_poison(), self._peers.in_agreement
        suspects: Sequence[Step | None] = [*value_search.suspects(update.steps)] or [None]
        reasons = [context.replayer.why_not(step, together=together) for step in suspects]
        result: Finding | NotRun | None = None
        # Sharded ranks replay together, even if one of them has its answer already.
        if self._host.replays_together or not poisons:
            result = self._seen_live(update) or (None if all(reasons) else self._locate(update, scale, together))
        finding, self._is_refused = result or None, isinstance(result, NotRun) and result.is_refusal
        if poisons:
            return self._state.condemn_weights(poisons, during=update)
        if finding is not None and finding.kind == "nonfinite_state" and (step := suspects[0]) is not None:
            finding = (
                context.replayer.search(finding.kind, state_search.with_earlier_writer, context, finding, step)
                or finding
            )
        if finding is None and certain:
            why = result.reason if isinstance(result, NotRun) else next(filter(None, reasons), None)
            finding = value_search.unlocated(context, update.steps, why)
        return (
            finding if finding is None or finding.kind not in VALUE_KINDS else self._naming_gradients(finding, update)
        )

    def _naming_gradients(self, finding: Finding, update: Update) -> Finding:
        spoiled = next((stats.spoiled for stats in (update.stats, update.final) if stats and stats.spoiled), [])
        return dataclasses.replace(
            finding, parameters=self._host.module_index.names_of(spoiled), optimizer=update.index
        )

    def _seen_live(self, update: Update) -> Finding | NotRun | None:
        if (failure := next((step.failure for step in update.steps if step.failure), None)) is not None:
            return failure
        for step, harm in self._harms.items():
            # Live gradients are scaled, so under a scaler they also overflow for no fault of the step's.
            if step in update.steps and (harm.reached == "the loss" or update.scaler is None):
                context = self._context
                return context.replayer.search(
                    KIND, value_search.explain, context, harm, step, update.optimizer, replayed=False
                )
        return None

    def _locate(self, update: Update, scale: float, together: bool) -> Finding | NotRun | None:
        context = self._context
        finding = context.replayer.search(KIND, value_search.locate, context, update, scale=scale, together=together)
        if self._host.replays_together and self._peers.world_size > 1 and context.replayer.sandbox.was_interrupted:
            # FSDP is left in the middle of a step, from which it cannot train on.
            why = finding.reason if isinstance(finding, NotRun) else None
            context.reporter.stop(finding or value_search.unlocated(context, update.steps, why))
        return finding

    def reset(self) -> None:
        self._detector, self._steps_to_trace = None, 0
