"""The gradient statistics that `GradientMonitor` logs. It finds no fault."""

from __future__ import annotations

from collections.abc import Sequence

from lightning_gradguard.core.adapter import Adapter
from lightning_gradguard.core.check import Check
from lightning_gradguard.core.symptoms import Symptoms
from lightning_gradguard.core.update import PendingUpdate
from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.monitor.statistics import Statistics
from lightning_gradguard.replay.step import Step


class StatisticsCheck(Check):
    """The norms of modules are summed over the ranks only in a batch that will be logged."""

    name = "its statistics"

    def __init__(self, adapter: Adapter, depth: int) -> None:
        self._adapter, self._depth = adapter, depth
        self._statistics = Statistics(adapter.module_index, depth)
        self._modules: list[str] = []

    def begin_step(self, step: Step) -> None:
        is_due = self._depth and self._adapter.logs_this_batch()
        self._modules = []
        if is_due:
            self._modules = self._statistics.modules(
                p for each in self._adapter.optimizers for p in parameters_of(each)
            )
        self.width = len(self._modules)

    def measure(self, update: PendingUpdate) -> Sequence[float]:
        squares = self._statistics.module_squares(update.stats) if self._modules else {}
        return [squares.get(name, 0.0) for name in self._modules]

    def judge(self, update: PendingUpdate, total: Symptoms, sums: Sequence[float]) -> None:
        by_module = [(name, square / max(total.replicas, 1)) for name, square in zip(self._modules, sums, strict=True)]
        self._statistics.note_step(
            update.index, total.norm, None if update.stats is None else update.stats.scale, by_module
        )

    def metrics(self) -> dict[str, float]:
        return self._statistics.take(len(self._adapter.optimizers))
