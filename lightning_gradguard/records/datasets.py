"""Resolving an index to a record of a dataset, without running the dataset's own code."""

from __future__ import annotations

import ast
import inspect
import operator
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from lightning_gradguard.records.identifiers import Field, fields_in
from lightning_gradguard.support.nested import namespace_of
from lightning_gradguard.support.ownership import is_a
from lightning_gradguard.support.parsing import parse

_DEEPEST = 3  # objects that hand an index on


@dataclass(frozen=True)
class Address:
    """The location of a record, ``dataset[index]``. ``way`` is the Python expression that gives the dataset."""

    way: str
    dataset: Any
    index: int


def address_of(way: str, dataset: Any, key: Any) -> Address | None:
    """Resolve a key through subsets and concatenations to the innermost dataset. Return None for a non-integer."""
    try:
        index = operator.index(key)
    except TypeError:
        return None
    getter = getattr(type(dataset), "__getitem__", None)
    if getter is Subset.__getitem__:
        return address_of(f"{way}.dataset", dataset.dataset, dataset.indices[index])
    if getter is ConcatDataset.__getitem__:
        ends = dataset.cumulative_sizes
        part = int(np.searchsorted(ends, index := index % ends[-1], side="right"))
        return address_of(f"{way}.datasets[{part}]", dataset.datasets[part], index - (ends[part - 1] if part else 0))
    if is_a(dataset, "DatasetInfoMixin") and (order := namespace_of(dataset).get("_indices")) is not None:
        # Hugging Face's shuffles, splits and filters only lay a list of indices over the table that was loaded.
        return Address(f"Dataset({way}.data)", dataset.data, order.column(0)[index].as_py())
    return Address(way, dataset, index)


def innermost_datasets(dataset: Any) -> list[Any]:
    inner = [dataset.dataset] if isinstance(dataset, Subset) else getattr(dataset, "__dict__", {}).get("datasets")
    return [each for part in inner for each in innermost_datasets(part)] if isinstance(inner, list) else [dataset]


def fields_at(holder: Any, index: int, names: tuple[str, ...] = (), depth: int = _DEEPEST) -> Iterator[Field]:
    """Yield a record's values from the lists and tables that the source of `__getitem__` indexes with its argument."""
    if isinstance(holder, list | tuple | np.ndarray | Tensor):
        if getattr(holder, "ndim", 1) != 1 or not -len(holder) <= index < len(holder):
            return
        base: Any = next(base for base in (list, tuple, np.ndarray, Tensor) if isinstance(holder, base))
        if base in (np.ndarray, Tensor) or type(holder).__getitem__ is base.__getitem__:
            item = base.__getitem__(holder, index)
            if names:  # an item of `self._paths` is a `path`
                yield Field((names[-1].strip("_").removesuffix("s"),), item)
            yield from fields_in(item, names)
            return
    if hasattr(type(holder), "fast_slice") and 0 <= index < len(holder):  # a table of Hugging Face's `datasets`
        yield from fields_in(holder.fast_slice(index, 1).to_pylist()[0], names)
        return
    for attribute, by_position in dict.fromkeys(_looked_up(type(holder))) if depth else ():
        inner = namespace_of(holder).get(attribute)
        if by_position and is_a(inner, "DataFrame") and inner is not None:
            yield from (Field((*names, attribute, str(name)), column.iloc[index]) for name, column in inner.items())
        elif inner is not None and not by_position:
            yield from fields_at(inner, index, (*names, attribute), depth - 1)


def _looked_up(cls: type) -> Iterator[tuple[str, bool]]:
    """Yield each `name` of ``self.name[index]`` in a class's `__getitem__`, and whether it is indexed by ``.iloc``."""
    try:
        function: Any = parse(textwrap.dedent(inspect.getsource(inspect.getattr_static(cls, "__getitem__")))).body[0]
        owner, index = (argument.arg for argument in function.args.args[:2])
    except (OSError, TypeError, SyntaxError, ValueError, AttributeError):
        return
    nodes = list(ast.walk(function))
    stores = [n.lineno for n in nodes if isinstance(n, ast.Name) and n.id == index and isinstance(n.ctx, ast.Store)]
    for node in nodes:
        if isinstance(node, ast.Subscript) and all(node.lineno < line for line in stores):  # not yet another index
            key = node.slice.elts[0] if isinstance(node.slice, ast.Tuple) and node.slice.elts else node.slice
            start, *names = ast.unparse(node.value).split(".")
            if start == owner and ast.unparse(key) == index and names and names[1:] in ([], ["iloc"]):
                yield names[0], len(names) > 1
