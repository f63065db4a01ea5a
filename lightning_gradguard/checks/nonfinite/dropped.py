"""Losses that are not finite, and that the step itself swaps for nothing, so that no gradient ever shows them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from torch import Tensor

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.nonfinite import value_search
from lightning_gradguard.checks.roles import Check, Findings
from lightning_gradguard.checks.wording import with_ignore_note
from lightning_gradguard.finding import Finding, with_notes
from lightning_gradguard.gate.update import Update
from lightning_gradguard.monitor.history import Entry
from lightning_gradguard.monitor.layout import BatchLayout
from lightning_gradguard.replay.replayer import NotRun
from lightning_gradguard.replay.step import Step
from lightning_gradguard.support import torch_private
from lightning_gradguard.support.tensors import is_nonfinite
from lightning_gradguard.trace.nonfinite import Harm
from lightning_gradguard.trace.observer import FunctionCall, Observer
from lightning_gradguard.trace.places import Places
from lightning_gradguard.trace.provenance import Provenance
from lightning_gradguard.trace.rows import Rows

KIND = "nonfinite_forward"  # whose options hold until the cause is known

_IN_A_ROW = 10  # steps
_IDLE_FIRST = 3  # steps that train nothing, before any is followed
_LOOK_AGAIN = 10  # times as many, after a look has found a finite loss
_DROPPED = f"the step dropped such a loss {_IN_A_ROW} times in a row, and so trains nothing"


class _Losses(Observer):
    """Notes whether a step computes a scalar that has a graph and is not finite, and if it can, what caused that."""

    def __init__(self, provenance: Provenance | None) -> None:
        self._provenance = provenance
        self.has_bad_one = False
        self.harm: Harm | None = None

    def after_function(self, call: FunctionCall) -> None:
        value = call.result
        if isinstance(value, Tensor) and value.grad_fn is not None and not value.ndim:
            with torch_private.without_modes():
                self.has_bad_one |= (is_bad := is_nonfinite(value.detach()))
                if is_bad and self._provenance is not None and (cause := self._provenance.cause_of(value)) is not None:
                    self.harm = Harm(cause, "the loss")


class DroppedLossCheck(Check):
    """Follows live steps once several in a row have given no gradient, to see whether their losses are finite."""

    name = "the check for dropped losses"

    def __init__(self, context: Context) -> None:
        self._context, self._follower = context, context.follower
        self._idle = self._bad = 0  # steps in a row: that trained nothing, and of those, with a bad loss
        self._next_look = _IDLE_FIRST
        self._losses: _Losses | None = None
        self._norm: float | None = None  # of the gradients of the running batch's updates
        self.is_dropping = False  # as has been reported

    def begin_step(self, step: Step) -> None:
        self._losses, is_last = None, self._bad == _IN_A_ROW - 1
        if self._idle < self._next_look or self.is_dropping or (tracer := self._follower.request()) is None:
            return
        provenance = None
        if is_last and not self._context.host.sharded:
            self._follower.request(ops=True)
            rows = Rows(self._follower.batch, BatchLayout(self._follower.batch, step.draws))
            provenance = Provenance(Places(self._context.module_index, self._follower.batch), rows)
            tracer.observers += [rows, provenance]
        self._losses = _Losses(provenance)
        tracer.observers.append(self._losses)

    def before_update(self, update: Update) -> None:
        if update.stats is not None:
            self._norm = (self._norm or 0) + update.stats.norm

    def review(self, entries: Sequence[Entry]) -> None:
        if entries and not entries[-1].norm:
            self.watching = True

    def end_batch(self) -> Findings:
        step, (norm, self._norm), (losses, self._losses) = (
            self._context.step_buffer.latest,
            (self._norm, None),
            (self._losses, None),
        )
        has_no_loss = step is not None and not (step.losses or step.unread_losses)
        is_bad = losses is not None and losses.has_bad_one and self._follower.has_followed
        if step is None or (norm is None and not has_no_loss and not is_bad):
            return None  # its gradients are waiting for an update
        if norm and not has_no_loss:
            self.reset()
            return None
        self._idle, self._bad, self.watching = self._idle + 1, (self._bad + 1) * is_bad, True
        if not is_bad and self._idle > self._next_look:
            self._next_look *= _LOOK_AGAIN
        return [self._finding(step, losses)] if self._bad == _IN_A_ROW and losses is not None else None

    def reset(self) -> None:
        self._idle, self._bad, self._next_look, self.watching, self.is_dropping = 0, 0, _IDLE_FIRST, False, False

    def _finding(self, step: Step, losses: _Losses) -> Finding:
        self.is_dropping, context = True, self._context
        finding: Finding | NotRun | None = None
        if losses.harm is not None:
            finding = context.replayer.search(
                KIND, value_search.explain, context, losses.harm, step, None, replayed=False
            )
        if not isinstance(finding, Finding):
            finding = value_search.unlocated(context, [step], "it could not be traced to an op")
            finding = dataclasses.replace(finding, kind=KIND, summary="the loss is not finite")
        return dataclasses.replace(with_ignore_note(with_notes(finding, _DROPPED)), severity="warning")
