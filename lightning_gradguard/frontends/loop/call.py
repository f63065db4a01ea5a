"""One run of a step: the variables and batch that it began with, and what it was seen to do."""

from __future__ import annotations

import inspect
import sys
from collections import deque
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from operator import attrgetter
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from lightning_gradguard.frontends.loop.batches import BatchOrigins, draws_of
from lightning_gradguard.frontends.loop.block import Block
from lightning_gradguard.frontends.loop.copies import Origin
from lightning_gradguard.monitor.draws import Draw
from lightning_gradguard.replay.object_snapshot import ObjectSnapshot, holders_of
from lightning_gradguard.replay.replayable import Moment
from lightning_gradguard.replay.step import SMALL_FIELD, ArrayCopier, KeptArguments
from lightning_gradguard.support import nested, torch_private
from lightning_gradguard.support.frozen import map_arrays

_SMALL_CONTAINER = 256  # items
_NOT_DATA = (Optimizer, GradScaler, LRScheduler, DataLoader, torch.nn.Parameter)
_CONTAINERS = frozenset({list, dict, set, deque})
_CLOCK = "epoch"
ONLY_OURS = 3  # references to a frame's dict of variables: the frame's, the reader's and that of `getrefcount`


class Taped(NamedTuple):
    """A recorded call of `next`: its result's name in the batch, or its error. With neither, a replay repeats it."""

    name: str | None = None
    error: type[BaseException] | None = None
    rng_state: ObjectSnapshot | None = None  # after it


class Call:
    """One run of a block with its variables, or of a ``function`` of the batch. A ``refusal`` forbids its replay."""

    def __init__(
        self, refusal: str | None = None, function: Callable[[Any], object] | None = None, *, is_stand_in: bool = False
    ) -> None:
        """Begin a call. One that ``is_stand_in`` collects backward passes and an update outside any known step."""
        self.refusal, self.function, self.is_stand_in = refusal, function, is_stand_in
        self.block: Block | None = None
        self.frame_id = 0
        self.globals: dict[str, Any] = {}
        self.variables: dict[str, Any] = {}
        self.containers: ObjectSnapshot | None = None  # the small ones among the variables
        self.origins: dict[str, Origin | None] = {}  # by the name of each part of the batch
        self.is_tuple = False  # the batch is shaped as its loader gave it, and not by name
        self.loader_names: dict[int, str] = {}
        self.draws: Sequence[Draw] = ()
        self.iterates_stream = False  # the loop uses up something that a replay could not get again
        self.fed_by: list[str] = []  # the parts of the batch that the loop itself hands out
        self.moment: Moment | None = None  # where a framework counts
        self.epoch: int | None = None
        self.index = 0  # in its pass of the loop, as far as that is known
        self.position: tuple[object, ...] = ()  # the same throughout one pass of the loop
        self.first_node = torch_private.next_node_number()
        kinds = list(filter(torch.is_autocast_enabled, ("cpu", "cuda")))
        self.autocast = list(zip(kinds, map(torch.get_autocast_dtype, kinds), strict=True))
        self.tape: list[Taped] = []
        self.taped_iterators: set[int] = set()  # by id
        self.events = 0  # backward passes and updates
        self.updates: list[tuple[int, object]] = []  # the optimizer's id, and the place of the call
        self.is_too_long = False  # it has turned out to hold the updates of several steps
        self.drew_batches = False  # from a loader, and not by `next`
        self.ends_after_events = False  # it raised, somewhere after its last backward or update
        self.runs_tail = False  # it is replayed to lead in to the step after it

    def read_frame(self, block: Block, frame: FrameType, origins: BatchOrigins) -> Any:
        """Save the frame's variables that the block will read, and return the batch."""
        self.block, self.frame_id, self.globals = block, id(frame), frame.f_globals
        # Before Python 3.13, reading a function's variables writes them into the dict that `locals()` has returned.
        is_shared = sys.version_info < (3, 13) and bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)
        if is_shared and block.keeps_locals:
            self.refusal = (
                "the loop's function may keep the result of `locals()`, which reading its variables would change"
            )
            return ()
        own = frame.f_locals
        for name in block.inputs:
            if name in own:
                self.variables[name] = own[name]
            elif name in self.globals:
                self.variables[name] = self.globals[name]
        self.epoch = epoch if type(epoch := own.get(_CLOCK)) is int else None
        for value in map(own.get, block.outer_targets):
            self.position += (value,) * (type(value) in nested.ATOMS)
        for name in block.sources:
            source = own.get(name, self.globals.get(name))
            self.iterates_stream |= hasattr(type(source), "__next__")
            if issubclass(type(source), DataLoader):
                self.loader_names[id(source)] = name
        if is_shared and sys.getrefcount(own) <= ONLY_OURS:
            own.clear()  # or it would keep the last step's activations alive throughout this one
        parts = {}
        for name in block.targets:
            if type(value := self.variables.get(name)) is Tensor or is_data(value):
                parts[name] = self.variables.pop(name)
        self.fed_by = list(filter(parts.__contains__, block.own_targets))
        self.origins = found = origins.origins_of(parts)
        self.draws = draws_of(found, self.loader_names, by_position=False) if any(found.values()) else ()
        self.is_tuple = len(self.draws) == 1 and self.draws[0].path == "batch"
        if not _CONTAINERS.isdisjoint(map(type, self.variables.values())):
            small = [v for v in self.variables.values() if type(v) in _CONTAINERS and len(v) <= _SMALL_CONTAINER]
            self.containers = ObjectSnapshot(holders_of(small)) if small else None
        return parts.popitem()[1] if len(parts) == 1 else self.pack(parts)

    def forget(self, ids: Collection[int]) -> None:
        """Drop the variables and the saved containers with these ids. The step cannot be replayed without them."""
        kept = {name: value for name, value in self.variables.items() if id(value) not in ids}
        if len(kept) < len(self.variables):
            self.variables, self.containers = kept, None
            self.refusal = "the step's loop had ended, and the files that it writes to had been let go"

    def place(self) -> tuple[int, ...] | None:
        """Return the calling thread's bytecode offsets in the block, None if it is outside, or () with no block."""
        if self.block is None:
            return ()
        offsets: list[int] = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            offsets.append(frame.f_lasti)
            if id(frame) == self.frame_id and frame.f_code is self.block.code:
                return tuple(offsets) if frame.f_lineno in self.block.lines else None
            frame = frame.f_back
        return None

    def pack(self, parts: dict[str, Any]) -> Any:
        if len(parts) == 1:
            return next(iter(parts.values()))
        return tuple(parts.values()) if self.is_tuple else parts

    def unpack(self, batch: Any, names: Sequence[str]) -> dict[str, Any]:
        if len(names) == 1:
            return {names[0]: batch}
        return dict(zip(names, batch.values() if isinstance(batch, dict) else batch, strict=True))

    def note_origins(self, origins: dict[str, Origin | None]) -> None:
        """Record the origins of further parts of the batch, by their names."""
        self.origins |= origins
        self.draws = draws_of(self.origins, self.loader_names, by_position=self.is_tuple)


