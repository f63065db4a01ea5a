"""Looking into a batch of any shape, within a budget and without running its code.

torch's pytree treats dataclasses, `UserDict`s and graph libraries' batch objects as leaves, so it would miss their
tensors. Only the methods of built-in types are called: a subclass's `items` may draw random numbers, or read a file.
"""

from __future__ import annotations

import re
from collections import OrderedDict, UserDict, defaultdict, deque
from collections.abc import Iterator
from enum import Enum
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from lightning_gradguard.support.class_cache import cached_by_class
from lightning_gradguard.support.tensors import is_nonfinite, values_of

ATOMS: frozenset[type] = frozenset({str, bytes, int, float, bool, complex, type(None)})
ARRAYS = (Tensor, np.ndarray)
DEEPEST = 12
LONG = 64  # items; a longer container that begins with a plain value is taken to hold nothing else

_MOST_ITEMS = 50_000
# Where the graphs of PyTorch Geometric keep what users reach as `batch.x` and `batch['paper'].x`.
_GRAPH_STORES = re.compile(r"\.(?:_(?:global_)?store\._mapping|_mapping)\['(\w+)'\]$|\._(?:node|edge)_store_dict(?=\[)")
_CONTAINERS = (OrderedDict, dict, list, tuple, deque)
_REBUILT = (*_CONTAINERS, defaultdict, SimpleNamespace, object)
_OPAQUE = (type, ModuleType, FunctionType, MethodType, nn.Module, Dataset, np.generic)


class Layout(NamedTuple):
    """Where the instances of a class keep their parts."""

    container: Any  # the built-in container that it derives from, or None
    slots: tuple[MemberDescriptorType, ...]
    has_dict: bool
    finalizes: bool
    allocator: Any  # the built-in type that can make a blank instance; None if an extension holds part of its state


@cached_by_class
def layout_of(cls: type) -> Layout | None:
    """Return where a class's instances keep their contents, or None if they are not data."""
    if issubclass(cls, _OPAQUE) or any("__next__" in vars(base) for base in cls.__mro__):
        return None
    native = next(b for b in cls.__mro__ if not isinstance(vars(b).get("__new__", staticmethod(id)), staticmethod))
    owners = [base for base in cls.__mro__ if "__slots__" in vars(base) or base is defaultdict]
    return Layout(
        container=next((base for base in _CONTAINERS if issubclass(cls, base)), None),
        slots=tuple(slot for base in owners for slot in vars(base).values() if type(slot) is MemberDescriptorType),
        has_dict=bool(cls.__dictoffset__),
        finalizes=hasattr(cls, "__del__"),
        allocator=native if native in _REBUILT else None,
    )


def namespace_of(value: object) -> dict[str, Any]:
    """Return ``vars(value)``, bypassing any `__getattribute__` of the value's own."""
    namespace = object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}
    return namespace if issubclass(type(namespace), dict) else {}


def slots_of(value: object, layout: Layout) -> Iterator[tuple[MemberDescriptorType, Any]]:
    for slot in layout.slots:
        try:
            yield slot, slot.__get__(value)
        except AttributeError:  # not assigned yet
            continue


def attributes_of(value: object) -> dict[str, Any]:
    layout = None if issubclass(type(value), ARRAYS) else layout_of(type(value))
    if layout is None:
        return {}
    return dict(dict.items(namespace_of(value))) | {slot.__name__: item for slot, item in slots_of(value, layout)}


def items_of(value: object, container: Any) -> Iterator[tuple[Any, Any]]:
    """Return an iterator over a container's keys or positions, each with its item."""
    return iter(container.items(value)) if issubclass(container, dict) else enumerate(container.__iter__(value))


def holds_only_atoms(value: object, container: Any) -> bool:
    """Guess whether a container holds only scalars and strings: it is long, and its first item is one."""
    return container.__len__(value) > LONG and type(next(items_of(value, container))[1]) in ATOMS


def label(key: object) -> str:
    return repr(key) if type(key) in ATOMS or isinstance(key, tuple | Enum) else f"<{type(key).__name__}>"


def _children(value: Any, layout: Layout, path: str, room: int) -> list[tuple[str, Any]]:
    container, children = layout.container, list[tuple[str, Any]]()
    if issubclass(type(value), UserDict):
        value, container = namespace_of(value).get("data", {}), dict
    if container is not None and container.__len__(value) <= room and not holds_only_atoms(value, container):
        names = getattr(type(value), "_fields", None) if container is tuple else None
        children = [
            (f"{path}.{names[key]}" if names else f"{path}[{label(key)}]", item)
            for key, item in items_of(value, container)
        ]
    return children + [(f"{path}.{name}", item) for name, item in attributes_of(value).items()]


def as_written(path: str) -> str:
    """Return a path as a user would write it, without the private stores that it leads through."""
    return _GRAPH_STORES.sub(lambda match: f".{match[1]}" if match[1] else "", path)


def walk(root: object, path: str) -> Iterator[tuple[str, Any]]:
    """Yield each array under ``root``, and each object that may hold arrays, once and with its path."""
    pending, seen, room = [(path, root, DEEPEST)], set[int](), _MOST_ITEMS
    while pending:
        path, value, depth = pending.pop()
        if type(value) in ATOMS or id(value) in seen:
            continue
        seen.add(id(value))
        yield path, value
        if depth and room > 0 and not issubclass(type(value), ARRAYS) and (layout := layout_of(type(value))):
            children = _children(value, layout, path, room)
            room -= len(children)
            pending += [(as_written(name), child, depth - 1) for name, child in reversed(children)]


def arrays_in(value: object, path: str = "batch") -> Iterator[tuple[str, Any]]:
    """Yield each tensor and NumPy array, with the expression that reaches it, such as ``batch['audio'].wave``."""
    for name, item in walk(value, path):
        if issubclass(type(item), ARRAYS):
            yield name, item


def nonfinite_fields(batch: object) -> dict[str, Tensor]:
    """Return the batch's fields that hold a NaN or an infinity, by path."""
    fields = {}
    for path, array in arrays_in(batch):
        if isinstance(array, Tensor):
            if is_nonfinite(array):
                fields[path] = array
        elif array.dtype.kind in "fc" and not np.isfinite(array).all():
            fields[path] = _as_tensor(array)
    return fields


def tensor_fields(batch: object, path: str = "batch") -> dict[str, Tensor]:
    """Return the batch's dense numeric fields as tensors, by path."""
    fields: dict[str, Tensor] = {}
    for name, array in arrays_in(batch, path):
        if isinstance(array, Tensor):
            fields |= {name: array.detach()} if values_of(array) is array else {}
        elif array.dtype.kind in "biufc":
            fields[name] = _as_tensor(array)
    return fields


def _as_tensor(array: Any) -> Tensor:
    """Copy a NumPy array to a tensor of a dtype that torch has, whatever the array's width and byte order."""
    return torch.from_numpy(np.array(array, dtype={"c": complex, "f": float}.get(array.dtype.kind, int)))
