"""Finding the state that a step could change, within a budget and without running its code."""

from __future__ import annotations

import argparse
import functools
import io
import queue
import sys
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset

from lightning_gradguard.replay.object_snapshot import (
    ClassVariables,
    Holder,
    Slot,
    Variable,
    cell_slot,
    class_variables,
    holder_of,
)
from lightning_gradguard.source.text import codes_in
from lightning_gradguard.support import nested
from lightning_gradguard.support.ownership import Ownership, is_a
from lightning_gradguard.support.torch_private import is_compiled, module_registries

LOCK = type(threading.Lock())

_DEPTH = 6  # below the nearest module
_ATOMS = (*nested.ATOMS, type, ModuleType, np.generic, torch.dtype)
# The trainer, loggers and clients of services are not the step's state, and other threads may be using them.
_FOREIGN = frozenset(
    {"lightning", "pytorch_lightning", "lightning_fabric", "lightning_gradguard", "torch", "numpy", "omegaconf"}
    | {
        "wandb",
        "mlflow",
        "comet_ml",
        "neptune",
        "tensorboard",
        "tensorboardX",
        "tqdm",
        "rich",
        "matplotlib",
        "deepspeed",
    }
)
_THREADING = (threading.Thread, threading.Condition, LOCK, type(threading.RLock()))
_OPTIMIZER_WRAPPERS = (
    "AcceleratedOptimizer",
    "_FabricOptimizer",
)  # they decide whether the optimizer inside them steps
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


class Limits(NamedTuple):
    """The limits on one search for reachable state."""

    objects: int  # visited in all
    width: int  # items looked into, in one container
    largest: int  # bytes of one holder's copy
    total: int  # bytes of all of them


ROUTINE = Limits(objects=100_000, width=512, largest=2**18, total=2**23)
THOROUGH = Limits(objects=200_000, width=20_000, largest=2**25, total=2**26)


@dataclass
class Reachable:
    """Everything that a step could get at from the module, its callbacks and the globals that their code names."""

    holders: list[Holder] = field(default_factory=list)
    names: dict[object, str] = field(default_factory=dict)  # of the holders, by key
    tensors: dict[int, tuple[str, Tensor]] = field(default_factory=dict)
    scalers: list[GradScaler] = field(default_factory=list)
    optimizers: list[Optimizer] = field(default_factory=list)
    modules: list[tuple[str, nn.Module]] = field(default_factory=list)
    schedulers: list[LRScheduler] = field(default_factory=list)
    functions: list[FunctionType] = field(default_factory=list)  # the user's own
    locks: dict[str, Any] = field(default_factory=dict)
    streams: dict[str, object] = field(default_factory=dict)  # by name; see `is_stream`
    too_large: list[str] = field(default_factory=list)  # containers, other than a dataset's
    unsaved_arrays: list[Any] = field(default_factory=list)  # NumPy's, too large or mapped from a file
    has_compiled: bool = False  # a function or module that is compiled, or will be when it first runs


def is_stream(value: Any) -> bool:
    """Return whether reading uses a value up in a way that no patch can see, as with an iterator or an open file."""
    if issubclass(type(value), io.IOBase):
        return value is not sys.stdin and not value.closed and value.readable() and not value.writable()
    return type(value) is queue.SimpleQueue or hasattr(type(value), "__next__")


def reachable(roots: Mapping[str, object], ownership: Ownership, limits: Limits = ROUTINE) -> Reachable:
    return _Survey(roots, ownership, limits).run()


