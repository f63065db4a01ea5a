"""The removal of a skipped batch from logged means and metrics, where its NaN would stay for the whole epoch."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lightning_gradguard.checks.context import Context
from lightning_gradguard.gate.roles import Restorer, Undoing
from lightning_gradguard.replay.step import Step, TensorCopies
from lightning_gradguard.support.ownership import is_metric
from lightning_gradguard.support.tensors import overwrite, size_of, values_of

if TYPE_CHECKING:
    from torchmetrics import Metric

_SHARE_OF_BUDGET = 16  # the copies may take 1/16 of the memory budget


class _Saved:
    """A snapshot of the metrics' states. The ``logged`` ones only ever replace their tensors, so they need no copy."""

    def __init__(self, metrics: Sequence[Metric], logged: Sequence[Metric], room: int, spare: _Saved | None) -> None:
        self.attributes: dict[int, tuple[Metric, dict[str, object]]] = {}
        self.counts: dict[int, int] = {}
        for metric in (*metrics, *logged):
            self.attributes[id(metric)], self.counts[id(metric)] = (metric, dict(vars(metric))), metric.update_count
        self.lengths: dict[int, int] = {}
        self.copies: TensorCopies | None = None
        if metrics:
            states = [state for metric in metrics for state in metric.metric_state.values()]
            self.lengths = {id(state): len(state) for state in states if isinstance(state, list)}
            tensors = {id(s): s for s in states if isinstance(s, Tensor) and values_of(s) is s}.values()
            fitting = [tensor for tensor in sorted(tensors, key=size_of) if (room := room - size_of(tensor)) >= 0]
            self.copies = TensorCopies(fitting, None if spare is None else spare.copies)

    def restore(self, logged: Sequence[Metric]) -> None:
        """Restore the metrics that were updated, and not reset, since the snapshot. Reset newly ``logged`` ones."""
        copies = {id(tensor): copy for tensor, copy in (self.copies.pairs() if self.copies else ())}
        for key, (metric, attributes) in self.attributes.items():
            if metric.update_count > self.counts[key]:
                vars(metric).update(attributes)
                for state in metric.metric_state.values():
                    if id(state) in copies and isinstance(state, Tensor):
                        overwrite(state, copies[id(state)])
                    elif id(state) in self.lengths and isinstance(state, list):
                        del state[self.lengths[id(state)] :]
        for metric in logged:
            if id(metric) not in self.attributes and metric.metric_state:
                metric.reset()


class MetricRestorer(Restorer):
    """Saves the metrics before each gradient accumulation window, and restores them after a skipped update."""

    name, saves = "taking a skipped batch out of the metrics", True

    def __init__(self, context: Context) -> None:
        self._host, self._step_buffer = context.host, context.step_buffer
        self._metrics: list[Any] = []
        self._modules: object = None  # the index's list, in which those were found
        self._saved: _Saved | None = None

    def save(self, step: Step) -> None:
        host = self._host
        if self._modules is not host.module_index.modules:
            self._modules = host.module_index.modules
            self._metrics = [module for _, module in host.module_index.modules if is_metric(module)]
        if self._saved is None or not host.automatic or len(self._step_buffer.steps) == 1:
            room = self._step_buffer.budget.healthy // _SHARE_OF_BUDGET
            self._saved = _Saved(self._metrics, host.logged_metrics(), room, self._saved)

    def restore(self, undoing: Undoing) -> None:
        if self._saved is not None and undoing.is_skip:
            self._restore(self._saved)
            if not (undoing.steps and undoing.steps[-1].is_over):
                self._host.before_batch_is_logged(partial(self._restore, self._saved))  # later hooks may log too

    def reset(self) -> None:
        self._saved = None

    def _restore(self, saved: _Saved) -> None:
        saved.restore(self._host.logged_metrics())
