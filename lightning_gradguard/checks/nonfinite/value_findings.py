"""The findings `nonfinite_input`, `nonfinite_forward` and `nonfinite_backward`, built from a value's traced cause."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from lightning_gradguard.checks.nonfinite.advice import advice_for, overflowed_half
from lightning_gradguard.finding import Certainty, Finding, Span
from lightning_gradguard.gate import numbers
from lightning_gradguard.monitor.layout import BatchLayout
from lightning_gradguard.source.stack import Locator
from lightning_gradguard.support import words
from lightning_gradguard.support.nested import tensor_fields
from lightning_gradguard.support.tensors import floats_of
from lightning_gradguard.trace.nonfinite import Reached
from lightning_gradguard.trace.provenance import Cause

_STEEP = ("log", "log1p", "sqrt", "pow", "division", "acos", "acosh", "logit")
_MOST_PATH = 12
_MOST_FIELDS = 64
_LEAST_ROWS = 4  # which chance does not make bad in the same places
_OUT_OF_SIGHT = "a tensor that was made before this step, or filled by a kernel that is not one of torch's ops"


def op_name(name: str) -> str:
    """Return an ATen op's name as users would write it."""
    plain = name.lstrip("_").removeprefix("native_").removesuffix("_forward")
    return {"to_copy": "to", "index_put_": "[...] =", "lift_fresh": "tensor", "nll_loss2d": "nll_loss"}.get(
        plain, plain
    )


def finding_for(cause: Cause, reached: Reached, locator: Locator, certainty: Certainty) -> Finding:
    if cause.op is not None and cause.how != "received":
        return _from_op(cause, reached, locator, certainty)
    word, place = cause.values.word, cause.place
    first_use = next(iter(cause.path), None)
    related = locator.related(first_use.source[1], "first used here", "first use") if first_use else ()
    evidence: dict[str, Any] = {"values": cause.values.as_json(), "path": path_of(cause, locator)}
    if place is None:
        source = "another rank" if cause.how == "received" else _OUT_OF_SIGHT
        finding = unlocated(reached == "a gradient", f"the {word} came from {source}")
        return dataclasses.replace(finding, related=related, evidence=evidence | {"received": cause.how == "received"})
    if place.role == "batch field":
        return Finding(
            "nonfinite_input",
            "error",
            f"{word} arrived in `{place.name}` and reached {reached}",
            "repair or drop these records in the dataset, and check its transforms for a division by zero or a log of "
            "zero; if NaN marks a missing value, select the valid entries before any arithmetic",
            certainty,
            related=related,
            evidence={"field": place.name, **evidence},
        )
    return Finding(
        "nonfinite_state",
        "error",
        f"{place} held {word} before this step, and it reached {reached}",
        f"look at where `{place.name}` is computed or loaded; a ratio of counts, for one, needs a floor on its divisor",
        certainty,
        related=related,
        parameters=(place.name,),
        evidence=evidence,
    )


def with_whole_columns(finding: Finding, batch: object, layout: BatchLayout) -> Finding:
    """Point to the transform, and not to the records, if every row of the finding's field is bad in the same places."""
    name = finding.evidence["field"]
    field, axis = tensor_fields(batch).get(name), layout.axes.get(name)
    values = None if field is None else floats_of(field)
    if values is None or axis is None or axis.dim is None or values.shape[axis.dim] < _LEAST_ROWS:
        return finding
    bad = (~values.isfinite()).movedim(axis.dim, 0).reshape(values.shape[axis.dim], -1)
    if not (bad[0].any() and (bad == bad[0]).all()):
        return finding
    columns = bad[0].nonzero().flatten().tolist()
    where = f"column{'s' * (len(columns) > 1)} {words.listing(columns, 6)}" if values.ndim == 2 else "the same places"
    help = (
        f"every row is bad in {where}, so look at the transform and not at the records: standardizing divides a "
        "constant column by 0, and one missing value makes a column's mean NaN"
    )
    return dataclasses.replace(finding, help=help)