class _Survey:
    """One breadth-first search for the state that is reachable from some roots."""

    def __init__(self, roots: Mapping[str, object], ownership: Ownership, limits: Limits) -> None:
        self._ownership, self._limits, self._room = ownership, limits, limits.total
        self._found, self._seen = Reachable(), set[int]()
        self._records: set[int] = set()  # what datasets hold
        self._queue: deque[tuple[str, Any, int]] = deque((name, root, _DEPTH) for name, root in roots.items())

    def run(self) -> Reachable:
        while self._queue and len(self._seen) < self._limits.objects:
            path, value, depth = self._queue.popleft()
            if not issubclass(type(value), _ATOMS) and id(value) not in self._seen:
                self._seen.add(id(value))
                self._visit(path, value, depth)
        return self._found

    def _visit(self, path: str, value: Any, depth: int) -> None:
        found, cls = self._found, type(value)
        if issubclass(cls, Tensor):
            found.tensors[id(value)] = path, value
        elif issubclass(cls, GradScaler):
            found.scalers.append(value)
        elif issubclass(cls, Optimizer) and is_a(value, *_OPTIMIZER_WRAPPERS):
            self._hold(path, namespace := nested.namespace_of(value))
            self._add(((path, item) for item in namespace.values() if issubclass(type(item), Optimizer)), depth)
        elif issubclass(cls, Optimizer):
            found.optimizers.append(value)
        elif cls is LOCK:
            found.locks[path] = value
        elif cls is MethodType:
            self._add([(path, value.__self__), (path, value.__func__)] if self._is_own(value.__func__) else [], depth)
        elif cls is functools.partial:
            self._add([(path, value.func), *((path, item) for item in value.args), *value.keywords.items()], depth)
        elif cls is FunctionType:
            found.has_compiled |= is_compiled(value)
            self._function(value)
        elif not issubclass(cls, nn.Module) and is_stream(value):
            found.streams[path] = value
        elif issubclass(cls, io.IOBase):  # one that is on a disk is muted instead
            if cls in (io.StringIO, io.BytesIO) and not value.closed and value is not sys.stdout:
                self._hold(path, value)
        elif issubclass(cls, np.ndarray):
            count = len(found.holders)
            self._hold(path, value)
            found.unsaved_arrays += [value] * (len(found.holders) == count and value.flags.writeable)
        elif (layout := nested.layout_of(cls)) is None and not issubclass(cls, nn.Module | Dataset):
            return
        elif self._hold(path, value) or issubclass(cls, tuple):
            if depth and layout is not None and layout.container is not None:
                self._items(path, value, layout.container, depth)
        elif depth and self._is_state(value):
            # A dataset's counters are state, and its records are not.
            self._object(path, value, layout, 1 if issubclass(cls, Dataset) else depth)

    def _hold(self, path: str, target: object) -> bool:
        """Add ``target`` to the objects to save, if there is room. Return whether a snapshot can save its type."""
        if (holder := holder_of(target)) is None:
            return False
        if (size := holder.size) <= min(self._limits.largest, self._room):
            self._room -= size
            self._found.holders.append(holder)
            self._found.names[holder.key] = path
        elif not (isinstance(target, np.ndarray) or id(target) in self._records):
            self._found.too_large.append(path)
        return True

    def _add(self, members: Iterable[tuple[str, Any]], depth: int) -> None:
        if len(self._queue) < self._limits.objects:
            self._queue += (
                (nested.as_written(name).lstrip("."), item, depth)
                for name, item in members
                if type(item) not in nested.ATOMS
            )

    def _items(self, path: str, value: object, container: Any, depth: int) -> None:
        if container.__len__(value) <= self._limits.width and not nested.holds_only_atoms(value, container):
            items = list(nested.items_of(value, container))
            self._add(((f"{path}[{nested.label(key)}]", item) for key, item in items), depth - 1)

    def _object(self, path: str, owner: Any, layout: nested.Layout | None, depth: int) -> None:
        namespace, is_module = nested.namespace_of(owner), issubclass(type(owner), nn.Module)
        self._found.has_compiled |= is_module and is_compiled(owner)
        if is_module:
            self._found.modules.append((path, owner))
        elif issubclass(type(owner), LRScheduler):
            self._found.schedulers.append(owner)
        elif issubclass(type(owner), Dataset):
            self._records.update(map(id, dict.values(namespace)))
        self._hold(path, namespace)
        for name, value in list(dict.items(namespace)):
            if is_module and name in module_registries():
                self._hold(path, value or None)
                self._add(((f"{path}.{key}", item) for key, item in value.items()), _DEPTH)
            elif not (is_module and name in _MODULE_INTERNALS):
                self._add([(f"{path}.{name}", value)], depth - 1)
        for slot in layout.slots if layout is not None else ():
            self._hold(f"{path}.{slot.__name__}", Slot(owner, slot))
        if layout is not None:
            self._add(((f"{path}.{slot.__name__}", item) for slot, item in nested.slots_of(owner, layout)), depth - 1)
        for cls in type(owner).__mro__:
            if id(cls) not in self._seen and self._ownership.owns_type(cls):
                self._seen.add(id(cls))
                self._hold(cls.__name__, ClassVariables(cls))
                self._add([*class_variables(cls).items(), ("", vars(cls).get("__call__"))], _DEPTH)

    def _function(self, function: FunctionType) -> None:
        self._add([("", getattr(function, "__wrapped__", None))], _DEPTH)
        if not self._is_own(function):
            return
        self._found.functions.append(function)
        names = {name for code in codes_in(function.__code__) for name in code.co_names}
        for name in sorted(names & function.__globals__.keys()):
            value = function.__globals__[name]
            if not callable(value) and not issubclass(type(value), ModuleType):
                self._hold(name, Variable(function.__globals__, name))
            self._add([(name, value)], _DEPTH)
            if issubclass(type(value), ModuleType) and self._ownership.owns_file(
                vars(value).get("__file__") or "<frozen"
            ):
                self._add(((f"{name}.{key}", vars(value)[key]) for key in sorted(names & vars(value).keys())), _DEPTH)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if self._hold(name, slot := cell_slot(cell)) and (holder := holder_of(slot)) is not None:
                self._add([(name, holder.kind.save(slot))], _DEPTH)

    def _is_own(self, function: object) -> bool:
        return type(function) is FunctionType and self._ownership.owns_file(function.__code__.co_filename)

    def _is_state(self, value: object) -> bool:
        cls = type(value)
        if issubclass(cls, nn.Module | SimpleNamespace | argparse.Namespace | LRScheduler) or self._ownership.owns_type(
            cls
        ):
            return True
        package = cls.__module__.partition(".")[0]
        if package in _FOREIGN or package in sys.stdlib_module_names:
            return False
        return not any(issubclass(type(item), _THREADING) for item in dict.values(nested.namespace_of(value)))
