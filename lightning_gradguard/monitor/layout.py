"""The mapping from each element of a batch to its dataset record: by a dimension, an item of a list, or a graph."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter, UserDict, defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from lightning_gradguard.monitor.draws import Draw
from lightning_gradguard.support.frozen import map_arrays
from lightning_gradguard.support.nested import ARRAYS, arrays_in, namespace_of, walk

Arrays = dict[str, Any]  # by path
Numbers = npt.NDArray[np.int64]

_IN_LIST = re.compile(r"((?:\[[^]]+\]|\.\w+)??)\[(\d+)\](.*)")
_INSIDE_BATCH = re.compile(r"(\[[^]]+\]|\.\w+)\[(\d+)\](.*)")
_MEMBERSHIP = re.compile(r"(\.batch|\['batch'\])$")
_STORE = re.compile(r"\._(global_)?store$")
_PLAIN = (dict, list, tuple, deque, UserDict, SimpleNamespace)
_WHOLE = Draw("batch", "", None, None, False)


class Axis(NamedTuple):
    """The mapping from the positions in one field of a batch to the batch's rows."""

    dim: int | None  # None if all of the field is one record's
    rows: Numbers  # the row of each position along it
    size: int  # of the batch
    draw: Draw
    name: str  # the field's path in a batch of that record alone
    unit: str | None = None  # "node" or "edge", for a field of packed graphs

    def rows_where(self, mask: Tensor) -> tuple[int, ...]:
        lines = mask.reshape(1, -1) if self.dim is None else mask.movedim(self.dim, 0).reshape(len(self.rows), -1)
        return tuple(np.unique(self.rows[lines.any(1).cpu().numpy()]).tolist())

    def mask_of(self, rows: Collection[int], field: Tensor) -> Tensor:
        """Return a mask of these rows, in a shape that broadcasts to the field's."""
        shape = [-1 if dim == self.dim else 1 for dim in range(field.ndim)]
        return torch.from_numpy(np.isin(self.rows, list(rows))).reshape(shape).to(field.device)

    def part_of(self, field: Tensor, row: int) -> Tensor:
        """Return one row's part of a field, as a batch of that record alone would hold it."""
        positions = torch.from_numpy(np.flatnonzero(self.rows == row)).to(field.device)
        return field if self.dim is None else field.index_select(self.dim, positions)


class BatchLayout:
    """The `Axis` of each field of a batch that has one. ``dims`` are batch dimensions that a test has established."""

    def __init__(self, batch: object, draws: Sequence[Draw] = (), dims: Mapping[str, int] | None = None) -> None:
        self.axes: dict[str, Axis] = {}
        parts = dict(walk(batch, "batch" if len(draws) != 1 else draws[0].path))
        for draw in draws if draws and all(d.path in parts or d.indices is None for d in draws) else [_WHOLE]:
            self.axes |= _axes_of(parts.get(draw.path), draw, dims or {})
        self._is_plain = all(map(_is_plain, parts.items())) and all(
            path in self.axes for path, value in parts.items() if isinstance(value, ARRAYS) and value.ndim
        )

    def size_if_divisible(self) -> int | None:
        """Return the number of rows if they can be selected safely (dense arrays in plain containers), or None."""
        kinds = {(axis.size, axis.draw.path, axis.dim is None, axis.unit) for axis in self.axes.values()}
        if not self._is_plain or len(kinds) != 1:
            return None
        size, _, is_item, unit = kinds.pop()
        return None if is_item or unit else size

    def select(self, batch: Any, rows: Sequence[int]) -> Any:
        """Return a batch that holds only these rows."""
        dims = {id(array): self.axes[path].dim or 0 for path, array in arrays_in(batch) if path in self.axes}
        return map_arrays(batch, lambda a: a[(*[slice(None)] * dims[id(a)], list(rows))] if id(a) in dims else a)


def _is_plain(part: tuple[str, Any]) -> bool:
    value = part[1]
    if isinstance(value, Tensor):
        return not value.is_nested and value.layout is torch.strided
    is_known = isinstance(value, (np.ndarray, *_PLAIN)) or dataclasses.is_dataclass(value)
    return is_known or next(arrays_in(value), None) is None


def _axes_of(part: object, draw: Draw, dims: Mapping[str, int]) -> dict[str, Axis]:
    arrays = {path: a for path, a in arrays_in(part, draw.path) if not getattr(a, "is_nested", False)}
    shaped = {path: array for path, array in arrays.items() if array.ndim}
    if draw.is_stacked:
        return _along(dict.fromkeys(shaped, 0), shaped, draw)
    if graphs := dict(_graph_axes(part, shaped, draw)):
        return graphs
    if shown := {path: dims[path] for path, array in shaped.items() if dims.get(path, array.ndim) < array.ndim}:
        return _along(shown, shaped, draw)
    return _item_axes(arrays, draw) or _along(_guess_dims(shaped, draw.most_rows), shaped, draw)


