"""What one rank sees before an optimizer step, as numbers that can be summed over ranks. Nothing here reads a batch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch.optim import Optimizer

from lightning_gradguard.core.update import PendingUpdate
from lightning_gradguard.finding import Finding
from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.support.tensors import is_nonfinite

_LARGEST_NORM = 1e150  # whose square still fits a double


class Symptoms(NamedTuple):
    """The first five count the ranks on which something is not finite."""

    gradients: float = 0  # and are about to be applied
    overflow: float = 0  # gradients, and the scaler will skip the step
    masked: float = 0  # gradients after backward, which clipping or a hook has made finite
    loss: float = 0
    learning_rate: float = 0
    square_norm: float = 0
    loss_value: float = 0
    members: float = 0  # parameters with a gradient
    ranks: float = 1
    replicas: float = 1  # none where the ranks hold shards

    @property
    def harmful(self) -> bool:
        """Whether applying the update would poison the weights."""
        return bool(self.gradients or (self.learning_rate and not self.overflow))

    @property
    def is_finite(self) -> bool:
        return not (self.gradients or self.overflow or self.masked or self.loss or self.learning_rate)

    @property
    def in_values(self) -> bool:
        return bool(self.gradients or self.masked or self.loss)

    @property
    def norm(self) -> float:
        return math.sqrt(self.square_norm / (self.replicas or 1))

    @property
    def signature(self) -> tuple[bool, ...]:
        """What faults of one cause have in common."""
        return tuple(map(bool, self[:5]))

    def finding(self, *notes: str) -> Finding:
        """All that the numbers say."""
        if not self.in_values and self.learning_rate:
            summary, help = "a learning rate is not finite", "check the schedule at this step"
            return Finding("nonfinite_state", "error", summary, help, "observed", notes=notes)
        return unlocated(not self.loss, *notes)


def unlocated(loss_is_finite: bool, *notes: str) -> Finding:
    return Finding(
        "nonfinite_backward" if loss_is_finite else "nonfinite_forward",
        "error",
        f"{'a gradient' if loss_is_finite else 'the loss'} is not finite, and the cause could not be located",
        'with `action="skip"` the run goes on unharmed, and the guard follows live steps if the fault returns',
        "unlocated",
        notes=notes,
    )


def assess(update: PendingUpdate, optimizers: Sequence[Optimizer], replicas: int) -> Symptoms | None:
    """None if the statistics could not be read."""
    first, final = update.stats, update.final
    if first is None or final is None:
        return None
    losses, square = sum(first.losses), min(first.norm, _LARGEST_NORM) ** 2 if math.isfinite(first.norm) else math.nan
    healthy = Symptoms(0, 0, 0, 0, 0, square, losses, len(first.parameters), 1, replicas)
    if math.isfinite(losses + square + final.norm + sum(first.learning_rates)) and not final.found_inf:
        return healthy
    spoiled = not math.isfinite(final.norm)
    # A scaler looks once, when it unscales. It misses what comes later, and everything at a scale of zero.
    protected = update.scaler is not None and bool(final.found_inf if update.unscaled else final.scale)
    overflow = protected and (spoiled or bool(final.found_inf))
    bad_loss = not all(map(math.isfinite, first.losses))
    if spoiled or overflow:
        bad_loss = any(step.has_bad_loss for step in update.steps)
    elif bad_loss:
        bad_loss = not _spoils_another(update, optimizers)
    return healthy._replace(
        gradients=spoiled and not overflow,
        overflow=overflow,
        masked=not (spoiled or overflow or math.isfinite(first.norm)),
        loss=bad_loss,
        learning_rate=not all(map(math.isfinite, first.learning_rates)),
    )


def assess_plainly(update: PendingUpdate, replicas: int) -> Symptoms:
    """Tensor by tensor and with torch's public API alone, for when `assess` cannot."""
    gradients = [gradient for parameter in update.parameters if (gradient := parameter.grad) is not None]
    spoiled = not all((g.coalesce().values() if g.is_sparse else g).isfinite().all() for g in gradients)
    overflow = spoiled and update.scaler is not None and update.scaler.get_scale() > 0
    return Symptoms(gradients=spoiled and not overflow, overflow=overflow, replicas=replicas)


def _spoils_another(update: PendingUpdate, optimizers: Sequence[Optimizer]) -> bool:
    """A bad loss that belongs to an optimizer which has yet to step is reported when that one does."""
    done = {update.index, *(update.steps[-1].updates if update.steps else ())}
    waiting = (optimizer for index, optimizer in enumerate(optimizers) if index not in done)
    return any(p.grad is not None and is_nonfinite(p.grad) for other in waiting for p in parameters_of(other))
