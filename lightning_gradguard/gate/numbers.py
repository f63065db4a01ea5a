"""One rank's measurements before an optimizer step, in a form that can be summed over ranks. No batch is read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard.finding import Finding
from lightning_gradguard.gate.update import Update
from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.monitor.optimizers import LEAST_LIMIT, gradient_limit
from lightning_gradguard.monitor.partitioned import PartitionedOptimizer
from lightning_gradguard.replay.step import Step
from lightning_gradguard.support.tensors import floats_of, is_nonfinite

FAULTS = 6  # the first fields of `Numbers`
_LARGEST_NORM = 1e150  # whose square still fits a double


class Numbers(NamedTuple):
    """An update's measurements on one rank, or summed over all. The first six count the ranks with each fault."""

    gradients: float = 0  # non-finite gradients that are about to be applied
    overflow: float = 0  # non-finite gradients for which a scaler or an engine will skip the step
    masked: float = 0  # non-finite gradients that clipping or a hook has made finite
    loss: float = 0
    learning_rate: float = 0
    too_large: float = 0  # gradients that are finite, and sure to overflow in the optimizer
    square_norm: float = 0
    loss_value: float = 0
    params_with_grad: float = 0
    ranks: float = 1
    replicas: float = 1  # 0 where the ranks hold shards

    @property
    def harmful(self) -> bool:
        """Whether applying the update would make the weights or the optimizer's state non-finite."""
        return bool(self.gradients or self.too_large or (self.learning_rate and not self.overflow))

    @property
    def is_sound(self) -> bool:
        """Whether no rank has any fault."""
        return not any(self[:FAULTS])

    @property
    def in_values(self) -> bool:
        return bool(self.gradients or self.masked or self.loss)

    @property
    def norm(self) -> float:
        return math.sqrt(self.square_norm / (self.replicas or 1))

    @property
    def signature(self) -> tuple[bool, ...]:
        """Which of the faults are present. Updates that fail for the same cause have the same signature."""
        return tuple(map(bool, self[:FAULTS]))

    def finding(self, *notes: str) -> Finding:
        """Return the finding that follows from these numbers alone, with no diagnosis."""
        if not self.in_values and self.learning_rate:
            summary, help = "a learning rate is not finite", "check the schedule at this step"
            return Finding("nonfinite_state", "error", summary, help, "observed", notes=notes)
        if not self.in_values and self.too_large:
            summary = "a gradient is so large that the optimizer would overflow"
            help = "look at this batch for a fill value or a wrong unit, and clip gradients"
            return Finding("nonfinite_state", "error", summary, help, "observed", notes=notes)
        return unlocated(not self.loss, *notes)


def unlocated(loss_is_finite: bool, *notes: str) -> Finding:
    return Finding(
        "nonfinite_backward" if loss_is_finite else "nonfinite_forward",
        "error",
        f"{'a gradient' if loss_is_finite else 'the loss'} is not finite, and the cause could not be located",
        "look in this batch and in what the step reads for a NaN, an infinity, a division by zero or a log of zero; "
        'with `action="skip"` the run goes on past a fault that is rare',
        "unlocated",
        notes=notes,
    )


def assess(update: Update, optimizers: Sequence[Optimizer], replicas: int) -> Numbers | None:
    """Convert an update's statistics to `Numbers`. Return None if the statistics could not be read."""
    first, final = update.stats, update.final
    if first is None or final is None:
        return None
    losses, square = sum(first.losses), min(first.norm, _LARGEST_NORM) ** 2 if math.isfinite(first.norm) else math.nan
    healthy = Numbers(0, 0, 0, 0, 0, 0, square, losses, len(first.parameters), 1, replicas)
    if math.isfinite(losses + square + final.norm + sum(first.learning_rates)) and not final.found_inf:
        if final.norm > LEAST_LIMIT and not update.is_over:
            update.too_large = _too_large(update)
        return healthy._replace(too_large=1) if update.too_large else healthy
    spoiled = not math.isfinite(final.norm)
    # A scaler looks once, when it unscales. It misses what comes later, and everything at a scale of zero.
    sees_it = update.scaler is None or bool(final.found_inf if update.unscaled else final.scale)
    protected = update.skipper is not None and sees_it
    overflow = protected and (spoiled or bool(final.found_inf))
    bad_loss = not all(map(math.isfinite, first.losses))
    if spoiled or overflow:
        bad_loss = any(step.has_bad_loss for step in update.steps)
    elif bad_loss:
        bad_loss = not _spoils_another(update, optimizers)
    if not (spoiled or overflow or update.is_over):
        update.too_large = _too_large(update)
    return healthy._replace(
        too_large=bool(update.too_large),
        gradients=spoiled and not overflow,
        overflow=overflow,
        masked=not (spoiled or overflow or math.isfinite(first.norm)),
        loss=bad_loss,
        learning_rate=not all(map(math.isfinite, first.learning_rates)),
    )


def assess_plainly(update: Update, replicas: int) -> Numbers:
    """Test each gradient with torch's public API alone. This is the fallback for `assess`."""
    spoiled = has_bad_gradient(update.parameters) or (
        isinstance(update.optimizer, PartitionedOptimizer) and any(map(_has_bad_loss, update.steps))
    )
    overflow = spoiled and update.scaler is not None and update.scaler.get_scale() > 0
    return Numbers(gradients=spoiled and not overflow, overflow=overflow, replicas=replicas)


def _has_bad_loss(step: Step) -> bool:
    return any(map(is_nonfinite, step.unread_losses))


def has_bad_gradient(parameters: Sequence[Tensor]) -> bool:
    """Return whether any of these parameters has a gradient that is not finite."""
    gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
    return not all((g.coalesce().values() if g.is_sparse else g).isfinite().all() for g in gradients)


def _too_large(update: Update) -> list[Tensor]:
    """Return the parameters whose gradients, after any clipping, would overflow in the optimizer."""
    final, found = update.final, []
    assert final is not None
    norms, scale = dict(zip(map(id, final.parameters), final.norms, strict=True)), final.scale or 1
    for group in update.optimizer.param_groups:
        for parameter in group["params"]:
            if (norm := norms.get(id(parameter), 0)) > LEAST_LIMIT and parameter.grad is not None:
                limit = gradient_limit(update.optimizer, group, parameter.dtype)
                if norm > limit and (values := floats_of(parameter.grad)) is not None:
                    found += [parameter] * (float(values.abs().amax()) / (1 if update.unscaled else scale) > limit)
    return found


def _spoils_another(update: Update, optimizers: Sequence[Optimizer]) -> bool:
    """Return whether an optimizer that has yet to step has a bad gradient. Its update then reports the bad loss."""
    done = {update.index, *(update.steps[-1].updates if update.steps else ())}
    waiting = (optimizer for index, optimizer in enumerate(optimizers) if index not in done)
    return any(p.grad is not None and is_nonfinite(p.grad) for other in waiting for p in parameters_of(other))
