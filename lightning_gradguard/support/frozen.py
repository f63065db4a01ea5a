"""Copies of a batch's containers, made without running its code.

`Frozen` only records the parts. Objects of the batch's own classes are built by `Frozen.thaw`, on a fault.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from lightning_gradguard.support.class_cache import cached_by_class
from lightning_gradguard.support.nested import (
    ARRAYS,
    ATOMS,
    DEEPEST,
    LONG,
    Layout,
    holds_only_atoms,
    layout_of,
    namespace_of,
    slots_of,
)

Convert = Callable[[Any], Any]

_TENSOR = {Tensor}
_MOST_ITEMS = 4096  # looked at in one batch
_LONGEST_COPIED = 4096  # plain values in one container


class _Node:
    """The parts of one object."""

    __slots__ = ("cls", "is_copied", "items", "keys", "layout", "maxlen", "namespace", "slots")

    def __init__(self, cls: type, layout: Layout) -> None:
        self.cls, self.layout, self.is_copied = cls, layout, False
        self.keys: list[Any] = []
        self.items: list[Any] = []
        self.slots: list[tuple[Any, Any]] = []
        self.namespace: object = None
        self.maxlen: int | None = None


class _Flat(NamedTuple):
    """A plain list or tuple of tensors."""

    cls: type
    tensors: list[Any]


class _WeakLink:
    """A weak reference from one part of the batch to another, such as a graph's store has to its graph."""

    def __init__(self, node: _Node) -> None:
        self.node = node


class Frozen:
    """A snapshot of a value, with each array passed through ``convert``. Parts past the budget are not copied."""

    __slots__ = ("_convert", "_found", "_memo", "_room", "_root", "is_complete")

    def __init__(self, value: object, convert: Convert) -> None:
        self.is_complete = True
        if type(value) is Tensor:
            self._root: Any = convert(value)
            return
        if (
            (type(value) is list or type(value) is tuple)
            and 0 < len(value) <= LONG
            and set(map(type, value)) == _TENSOR
            and len(set(map(id, value))) == len(value)
        ):
            self._root = _Flat(type(value), list(map(convert, value)))  # the commonest batch needs no walk
            return
        self._convert: Convert | None = convert
        self._memo: dict[int, tuple[Any, bool]] = {}
        self._room, self._found = _MOST_ITEMS, 0
        self._root = self._freeze(value, DEEPEST)
        self._memo, self._convert = {}, None

    def thaw(self, convert: Convert = lambda array: array) -> Any:
        """Rebuild the value from new containers and objects of the original classes, with each array converted."""
        return _thaw(self._root, convert, {})

    def _freeze(self, value: Any, depth: int) -> Any:
        cls = type(value)
        if cls in ATOMS:
            return value
        if (known := self._memo.get(id(value))) is not None:
            self._found += known[1]
            return known[0]
        if issubclass(cls, ARRAYS):
            assert self._convert is not None
            self._found += 1
            return self._memo.setdefault(id(value), (self._convert(value), True))[0]
        if cls is weakref.ref:
            target = self._memo.get(id(value()), (None,))[0]
            return _WeakLink(target) if type(target) is _Node else value
        layout = layout_of(cls)
        if layout is None or layout.allocator is None:
            return value
        node, found = _Node(cls, layout), self._found
        self._memo[id(value)] = node, False
        filled = self._fill(node, value, depth)
        self._found += layout.finalizes
        node.is_copied = self._found > found
        # Steps pop from their batch's lists and dicts. Other objects with no arrays in them are shared,
        # such as a vocabulary, unless holding one would delay its finalizer.
        result = node if filled and (node.is_copied or cls is dict or cls is list) else value
        self._memo[id(value)] = result, node.is_copied
        return result

    def _fill(self, node: _Node, value: Any, depth: int) -> bool:
        layout, container = node.layout, node.layout.container
        size = 0 if container is None else container.__len__(value)
        plain = size > 0 and holds_only_atoms(value, container)
        if plain and size > _LONGEST_COPIED:
            return False
        cost = 1 + (size // 32 if plain else size)
        if not depth or cost > self._room:
            self.is_complete = False
            return False
        self._room -= cost
        if size:
            is_mapping = issubclass(container, dict)
            node.keys = list(container.keys(value)) if is_mapping else []
            items = list(container.values(value) if is_mapping else container.__iter__(value))
            node.items = items if plain else [self._freeze(item, depth - 1) for item in items]
        if container is deque:
            node.maxlen = deque.maxlen.__get__(value)
        if layout.slots:
            node.slots = [(slot, self._freeze(item, depth - 1)) for slot, item in slots_of(value, layout)]
        if layout.has_dict:
            node.namespace = self._freeze(namespace_of(value), depth)
        return True


def _thaw(node: Any, convert: Convert, clones: dict[int, Any]) -> Any:
    if type(node) is _Flat:
        return node.cls(map(convert, node.tensors))
    if type(node) is _WeakLink:
        return weakref.ref(_thaw(node.node, convert, clones))
    if type(node) is not _Node and not issubclass(type(node), ARRAYS):
        return node
    if id(node) in clones:
        return clones[id(node)]
    if type(node) is not _Node:
        return clones.setdefault(id(node), convert(node))
    cls, container = _without_finalizer(node.cls), node.layout.container
    if container is tuple:
        items = [_thaw(item, convert, clones) for item in node.items]
        clone = clones.setdefault(id(node), tuple.__new__(cls, items))
    else:
        clone = clones[id(node)] = node.layout.allocator.__new__(cls)
        items = [_thaw(item, convert, clones) for item in node.items]
        if container is deque:
            deque.__init__(clone, items, node.maxlen)
        elif container is list:
            list.extend(clone, items)
        else:
            for key, item in zip(node.keys, items, strict=True):
                container.__setitem__(clone, key, item)
    for slot, item in node.slots:
        slot.__set__(clone, _thaw(item, convert, clones))
    if node.namespace is node:  # the attribute-dict idiom
        object.__setattr__(clone, "__dict__", clone)
    elif node.namespace is not None:
        namespace_of(clone).update(_thaw(node.namespace, convert, clones))
    return clone


@cached_by_class
def _without_finalizer(cls: type) -> type:
    """Return ``cls``, or a subclass whose `__del__` does nothing.

    A copy must not free the buffer, or close the file, that belongs to the original.
    """
    if not hasattr(cls, "__del__"):
        return cls
    members = {"__del__": lambda self: None, "__slots__": (), "__module__": cls.__module__}
    return type(cls.__name__, (cls,), members | {"__qualname__": cls.__qualname__})


def map_arrays(value: object, convert: Convert) -> Any:
    """Return a copy of a value's containers, with each tensor and NumPy array converted."""
    return Frozen(value, convert).thaw()
