"""One optimizer step, from its call to its return."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_gradguard.core.rollback import Rollback
from lightning_gradguard.core.veto import Veto, WithheldGradients
from lightning_gradguard.monitor.grad_stats import GradStats, Launch, Stamp, launch_stats, stamp_of
from lightning_gradguard.monitor.module_index import is_from_torch, parameters_of
from lightning_gradguard.monitor.norms import launch_norms
from lightning_gradguard.replay.step import Step
from lightning_gradguard.support.tensors import values_of
from lightning_gradguard.trace.stack import Stack


class PendingUpdate:
    """Owns the steps that fed an optimizer step, and its statistics.

    ``handle`` is the object that the scaler is given: the optimizer, or a framework's wrapper of it. ``borrowed``
    parameters lend their gradients to the optimizer's master copies.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        index: int,
        site: Stack,
        scaler: GradScaler | None,
        handle: object,
        borrowed: Sequence[Tensor],
        *,
        can_veto: bool,
    ) -> None:
        self.optimizer, self.index, self.site, self.scaler, self.handle = optimizer, index, site, scaler, handle
        self.borrowed, self.can_veto = borrowed, can_veto
        self.outer: PendingUpdate | None = None  # of an optimizer whose own `step` takes this one
        self.rollback: Rollback | None = None
        self.moved_first = False  # the optimizer wrote to the weights before it called its closure
        self.vetoed = False
        self.veto: Veto | None = None  # once it has been raised
        self.withheld: WithheldGradients | None = None
        self.overflowed = False  # on some rank, so that the scaler skips it
        self.evaluations = 0  # of its closure, which a line search or SAM calls more than once
        self.steps: list[Step] = []
        self.waiting: Sequence[Step] = ()  # those whose unread losses are read with it
        self.stats: GradStats | None = None
        self.occasion = 0  # its number, for the other ranks
        self.is_inspected = False
        self.is_shared = True  # the other ranks, if there are any, take it too
        self.is_settled = False  # it is ordinary, or will be judged later, so its step goes ahead with no more events
        self.was_applied = False  # before it was judged
        self.after_step: Callable[[], None] | None = None
        self.copies_of: Callable[[Tensor], int] | None = None  # where the model is sharded

    def begin_evaluation(self, *, unscaled: bool) -> None:
        """The gradients are there, and no hook has touched them yet."""
        self.evaluations += 1
        self.stats, self.unscaled = None, unscaled
        self.edited_late = False  # by a hook, after ``stats`` were read
        self._final: GradStats | None = None
        self._scale_of = self.scaler
        self.included: list[Tensor] = []
        self._stamp: Stamp | None = None

    @property
    def parameters(self) -> list[Tensor]:
        return [*parameters_of(self.optimizer), *self.borrowed]

    @property
    def final(self) -> GradStats | None:
        """The statistics after hooks and clipping."""
        return self.stats and (self._final or self.stats)

    @property
    def is_partly_applied(self) -> bool:
        """Whether the optimizer may have moved the weights already, with no way back."""
        return (self.evaluations > 1 or self.moved_first) and self.rollback is None

    def is_apart_from(self, optimizer: Optimizer) -> bool:
        """Whether another optimizer's step, taken inside this one, moves weights that this update does not cover."""
        return optimizer is not self.optimizer and set(self.parameters).isdisjoint(parameters_of(optimizer))

    def include(self, tensors: Sequence[Tensor]) -> slice:
        """Have the norms of other tensors read with the gradients. Returns their place in ``stats.other_norms``."""
        self.included += tensors
        return slice(len(self.included) - len(tensors), len(self.included))

    def carries_scale_of(self, scaler: GradScaler) -> None:
        """For gradients that were scaled, though no scaler takes the step."""
        self._scale_of = scaler

    def launch(self, launch: Launch = launch_norms) -> Callable[[], GradStats]:
        """Queue the statistics. What the returned function reads is for `take`."""
        losses: list[Tensor] = []
        for step in self.waiting:
            losses += step.unread_losses
        return launch_stats(
            self.optimizer,
            self.borrowed,
            losses,
            self.included,
            self._scale_of,
            still_scaled=not self.unscaled,
            launch=launch,
            copies_of=self.copies_of,
        )

    def take(self, stats: GradStats) -> None:
        self.stats, self.included = stats, []
        if stats.found_inf is None:
            stats.found_inf = self.unscaled and not math.isfinite(stats.norm)
        values = iter(stats.losses)
        for step in self.waiting:
            step.losses += itertools.islice(values, len(step.unread_losses))
            step.unread_losses.clear()

    def note_edits(self, *, counting: bool) -> None:
        """Whether the gradients have been written to since the last call, with no read. Only a hook's edits count."""
        if self.stats is not None and (self._stamp is not None or not counting):
            before, self._stamp = self._stamp, stamp_of(self.stats.parameters)
            self.edited_late |= counting and before != self._stamp

    def read_again(self, *, unscaled: bool, by_hooks: bool) -> None:
        """After hooks and clipping, if they may have spoiled the gradients or repaired them."""
        stats = self.stats
        if self._stamp is not None:
            self.note_edits(counting=True)
        if stats is not None and (self.edited_late or not (math.isfinite(stats.norm) or stats.found_inf)):
            self.unscaled = unscaled
            final = launch_stats(
                self.optimizer, self.borrowed, (), (), self.scaler, still_scaled=not unscaled, copies_of=self.copies_of
            )()
            final.found_inf = stats.found_inf if final.found_inf is None else final.found_inf
            self._final = final
            self.edited_late |= by_hooks

    def withhold_gradients(self) -> None:
        """Before a `Veto` is raised, in case the optimizer catches it. torch's own do not."""
        if is_from_torch(self.optimizer):
            return
        if self.is_partly_applied:
            self.clear_gradients()  # it may look for gradients to know which of its moves to undo
        else:
            self.withheld = WithheldGradients(self.optimizer, self.parameters)
            self.withheld.note_weights()

    def clear_gradients(self) -> None:
        """Zeros and not None, since code that logs a gradient after the step expects one."""
        for parameter in self.parameters:
            if (gradient := parameter.grad) is not None:
                parameter.grad = torch.zeros_like(gradient) if _must_be_replaced(gradient) else gradient.zero_()


def _must_be_replaced(gradient: Tensor) -> bool:
    """Otherwise it is zeroed in place, because DDP's buckets and flat optimizers keep views of it."""
    return gradient.requires_grad or (values_of(gradient) is gradient and 0 in gradient.stride())
