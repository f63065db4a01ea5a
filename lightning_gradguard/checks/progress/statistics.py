"""The gradient statistics that `GradientMonitor` logs. It finds no fault."""

from __future__ import annotations

from collections.abc import Sequence

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.roles import Check
from lightning_gradguard.gate.numbers import Numbers
from lightning_gradguard.gate.roles import Rule
from lightning_gradguard.gate.update import Update
from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.monitor.statistics import Statistics
from lightning_gradguard.replay.step import Step


class StatisticsLog(Rule, Check):
    """Collects gradient norms to log. Those of modules are summed over the ranks only in a batch that is logged."""

    name, always_watches = "its statistics", True

    def __init__(self, context: Context, depth: int) -> None:
        self._host, self._depth = context.host, depth
        self._statistics = Statistics(context.host.module_index, depth)
        self._modules: list[str] = []

    def begin_step(self, step: Step) -> None:
        is_due = self._depth and self._host.logs_this_batch()
        self._modules = []
        if is_due:
            self._modules = self._statistics.modules(p for each in self._host.optimizers for p in parameters_of(each))
        self.width = len(self._modules)

    def measure(self, update: Update) -> Sequence[float]:
        squares = self._statistics.module_squares(update.stats) if self._modules else {}
        return [squares.get(name, 0.0) for name in self._modules]

    def test(self, update: Update, total: Numbers, sums: Sequence[float]) -> None:
        by_module = [(name, square / max(total.replicas, 1)) for name, square in zip(self._modules, sums, strict=True)]
        self._statistics.note_step(
            update.index, total.norm, None if update.stats is None else update.stats.scale, by_module
        )

    def metrics(self) -> dict[str, float]:
        return self._statistics.take(len(self._host.optimizers))
