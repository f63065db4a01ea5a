"""Finding the one diagnosis of an alarm that all ranks share, without diagnosing a known cause on every step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable

from lightning_gradguard.distributed.communicator import ChannelLost, Communicator
from lightning_gradguard.finding import Finding, with_notes
from lightning_gradguard.gate.roles import Alarm
from lightning_gradguard.report.reporter import Reporter

_MOST_SIGNATURES = 256
_RETRIES = 32  # further looks at a fault that has not been located yet
_MOST_STOPS = 3  # looks at one that stops the run, which a program that catches the error can meet again and again


class Explanations:
    """A cache of each kind of alarm's diagnosis. Every rank sees the same alarms, so all diagnose at the same times."""

    def __init__(self, peers: Communicator, reporter: Reporter) -> None:
        self._peers, self._reporter, self._supervisor = peers, reporter, reporter.supervisor
        self._occurrences: Counter[Hashable] = Counter()
        self._stops: Counter[Hashable] = Counter()
        self._known: dict[Hashable, Finding | None] = {}

    def of(self, alarm: Alarm, key: Hashable, stops: Callable[[Finding], bool]) -> tuple[Finding | None, bool]:
        """Return an alarm's finding, and whether it is newly diagnosed. If so, all ranks must then call `settle`."""
        if len(self._occurrences) > _MOST_SIGNATURES:
            self._occurrences, self._stops, self._known = Counter(), Counter(), {}
        self._occurrences[key] += 1
        count, finding = self._occurrences[key], self._known.get(key)
        # Two causes can look alike from outside, so look again, at ever longer intervals.
        fresh = alarm.signature is None or count.bit_count() == 1
        if finding is not None and stops(finding):
            self._stops[key] += 1
            fresh |= self._stops[key] <= _MOST_STOPS
        elif finding is not None and finding.certainty == "unlocated" and finding.severity != "info":
            fresh |= count < _RETRIES
        if fresh:
            finding = self._known[key] = self._explain(alarm)
        return finding, fresh

    def _explain(self, alarm: Alarm) -> Finding | None:
        self._peers.begin_round()
        finding = self._supervisor.attempt("the diagnosis", alarm.explain)
        if finding is None and alarm.harmful:
            finding = with_notes(alarm.finding, "the diagnosis gave no answer")
        finding = finding and self._reporter.in_context(finding)
        try:
            return self._peers.choose(finding)
        except ChannelLost as error:
            self._supervisor.note("agreeing with the other ranks", error)
            return finding
