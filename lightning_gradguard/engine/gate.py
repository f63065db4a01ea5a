"""The decision before each optimizer step, which all ranks take together: go on, skip it, or stop."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from lightning_gradguard.checks.nonfinite import value_search
from lightning_gradguard.checks.nonfinite.state import StateWatch
from lightning_gradguard.checks.nonfinite.values import Diagnosis
from lightning_gradguard.core.live import Live
from lightning_gradguard.core.symptoms import Symptoms, assess
from lightning_gradguard.distributed.communicator import ChannelLost, PeerFailed
from lightning_gradguard.engine.remedy import Remedy
from lightning_gradguard.engine.run import Run, Update
from lightning_gradguard.finding import Finding
from lightning_gradguard.monitor.history import Entry, Event
from lightning_gradguard.monitor.overflows import Overflows
from lightning_gradguard.monitor.spikes import Baseline, Spike
from lightning_gradguard.monitor.statistics import Statistics

_VALUE_KINDS = ("nonfinite_input", "nonfinite_forward", "nonfinite_backward")
_AGREEING = "agreeing with the other ranks"
_MOST_SIGNATURES = 256
_RETRIES = 32  # further looks at a fault that has not been located yet
_SYMPTOMS = len(Symptoms._fields)


class Gate:
    def __init__(self, run: Run, state: StateWatch, live: Live) -> None:
        self._run, self._state, self._live = run, state, live
        self._diagnosis = Diagnosis(run, state, live)
        self.remedy = Remedy(run, state)
        self.statistics: Statistics | None = None
        self._baselines: defaultdict[int, Baseline] = defaultdict(Baseline)
        self._overflows: defaultdict[int, Overflows] = defaultdict(Overflows)
        self._occurrences: Counter[object] = Counter()
        self._verdicts: dict[object, Finding | None] = {}
        self._wants_values = run.policy.wants(*_VALUE_KINDS, "nonfinite_state")
        self._spike_factor = (
            run.policy.options("gradient_spike").spike_factor if run.policy.wants("gradient_spike") else None
        )
        self._both_skipped = 0  # steps that the scaler and the guard each count as theirs

    @property
    def skipped_steps(self) -> int:
        by_scaler = sum(overflows.skipped for overflows in self._overflows.values())
        return self.remedy.skips.total + by_scaler - self._both_skipped

    def decide(self, update: Update, occasion: int) -> None:
        run = self._run
        local = run.attempt("the check for non-finite values", assess, run, self._state, update) or Symptoms()
        squares = {} if self.statistics is None else self.statistics.module_squares(update.reading)
        sums = self._agree([*local, *squares.values()], occasion) if run.peers.world_size > 1 else None
        total = local if sums is None else Symptoms(*sums[:_SYMPTOMS])
        update.overflowed = bool(total.overflow)
        by_module = list(zip(squares, squares.values() if sums is None else sums[_SYMPTOMS:], strict=True))
        spike, collapsing = run.attempt("its running records", self._track, update, total, by_module) or (None, False)
        if update.vetoed or self.remedy.has_let_harm_through:
            return
        if (total.faulty and self._wants_values) or collapsing or spike is not None:
            self._respond(update, total, spike, collapsing=collapsing)
        if update.vetoed:
            self._both_skipped += update.overflowed
            if run.history.entries:
                run.history.entries[-1].event = "skipped"
        elif not update.overflowed:
            self.remedy.skips.note_clean_step()

    def _agree(self, values: list[float], occasion: int) -> Sequence[float]:
        try:
            return self._run.peers.total(values, occasion)
        except PeerFailed as failure:
            self.remedy.put_buffers_back(self._run.window.steps)
            self._run.stop_alone(failure.finding)
        except ChannelLost as error:
            self._run.report_internal(_AGREEING, error)
            return values

    def _track(self, update: Update, total: Symptoms, by_module: list[tuple[str, float]]) -> tuple[Spike | None, bool]:
        """Keep the running records. Every rank has the same totals, and so reaches the same verdicts."""
        run, reading, step = self._run, update.reading, self._run.window.latest
        ranks = run.peers.world_size if run.peers.in_agreement else 1
        replicas = 1 if run.host.sharded else ranks
        norm, scale = math.sqrt(total.square_norm / replicas), None if reading is None else reading.scale
        collapsing, spike = False, None
        if update.scaler is not None and scale is not None and total.members:
            collapsing = self._overflows[update.index].note_step(scale, overflowed=update.overflowed)
        # A line search tries wild points on purpose.
        if self._spike_factor and total.members and not (total.faulty or total.overflow or update.rollback):
            spike = self._baselines[update.index].observe(norm, round(total.members), self._spike_factor)
        if reading is not None and step is not None:
            event: Event | None = (
                "fault" if total.faulty else "overflow" if total.overflow else "spike" if spike else None
            )
            loss = total.loss_value / ranks if reading.losses else None
            entry = Entry(
                step.moment.global_step, update.index, loss, norm, scale, event, reading.parameters, reading.norms
            )
            run.history.entries.append(entry)
        if self.statistics is not None:
            self.statistics.note_step(
                update.index, norm, scale, [(name, square / replicas) for name, square in by_module]
            )
        return spike, collapsing and run.policy.wants("scale_collapse")

    def _respond(self, update: Update, total: Symptoms, spike: Spike | None, *, collapsing: bool) -> None:
        signature = update.index, spike is not None, total.signature
        if len(self._occurrences) > _MOST_SIGNATURES:
            self._occurrences, self._verdicts = Counter(), {}
        self._occurrences[signature] += 1
        count, finding = self._occurrences[signature], self._verdicts.get(signature)
        # Two causes can look alike from outside, so look again, at ever longer intervals.
        fresh = count.bit_count() == 1 or collapsing or (_is_vague(finding) and count < _RETRIES)
        fresh = fresh or (finding is not None and self.remedy.would_stop(finding, total))
        if fresh:
            finding = self._diagnose(update, total, spike, collapsing=collapsing)
            if not collapsing:
                self._verdicts[signature] = finding
            if _is_vague(finding) and (count > 1 or self._run.host.unreplayable is not None):
                self._live.trace_values()
        self.remedy.apply(update, finding, total, fresh=fresh)

    def _diagnose(self, update: Update, total: Symptoms, spike: Spike | None, *, collapsing: bool) -> Finding | None:
        run, diagnosis = self._run, self._diagnosis
        run.peers.begin_round()
        if spike is not None:
            finding = run.attempt("the account of a spike", diagnosis.of_spike, update, spike)
        else:
            overflows = self._overflows[update.index]
            finding = run.attempt("the diagnosis", diagnosis.of_fault, update, total, overflows, collapsing=collapsing)
        if finding is None and total.gradients:
            finding = value_search.unlocated(run, run.window.feeding(update.index), "the diagnosis itself failed")
        try:
            return run.peers.choose(finding and run.in_context(finding))
        except ChannelLost as error:
            run.report_internal(_AGREEING, error)
            return finding

    def state_dict(self) -> dict[str, Any]:
        return {
            "baselines": {str(index): baseline.state_dict() for index, baseline in self._baselines.items()},
            "overflows": {str(index): overflows.state_dict() for index, overflows in self._overflows.items()},
            "skips": self.remedy.skips.state_dict(),
            "both_skipped": self._both_skipped,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for index, baseline in state["baselines"].items():
            self._baselines[int(index)].load_state_dict(baseline)
        self._overflows.update({int(index): Overflows(**fields) for index, fields in state["overflows"].items()})
        self.remedy.skips.load_state_dict(state["skips"])
        self._both_skipped = state["both_skipped"]


def _is_vague(finding: Finding | None) -> bool:
    return finding is not None and finding.certainty == "unlocated" and finding.kind in _VALUE_KINDS
