"""The decision before each optimizer step, which all ranks take together: go on, skip it, or stop."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter, defaultdict
from typing import Any, NamedTuple, NoReturn

from lightning_gradguard.checks import gradient_spike, nonfinite_state, scale_collapse
from lightning_gradguard.engine import value_search
from lightning_gradguard.engine.live import Live
from lightning_gradguard.engine.remedy import Remedy
from lightning_gradguard.engine.run import Run, Update
from lightning_gradguard.engine.state_watch import StateWatch
from lightning_gradguard.finding import Finding, with_notes
from lightning_gradguard.response.peers import ChannelLost, PeerFailed
from lightning_gradguard.sentinel.inventory import parameters_of
from lightning_gradguard.sentinel.overflows import LOWEST_USEFUL_SCALE, Overflows
from lightning_gradguard.sentinel.reading import Reading
from lightning_gradguard.sentinel.spikes import Baseline, Spike
from lightning_gradguard.sentinel.state import Poison
from lightning_gradguard.support import words
from lightning_gradguard.support.nested import nonfinite_fields
from lightning_gradguard.support.tensors import is_nonfinite

_VALUE_KINDS = ("nonfinite_input", "nonfinite_forward", "nonfinite_backward")
_LARGEST_NORM = 1e150  # whose square still fits a double


class Symptoms(NamedTuple):
    """Counts of ranks, once summed."""

    gradients: float = 0  # not finite, and about to be applied
    overflow: float = 0  # not finite, and the scaler will skip the step
    masked: float = 0  # not finite after backward, but made so by clipping or a hook
    loss: float = 0
    buffers: float = 0
    weights: float = 0
    learning_rate: float = 0
    tainted_batch: float = 0
    square_norm: float = 0
    mean_loss: float = 0
    members: float = 0


class Gate:
    def __init__(self, run: Run, state: StateWatch, live: Live) -> None:
        self._run, self._state, self._live = run, state, live
        self.remedy = Remedy(run, state)
        self.baselines: defaultdict[int, Baseline] = defaultdict(Baseline)
        self.overflows: defaultdict[int, Overflows] = defaultdict(Overflows)
        self._occurrences: Counter[object] = Counter()
        self._verdicts: dict[object, Finding | None] = {}
        self._unexplained = 0
        self._wants_values = run.policy.wants(*_VALUE_KINDS, "nonfinite_state")

    def decide(self, update: Update, occasion: int, buffers: list[Poison]) -> None:
        run, local = self._run, Symptoms()
        if update.reading is not None:
            local = run.attempt("the check for non-finite values", self._assess, update, buffers) or local
        total = self._agree(local, occasion)
        update.overflowed = bool(total.overflow)
        spike, collapsing = run.attempt("the check for spikes", self._track, update, total) or (None, False)
        faulty = total.gradients or total.masked or total.loss or total.buffers or total.weights or total.learning_rate
        if update.vetoed or self.remedy.has_let_harm_through:
            return
        if (faulty and self._wants_values) or collapsing or spike is not None:
            self._respond(update, total, buffers, spike if not faulty else None, collapsing=collapsing)
        elif not update.overflowed:
            self.remedy.skips.note_clean_step()

    def _assess(self, update: Update, buffers: list[Poison]) -> Symptoms:
        first, final = update.reading, update.final or update.reading
        assert first is not None and final is not None
        spoiled, losses = not math.isfinite(final.norm), sum(first.losses)
        # A scaler looks once, when it unscales. It misses what comes later, and everything at a scale of zero.
        protected = update.scaler is not None and (final.found_inf if update.unscaled else bool(final.scale))
        overflow = protected and (spoiled or final.found_inf)
        bad_loss = not all(map(math.isfinite, first.losses))
        if spoiled or bad_loss:
            steps = self._run.window.feeding(update.index)
            bad_loss = any(map(value_search.has_bad_loss, steps)) and (spoiled or not self._spoils_another(update))
        troubled = bad_loss or (spoiled and not overflow)
        return Symptoms(
            gradients=spoiled and not overflow,
            overflow=overflow,
            masked=not (spoiled or overflow or math.isfinite(first.norm)),
            loss=bad_loss,
            buffers=bool(buffers),
            weights=self._state.suspects_start and bool(self._state.new_poison()),
            learning_rate=not all(map(math.isfinite, first.learning_rates)),
            tainted_batch=troubled and any(nonfinite_fields(step.batch) for step in self._run.window.steps),
            square_norm=min(first.norm, _LARGEST_NORM) ** 2 if math.isfinite(first.norm) else 0,
            mean_loss=losses if math.isfinite(losses) else 0,
            members=len(first.parameters),
        )

    def _spoils_another(self, update: Update) -> bool:
        """A bad loss that belongs to an optimizer which has yet to step is reported when that one does."""
        others = (optimizer for optimizer in self._run.host.optimizers if optimizer is not update.optimizer)
        return any(p.grad is not None and is_nonfinite(p.grad) for other in others for p in parameters_of(other))

    def _agree(self, local: Symptoms, occasion: int) -> Symptoms:
        if self._run.peers.world_size == 1:
            return local
        try:
            return Symptoms(*self._run.peers.total(local, occasion))
        except PeerFailed as failure:
            self._stop_with(failure.finding)
        except ChannelLost as error:
            self._run.report_internal("agreeing with the other ranks", error)
            return local

    def _stop_with(self, finding: Finding) -> NoReturn:
        self.remedy.put_buffers_back(self._run.window.steps)
        self._run.stop_alone(finding)

    def _track(self, update: Update, total: Symptoms) -> tuple[Spike | None, bool]:
        """Keep the running records. Every rank has the same totals, and so reaches the same verdicts."""
        run, reading = self._run, update.reading
        ranks = run.peers.world_size if run.peers.in_agreement else 1
        norm = math.sqrt(total.square_norm / (1 if run.host.sharded else ranks))
        sound = not (total.gradients or total.overflow or total.masked or total.loss)
        collapsing, spike = False, None
        if reading is not None and update.scaler is not None and reading.scale is not None and total.members:
            collapsing = self.overflows[update.index].note_step(reading.scale, overflowed=update.overflowed)
        # A line search tries wild points on purpose.
        if sound and total.members and update.rollback is None and run.policy.wants("gradient_spike"):
            factor = run.policy.options("gradient_spike").spike_factor
            spike = self.baselines[update.index].observe(norm, round(total.members), factor)
        return spike, collapsing and run.policy.wants("scale_collapse")

    def _respond(
        self, update: Update, total: Symptoms, buffers: list[Poison], spike: Spike | None, *, collapsing: bool
    ) -> None:
        run = self._run
        signature = (update.index, spike is not None, *(bool(count) for count in total[:8]))
        self._occurrences[signature] += 1
        count = self._occurrences[signature]
        # Two causes can look alike from outside, so look again, at ever longer intervals.
        fresh = count & (count - 1) == 0 or collapsing or bool(total.weights) or self._verdicts.get(signature) is None
        fresh |= (
            self._unexplained > 1
            and signature in self._verdicts
            and count < 64
            and _is_vague(self._verdicts[signature])
        )
        if fresh:
            finding = run.attempt("the diagnosis", self._explain, update, total, buffers, spike, collapsing)
            if finding is None and total.gradients:
                finding = value_search.unlocated(run, run.window.feeding(update.index), run.replay_failure)
            finding = self._choose(finding)
            if not collapsing:
                self._verdicts[signature] = finding
            if _is_vague(finding):
                self._unexplained += 1
                if self._unexplained > 1 or run.host.unreplayable is not None:
                    self._live.trace_values()
        else:
            finding = self._verdicts[signature]
        if finding is None or (finding.severity == "info" and finding.kind == "nonfinite_state"):
            self._state.scanner.accept(buffers)
        self.remedy.apply(update, finding, buffers, fresh=fresh, shared=bool(total.gradients or total.overflow))

    def _choose(self, finding: Finding | None) -> Finding | None:
        try:
            return self._run.peers.choose(finding)
        except ChannelLost as error:
            self._run.report_internal("agreeing with the other ranks", error)
            return finding

    def _explain(
        self, update: Update, total: Symptoms, buffers: list[Poison], spike: Spike | None, collapsing: bool
    ) -> Finding | None:
        run, reading = self._run, update.reading
        if spike is not None:
            return None if reading is None else self._explain_spike(update, reading, spike)
        poisons = self._state.new_poison()
        finding = None
        if total.gradients or total.masked or total.loss or collapsing:
            # Sharded ranks replay together even if one of them has its answer already.
            finding = self._explain_values(update, total, collapsing) if run.host.sharded or not poisons else None
        if poisons:
            finding = self._state.explain_weights(poisons)
            self._state.condemn(poisons)
        elif reading is not None and not all(map(math.isfinite, reading.learning_rates)):
            finding = run.stamp(nonfinite_state.learning_rate(update.index, reading.learning_rates))
        elif buffers and not (total.gradients or total.loss) and (finding is None or finding.severity != "error"):
            finding = self._state.explain_buffers(buffers) or finding
        return finding

    def _explain_values(self, update: Update, total: Symptoms, collapsing: bool) -> Finding | None:
        run, reading = self._run, update.final or update.reading
        steps = run.window.feeding(update.index)
        why = run.why_no_replay(steps[-1] if steps else None, together=True)
        traced = [(step, harm) for step, harm in self._live.harms if step in steps and not collapsing]
        if traced:
            finding = run.diagnose(
                "nonfinite_forward",
                value_search.explain,
                run,
                traced[0][1],
                traced[0][0],
                update.optimizer,
                replayed=False,
            )
        elif why is None:
            scale = LOWEST_USEFUL_SCALE if collapsing else 1.0
            finding = run.diagnose("nonfinite_forward", value_search.locate, run, steps, update.optimizer, scale=scale)
        else:
            finding = None
        current_scale = reading.scale if reading is not None and reading.scale is not None else 1.0
        if finding is None:
            if collapsing and current_scale >= LOWEST_USEFUL_SCALE and not (total.loss or total.gradients):
                return None  # a lower scale will cure it
            finding = value_search.unlocated(run, steps, why or run.replay_failure)
        spoiled = [] if update.reading is None else run.inventory.names_of(update.reading.spoiled or reading.spoiled)  # type: ignore[union-attr]
        if finding.kind != "nonfinite_state":
            finding = dataclasses.replace(finding, parameters=tuple(spoiled), optimizer=update.index)
        if collapsing or (update.scaler is not None and current_scale < LOWEST_USEFUL_SCALE):
            return scale_collapse.finding_for(finding, current_scale, self.overflows[update.index])
        return self._graded(finding, update, total)

    def _graded(self, finding: Finding, update: Update, total: Symptoms) -> Finding:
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

    def _explain_spike(self, update: Update, reading: Reading, spike: Spike) -> Finding:
        run = self._run
        ranked = sorted(zip(reading.norms, reading.parameters, strict=True), key=lambda pair: -pair[0])
        largest = run.inventory.names_of(parameter for norm, parameter in ranked if norm >= ranked[0][0] / 3)
        # The gradients of a window are mixed, so its largest loss is the best guide to the batch.
        step = max(run.window.feeding(update.index), key=lambda step: abs(sum(step.losses)), default=None)
        loss = sum(step.losses) if step is not None and step.losses else None
        finding = gradient_spike.finding_for(spike, update.index, largest, loss, None if step is None else step.batch)
        if len(run.window.feeding(update.index)) > 1 or run.peers.world_size > 1:
            among = words.listing(["batches"] * (len(run.window.steps) > 1) + ["ranks"] * (run.peers.world_size > 1))
            finding = with_notes(finding, f"of the {among} that share this gradient, this one had the largest loss")
        return run.stamp(finding, None if step is None else step.moment)

    def state_dict(self) -> dict[str, Any]:
        return {
            "baselines": {str(index): baseline.state_dict() for index, baseline in self.baselines.items()},
            "overflows": {str(index): overflows.state_dict() for index, overflows in self.overflows.items()},
            "skips": self.remedy.skips.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for index, baseline in state["baselines"].items():
            self.baselines[int(index)].load_state_dict(baseline)
        self.overflows.update({int(index): Overflows(**fields) for index, fields in state["overflows"].items()})
        self.remedy.skips.load_state_dict(state["skips"])


def _is_vague(finding: Finding | None) -> bool:
    return finding is not None and finding.certainty == "unlocated" and finding.kind in _VALUE_KINDS
