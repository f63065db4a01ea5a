"""The search for rows of a batch that are far larger than the others: the likeliest cause of a huge gradient."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lightning_gradguard.checks.context import Context
from lightning_gradguard.finding import Finding, with_evidence, with_notes
from lightning_gradguard.monitor.layout import BatchLayout
from lightning_gradguard.records.lookup import with_records
from lightning_gradguard.replay.step import Step
from lightning_gradguard.support import words
from lightning_gradguard.support.nested import arrays_in
from lightning_gradguard.support.tensors import Summary, floats_of

_OUTLIER = 50  # times the median row's largest magnitude


def with_outlier(context: Context, finding: Finding, steps: Sequence[Step]) -> Finding:
    """Return the finding, attributed to the step with the largest loss and with that batch's outliers, if any."""
    if not steps:
        return finding
    # The gradients of a window are mixed, so its largest loss is the best guide to the batch.
    step = max(steps, key=lambda step: abs(sum(step.losses)))
    finding = with_evidence(finding, loss=sum(step.losses) if step.losses else None)
    name, values, rows, limit = _outlier_in(step.batch, context.replayer.layout_of(step, reloading=False))
    if values is not None:
        finding = with_evidence(finding, field=name, **{name: Summary.of(values).as_json()})
        finding = with_notes(finding, f"`{name}` is far larger in {words.rows(rows)} than in the others")
        finding = dataclasses.replace(finding, samples=rows)
        finding = with_records(context.replayer, step, finding, lambda field: field.abs() > limit, has_failed=False)
    return step.moment.stamp(finding)


def _outlier_in(batch: Any, layout: BatchLayout) -> tuple[str, Tensor | None, tuple[int, ...], float]:
    """Return the name and values of the first field with outlying rows, those rows, and the limit they exceed."""
    for name, field in arrays_in(batch):
        axis = layout.axes.get(name)
        if axis is not None and axis.dim is not None and isinstance(field, Tensor) and floats_of(field) is field:
            sizes = field.detach().abs().nan_to_num(0, 0, 0)
            limit = _OUTLIER * float(sizes.movedim(axis.dim, 0).reshape(len(axis.rows), -1).amax(1).float().median())
            if limit > 0 and (rows := axis.rows_where(sizes > limit)):
                return name, field, rows, limit
    return "", None, (), 0
