"""Rebuilding the values of a repro, without letting the file choose any code to import or run.

An object gets its own class back only if the program has loaded that class already and it is a plausible type for a
batch. No constructor or `__setstate__` is called. Any other object becomes a stand-in with the same contents.
"""

from __future__ import annotations

import dataclasses
import enum
import math
import operator
import sys
import weakref
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from lightning_gradguard.repro.errors import blaming_the_file
from lightning_gradguard.repro.manifest import Node
from lightning_gradguard.support.ownership import Ownership

_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_LAYOUTS = {"jagged": torch.jagged, "sparse_csr": torch.sparse_csr, "sparse_csc": torch.sparse_csc}
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_GRAPH_MODULES = [f"torch_geometric.data.{name}" for name in ("batch", "data", "hetero_data", "storage", "temporal")]
_LEAVES: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "complex": complex,
    "bytes": bytes.fromhex,
    "path": Path,
    "dtype": _DTYPES.__getitem__,
    "size": torch.Size,
    "range": lambda ends: range(*ends),
    "slice": lambda ends: slice(*ends),
}


class StandIn(SimpleNamespace):
    """A substitute for an object whose class is not available. It has the attributes, but not the methods."""


class Decoder:
    """A decoder that rebuilds values from the nodes of a manifest, and runs no code from the file."""

    def __init__(self, tensors: Mapping[str, Tensor], ownership: Ownership, device: torch.device) -> None:
        self._tensors, self._ownership, self._device = tensors, ownership, device
        self._made: dict[str, Tensor] = {}
        self._open: list[Any] = []  # the containers around the value at hand, as far as they exist yet
        self._classes: dict[tuple[str, str], type | None] = {}

    @property
    def missing_classes(self) -> list[str]:
        return [name for (_, name), cls in self._classes.items() if cls is None]

    def decode(self, node: Node) -> Any:
        """Return a fresh copy of the value that ``node`` describes, which the caller may modify."""
        try:
            with blaming_the_file("a stored value is damaged"):
                return self._value(node)
        finally:
            self._made, self._open = {}, []

    def _value(self, node: Node) -> Any:
        if not isinstance(node, list | dict):
            return node
        if isinstance(node, dict) and node["type"] == "opaque":
            around = self._open[-1 - node["weak_link"]] if "weak_link" in node else None
            return weakref.ref(around) if type(around).__weakrefoffset__ else None
        self._open.append(None)
        try:
            return self._items(node) if isinstance(node, list) else self._typed(node)
        finally:
            self._open.pop()

    def _items(self, nodes: list[Node]) -> list[Any]:
        return [self._value(item) for item in nodes]

    def _typed(self, node: Node) -> Any:
        match node["type"]:
            case "tensor":
                return self._tensor(node)
            case "sparse" | "nested":
                return self._composite_tensor(node)
            case "ndarray":
                return self._ndarray(node)
            case "numpy scalar":
                return self._ndarray(node["array"])[()] if node["array"]["type"] == "ndarray" else None
            case "device":
                return torch.device("cpu") if node["value"] == "cpu" else self._device
            case "deque":
                return deque(self._items(node["items"]), node["maxlen"])
            case "enum":
                cls = self._class(node)
                if cls is not None and issubclass(cls, enum.Enum) and node["name"] in cls.__members__:
                    return cls[node["name"]]
                return self._value(node["value"])
            case kind if kind in _LEAVES:
                return _LEAVES[kind](node["value"])
        return self._container(node)

    def _tensor(self, node: Node) -> Tensor:
        if node["key"] not in self._made:
            tensor = self._tensors[node["key"]].to(self._device, copy=True)
            tensor = torch.view_as_complex(tensor).clone() if node.get("complex") else tensor
            self._made[node["key"]] = tensor.requires_grad_(node["requires_grad"] and not node["attached"])
        return self._made[node["key"]]

    def _composite_tensor(self, node: Node) -> Tensor:
        parts, layout = self._value(node["parts"]), _LAYOUTS.get(node["layout"])
        if node["type"] == "nested":
            return torch.nested.nested_tensor(parts, layout=layout)
        tensor = torch.sparse_coo_tensor(parts[0], parts[1], node["shape"], check_invariants=True).coalesce()
        return tensor if layout is None else tensor.to_sparse(layout=layout)

    def _ndarray(self, node: Node) -> np.ndarray[Any, Any]:
        if "items" not in node:
            raw = bytearray(self._tensors[node["bytes"]["key"]].numpy().tobytes())
            return np.frombuffer(raw, np.dtype(node["dtype"])).reshape(node["shape"])
        if math.prod(node["shape"]) != len(node["items"]):
            raise ValueError("an array's shape does not match its items")
        return np.fromiter(self._value(node["items"]), object).reshape(node["shape"])

    def _container(self, node: Node) -> Any:
        kind, cls = node["type"], self._class(node) if "class" in node else None
        value: Any
        if kind == "dict":
            base = OrderedDict if cls is not None and issubclass(cls, OrderedDict) else dict
            if cls is None or not issubclass(cls, dict):
                cls = _AttributeDict if "class" in node else dict
            value = base.__new__(cls)
            for key, item in node["items"]:
                base.__setitem__(value, self._value(key), self._value(item))
            if node.get("keys_are_attributes"):
                object.__setattr__(value, "__dict__", value)
        elif kind == "object":
            is_mapping = isinstance(data := node["attributes"].get("data"), dict) and data["type"] == "dict"
            stand_in = _MappingStandIn if is_mapping else StandIn
            value = stand_in() if cls is None else SimpleNamespace() if cls is SimpleNamespace else object.__new__(cls)
        else:
            base, items = _SEQUENCES[kind], self._items(node["items"])
            if cls is None or not issubclass(cls, base):
                cls = _named_tuple(node["fields"]) if "fields" in node else base
            value = base.__new__(cls, items)
            if kind in ("list", "set"):
                base.__init__(value, items)
        self._open[-1] = value
        for name, item in node.get("attributes", {}).items():
            _set_attribute(value, name, self._value(item))
        return value

    def _class(self, node: Node) -> type | None:
        key = node["module"], node["class"]
        if key not in self._classes:
            self._classes[key] = self._find(*key) or self._joined(node["class"], node.get("bases", ()))
        return self._classes[key]

    def _find(self, module: str, name: str) -> type | None:
        if (cls := _loaded(module, name)) is not None:
            return cls if self._holds_data(cls) else None
        # What was `__main__` in the run has a name of its own once it is imported.
        found = {cls for other in list(sys.modules) if (cls := _loaded(other, name)) is not None}
        own = [cls for cls in found if self._ownership.owns_type(cls) and self._holds_data(cls)]
        return own[0] if len(own) == 1 else None

    def _joined(self, name: str, names: Sequence[Sequence[str]]) -> type | None:
        """Recreate a class that only combines its bases, as PyTorch Geometric makes for a batch of graphs."""
        bases = tuple(base for module, base_name in names if (base := _loaded(module, base_name)) is not None)
        if not bases or len(bases) < len(names) or not all(map(_is_graph_data, bases)):
            return None
        metaclass = type("Joined", tuple(dict.fromkeys(type(base) for base in bases if type(base) is not type)), {})
        return cast(type, metaclass(name, bases, {}))

    def _holds_data(self, cls: type) -> bool:
        if hasattr(cls, "__del__"):  # it would act on attributes that the file chose
            return False
        plain = cls in (SimpleNamespace, OrderedDict) or issubclass(cls, tuple | enum.Enum | UserDict | UserList)
        return plain or _is_graph_data(cls) or dataclasses.is_dataclass(cls) or self._ownership.owns_type(cls)


