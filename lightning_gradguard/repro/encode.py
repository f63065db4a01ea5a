"""Encoding Python values as JSON nodes, with their tensors set aside for a safetensors file.

A node is a JSON scalar, a list of nodes, or an object whose "type" says how `repro.decode` rebuilds it.
"""

from __future__ import annotations

import enum
import json
import math
import weakref
from collections import deque
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_gradguard.repro.manifest import Node
from lightning_gradguard.support.nested import attributes_of
from lightning_gradguard.support.tensors import is_plain

_DEPTH = 24
_HEADER_BYTES = 120  # what safetensors spends on one entry, about


class Parcel:
    """A group of values that are stored together or not at all. No tensor is copied until the group is known to fit."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._tensors: dict[str, Tensor] = {}
        self._arrays: dict[int, tuple[object, Node]] = {}  # a tensor that appears twice stays one tensor
        self._open: list[int] = []  # the containers around the value at hand, outermost first
        self.size = 0
        self.unstorable: list[str] = []

    def add(self, value: Any, path: str) -> Node:
        node = self._node(value, path)
        self.size += len(path) + len(json.dumps(node))
        return node

    def copies(self) -> dict[str, Tensor]:
        return {
            key: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for key, tensor in self._tensors.items()
        }

    def _node(self, value: Any, path: str) -> Node:
        if isinstance(value, Tensor | np.ndarray):
            if id(value) not in self._arrays:
                node = self._tensor(value, path) if isinstance(value, Tensor) else self._ndarray(value, path)
                self._arrays[id(value)] = value, node
            return self._arrays[id(value)][1]
        if isinstance(value, enum.Enum):
            return {"type": "enum", **_class_of(value), "name": value.name, "value": self._node(value.value, path)}
        if isinstance(value, np.generic):
            return {"type": "numpy scalar", "array": self._ndarray(np.asarray(value), path)}
        if value is None or isinstance(value, bool | int | str) or (isinstance(value, float) and math.isfinite(value)):
            return value
        if (leaf := _leaf(value)) is not None:
            return leaf
        if type(value) is weakref.ref and id(value()) in self._open:  # as a graph's store has to its graph
            return {"type": "opaque", **_class_of(value), "weak_link": self._open[::-1].index(id(value()))}
        if id(value) in self._open or len(self._open) >= _DEPTH:
            return self._opaque(value, path)
        self._open.append(id(value))
        try:
            return self._container(value, path)
        finally:
            self._open.pop()

    def _container(self, value: Any, path: str) -> Node:
        cls, node = type(value), dict[str, Any]()
        if isinstance(value, dict):
            pairs = [[self._node(key, path), self._node(item, f"{path}[{key!r}]")] for key, item in value.items()]
            node = {"type": "dict", "items": pairs}
        elif isinstance(value, list | tuple | set | frozenset | deque):
            items = [self._node(item, f"{path}[{index}]") for index, item in enumerate(value)]
            if cls is list:
                return items
            base = next(base for base in (list, tuple, set, frozenset, deque) if isinstance(value, base))
            node = {"type": base.__name__, "items": items}
            if isinstance(value, deque):
                node["maxlen"] = value.maxlen
            if hasattr(value, "_fields"):
                node["fields"] = list(value._fields)
        if cls.__module__ == "builtins" or cls is deque:
            return node or self._opaque(value, path)
        if getattr(value, "__dict__", None) is value:
            return node | _class_of(value) | {"keys_are_attributes": True}
        attributes = _slots_of(value) | attributes_of(value)
        if not node and not attributes:
            return self._opaque(value, path)
        stored = {name: self._node(item, f"{path}.{name}") for name, item in attributes.items()}
        return (node or {"type": "object"}) | _class_of(value) | {"attributes": stored}

    def _tensor(self, tensor: Tensor, path: str) -> Node:
        unreadable = torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_quantized or tensor.is_mkldnn
        if unreadable or (not tensor.is_nested and not is_plain(tensor)):
            return self._opaque(tensor, path)
        values, layout = tensor.detach(), str(tensor.layout).removeprefix("torch.")
        node = {"type": "tensor", "requires_grad": tensor.requires_grad, "attached": tensor.grad_fn is not None}
        if tensor.is_nested:
            return node | {"type": "nested", "layout": layout, "parts": self._node(list(values.unbind()), path)}
        if tensor.layout != torch.strided:
            entries = values.to_sparse_coo().coalesce()
            parts = self._node([entries.indices(), entries.values()], path)
            return node | {"type": "sparse", "layout": layout, "shape": list(tensor.shape), "parts": parts}
        values = values.as_subclass(Tensor).resolve_conj().resolve_neg()
        if values.is_complex():  # safetensors has no complex128
            values, node["complex"] = torch.view_as_real(values), True
        key = f"{self._prefix}/{len(self._tensors)}"
        self._tensors[key] = values
        self.size += values.numel() * values.element_size() + _HEADER_BYTES
        return node | {"key": key}

    def _ndarray(self, array: np.ndarray[Any, Any], path: str) -> Node:
        node = {"type": "ndarray", "dtype": array.dtype.str, "shape": list(array.shape)}
        if array.dtype.names is not None:
            return self._opaque(array, path)
        if array.dtype.hasobject:
            return node | {"items": self._node(array.ravel().tolist(), path)}
        raw = torch.from_numpy(np.frombuffer(bytearray(array.tobytes()), np.uint8))
        return node | {"bytes": self._tensor(raw, path)}

    def _opaque(self, value: object, path: str) -> Node:
        self.unstorable.append(path)
        return {"type": "opaque", **_class_of(value)}


def _leaf(value: object) -> Node:
    if isinstance(value, float | complex):
        return {"type": "float" if isinstance(value, float) else "complex", "value": repr(value)}
    if isinstance(value, bytes):
        return {"type": "bytes", "value": value.hex()}
    if isinstance(value, PurePath):
        return {"type": "path", "value": str(value)}
    if isinstance(value, torch.dtype | torch.device):
        return {"type": type(value).__name__, "value": str(value)}
    if isinstance(value, torch.Size):
        return {"type": "size", "value": list(value)}
    if isinstance(value, range | slice):
        ends = [value.start, value.stop, value.step]
        if all(end is None or isinstance(end, int) for end in ends):
            return {"type": type(value).__name__, "value": ends}
    return None


def _class_of(value: object) -> dict[str, Any]:
    """Describe a value's class, with its bases if it has several: a library may have combined them at run time."""
    cls = type(value)
    bases = [[base.__module__, base.__qualname__] for base in cls.__bases__]
    return {"module": cls.__module__, "class": cls.__qualname__} | ({"bases": bases} if len(bases) > 1 else {})


def _slots_of(value: object) -> dict[str, Any]:
    declared = (vars(cls).get("__slots__", ()) for cls in type(value).__mro__)
    names = [name for slots in declared for name in ([slots] if isinstance(slots, str) else slots)]
    return {name: getattr(value, name) for name in names if not name.startswith("__") and hasattr(value, name)}
