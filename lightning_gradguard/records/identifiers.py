"""The values of a record that a finding may show: paths of existing files, and the fields that the user asked for."""

from __future__ import annotations

import ast
import datetime
import itertools
import os
import re
import uuid
from collections import UserDict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lightning_gradguard.monitor.draws import Draw
from lightning_gradguard.monitor.layout import BatchLayout
from lightning_gradguard.support.nested import ARRAYS, attributes_of, namespace_of, walk

Identifiers = dict[str, str | int]

_LONGEST = 120  # characters
_LONGEST_PATH = 4096
_MOST_PATHS = 6  # that one record shows
_MOST_FIELDS = 512  # of one record that are looked at, since each text costs a call to the file system
_MOST_POSITIONS = 8  # a longer tuple or list holds content, and not fields
_DEEPEST = 3
_PART_OF_PATH = re.compile(r"""\.(\w+)|\[('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")\]|\[([^]]*)\]""")


class Field(NamedTuple):
    """One value of a record. ``names`` are the keys, attributes and positions that lead to it, outermost first."""

    names: tuple[str, ...]
    value: Any


def identifiers_among(fields: Iterable[Field], requested: Sequence[str]) -> Identifiers:
    """Return the paths of existing files and the ``requested`` fields, by name. Every other value stays private."""
    asked: Identifiers = {}
    paths: dict[str, str] = {}  # with the name of the first field that holds each
    for names, value in itertools.islice(fields, _MOST_FIELDS):
        name = next((name for name in requested if f".{'.'.join(names)}".endswith(f".{name}")), None)
        if name is not None and (plain := _as_plain(value)) is not None:
            asked.setdefault(name, plain)
        elif len(paths) < _MOST_PATHS and _is_existing_file(value):
            paths.setdefault(_shortened(value), names[-1] if names and not names[-1].isdigit() else "path")
    shown: Identifiers = {}
    for path, name in paths.items():
        if path not in asked.values():
            numbered = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
            shown[next(free for free in numbered if free not in shown and free not in asked)] = path
    return shown | asked


def fields_in(record: object, names: tuple[str, ...] = (), depth: int = _DEEPEST) -> Iterator[Field]:
    """Yield one record and the values inside it, level by level, without running the record's own code."""
    level = [Field(names, record)]
    yield from level
    for _ in range(depth):
        inner = (
            Field((*outer.names, str(name)), part)
            for outer in level
            for name, part in _parts_of(outer.value)
            if isinstance(name, str | int)
        )
        level = list(itertools.islice(inner, _MOST_FIELDS))
        yield from level


def fields_in_row(batch: object, layout: BatchLayout, draw: Draw, row: int, size: int) -> Iterator[Field]:
    """Yield one row's value of each batched field, and the values inside that row's item of each per-row list."""
    for path, value in walk(batch, "batch"):
        if not path.startswith(draw.path) or re.search(r"\._\w", path):
            continue
        axis, names = layout.axes.get(path), _names_in(path)
        if any(name.isdecimal() and int(name) >= _MOST_POSITIONS for name in names[1:]):
            continue  # a list of tokens is collated into one field for each position
        if axis is not None and axis.dim == 0 and axis.unit is None and axis.size == size:
            yield Field(names, value[row])
        elif type(value) in (list, tuple) and len(value) == size and not isinstance(value[row], Tensor):
            # A batch may have as many parts as rows by chance, and a part that is a list holds other rows' values.
            is_record = not draw.is_stacked and not isinstance(value[row], list | tuple)
            yield from fields_in(value[row], names, _DEEPEST if is_record else 0)


def _parts_of(record: Any) -> Iterable[tuple[object, object]]:
    if issubclass(type(record), (*ARRAYS, str, bytes, PurePath)):
        return ()
    if isinstance(record, UserDict):
        record = namespace_of(record).get("data", {})
    if isinstance(record, dict):
        return dict.items(record)
    if isinstance(record, tuple) and hasattr(type(record), "_fields"):
        return zip(type(record)._fields, tuple.__iter__(record), strict=False)  # type: ignore[attr-defined]
    if type(record) in (tuple, list):
        return enumerate(record) if len(record) <= _MOST_POSITIONS else ()
    return ((name, part) for name, part in attributes_of(record).items() if not name.startswith("_"))


def _names_in(path: str) -> tuple[str, ...]:
    """Split an expression such as ``batch['meta'].ids[0]`` into its keys, attributes and positions."""
    parts = _PART_OF_PATH.findall(path)
    return tuple(ast.literal_eval(quoted) if quoted else attribute or other for attribute, quoted, other in parts)


def _is_existing_file(value: object) -> bool:
    is_path = isinstance(value, PurePath) or (isinstance(value, str | bytes) and len(value) <= _LONGEST_PATH)
    return is_path and os.path.isfile(value)  # type: ignore[arg-type]


def _as_plain(value: Any) -> str | int | None:
    """Return a scalar value as an int or a string, or None for a collection or another object."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        value = value.item() if np.prod(value.shape) == 1 else None
    if isinstance(value, str | bytes | PurePath):
        return _shortened(value)
    if type(value) is int and abs(value) < 2**63:
        return value
    return _shortened(str(value)) if isinstance(value, int | float | uuid.UUID | datetime.date) else None


def _shortened(value: str | bytes | PurePath) -> str:
    text = "".join(os.fsdecode(value))  # a plain `str`, since a subclass's pickle and `repr` are its own
    return text if len(text) <= _LONGEST else f"...{text[3 - _LONGEST :]}"  # a path's end says the most
