"""Saving and restoring the Python objects that a step can change: attributes, containers and generators.

Only the methods of built-in types are called, since a subclass's own may have effects.
"""

from __future__ import annotations

import contextlib
import io
import operator
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable
from types import CellType
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_gradguard.support.class_cache import cached_by_class

_UNSET = object()


class Variable(NamedTuple):
    """One variable of a namespace, saved without the namespace's other variables."""

    namespace: dict[str, Any]
    name: str


class Slot(NamedTuple):
    """One of an object's `__slots__`, or the contents of a closure's cell."""

    owner: object
    descriptor: Any


class ClassVariables(NamedTuple):
    """The plain attributes of a class."""

    cls: type


class _Kind(NamedTuple):
    """The functions that copy, restore and compare objects of one type."""

    save: Callable[[Any], Any]
    load: Callable[[Any, Any], object]
    same: Callable[[Any, Any], bool]
    size: Callable[[Any], int] = lambda target: 64  # bytes of a copy


def cell_slot(cell: CellType) -> Slot:
    return Slot(cell, CellType.cell_contents)


def _same_items(first: Collection[Any], second: Collection[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _same_values(first: dict[Any, Any], second: dict[Any, Any]) -> bool:
    return _same_items(first, second) and _same_items(first.values(), second.values())


def _mapping(base: Any) -> _Kind:
    def save(target: Any) -> dict[Any, Any]:
        return dict(base.items(target))

    def load(target: Any, saved: dict[Any, Any]) -> None:
        # Key by key where the order allows, since another thread may be reading a module's attributes.
        for key in base.keys(target) - saved.keys():
            base.__delitem__(target, key)
        if not _same_items(base.keys(target), list(saved)[: base.__len__(target)]):
            base.clear(target)
        for key, value in saved.items():
            base.__setitem__(target, key, value)

    return _Kind(save, load, _same_values, lambda target: 64 * base.__len__(target))


def _collection(base: Any, add: Callable[[Any, Any], None]) -> _Kind:
    def load(target: Any, saved: list[Any]) -> None:
        base.clear(target)
        add(target, saved)

    return _Kind(lambda target: list(base.__iter__(target)), load, _same_items, lambda target: 8 * base.__len__(target))


def _memory_file(base: Any) -> _Kind:
    def load(target: Any, saved: tuple[Any, int]) -> None:
        base.seek(target, 0)
        base.truncate(target)
        base.write(target, saved[0])
        base.seek(target, saved[1])

    def save(target: Any) -> tuple[Any, int] | None:
        return None if target.closed else (base.getvalue(target), base.tell(target))

    def same(first: object, second: object) -> bool:
        return None in (first, second) or first == second

    return _Kind(save, load, same, lambda target: 0 if target.closed else base.tell(target))


def _read_slot(slot: Slot) -> object:
    try:
        return slot.descriptor.__get__(slot.owner)
    except (AttributeError, ValueError):  # not assigned yet
        return _UNSET


def _write_slot(slot: Slot, value: object) -> None:
    slot.descriptor.__delete__(slot.owner) if value is _UNSET else slot.descriptor.__set__(slot.owner, value)


def class_variables(cls: type) -> dict[str, Any]:
    return {name: value for name, value in vars(cls).items() if not name.startswith("__")}


def _load_class(holder: ClassVariables, saved: dict[str, Any]) -> None:
    present = class_variables(holder.cls)
    for name in present.keys() - saved.keys():
        type.__delattr__(holder.cls, name)
    for name, value in saved.items():
        if present.get(name, _UNSET) is not value:
            type.__setattr__(holder.cls, name, value)


def _same_repr(first: Any, second: Any) -> bool:
    with np.printoptions(threshold=0, edgeitems=2):  # a generator's position moves with every draw
        return repr(first) == repr(second)


_KINDS: dict[type, _Kind] = {
    OrderedDict: _mapping(OrderedDict),
    dict: _mapping(dict),
    list: _collection(list, list.extend),
    deque: _collection(deque, deque.extend),
    set: _collection(set, set.update),
    io.StringIO: _memory_file(io.StringIO),
    io.BytesIO: _memory_file(io.BytesIO),
    Variable: _Kind(
        lambda v: v.namespace.get(v.name), lambda v, item: v.namespace.update({v.name: item}), operator.is_
    ),
    Slot: _Kind(_read_slot, _write_slot, operator.is_),
    ClassVariables: _Kind(lambda holder: class_variables(holder.cls), _load_class, _same_values),
    np.ndarray: _Kind(np.array, np.copyto, lambda a, b: a.tobytes() == b.tobytes(), operator.attrgetter("nbytes")),
    torch.Generator: _Kind(torch.Generator.get_state, torch.Generator.set_state, torch.equal),
    random.Random: _Kind(random.Random.getstate, random.Random.setstate, operator.eq),
    np.random.RandomState: _Kind(lambda g: g.get_state(legacy=False), lambda g, state: g.set_state(state), _same_repr),
    np.random.Generator: _Kind(
        lambda g: g.bit_generator.state, lambda g, state: setattr(g.bit_generator, "state", state), _same_repr
    ),
}

_PLAIN_DICT = _KINDS[dict]._replace(save=dict.copy)  # a module's attributes, copied on every step


class Holder(NamedTuple):
    """A mutable object, with the functions that save and restore it."""

    target: Any
    kind: _Kind

    @property
    def size(self) -> int:
        """The approximate size of a copy, in bytes."""
        return self.kind.size(self.target)

    @property
    def key(self) -> object:
        """An identity that is equal for two holders of the same object or variable."""
        return tuple(map(id, self.target)) if type(self.target) in (Variable, Slot, ClassVariables) else id(self.target)


@cached_by_class
def _kind_of(cls: type) -> _Kind | None:
    found = next((_KINDS[base] for base in cls.__mro__ if base in _KINDS), None)
    return None if issubclass(cls, random.SystemRandom | np.memmap) else found


def holder_of(target: Any) -> Holder | None:
    kind = _kind_of(type(target))
    if kind is None or (kind is _KINDS[np.ndarray] and not _is_writable_memory(target)):
        return None
    return Holder(target, _PLAIN_DICT if type(target) is dict else kind)


def _is_writable_memory(array: Any) -> bool:
    """Return whether an array is writable and in memory. Copying a view of a mapped file would read the disk."""
    owner = array
    while type(owner.base) is np.ndarray:
        owner = owner.base
    return bool(array.flags.writeable) and type(owner.base).__name__ not in ("mmap", "memmap", "memoryview")


def holders_of(targets: Iterable[object]) -> list[Holder]:
    return [holder for target in targets if (holder := holder_of(target)) is not None]


def global_generators() -> list[Holder]:
    """Return holders for Python's and NumPy's global random generators, reached through their bound methods."""
    return holders_of(getattr(function, "__self__", None) for function in (random.random, np.random.rand))


class ObjectSnapshot:
    """Shallow copies of some mutable objects, as they were when the snapshot was made."""

    def __init__(self, holders: Iterable[Holder]) -> None:
        self._saved: list[tuple[Holder, Any]] = []
        for holder in holders:
            self._saved.append((holder, holder.kind.save(holder.target)))

    def holders(self) -> list[Holder]:
        return [holder for holder, _ in self._saved]

    def forget(self, keys: Collection[object]) -> None:
        self._saved = [pair for pair in self._saved if pair[0].key not in keys]

    def differences(self) -> list[tuple[Holder, Any]]:
        """Return the holders whose objects have changed since the snapshot, each with its saved copy."""
        return [(h, saved) for h, saved in self._saved if not h.kind.same(h.kind.save(h.target), saved)]

    def restore(self, spared: Collection[object] = ()) -> None:
        """Restore every object that has changed, except those whose keys are in ``spared``."""
        with contextlib.ExitStack() as each:  # one that fails must not keep the others from being put back
            for holder, saved in self.differences():
                if holder.key not in spared:
                    each.callback(holder.kind.load, holder.target, saved)