def _along(dims: Mapping[str, int], arrays: Arrays, draw: Draw) -> dict[str, Axis]:
    sizes = {path: int(arrays[path].shape[dim]) for path, dim in dims.items()}
    return {path: Axis(dims[path], np.arange(size), size, draw, path) for path, size in sizes.items() if size}


def _guess_dims(arrays: Arrays, most: int | None) -> dict[str, int]:
    """Guess each array's batch dimension from the shapes and from the number of records in the batch."""
    leading = Counter(int(array.shape[0]) for array in arrays.values())
    if not leading:
        return {}
    size, count = leading.most_common(1)[0]
    vectors = {int(array.shape[0]) for array in arrays.values() if array.ndim == 1}
    # Sequences may come time-major, beside a vector of lengths or labels.
    for known in ([most] if most else []) + list(vectors if len(vectors) == 1 else ()):
        dims = {path: tuple(a.shape[:2]).index(known) for path, a in arrays.items() if known in a.shape[:2]}
        if len(dims) > count or (known == most and len(dims) == count and (size >= known or known in leading)):
            return dims
    # Vectors of different lengths are the parts of something packed, such as a sparse matrix.
    packed = len(leading) > 1 and all(array.ndim == 1 for array in arrays.values() if array.shape[0] == size)
    if packed or (most is not None and size > most):
        return {}
    return {path: 0 for path, array in arrays.items() if array.shape[0] == size}


def _item_axes(arrays: Arrays, draw: Draw) -> dict[str, Axis]:
    """Return the axes of a batch whose records are the items of its lists, as in object detection."""
    for pattern in (_INSIDE_BATCH, _IN_LIST) if draw.most_rows else (_INSIDE_BATCH,):
        matches = {path: match for path in arrays if (match := pattern.fullmatch(path, len(draw.path)))}
        lists: defaultdict[str, defaultdict[int, list[object]]] = defaultdict(lambda: defaultdict(list))
        for path, match in matches.items():
            lists[match[1]][int(match[2])].append((match[3], arrays[path].ndim, arrays[path].dtype))
        sizes, leading = set(map(len, lists.values())), {array.shape[:1] for array in arrays.values()}
        if len(sizes) != 1 or any(parts != items.get(0) for items in lists.values() for parts in list(items.values())):
            continue
        size, others = sizes.pop(), {path: array for path, array in arrays.items() if path not in matches}
        # Lists of arrays that each have a row for every record hold views or frames, and not records.
        is_counted = size == draw.most_rows and any(arrays[path].shape[:1] != (size,) for path in matches)
        if is_counted or (pattern is _INSIDE_BATCH and len(leading) > 1 and not others):
            return _along({path: 0 for path, a in others.items() if a.shape[:1] == (size,)}, others, draw) | {
                path: Axis(None, np.array([int(match[2])]), size, draw, f"{draw.path}{match[1]}[0]{match[3]}")
                for path, match in matches.items()
            }
    return {}


def _graph_axes(part: object, arrays: Arrays, draw: Draw) -> Iterator[tuple[str, Axis]]:
    """Yield the axes of packed graphs, from PyTorch Geometric's slices or from a `batch` vector of node memberships."""
    graphs = [(_STORE.sub("", path), value) for path, value in walk(part, draw.path) if not isinstance(value, ARRAYS)]
    bounds = dict(each for path, value in graphs for each in _bounds_in(namespace_of(value).get("_slice_dict"), path))
    for path, ends in bounds.items():
        if path in arrays and ends[-1] in (shape := arrays[path].shape):
            dim = len(shape) - 1 if path.endswith(("index", "face")) and shape[-1] == ends[-1] else 0
            counts = np.diff(ends)
            unit = None if (counts == 1).all() else "edge" if "edge" in path else "node"
            if shape[dim] == ends[-1]:
                yield path, Axis(dim, np.repeat(np.arange(len(counts)), counts), len(counts), draw, path, unit)
    for name, vector in () if bounds else arrays.items():
        if _MEMBERSHIP.search(name) and isinstance(vector, Tensor) and vector.ndim == 1 and vector.dtype is torch.int64:
            rows = vector.cpu().numpy()
            size = int(rows[-1]) + 1 if len(rows) else 0
            if 0 < size < len(rows) and draw.most_rows in (size, None) and set(np.diff(rows, prepend=0)) <= {0, 1}:
                yield from _along({p: 0 for p, a in arrays.items() if a.shape[0] == size}, arrays, draw).items()
                nodes = (path for path, array in arrays.items() if array.shape[0] == len(rows))
                yield from ((path, Axis(0, rows, size, draw, path, "node")) for path in nodes)


def _bounds_in(table: object, path: str) -> Iterator[tuple[str, list[int]]]:
    for key, value in dict.items(table) if isinstance(table, dict) else ():
        if isinstance(value, Tensor) and value.ndim == 1:
            yield f"{path}.{key}", value.tolist()
        else:
            yield from _bounds_in(value, f"{path}[{key!r}]")
