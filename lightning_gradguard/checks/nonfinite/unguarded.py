"""Weights that move outside any step that the guard can intercept: in SAM's two steps, say, or inside backward."""

from __future__ import annotations

import math

from torch import Tensor

from lightning_gradguard.checks.nonfinite import state_findings
from lightning_gradguard.checks.nonfinite.state import StateCheck
from lightning_gradguard.core.adapter import Adapter
from lightning_gradguard.core.check import Check, Findings
from lightning_gradguard.core.update import PendingUpdate
from lightning_gradguard.monitor.norms import read_norms
from lightning_gradguard.replay.step import Step

_FIRST_LOOKS, _LATER_LOOKS = 32, 4  # batches, from the start and from each later inspection


class UnguardedUpdateCheck(Check):
    """Reads such weights after every batch, so that a bad update is reported in its own.

    They are the trainable ones whose optimizer has not been seen to step with gradients. Those that stand still are
    read only for a few batches.
    """

    name = "the check for updates outside a step"

    def __init__(self, adapter: Adapter, state: StateCheck) -> None:
        self._adapter, self._state = adapter, state
        self._guarded: dict[int, list[Tensor]] = {}  # by optimizer's id: the parameters that it borrows
        self._parameters: list[Tensor] | None = None
        self._norms: list[float] | None = None
        self._looks: float = _FIRST_LOOKS
        self._has_updated = False
        self._gap = self._longest_gap = 0  # batches between two updates
        self._step: Step | None = None

    def begin_step(self, step: Step) -> None:
        self._step = step
        if self.inspecting:
            self.due = True
            self._looks, self._parameters = max(self._looks, _LATER_LOOKS), None

    def after_update(self, update: PendingUpdate) -> None:
        self._has_updated, self._longest_gap, self._gap = True, max(self._longest_gap, self._gap), 0
        if id(update.optimizer) not in self._guarded and update.stats is not None and update.stats.parameters:
            self._guarded[id(update.optimizer)] = list(update.borrowed)
            self._parameters = self._norms = None
            self._looks = min(self._looks, _FIRST_LOOKS)

    def end_batch(self) -> Findings:
        step, self._step = self._step, None
        self.due, self._gap = bool(self._looks) or not self._adapter.automatic, self._gap + 1
        if self._gap == 2 * self._longest_gap + 2 and self._guarded and not self._adapter.automatic:
            # The program has stopped calling its optimizers, and may have gone over to other means.
            self._guarded, self._parameters, self._norms = {}, None, None
            self._looks = max(self._looks, _LATER_LOOKS)
        if not self._looks or step is None or (self._adapter.automatic and not self._has_updated):
            return None
        self._looks -= 1
        if not (parameters := self._unguarded()):
            self._looks = 0 if self._adapter.automatic else self._looks  # there the same optimizer steps to the end
            return None
        before, self._norms = self._norms, read_norms(parameters)[0]
        if repr(before) == repr(self._norms):
            return None
        if before is not None and len(before) == len(self._norms):
            self._looks = math.inf
        return None if math.isfinite(sum(self._norms)) else self._explain(step)

    def _unguarded(self) -> list[Tensor]:
        if self._parameters is None:
            guarded = [optimizer for optimizer in self._adapter.optimizers if id(optimizer) in self._guarded]
            borrowed = {id(parameter) for parameters in self._guarded.values() for parameter in parameters}
            self._parameters = [p for p in self._adapter.module_index.unheld(guarded) if id(p) not in borrowed]
        return self._parameters

    def _explain(self, step: Step) -> Findings:
        index = self._adapter.module_index
        unheld = set(index.names_of(index.unheld(self._adapter.optimizers)))
        # What no optimizer holds, on a sound batch, is more likely written by a line that can be found.
        by_a_line = not state_findings.troubles_of(step) and all(p.name in unheld for p in self._state.new_poison())
        return self._state.scan(outside=None if by_a_line else step)
