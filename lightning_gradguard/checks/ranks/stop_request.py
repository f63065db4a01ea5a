"""Ending a fit on all ranks together, for a warning in `stop_on` that only one of them may have seen."""

from __future__ import annotations

from collections.abc import Sequence

from lightning_gradguard.checks.context import Context
from lightning_gradguard.finding import Finding
from lightning_gradguard.gate.numbers import Numbers
from lightning_gradguard.gate.roles import Alarm, Rule
from lightning_gradguard.gate.update import Update


class StopRequestRule(Rule):
    """Objects to the next update once any rank has asked to stop. That costs an exchange before every update."""

    name, width = "the ranks' requests to stop", 1

    def __init__(self, context: Context) -> None:
        self._reporter = context.reporter

    @staticmethod
    def suits(context: Context) -> bool:
        return context.peers.board is not None and any(guard.stop_on for guard in context.policy.guards)

    def measure(self, update: Update) -> Sequence[float]:
        return [self._reporter.requested_stop is not None and update.exchange_id is not None]

    def test(self, update: Update, total: Numbers, sums: Sequence[float]) -> Alarm | None:
        if not sums[0]:
            return None
        own, self._reporter.requested_stop = self._reporter.requested_stop, None
        return Alarm(own or Finding("rank_desync", "info", "another rank asks to stop", "", "observed"), lambda: own)
