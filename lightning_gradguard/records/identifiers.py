"""The values that identify a record, such as its id or its path, and nothing of its content."""

from __future__ import annotations

import os
import re
from collections import UserDict
from typing import Any

import numpy as np
from torch import Tensor

from lightning_gradguard.monitor.draws import Draw
from lightning_gradguard.monitor.layout import BatchLayout
from lightning_gradguard.support.nested import attributes_of, namespace_of, walk

Identifiers = dict[str, str | int]

_NAMES = re.compile(r"(id|idx|index|indice|uid|uuid|path|filepath|file|filename|fname|key|name)s?")
_CONTENT = re.compile(r"(label|class|cls|target|token|input|category|answer|edge|position|action|word|type)(e?s)?")
_LONGEST = 120  # characters
_MOST = 6  # for one record


def is_identifying(name: str) -> bool:
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    return bool(words) and bool(_NAMES.fullmatch(words[-1])) and not any(map(_CONTENT.fullmatch, words))


def as_identifier(value: Any) -> str | int | None:
    """A whole number, or a text that is cut to a sane length. None for anything else."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        value = value.item() if np.prod(value.shape) == 1 else None
    if isinstance(value, str | bytes | os.PathLike):
        text = os.fsdecode(value)
        return text if len(text) <= _LONGEST else f"...{text[3 - _LONGEST :]}"  # a path's end says the most
    return value if type(value) is int and abs(value) < 2**63 else None


def identifiers_in(record: object) -> Identifiers:
    """Among the keys or attributes of one record."""
    named = dict.items(record) if isinstance(record, dict) else _named_parts(record).items()
    values = {key: as_identifier(value) for key, value in named if isinstance(key, str) and is_identifying(key)}
    return dict([(key, value) for key, value in values.items() if value is not None][:_MOST])


def identifiers_of_row(batch: object, layout: BatchLayout, draw: Draw, row: int, size: int) -> Identifiers:
    """Among the batch's fields that have one value for each row, and in the row's own item of a list."""
    found: Identifiers = {}
    for path, value in walk(batch, "batch"):
        if not path.startswith(draw.path) or re.search(r"\._\w", path):
            continue
        name, axis = re.findall(r"\w+", path)[-1], layout.axes.get(path)
        is_listed = type(value) in (list, tuple) and len(value) == size
        if is_listed and isinstance(value[row], dict) and not draw.is_stacked:
            found |= identifiers_in(value[row])
        elif (is_listed and not isinstance(value[row], Tensor)) or (
            axis is not None and axis.dim == 0 and axis.unit is None and axis.size == size
        ):
            found |= identifiers_in({name: value[row]})
    return dict(list(found.items())[:_MOST])


def _named_parts(record: Any) -> dict[str, Any]:
    if isinstance(record, UserDict):
        return dict(namespace_of(record).get("data", {}))
    if isinstance(record, tuple):
        return dict(zip(getattr(type(record), "_fields", ()), tuple.__iter__(record), strict=False))
    return attributes_of(record)