def _from_op(cause: Cause, reached: Reached, locator: Locator, certainty: Certainty) -> Finding:
    assert cause.op is not None
    source, stack = cause.op.source
    in_derivative, word = cause.op.node is not None, cause.values.word
    name = cause.op.node.removesuffix("Backward") if cause.op.node and cause.op.custom_node else op_name(source.name)
    if in_derivative and cause.op.forward is None:
        return unlocated(True, f"`{op_name(cause.op.name)}` made {word} in autograd's `{cause.op.node}`")
    notes = []
    if in_derivative:
        summary = f"the derivative of `{name}` is not finite"
    elif reached == "a gradient":
        summary = f"`{name}` made {word} that the loss leaves out, but backward does not"
    else:
        summary = f"`{name}` made {word}, which reached {reached}"
    if reached == "a gradient" and not (in_derivative and (cause.hazard is None or "domain" not in cause.hazard.topic)):
        notes.append(
            "masking a result does not protect backward, where 0 * NaN is NaN; mask or clamp the input instead"
        )
    related = locator.library(stack)
    if cause.op.custom_node:
        related += locator.related(cause.op.stack, f"`{op_name(cause.op.name)}` makes {word} here", "backward")
    if cause.mask is not None and cause.mask.op is not None:
        related += locator.related(cause.mask.op.stack, f"the {cause.mask.values.word} comes from here", "mask")
    elif cause.mask is not None and cause.mask.place is not None:
        notes.append(f"the {cause.mask.values.word} comes from {cause.mask.place}")
    origin = locator.span(stack, label_for(cause), op=name)
    return Finding(
        "nonfinite_backward" if in_derivative or reached.startswith("a gradient") else "nonfinite_forward",
        "error",
        summary,
        advice_for(cause, name),
        certainty if origin is not None else "unlocated",
        origin=origin or Span(op=name),
        related=related,
        samples=cause.rows,
        evidence=evidence_for(cause) | {"path": path_of(cause, locator), "fields": sorted(cause.fields)[:_MOST_FIELDS]},
        notes=tuple(notes),
    )


def label_for(cause: Cause) -> str:
    """Return the label that goes under the source expression, and says what was wrong with the values."""
    values, hazard = cause.values, cause.hazard
    in_derivative = cause.op is not None and cause.op.node is not None
    where = f", batch {words.rows(cause.rows)}" if cause.rows else ""
    if hazard is None or overflowed_half(cause):
        what = "its derivative" if in_derivative else "its result"
        state = "passed 65504, the largest fp16," if overflowed_half(cause) else f"was {values.word}"
        return f"{what} {state} in {values.nonfinite} of {words.counted(values.size, 'value')}{where}"
    count = f" in {hazard.count} of {words.counted(hazard.total, 'value')}" if hazard.total > 1 else ""
    if hazard.topic in ("softmax", "spectrum"):  # these hold for whole rows or matrices
        count = f" ({hazard.count / hazard.total:.0%} of them)"
    if in_derivative:
        effect = f"the derivative is {'infinite' if hazard.topic in _STEEP else 'not defined'} there"
    else:
        effect = f"the result is {values.word}{' there' if count else ''}"
    return f"{hazard.condition}{count}{where}; {effect}"


def evidence_for(cause: Cause) -> dict[str, Any]:
    in_derivative = cause.op is not None and cause.op.node is not None
    operands = list(cause.operands)
    if in_derivative and cause.hazard is not None and cause.hazard.operand is not None:
        operands = [cause.hazard.operand]  # the forward op's; those of its derivative mean little to a reader
    label = "operand" if in_derivative and cause.hazard is None else "input"
    names = [label] if len(operands) == 1 else [f"{label} {number}" for number in range(1, len(operands) + 1)]
    evidence = {name: operand.as_json() for name, operand in zip(names, operands, strict=True)}
    return evidence | {"derivative" if in_derivative else "result": cause.values.as_json()}


def path_of(cause: Cause, locator: Locator) -> list[dict[str, Any]]:
    """Return the user's lines through which the non-finite values passed, in order."""
    hops: list[dict[str, Any]] = []
    for op in (*cause.path[:64], *cause.path[64:][-16:]):
        source, stack = op.source
        if (span := locator.span(stack, "")) is not None and span.line is not None:
            text = span.source[span.line - span.source_start].strip() if span.source_start else None
            hop = {"file": span.file, "line": span.line, "module": span.module, "backward": op.node is not None}
            if not hops or any(hops[-1][key] != value for key, value in hop.items()):
                hops.append(hop | {"op": op_name(source.name), "source": text})
    return hops if len(hops) <= _MOST_PATH else [*hops[: _MOST_PATH - 3], *hops[-3:]]


def unlocated(loss_is_finite: bool, why: str, bad_fields: Sequence[str] = ()) -> Finding:
    notes = [why]
    if bad_fields:
        notes.append(
            f"the batch holds non-finite values in {words.names(bad_fields)}, which may or may not be the cause"
        )
    return numbers.unlocated(loss_is_finite, *notes)