def _is_graph_data(cls: type) -> bool:
    return cls.__module__ in _GRAPH_MODULES and not hasattr(cls, "__del__")


class _AttributeDict(dict[Any, Any]):
    """A substitute for a mapping whose keys can be read as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class _MappingStandIn(UserDict[Any, Any]):
    """A substitute for a `UserDict`, such as a tokenizer's output, whose keys often double as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("data", {}):
            raise AttributeError(name)
        return self.data[name]


def _loaded(module: str, name: str) -> type | None:
    """Return a class of an imported module, or None. Read only `__dict__`, as `getattr` makes lazy modules import."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        try:
            found = (vars(found) if isinstance(found, type) else object.__getattribute__(found, "__dict__")).get(part)
        except AttributeError:
            return None
    return found if isinstance(found, type) else None


def _named_tuple(fields: list[str]) -> type:
    """Create a tuple class with named fields. `collections.namedtuple` would compile names that the file chose."""
    getters = {name: property(operator.itemgetter(i)) for i, name in enumerate(fields) if not name.startswith("__")}
    return type("StandInTuple", (tuple,), {**getters, "_fields": tuple(fields)})


def _set_attribute(owner: Any, name: str, value: object) -> None:
    if name.startswith("__"):
        return
    slot = next((vars(cls)[name] for cls in type(owner).__mro__ if name in vars(cls)), None)
    if isinstance(slot, MemberDescriptorType):
        slot.__set__(owner, value)
    elif hasattr(owner, "__dict__"):
        vars(owner)[name] = value