def is_data(value: Any) -> bool:
    """Return whether a value is an array, or holds arrays and can be copied with them."""
    cls = type(value)
    if cls is Tensor or cls in nested.ATOMS:
        return cls is Tensor
    if (cls is tuple or cls is list) and len(value) and type(value[0]) is Tensor:
        return True
    for _, part in nested.walk(value, ""):
        if issubclass(type(part), _NOT_DATA) or (type(part) is dict and "__builtins__" in part):
            return False
        if issubclass(type(part), nested.ARRAYS):
            return True
    return False


class LoopArguments(KeptArguments):
    """A block's saved batch: the loop's targets and the results of `next`, or else the arrays that it slices."""

    def __init__(self, targets: KeptArguments, call: Call) -> None:
        self.call, self._targets, self._names = call, targets, list(call.origins)
        self._taped: dict[str, KeptArguments] = {}
        self.size, self.is_complete = targets.size, targets.is_complete

    def add(self, name: str, value: object, room: int) -> None:
        self._taped[name] = kept = KeptArguments((value,), ArrayCopier(room, room))
        self.size += kept.size

    @property
    def names(self) -> list[str]:
        return [*self._names, *self._taped, *self._tables]

    @property
    def were_altered(self) -> bool:
        return self._targets.were_altered or any(map(attrgetter("were_altered"), self._taped.values()))

    def view(self) -> tuple[Any, ...]:
        return self._joined(lambda kept: kept.view()[0], self._tables), self

    def copy(self, room: int) -> tuple[Any, ...]:
        tables = map_arrays(self._tables, ArrayCopier(SMALL_FIELD, room))
        return self._joined(lambda kept: kept.copy(room)[0], tables), self

    @cached_property
    def _tables(self) -> dict[str, Any]:
        """The non-finite arrays that the block reads. In the batch, they are reported as bad data, not bad state."""
        return {
            name: value
            for name, value in ({} if self._names or self._taped else self.call.variables).items()
            if type(value) in (Tensor, np.ndarray) and value.ndim and not getattr(value, "requires_grad", False)
            if nested.nonfinite_fields(value)
        }

    def _joined(self, take: Callable[[KeptArguments], Any], tables: dict[str, Any]) -> Any:
        if not (self._taped or tables):
            return take(self._targets)
        parts = self.call.unpack(take(self._targets), self._names)
        return self.call.pack(parts | {name: take(kept) for name, kept in self._taped.items()} | tables)
