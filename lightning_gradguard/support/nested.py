"""Walking a batch of any shape.

torch's pytree treats dataclasses, `UserDict`s and graph libraries' batch objects as leaves, so it would miss their
tensors.
"""

from __future__ import annotations

import copy
import dataclasses
import re
from collections import Counter, UserDict
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from lightning_gradguard.support.tensors import is_nonfinite

_DEPTH = 8
_ARRAYS = (Tensor, np.ndarray)
_SCALARS = (str, bytes, int, float, bool, type(None))
_OPAQUE = (type, ModuleType, FunctionType, MethodType, nn.Module, Dataset, Iterator, Tensor, np.ndarray)


def attributes_of(value: object) -> dict[str, Any]:
    if isinstance(value, _OPAQUE):
        return {}
    if dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return dict(getattr(value, "__dict__", {}))


def map_arrays(value: Any, convert: Callable[[Any], Any], depth: int = _DEPTH) -> Any:
    """A copy of the containers, with each tensor and NumPy array converted. Steps edit their batch's containers too."""
    if isinstance(value, _SCALARS) or not depth:
        return value
    if isinstance(value, _ARRAYS):
        return convert(value)
    if isinstance(value, (list, tuple)):
        items = [map_arrays(item, convert, depth - 1) for item in value]
        if type(value) is list:
            return items
        if isinstance(value, tuple):
            return tuple.__new__(type(value), items) if hasattr(value, "_fields") else tuple(items)
        twin = copy.copy(value)
        twin[:] = items
        return twin
    if isinstance(value, dict):
        mapping = copy.copy(value)
        for key, item in value.items():
            mapping[key] = map_arrays(item, convert, depth - 1)
        if getattr(value, "__dict__", None) is value:  # the attribute-dict idiom
            mapping.__dict__ = mapping
        return mapping
    return _map_attributes(value, convert, depth)


def _map_attributes(value: Any, convert: Callable[[Any], Any], depth: int) -> Any:
    if next(arrays_in(value, "", depth), None) is None:
        return value
    try:
        twin = copy.copy(value)
    except Exception:  # an object that cannot be copied is replayed as it is
        return value
    # A class's own `__copy__` may have rebuilt its parts and their back-references, so convert the twin's.
    for name, item in attributes_of(twin).items() if twin is not value else ():
        converted = map_arrays(item, convert, depth - 1)
        if hasattr(twin, "__dict__"):
            vars(twin)[name] = converted
        else:
            object.__setattr__(twin, name, converted)
    return twin


def arrays_in(value: Any, path: str = "batch", depth: int = _DEPTH) -> Iterator[tuple[str, Any]]:
    """Each tensor and NumPy array, with the expression that reaches it, such as ``batch['audio'].wave``."""
    if isinstance(value, Tensor | np.ndarray):
        yield path, value
        return
    if isinstance(value, _SCALARS) or not depth:
        return
    if isinstance(value, dict | UserDict):
        children = [(f"{path}[{key!r}]", item) for key, item in value.items()]
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        children = [(f"{path}.{name}", item) for name, item in zip(value._fields, value, strict=True)]
    elif isinstance(value, list | tuple):
        children = [(f"{path}[{index}]", item) for index, item in enumerate(value)]
    else:
        children = [(f"{path}.{name}", item) for name, item in attributes_of(value).items()]
    for child_path, child in children:
        yield from arrays_in(child, child_path, depth - 1)


def nonfinite_fields(batch: Any) -> dict[str, Tensor]:
    """The fields that hold a NaN or an infinity."""
    floats = ((p, a) for p, a in arrays_in(batch) if isinstance(a, Tensor) or a.dtype.kind in "fc")
    tensors = ((p, a if isinstance(a, Tensor) else torch.from_numpy(a.copy())) for p, a in floats)
    return {path: tensor for path, tensor in tensors if is_nonfinite(tensor)}


def batch_size(batch: Any) -> int | None:
    """The commonest leading dimension among the batch's fields; None if its samples are the items of lists."""
    arrays = [(path, array) for path, array in arrays_in(batch) if not getattr(array, "is_nested", False)]
    sizes = Counter(array.shape[0] for _, array in arrays if array.ndim)
    if not sizes or (len(sizes) > 1 and all(list_position(path) is not None for path, _ in arrays)):
        return None
    return int(sizes.most_common(1)[0][0])


def list_position(path: str) -> int | None:
    """The 3 of ``batch[1][3]['boxes']``: where a field stands in a list inside the batch."""
    match = re.match(r"batch(?:\[[^]]+\]|\.\w+)\[(\d+)\]", path)
    return int(match[1]) if match else None
