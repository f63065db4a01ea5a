"""Experiments on a failing step: run it again with something changed, and see whether it still fails."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard.checks.context import Context
from lightning_gradguard.finding import Finding, with_evidence, with_notes
from lightning_gradguard.monitor.layout import BatchLayout
from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.replay.replayer import NotRun
from lightning_gradguard.replay.stage import stop
from lightning_gradguard.replay.step import Step
from lightning_gradguard.support import words
from lightning_gradguard.support.frozen import map_arrays
from lightning_gradguard.support.nested import arrays_in, nonfinite_fields
from lightning_gradguard.support.tensors import floats_of, is_nonfinite, values_of
from lightning_gradguard.trace.observer import Observer, OpCall

Change = Callable[[Any], Any]

_MOST_ROWS_TRIED = 12
_OPS_FOR_ROWS = 2000
_MOST_WIDENED = 2**20  # parameters


class Trace(NamedTuple):
    """What the first replay of a step has shown: its number of ops, and whether it uses half precision."""

    ops: int  # how many it has, and so what one more try costs
    is_narrow: bool  # some of them compute in fp16 or bf16


class NarrowTypes(Observer):
    """Notes whether any op computes in half precision, be it by autocast or by the types of the weights."""

    has_seen_any = False

    def after_op(self, call: OpCall) -> None:
        self.has_seen_any = self.has_seen_any or any(t.dtype in (torch.float16, torch.bfloat16) for t in call.outputs)


class _Outcome(Observer):
    """Records whether a replay ends with a non-finite loss or gradient."""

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
    context: Context, step: Step, optimizer: Optimizer | None, change: Change, dtype: torch.dtype | None = None
) -> bool | NotRun:
    """Return whether the step is non-finite with this change to its batch, and in this type if one is given."""
    return context.replayer.attempt(_fails_with, context, step, optimizer, change, dtype)


def _fails_with(
    context: Context, step: Step, optimizer: Optimizer | None, change: Change, dtype: torch.dtype | None
) -> bool | NotRun:
    with context.replayer.open(step, alone=True) as stage:
        outcome = _Outcome(optimizer)
        stage.arguments = (change(stage.arguments[0]), *stage.arguments[1:])
        if dtype is not None:
            outcome.twins = stage.widen(dtype)
        stage.observe(outcome)
        if (error := stage.run()) is not None:
            return NotRun.after(error)
        if stage.collectives.guessed and outcome.failed:
            return NotRun("it needs the other ranks' part of a collective")
        if optimizer is not None:
            stage.finish(partial(outcome.on_optimizer_step, optimizer))
        return outcome.failed


def triage(context: Context, step: Step, optimizer: Optimizer | None, finding: Finding, trace: Trace) -> Finding:
    """Replay the step without some rows, and in a wider dtype. Return its finding with the results added."""
    if context.replayer.why_not(step) is not None:
        return finding
    layout = context.replayer.attempt(context.replayer.layout_of, step) or BatchLayout(None)

    def fails(rows: Sequence[int] | None, dtype: torch.dtype | None = None) -> bool | NotRun:
        change = (lambda batch: batch) if rows is None else partial(layout.select, rows=rows)
        return fails_with(context, step, optimizer, change, dtype)

    tries = max(2, _OPS_FOR_ROWS // max(trace.ops, 1))
    rows, without, is_cured = _try_rows(fails, layout.size_if_divisible() or 0, finding.samples, tries)
    seen = [without] if without else []
    if not finding.samples and rows is not None and len(rows) == 1 and is_cured:
        finding = dataclasses.replace(finding, samples=tuple(rows))
    if finding.kind != "nonfinite_input" and (dtype := _wider_type(context, trace)) is not None:
        failed, name = fails(rows, dtype), "fp32" if dtype is torch.float32 else "fp64"
        if isinstance(failed, NotRun):
            seen.append(f"{name} could not be tried ({failed.reason})")
        else:
            seen.append(f"fails in {name} too" if failed else f"finite in {name}")
    return with_evidence(finding, triage="; ".join(seen)) if seen else finding


def _try_rows(
    fails: Callable[[Sequence[int]], bool | NotRun], size: int, suspects: Sequence[int], tries: int
) -> tuple[list[int] | None, str, bool]:
    """Return the rows that fail by themselves, a description of the result, and whether the rest are finite."""
    if size < 2:
        return None, "", False
    alone = None
    if not 0 < len(suspects) < size:
        alone, outcomes, halvings = list(range(size)), list[bool | NotRun](), 0
        while len(alone) > 1 and tries >= 2:
            halves = alone[: len(alone) // 2], alone[len(alone) // 2 :]
            outcomes, tries = [fails(half) for half in halves], tries - 2
            if all(outcomes) and len(alone) == size:
                return halves[0], "each half of the batch fails by itself", False
            if outcomes not in ([True, False], [False, True]):
                break
            alone, halvings = halves[outcomes.index(True)], halvings + 1
        if len(alone) == size:
            untried = next((outcome for outcome in outcomes if isinstance(outcome, NotRun)), None)
            return None, "" if untried is None else f"fewer rows could not be tried ({untried.reason})", False
        if halvings == 1:  # the other half has been tried just now
            return alone, f"finite without {words.rows(alone)}", True
        suspects = alone
    failed = fails([row for row in range(size) if row not in suspects])
    if isinstance(failed, NotRun):
        return alone, f"leaving out {words.rows(suspects)} could not be tried ({failed.reason})", False
    return alone, f"{'still fails' if failed else 'finite'} without {words.rows(suspects)}", not failed


def _wider_type(context: Context, trace: Trace) -> torch.dtype | None:
    """Return the wider dtype to try, if any. A large model lacks memory to convert weights, but can drop autocast."""
    parameters = [p for p in context.module_index.parameters.values() if p.is_floating_point()]
    is_small, types = sum(map(Tensor.numel, parameters)) <= _MOST_WIDENED, {p.dtype for p in parameters}
    if trace.is_narrow:
        return torch.float32 if is_small or types == {torch.float32} else None
    return torch.float64 if is_small and torch.float64 not in types and context.host.device.type != "mps" else None


def nonfinite_rows(batch: object, layout: BatchLayout) -> dict[str, tuple[int, ...]]:
    """Return the rows that hold NaN or infinity, for each field of the batch whose layout is known."""
    return {
        name: layout.axes[name].rows_where(~values.isfinite())
        for name, array in nonfinite_fields(batch).items()
        if name in layout.axes and values_of(array) is array and (values := floats_of(array)) is not None
    }


def with_harmful_rows(context: Context, step: Step, optimizer: Optimizer | None, finding: Finding) -> Finding:
    """Return the finding with the rows whose non-finite values make the step fail. Others may mark missing data."""
    rows, untried = context.replayer.attempt(_harmful_rows, context, step, optimizer, finding.evidence["field"]) or (
        finding.samples,
        None,
    )
    finding = dataclasses.replace(finding, samples=rows)
    return (
        finding
        if untried is None
        else with_notes(finding, f"which of these rows do harm was not tried: {untried.reason}")
    )


def _harmful_rows(
    context: Context, step: Step, optimizer: Optimizer | None, field: str
) -> tuple[tuple[int, ...], NotRun | None]:
    """Return the rows that make the step fail; or all the field's non-finite rows, and why they were not tried."""
    layout = context.replayer.layout_of(step)
    if field not in layout.axes:
        return (), None
    rows = nonfinite_rows(step.batch, layout)
    rows = {name: each for name, each in rows.items() if layout.axes[name].draw is layout.axes[field].draw}
    blamed = rows.get(field, ())
    candidates = sorted(set().union(*rows.values()))
    if len(candidates) > _MOST_ROWS_TRIED:
        candidates = list(blamed)
    if not 1 < len(candidates) <= _MOST_ROWS_TRIED or context.replayer.why_not(step) is not None:
        return blamed, None
    deadline, harmful = context.replayer.sandbox.deadline, list[int]()
    for kept in ([], *([row] for row in candidates)):
        if deadline.remaining < deadline.seconds / 2:
            return blamed, NotRun("it would have taken more than half of `time_limit`")
        if isinstance(failed := fails_with(context, step, optimizer, partial(_mended, layout, kept)), NotRun):
            return blamed, failed
        if failed and not kept:
            return blamed, None  # the stand-in values fail too, so the experiment can tell nothing
        harmful += kept if failed else []
    return tuple(harmful) or blamed, None


def is_cured_by_mending(context: Context, step: Step) -> bool:
    """Return whether the step runs once its batch is made finite, and has no collective for other ranks to wait in."""
    with context.replayer.open(step, alone=True) as stage:
        stage.arguments = (_mended(BatchLayout(None), None, stage.arguments[0]), *stage.arguments[1:])
        return stage.run() is None and not stage.collectives.calls


def _mended(layout: BatchLayout, kept: Collection[int] | None, batch: Any) -> Any:
    """Return the batch with ordinary values in place of the non-finite ones, except in the ``kept`` rows."""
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
