"""`invalid_input`: a label, an index or a target in the batch is out of range, and an op raises."""

from __future__ import annotations

import dataclasses
import re

import torch
from torch import Tensor

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.nonfinite.raised import may_be_numeric
from lightning_gradguard.checks.roles import Explainer
from lightning_gradguard.finding import Finding
from lightning_gradguard.monitor.layout import BatchLayout
from lightning_gradguard.records.lookup import with_records
from lightning_gradguard.replay.step import Step
from lightning_gradguard.source.stack import Stack
from lightning_gradguard.support import words
from lightning_gradguard.support.nested import tensor_fields
from lightning_gradguard.trace import ranges
from lightning_gradguard.trace.observer import FunctionCall, Observer, OpCall
from lightning_gradguard.trace.rows import Rows

KIND = "invalid_input"

_REFUSAL = re.compile(r"bound|range|between|Class values|support|idx|[iI]ndex")
_HELP = {
    "a class": "relabel or drop these records; if the label is right, the model has too few classes, or the labels "
    "count from 1; if it marks what is unlabelled, pass it as `ignore_index`",
    "an index of the embedding": "repair or drop these records; if the id is right, give the embedding as many rows "
    "as the vocabulary has, added tokens included",
    "a target": "scale the targets to lie between 0 and 1, as `mask / 255` does for an image, or drop these records",
}
_OTHER_HELP = "repair or drop these records, or check that the model's sizes fit the data"


class _Refusals(Observer):
    """Records the last call that was given values out of range, with its stack."""

    def __init__(self) -> None:
        self.last: tuple[ranges.Violation, Stack] | None = None

    def before_function(self, call: FunctionCall) -> None:
        self._note(ranges.violation_in_function(call))

    def op_failed(self, call: OpCall, error: Exception) -> None:
        self._note(ranges.violation_in_op(call))

    def _note(self, violation: ranges.Violation | None) -> None:
        if violation is not None:
            self.last = violation, Stack.here(modules=True)


class InvalidInput(Explainer):
    """Explains a range error: it replays the step, and traces the rejected values back to a field of the batch."""

    name = "the search for values out of range"

    def __init__(self, context: Context) -> None:
        self._context = context

    def explain(self, error: Exception, step: Step | None) -> Finding | None:
        replayer = self._context.replayer
        if step is None or replayer.why_not(step) is not None or not may_be_numeric(error):
            return None
        return (replayer.search(KIND, self._search, step, error) or None) if _REFUSAL.search(str(error)) else None

    def _search(self, step: Step, error: Exception) -> Finding | None:
        context, layout, refusals = self._context, self._context.replayer.layout_of(step), _Refusals()
        with context.replayer.open(step) as stage:
            rows = stage.rows(layout)
            stage.observe(refusals)
            if (again := stage.run()) is None or not ranges.is_same_failure(again, error):
                return None
            stack = Stack.of_error(again)
            violation = ranges.violation_of_support(again)
            if violation is None and refusals.last is not None and _is_same_call(refusals.last[1], stack, context):
                violation, stack = refusals.last
            finding = None if violation is None else _finding_for(violation, rows, step, layout)
        if finding is None or violation is None:
            return None
        values = violation.operand.detach()[violation.mask].cpu()
        finding = dataclasses.replace(finding, related=context.locator.related(stack, "refused here", "refused"))
        return step.moment.stamp(with_records(context.replayer, step, finding, lambda field: _holds(field, values)))


def _is_same_call(refused: Stack, raised: Stack, context: Context) -> bool:
    """Return whether the error came from the rejected call. The step may have caught that one and raised another."""
    return refused.user_frame(context.module_index.ownership) in (None, *raised.frames)


def _holds(field: Tensor, values: Tensor) -> Tensor:
    return torch.isin(field.cpu().double(), values.double())


def _finding_for(violation: ranges.Violation, rows: Rows, step: Step, layout: BatchLayout) -> Finding | None:
    """Build the finding, or return None unless a field holds the values or each derives from one field's row."""
    values = violation.operand.detach()[violation.mask].cpu()
    sources, fields = rows.fields_of([violation.operand]), tensor_fields(step.batch)
    holders = {name: mask for name in sorted(sources & fields.keys()) if (mask := _holds(fields[name], values)).any()}
    samples = rows.of(violation.operand, violation.mask)
    # Of several, the one that has them most like the operand: ids do, and a mask of ones and zeros does not.
    field = min(holders, key=lambda name: abs(int(holders[name].sum()) - len(values)), default=None)
    if field is None and samples and len(sources) == 1:
        (field,) = sources
    if field is None:
        return None
    if not samples and field in layout.axes:
        alike = [name for name in holders if name in layout.axes and layout.axes[name].name == layout.axes[field].name]
        samples = tuple(sorted({row for name in alike for row in layout.axes[name].rows_where(holders[name])}))
    listed = words.listing(
        [f"{value:g}" if isinstance(value, float) else value for value in values.unique().tolist()], 4
    )
    return Finding(
        KIND,
        "error",
        f"`{field}` {'holds' if holders else 'leads to'} {listed}, and {violation.role} must be {violation.expected}",
        _HELP.get(violation.role, _OTHER_HELP),
        "reproduced",
        samples=samples,
        evidence={"field": field},
    )
