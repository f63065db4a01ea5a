"""The check of weights that change outside any step that the guard can intercept, as with SAM or inside backward."""

from __future__ import annotations

import dataclasses
import math
from functools import partial

from torch import Tensor

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.nonfinite import state_findings, value_search
from lightning_gradguard.checks.nonfinite.state import KIND, StateRule
from lightning_gradguard.checks.roles import Check, Findings
from lightning_gradguard.finding import Finding, with_notes
from lightning_gradguard.gate.update import Update
from lightning_gradguard.monitor.norms import read_norms
from lightning_gradguard.replay.step import Step

_FIRST_LOOKS, _LATER_LOOKS = 32, 4  # batches, from the start and from each later inspection
_MOST_SEARCHES = 32  # for the causes of bad gradients, in a program that may meet many and drop them all
_BY_HAND = "the weights are updated with no optimizer, so the guard could not stop that update"


class UnguardedUpdateCheck(Check):
    """Reads unguarded weights after every batch, so that a bad update is reported in the batch that made it.

    A trainable weight is unguarded if its optimizer has not been seen to step with gradients. If none of them changes,
    they are read only for a few batches.
    """

    name = "the check for updates outside a step"

    def __init__(self, context: Context, state: StateRule) -> None:
        self._host, self._state = context.host, state
        self._guarded: dict[int, list[Tensor]] = {}  # by optimizer's id: the parameters behind its master copies
        self._parameters: list[Tensor] | None = None
        self._norms: list[float] | None = None
        self._looks: float = _FIRST_LOOKS
        self._has_updated = False
        self._gap = self._longest_gap = 0  # batches with no update, in a row
        self._step_buffer, self._context = context.step_buffer, context
        self._cause: Finding | None = None  # of this batch's non-finite gradients, which the program may yet leave out
        self._searches = 0

    def begin_step(self, step: Step) -> None:
        self._cause = None
        if self.inspecting:
            self.watching = True
            self._looks, self._parameters = max(self._looks, _LATER_LOOKS), None

    def after_backward(self, loss: Tensor) -> None:
        """Locate a bad gradient in a program with no optimizer, while the weights are still those that made it."""
        step = self._step_buffer.latest
        if self._host.optimizers or step is None or not self._looks or self._cause is not None:
            return
        weights = self._unguarded()
        norms, losses = read_norms([p.grad for p in weights if p.grad is not None], step.unread_losses)
        step.losses, step.unread_losses = step.losses + losses, []
        if not math.isfinite(sum(norms)) and self._searches < _MOST_SEARCHES:
            context, self._searches = self._context, self._searches + 1
            if context.replayer.why_not(step) is None and not self._state.new_poison():
                search = partial(value_search.cause_in, context, step, None, weights, 1.0, hooks=False)
                self._cause = context.replayer.search(KIND, search) or None

    def after_update(self, update: Update) -> None:
        self._has_updated, self._longest_gap, self._gap = True, max(self._longest_gap, self._gap), 0
        if id(update.optimizer) not in self._guarded and update.stats is not None and update.stats.parameters:
            self._guarded[id(update.optimizer)] = list(update.model_parameters)
            self._parameters = self._norms = None
            self._looks = min(self._looks, _FIRST_LOOKS)

    def end_batch(self) -> Findings:
        step, self._gap = self._step_buffer.latest, self._gap + 1 if self._gap or not self._step_buffer.stepped else 0
        self.watching = bool(self._looks or (self._gap and not self._host.automatic))
        if self._gap == 2 * self._longest_gap + 3 and self._guarded and not self._host.automatic:
            # The program has stopped calling its optimizers, and may have gone over to other means.
            self._guarded, self._parameters, self._norms = {}, None, None
            self._looks, self.watching = max(self._looks, _LATER_LOOKS), True
        if not self._looks or step is None or (self._host.automatic and not self._has_updated):
            return None
        self._looks -= 1
        if not (parameters := self._unguarded()):
            self._looks = 0 if self._host.automatic else self._looks  # there the same optimizer steps to the end
            return None
        before, self._norms = self._norms, read_norms(parameters)[0]
        if repr(before) == repr(self._norms):
            return None
        if before is not None and len(before) == len(self._norms):
            self._looks = math.inf
        return None if math.isfinite(sum(self._norms)) else self._explain(step)

    def _unguarded(self) -> list[Tensor]:
        if self._parameters is None:
            guarded = [optimizer for optimizer in self._host.optimizers if id(optimizer) in self._guarded]
            behind_copies = {id(parameter) for parameters in self._guarded.values() for parameter in parameters}
            self._parameters = [p for p in self._host.module_index.unheld(guarded) if id(p) not in behind_copies]
        return self._parameters

    def _explain(self, step: Step) -> Findings:
        index = self._host.module_index
        unheld = set(index.names_of(index.unheld(self._host.optimizers)))
        # What no optimizer holds, on a sound batch, is more likely written by a line that can be found.
        by_a_line = not state_findings.troubles_of(step) and all(p.name in unheld for p in self._state.new_poison())
        found = self._state.scan(outside=None if by_a_line and self._cause is None else step)
        if self._cause is None or not found:
            return found
        return [dataclasses.replace(with_notes(self._cause, _BY_HAND), parameters=found[0].parameters)]
