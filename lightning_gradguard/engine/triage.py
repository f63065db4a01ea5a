"""Experiments on a failing step: run it again with something changed, and see whether it still fails."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

from lightning_gradguard.engine.run import Run
from lightning_gradguard.replay.snapshot import Step
from lightning_gradguard.sentinel.inventory import parameters_of
from lightning_gradguard.support.nested import batch_size, list_position, map_arrays, nonfinite_fields
from lightning_gradguard.support.tensors import floats_of, is_nonfinite
from lightning_gradguard.trace.rows import rows_where
from lightning_gradguard.trace.tracer import Observer

_MOST_ROWS_TRIED = 12


class _Outcome(Observer):
    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self.failed = False

    def on_loss(self, loss: Tensor) -> None:
        self.failed |= is_nonfinite(loss)

    def on_optimizer_step(self, optimizer: Any) -> None:
        if optimizer is self._optimizer:
            self.failed |= any(p.grad is not None and is_nonfinite(p.grad) for p in parameters_of(optimizer))


def fails_with(run: Run, step: Step, optimizer: Any, change: Callable[[Any], Any]) -> bool | None:
    """Whether the step is non-finite with this change to its batch; None if it raises instead."""
    with run.sandbox.open(step) as stage:
        outcome = _Outcome(optimizer)
        stage.arguments = (change(stage.arguments[0]), *stage.arguments[1:])
        stage.observe(outcome)
        if stage.run() is not None:
            return None
        if optimizer is not None:
            outcome.on_optimizer_step(optimizer)
        return outcome.failed


def harmful_rows(run: Run, step: Step, optimizer: Any, field: str) -> tuple[int, ...]:
    """The rows whose non-finite values do harm. Others may hold some too, as marks for what is missing."""
    size, fields = batch_size(step.batch), nonfinite_fields(step.batch)
    if size is None or field not in fields or fields[field].shape[:1] != (size,):
        return () if size is not None or (position := list_position(field)) is None else (position,)
    rows = {
        name: rows_where(~values.isfinite(), size)
        for name, values in fields.items()
        if values.shape[:1] == (size,) and floats_of(values) is values
    }
    blamed = rows.get(field, ())
    candidates = sorted(set().union(*rows.values()))
    if len(candidates) > _MOST_ROWS_TRIED:
        candidates = list(blamed)
    if not 1 < len(candidates) <= _MOST_ROWS_TRIED or run.why_no_replay(step) is not None:
        return blamed

    def fails_alone(kept: Collection[int]) -> bool:
        return fails_with(run, step, optimizer, lambda batch: _mended(batch, size, kept)) is not False

    deadline, harmful = run.sandbox.deadline, []
    if fails_alone(()):
        return blamed  # the stand-in values fail too, so the experiment can tell nothing
    for row in candidates:
        if deadline.remaining < deadline.seconds / 2:
            return blamed
        harmful += [row] if fails_alone((row,)) else []
    return tuple(harmful) or blamed


def _mended(batch: Any, size: int, kept: Collection[int]) -> Any:
    """The batch with ordinary values in place of the non-finite ones, except in the ``kept`` rows."""

    def mend(array: Any) -> Any:
        if not isinstance(array, Tensor) or floats_of(array) is not array or array.shape[:1] != (size,):
            return array
        broken = ~array.isfinite()
        finite = array.detach()[~broken]
        broken[list(kept)] = False
        return array.masked_fill(broken, finite[finite.abs().argsort()[len(finite) // 2]] if len(finite) else 1)

    return map_arrays(batch, mend)
