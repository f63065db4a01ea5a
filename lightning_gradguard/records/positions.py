"""Describing in words where some values lie within a record."""

from __future__ import annotations

from torch import Tensor

from lightning_gradguard.monitor.layout import Axis
from lightning_gradguard.support import words

_CHANNELS = range(1, 17)  # of an image


def position_in(mask: Tensor, axis: Axis, row: int) -> str | None:
    """Describe where ``mask``, which has the shape of a batch field, is set within one row.

    Return None if the row has only one value, or if none of its values is set.
    """
    part = axis.part_of(mask, row)
    if axis.dim is not None and axis.unit is None:
        part = part.squeeze(axis.dim)
    if part.numel() <= 1 or not part.any():
        return None
    if part.all():
        return f"all {part.numel()} values"
    hits = [
        part.movedim(dim, 0).reshape(size, -1).any(1).nonzero().flatten().tolist()
        for dim, size in enumerate(part.shape)
    ]
    names = _names_of_dims(axis, tuple(part.shape))
    if names is None:
        index = ", ".join(_as_index(numbers, size) for numbers, size in zip(hits, part.shape, strict=True))
        return f"at [{index}] of {list(part.shape)}"
    named = zip(names, hits, part.shape, strict=True)
    parts = [words.numbered(name, numbers) for name, numbers, size in named if name and len(numbers) < size]
    return ", ".join(parts) or f"{int(part.sum())} of {part.numel()} values"


def _names_of_dims(axis: Axis, shape: tuple[int, ...]) -> list[str] | None:
    """Return a name for each dimension, or None if the shape is ambiguous, as (time, column) or (channel, time) is."""
    if axis.unit is not None and len(shape) <= 2:
        return ["", axis.unit] if axis.dim else [axis.unit, "column"][: len(shape)]
    if axis.dim == 1 and len(shape) <= 2:
        return ["time step", "column"][: len(shape)]
    if len(shape) == 3 and shape[0] in _CHANNELS and min(shape[1:]) > shape[0]:
        return ["channel", "pixel row", "pixel column"]
    return ["column"] if len(shape) == 1 else None


def _as_index(numbers: list[int], size: int) -> str:
    if len(numbers) == 1:
        return str(numbers[0])
    return ":" if numbers[-1] - numbers[0] == size - 1 else f"{numbers[0]}:{numbers[-1] + 1}"
