"""What one rank sees before an optimizer step, as numbers that can be summed over ranks."""

from __future__ import annotations

import math
import zlib
from typing import NamedTuple

from lightning_gradguard.checks.nonfinite.state import StateWatch
from lightning_gradguard.checks.nonfinite.value_search import has_bad_loss
from lightning_gradguard.engine.run import Run, Update
from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.support.nested import nonfinite_fields
from lightning_gradguard.support.tensors import is_nonfinite

_LARGEST_NORM = 1e150  # whose square still fits a double


class Symptoms(NamedTuple):
    gradients: float = 0  # not finite, and about to be applied
    overflow: float = 0  # not finite, and the scaler will skip the step
    masked: float = 0  # not finite after backward, but made finite by clipping or a hook
    loss: float = 0
    weights: float = 0
    learning_rate: float = 0
    tainted_batch: float = 0
    buffers: float = 0  # a checksum of the names of those that have just turned non-finite
    square_norm: float = 0
    loss_value: float = 0
    members: float = 0  # parameters with a gradient

    @property
    def in_values(self) -> bool:
        return bool(self.gradients or self.masked or self.loss)

    @property
    def faulty(self) -> bool:
        return self.in_values or bool(self.buffers or self.weights or self.learning_rate)

    @property
    def signature(self) -> tuple[object, ...]:
        """What faults of one cause have in common, before any replay."""
        return *map(bool, self[:7]), 0 if self.in_values else self.buffers


def assess(run: Run, state: StateWatch, update: Update) -> Symptoms:
    first, final = update.reading, update.final or update.reading
    if first is None or final is None:
        return Symptoms()
    losses, square = sum(first.losses), min(first.norm, _LARGEST_NORM) ** 2 if math.isfinite(first.norm) else math.nan
    routine = math.isfinite(losses + square + final.norm + sum(first.learning_rates)) and not final.found_inf
    if routine and not (update.poisoned_buffers or state.suspects_start):
        return Symptoms(square_norm=square, loss_value=losses, members=len(first.parameters))
    spoiled = not math.isfinite(final.norm)
    # A scaler looks once, when it unscales. It misses what comes later, and everything at a scale of zero.
    protected = update.scaler is not None and (final.found_inf if update.unscaled else bool(final.scale))
    overflow = protected and (spoiled or final.found_inf)
    steps = run.window.feeding(update.index)
    bad_loss = not all(map(math.isfinite, first.losses))
    if spoiled or overflow:
        bad_loss = any(map(has_bad_loss, steps))
    elif bad_loss:
        bad_loss = not _spoils_another(run, update)
    troubled = bad_loss or (spoiled and not overflow)
    return Symptoms(
        gradients=spoiled and not overflow,
        overflow=overflow,
        masked=not (spoiled or overflow or math.isfinite(first.norm)),
        loss=bad_loss,
        weights=state.suspects_start and bool(state.new_poison()),
        learning_rate=not all(map(math.isfinite, first.learning_rates)),
        tainted_batch=troubled and any(nonfinite_fields(step.batch) for step in steps),
        buffers=sum(1 + zlib.crc32(f"{p.name} {p.values.word}".encode()) for p in update.poisoned_buffers),
        square_norm=square,
        loss_value=losses,
        members=len(first.parameters),
    )


def _spoils_another(run: Run, update: Update) -> bool:
    """A bad loss that belongs to an optimizer which has yet to step is reported when that one does."""
    step = run.window.latest
    done = {update.index, *(step.updates if step is not None else ())}
    waiting = (optimizer for index, optimizer in enumerate(run.host.optimizers) if index not in done)
    return any(p.grad is not None and is_nonfinite(p.grad) for other in waiting for p in parameters_of(other))
