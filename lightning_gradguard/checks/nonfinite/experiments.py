"""Experiments on a failing step: run it again with something changed, and see whether it still fails."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard.finding import Finding, with_evidence
from lightning_gradguard.monitor.layout import BatchLayout
from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.replay.replayer import Replayer
from lightning_gradguard.replay.stage import stop
from lightning_gradguard.replay.step import Step
from lightning_gradguard.support import words
from lightning_gradguard.support.frozen import map_arrays
from lightning_gradguard.support.nested import arrays_in, nonfinite_fields
from lightning_gradguard.support.tensors import floats_of, is_nonfinite, values_of
from lightning_gradguard.trace.observer import Observer

Change = Callable[[Any], Any]

_MOST_ROWS_TRIED = 12
_OPS_FOR_ROWS = 2000
_MOST_WIDENED = 2**20  # parameters


class _Outcome(Observer):
    """Whether a replay ends with a non-finite loss or gradient."""

    def __init__(self, optimizer: Optimizer | None) -> None:
        self._optimizer = optimizer
        self.twins: dict[int, Tensor] = {}
        self.failed = False

    def on_loss(self, loss: Tensor) -> None:
        if is_nonfinite(loss):
            self.failed = True
            stop()

    def on_optimizer_step(self, optimizer: Optimizer) -> None:
        if optimizer is self._optimizer:
            gradients = (self.twins.get(id(parameter), parameter).grad for parameter in parameters_of(optimizer))
            self.failed |= any(gradient is not None and is_nonfinite(gradient) for gradient in gradients)


def fails_with(
    replayer: Replayer, step: Step, optimizer: Optimizer | None, change: Change, dtype: torch.dtype | None = None
) -> bool | None:
    """Whether the step is non-finite with this change to its batch; None if it raises instead."""
    with replayer.open(step, alone=True) as stage:
        outcome = _Outcome(optimizer)
        stage.arguments = (change(stage.arguments[0]), *stage.arguments[1:])
        if dtype is not None:
            outcome.twins = stage.widen(dtype)
        stage.observe(outcome)
        if stage.run() is not None or (stage.collectives.guessed and outcome.failed):
            return None
        if optimizer is not None:
            stage.finish(partial(outcome.on_optimizer_step, optimizer))
        return outcome.failed


def triage(replayer: Replayer, step: Step, optimizer: Optimizer | None, finding: Finding, ops: int) -> Finding:
    """Was it the data or the precision? ``ops`` is the length of the step's trace, and so the cost of one try."""
    seen: list[str] = []
    if replayer.why_not(step) is not None:
        return finding
    with replayer.experiment():
        layout, tries = replayer.layout_of(step), max(2, _OPS_FOR_ROWS // max(ops, 1))

        def fails(rows: Sequence[int] | None, dtype: torch.dtype | None = None) -> bool | None:
            change = (lambda batch: batch) if rows is None else partial(layout.select, rows=rows)
            return fails_with(replayer, step, optimizer, change, dtype)

        rows, observation = _try_rows(fails, layout.size_if_divisible() or 0, finding.samples, tries)
        seen += filter(None, [observation])
        if not finding.samples and rows is not None and len(rows) == 1 and observation.startswith("finite"):
            finding = dataclasses.replace(finding, samples=tuple(rows))
        if finding.kind != "nonfinite_input" and (dtype := _wider_type(replayer)) is not None:
            failed, name = fails(rows, dtype), "fp32" if dtype is torch.float32 else "fp64"
            seen += [] if failed is None else [f"{'fails' if failed else 'finite'} in {name}{' too' * failed}"]
    return with_evidence(finding, triage="; ".join(seen)) if seen else finding


def _try_rows(
    fails: Callable[[Sequence[int]], bool | None], size: int, suspects: Sequence[int], tries: int
) -> tuple[list[int] | None, str]:
    """Rows that were seen to fail by themselves, if any were, and what was seen."""
    if size < 2:
        return None, ""
    alone = None
    if not 0 < len(suspects) < size:
        alone = list(range(size))
        while len(alone) > 1 and tries >= 2:
            halves = alone[: len(alone) // 2], alone[len(alone) // 2 :]
            outcomes, tries = [fails(half) for half in halves], tries - 2
            if all(outcomes) and len(alone) == size:
                return halves[0], "fails on any rows tried: each half of the batch fails alone"
            if outcomes not in ([True, False], [False, True]):
                break
            alone = halves[outcomes.index(True)]
        if len(alone) == size:
            return None, ""
        if len(alone) == size - size // 2 or len(alone) == size // 2:  # the other half has been tried just now
            return alone, f"finite without {words.rows(alone)}"
        suspects = alone
    failed = fails([row for row in range(size) if row not in suspects])
    return alone, "" if failed is None else f"{'still fails' if failed else 'finite'} without {words.rows(suspects)}"


def _wider_type(replayer: Replayer) -> torch.dtype | None:
    """Converting the weights takes memory that a large model does not have to spare. Leaving autocast does not."""
    parameters = [p for p in replayer.module_index.parameters.values() if p.is_floating_point()]
    small = sum(parameter.numel() for parameter in parameters) <= _MOST_WIDENED
    if replayer.host.precision.endswith("mixed") or "16" in replayer.host.precision:
        return torch.float32 if small or all(parameter.dtype is torch.float32 for parameter in parameters) else None
    return (
        torch.float64
        if small and replayer.host.precision.startswith("32") and replayer.host.device.type != "mps"
        else None
    )


def nonfinite_rows(batch: object, layout: BatchLayout) -> dict[str, tuple[int, ...]]:
    """By field, where its rows are known."""
    return {
        name: layout.axes[name].rows_where(~values.isfinite())
        for name, array in nonfinite_fields(batch).items()
        if name in layout.axes and values_of(array) is array and (values := floats_of(array)) is not None
    }


def harmful_rows(replayer: Replayer, step: Step, optimizer: Optimizer | None, field: str) -> tuple[int, ...]:
    """The rows whose non-finite values do harm. Others may hold some too, as marks for what is missing."""
    layout = replayer.layout_of(step)
    if field not in layout.axes:
        return ()
    rows = nonfinite_rows(step.batch, layout)
    rows = {name: each for name, each in rows.items() if layout.axes[name].draw is layout.axes[field].draw}
    blamed = rows.get(field, ())
    candidates = sorted(set().union(*rows.values()))
    if len(candidates) > _MOST_ROWS_TRIED:
        candidates = list(blamed)
    if not 1 < len(candidates) <= _MOST_ROWS_TRIED or replayer.why_not(step) is not None:
        return blamed

    def fails_alone(kept: Collection[int]) -> bool:
        return fails_with(replayer, step, optimizer, partial(_mended, layout, kept)) is not False

    deadline, harmful = replayer.sandbox.deadline, []
    with replayer.experiment():
        if fails_alone(()):
            return blamed  # the stand-in values fail too, so the experiment can tell nothing
        for row in candidates:
            if deadline.remaining < deadline.seconds / 2:
                return blamed
            harmful += [row] if fails_alone((row,)) else []
        return tuple(harmful) or blamed
    return blamed


def is_cured_by_mending(replayer: Replayer, step: Step) -> bool:
    """Whether the step runs through once its batch is finite, and with no collective in which a peer would wait."""
    with replayer.open(step, alone=True) as stage:
        stage.arguments = (_mended(BatchLayout(None), None, stage.arguments[0]), *stage.arguments[1:])
        return stage.run() is None and not stage.collectives.calls


def _mended(layout: BatchLayout, kept: Collection[int] | None, batch: Any) -> Any:
    """The batch with ordinary values in place of the non-finite ones, except in the ``kept`` rows, if any."""
    axes = {id(array): layout.axes[path] for path, array in arrays_in(batch) if path in layout.axes}

    def mend(array: Any) -> Any:
        if (
            not isinstance(array, Tensor)
            or floats_of(array) is not array
            or (kept is not None and id(array) not in axes)
        ):
            return array
        finite = array.detach()[array.isfinite()]
        broken = ~array.isfinite()
        if kept is not None:
            broken &= ~axes[id(array)].mask_of(kept, array)
        return array.masked_fill(broken, finite[finite.abs().argsort()[len(finite) // 2]] if len(finite) else 1)

    return map_arrays(batch, mend)
