"""Hashes of a batch's records, by which the same record is known again elsewhere. No content is kept."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_gradguard.monitor.draws import Draw
from lightning_gradguard.monitor.layout import Axis, BatchLayout
from lightning_gradguard.support.nested import tensor_fields

_MOST_ROWS = 128  # of one batch
_MOST_VALUES = 4096  # of one record's field
_MOST_FIELDS = 512


class Fingerprint(NamedTuple):
    """The hashes of one record."""

    whole: int
    fields: tuple[int, ...]
    key: object  # the sampler's index, or None if it is not certain
    values: Any  # a NumPy vector of what was hashed


def fingerprints_of(batch: object, draws: Sequence[Draw]) -> list[Fingerprint]:
    """Return those of a batch's first records; or none, if a record is only a number or is split by masks."""
    fields, axes = tensor_fields(batch), BatchLayout(batch, draws).axes
    masks = [field for field in fields.values() if field.dtype is torch.bool and field.ndim][:4]
    # One graph serves for training and for validation, each with its own mask.
    if any(a.shape == b.shape and not (a & b).any() for a, b in itertools.combinations(masks, 2)):
        return []
    draw = next(iter(axes.values())).draw if axes else None
    own = {path: axis for path, axis in axes.items() if path in fields and axis.draw is draw}
    size = min((axis.size for axis in own.values()), default=0)
    records: list[list[Any]] = [[] for _ in range(min(size, _MOST_ROWS))]
    for path, axis in itertools.islice(own.items(), _MOST_FIELDS):
        for row, values in _rows_of(fields[path], axis):
            records[row].append(values) if row < len(records) else None
    if draw is None or all(sum(map(len, record)) <= 1 for record in records):
        return []
    keys = draw.indices if draw.is_batched and draw.is_stacked else [None] * size
    hashes = [tuple(map(_hash, record)) for record in records]
    return [
        Fingerprint(_hash(np.array(each, np.int64)), each, key, np.concatenate(record or [[]]))
        for record, each, key in zip(records, hashes, keys, strict=False)
    ]


def _rows_of(field: Tensor, axis: Axis) -> list[tuple[int, Any]]:
    if field.is_complex() or (field.is_floating_point() and field.element_size() < 2):
        return []
    if axis.unit is not None and not field.is_floating_point():
        return []  # a graph's node numbers depend on the graphs before it
    lines = field[None] if axis.dim is None else field.movedim(axis.dim, 0)
    lines = lines if axis.unit is not None else lines[:_MOST_ROWS]
    lines = lines.reshape(len(lines), lines[0].numel())
    # An odd stride, so that it does not stay in one column of an image.
    stride = 1 if lines.shape[1] <= _MOST_VALUES else lines.shape[1] // _MOST_VALUES | 1
    values, rows = lines[:, ::stride].cpu().double().numpy(), axis.rows[: len(lines)]
    parts = [(int(row), values[rows == row].ravel()) for row in np.unique(rows)[:_MOST_ROWS]]
    return parts if field.is_floating_point() else [(row, _without_padding(part)) for row, part in parts]


def _without_padding(values: Any) -> Any:
    """Return values with their last run cut to one, since a record is padded to another length in another batch."""
    return values[: max(np.flatnonzero(values != values[-1:]), default=-1) + 2]


def _hash(values: Any) -> int:
    return int.from_bytes(hashlib.blake2b(values.tobytes(), digest_size=7).digest())
