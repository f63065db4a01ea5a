"""Saving and restoring the Python objects that a step can change: attributes, containers and generators."""

from __future__ import annotations

import operator
import random
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch


class Slot(NamedTuple):
    """One variable of a namespace whose other variables are none of our business."""

    namespace: dict[str, Any]
    name: str


class _Kind(NamedTuple):
    save: Callable[[Any], Any]
    load: Callable[[Any, Any], object]
    same: Callable[[Any, Any], bool]


def _same_items(first: Iterable[Any], second: Iterable[Any]) -> bool:
    first, second = list(first), list(second)
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _load_dict(target: dict[Any, Any], saved: dict[Any, Any]) -> None:
    for key in target.keys() - saved.keys():
        del target[key]
    for key, value in saved.items():
        if key not in target or target[key] is not value:
            target[key] = value


def _refill(add: str) -> Callable[[Any, Any], None]:
    def load(target: Any, saved: Any) -> None:
        target.clear()
        getattr(target, add)(saved)

    return load


def _same_repr(first: Any, second: Any) -> bool:
    with np.printoptions(threshold=0, edgeitems=2):  # a generator's position moves with every draw
        return repr(first) == repr(second)


_KINDS: dict[type, _Kind] = {
    dict: _Kind(dict, _load_dict, lambda a, b: a.keys() == b.keys() and all(a[key] is b[key] for key in a)),
    list: _Kind(list, _refill("extend"), _same_items),
    deque: _Kind(list, _refill("extend"), _same_items),
    set: _Kind(set, _refill("update"), operator.eq),
    Slot: _Kind(lambda s: s.namespace.get(s.name), lambda s, v: s.namespace.__setitem__(s.name, v), operator.is_),
    np.ndarray: _Kind(np.copy, np.copyto, lambda a, b: a.tobytes() == b.tobytes()),
    torch.Generator: _Kind(torch.Generator.get_state, torch.Generator.set_state, torch.equal),
    random.Random: _Kind(lambda g: g.getstate(), lambda g, state: g.setstate(state), operator.eq),
    np.random.RandomState: _Kind(lambda g: g.get_state(legacy=False), lambda g, state: g.set_state(state), _same_repr),
    np.random.Generator: _Kind(
        lambda g: g.bit_generator.state, lambda g, state: setattr(g.bit_generator, "state", state), _same_repr
    ),
}


class Holder(NamedTuple):
    """A mutable object, with the means to save it."""

    target: Any
    kind: _Kind

    @property
    def size(self) -> int:
        return self.target.nbytes // 64 if isinstance(self.target, np.ndarray) else operator.length_hint(self.target)


def holder_of(target: object) -> Holder | None:
    kind = next((_KINDS[cls] for cls in type(target).__mro__ if cls in _KINDS), None)
    return None if kind is None or isinstance(target, random.SystemRandom) else Holder(target, kind)


def holders_of(targets: Iterable[object]) -> list[Holder]:
    return [holder for target in targets if (holder := holder_of(target)) is not None]


def global_generators() -> list[Holder]:
    """Python's and NumPy's global streams, reached through their bound methods."""
    return holders_of(getattr(function, "__self__", None) for function in (random.random, np.random.rand))


class ObjectSnapshot:
    """Shallow copies of some holders, as they were when it was made."""

    def __init__(self, holders: Iterable[Holder]) -> None:
        self._saved = [(holder, holder.kind.save(holder.target)) for holder in holders]

    def holders(self) -> list[Holder]:
        return [holder for holder, _ in self._saved]

    def changed(self) -> list[Holder]:
        return [holder for holder, _ in self._differences()]

    def restore(self) -> None:
        for holder, saved in self._differences():
            holder.kind.load(holder.target, saved)

    def _differences(self) -> list[tuple[Holder, Any]]:
        return [(h, saved) for h, saved in self._saved if not h.kind.same(h.kind.save(h.target), saved)]
