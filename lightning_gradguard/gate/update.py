"""One optimizer step that has not been applied yet, and the measurement of its gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_gradguard.gate.rollback import Rollback
from lightning_gradguard.monitor.clipping import Clip
from lightning_gradguard.monitor.grad_stats import GradStats, Launch, Stamp, launch_stats, stamp_of
from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.monitor.norms import launch_norms
from lightning_gradguard.monitor.partitioned import PartitionedOptimizer
from lightning_gradguard.replay.step import Step
from lightning_gradguard.source.stack import Stack
from lightning_gradguard.support.patches import Patches
from lightning_gradguard.support.tensors import values_of

CopiesOf = Callable[[Tensor], int] | None


class Update:
    """One step of one optimizer. Each subclass in `cancelling` has its own way to keep that step from running."""

    model_parameters: Sequence[Tensor] = ()  # those that lend their gradients to the optimizer's master copies
    exchange_id: int | None = 0  # its number among all ranks' updates; None if the other ranks do not take it
    rollback: Rollback | None = None

    # Set by `measure`, anew for each evaluation of a closure.
    evaluations = 0
    steps: Sequence[Step] = ()  # those that fed it
    buffers: Sequence[tuple[str, Tensor]] = ()  # read in the same pass
    clips: Sequence[Clip] = ()  # the program's own, since its last backward pass
    stats: GradStats | None = None  # before hooks and clipping; None if they could not be read
    final: GradStats | None = None  # after them
    too_large: Sequence[Tensor] = ()  # parameters whose finite gradient is sure to overflow in the optimizer
    unscaled = edited_late = False
    _stamp: Stamp | None = None

    # What becomes of it.
    can_cancel = True
    moved_first = False  # the optimizer wrote to the weights before it called its closure
    overflowed = False  # on some rank, so that the scaler skips it
    is_cancelled = is_deferred = is_over = was_applied = False
    _until_over: Patches | None = None

    def __init__(
        self, optimizer: Optimizer, index: int, site: Stack, scaler: GradScaler | None, handle: Optimizer
    ) -> None:
        """Open an update. ``handle`` is the object whose `step` was called: the optimizer, or a wrapper of it."""
        self.optimizer, self.index, self.site, self.scaler, self.handle = optimizer, index, site, scaler, handle

    @property
    def parameters(self) -> list[Tensor]:
        return [*parameters_of(self.optimizer), *self.model_parameters]

    @property
    def skipper(self) -> str | None:
        """The name of what drops this update by itself if its gradients are not finite, or None if nothing does."""
        if isinstance(engine := self.optimizer, PartitionedOptimizer):
            return engine.name if engine.skips_nonfinite else None
        return None if self.scaler is None else "the scaler"

    @property
    def is_partly_applied(self) -> bool:
        """Whether the optimizer may have moved the weights already, with no way back."""
        return (self.evaluations > 1 or self.moved_first) and self.rollback is None

    @property
    def until_over(self) -> Patches:
        """The patches that are undone when the optimizer's `step` has returned."""
        self._until_over = self._until_over or Patches()
        return self._until_over

    def is_apart_from(self, optimizer: Optimizer) -> bool:
        """Return whether another optimizer, stepped inside this update, shares no parameter with it."""
        return optimizer is not self.optimizer and set(self.parameters).isdisjoint(parameters_of(optimizer))

    def measure(
        self,
        waiting: Sequence[Step],
        others: Sequence[Tensor],
        scale_of: GradScaler | None,
        copies_of: CopiesOf,
        launch: Launch = launch_norms,
    ) -> Callable[[], GradStats]:
        """Queue a read of the gradients, ``others`` and the ``waiting`` steps' losses. Return a function that waits."""
        losses: list[Tensor] = []
        for step in waiting:
            losses += step.unread_losses
        scaled = not self.unscaled
        read = launch_stats(
            self.optimizer, self.model_parameters, losses, others, scale_of, scaled, copies_of, launch, self.clips
        )

        def complete() -> GradStats:
            self.stats = self.final = stats = read()
            if stats.found_inf is None:
                stats.found_inf = self.unscaled and not math.isfinite(stats.norm)
            taken = 0
            for step in waiting:
                step.losses += stats.losses[taken : (taken := taken + len(step.unread_losses))]
                step.unread_losses.clear()
            return stats

        return complete

    def note_edits(self, *, counting: bool) -> None:
        """Record the gradients' versions, with no device read. With ``counting``, flag any write since last time."""
        if self.stats is not None and (self._stamp is not None or not counting):
            before, self._stamp = self._stamp, stamp_of(self.stats.parameters)
            self.edited_late |= counting and before != self._stamp

    def measure_again(self, copies_of: CopiesOf, *, unscaled: bool) -> None:
        """Read the gradients once more, since hooks or clipping may have spoiled them or repaired them."""
        assert self.stats is not None
        self.unscaled = unscaled
        final = launch_stats(self.optimizer, self.model_parameters, (), (), self.scaler, not unscaled, copies_of)()
        final.found_inf = self.stats.found_inf if final.found_inf is None else final.found_inf
        self.final = final

    def cancel(self) -> None:
        """Keep the step from having any effect. If the step is over, this only confirms what the device did."""
        if not (self.is_cancelled or self.is_over):
            self._keep_from_running()
            if self.rollback is not None:
                self.rollback.restore()
                self.until_over.on_undo(self.rollback.restore)
        self.is_cancelled = True

    def finish(self, *, completed: bool) -> None:
        """Clean up after the optimizer's `step`, which has returned if it is ``completed``, and raised otherwise."""
        self.is_over, self.was_applied = True, completed and not (self.is_cancelled or self.overflowed)
        try:
            if self._until_over is not None:
                self._until_over.undo()
        finally:
            if completed and self.is_cancelled:
                self._zero_gradients()

    def _keep_from_running(self) -> None:
        raise NotImplementedError

    def _zero_gradients(self) -> None:
        """Set the gradients to zeros. Not to None, since code that logs a gradient after the step expects one."""
        for parameter in self.parameters:
            if (gradient := parameter.grad) is not None:
                # In place where that is possible, because DDP's buckets and flat optimizers keep views of it.
                is_shared = gradient.requires_grad or (values_of(gradient) is gradient and 0 in gradient.stride())
                parameter.grad = torch.zeros_like(gradient) if is_shared else gradient.zero_()
