"""Taking a skipped batch back out of logged means and metrics, where its NaN would stay for the epoch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from torch import Tensor
from torchmetrics import Metric

from lightning_gradguard.core.adapter import Adapter
from lightning_gradguard.core.check import Check
from lightning_gradguard.replay.step import Step, TensorCopies
from lightning_gradguard.replay.step_buffer import StepBuffer
from lightning_gradguard.support.tensors import overwrite, size_of, values_of

_SHARE_OF_BUDGET = 16  # one part in so many


class _Saved:
    """Metrics as they were. ``logged`` ones only ever replace their tensors, so those need no copy."""

    def __init__(self, metrics: Sequence[Metric], logged: Sequence[Metric], room: int, spare: _Saved | None) -> None:
        self.attributes = {id(metric): (metric, dict(vars(metric))) for metric in (*metrics, *logged)}
        states = [state for metric in metrics for state in metric.metric_state.values()]
        self.lengths = {id(state): len(state) for state in states if isinstance(state, list)}
        tensors = {id(s): s for s in states if isinstance(s, Tensor) and values_of(s) is s}.values()
        fitting = [tensor for tensor in sorted(tensors, key=size_of) if (room := room - size_of(tensor)) >= 0]
        self.copies: TensorCopies = TensorCopies(fitting, None if spare is None else spare.copies)
        self.counts = {key: metric.update_count for key, (metric, _) in self.attributes.items()}

    def restore(self, logged: Sequence[Metric]) -> None:
        """Only those that have been updated since, and not reset."""
        copies = {id(tensor): copy for tensor, copy in self.copies.pairs()}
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


class MetricRollback(Check):
    """Saves them before each window of batches. It finds no fault."""

    name = "taking a skipped batch out of the metrics"
    sees_every_batch = True

    def __init__(self, adapter: Adapter, kept: StepBuffer) -> None:
        self._adapter, self._kept = adapter, kept
        self._metrics: list[Metric] = []
        self._saved: _Saved | None = None

    def begin_step(self, step: Step) -> None:
        adapter = self._adapter
        if self.inspecting or self._saved is None:
            self._metrics = [module for _, module in adapter.module_index.modules if isinstance(module, Metric)]
        if self._saved is None or not adapter.automatic or len(self._kept.steps) == 1:
            room = self._kept.budget.healthy // _SHARE_OF_BUDGET
            self._saved = _Saved(self._metrics, adapter.logged_metrics(), room, self._saved)

    def ordinary_up_to(self) -> float:
        return math.inf

    def after_skip(self, steps: Sequence[Step]) -> None:
        if self._saved is not None:
            self._restore(self._saved)
        if self._saved is not None and not (steps and steps[-1].is_over):
            self._adapter.before_batch_is_logged(partial(self._restore, self._saved))  # later hooks may log too

    def reset(self) -> None:
        self._saved = None

    def _restore(self, saved: _Saved) -> None:
        saved.restore(self._adapter.logged_metrics())
