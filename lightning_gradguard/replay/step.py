"""The snapshot of one step, from which it can be replayed or undone."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_gradguard.finding import Finding
from lightning_gradguard.monitor.draws import Draw
from lightning_gradguard.monitor.module_index import BufferSlot
from lightning_gradguard.replay.object_snapshot import ObjectSnapshot
from lightning_gradguard.replay.replayable import Moment
from lightning_gradguard.support import torch_private
from lightning_gradguard.support.devices import RandomStates
from lightning_gradguard.support.frozen import Frozen
from lightning_gradguard.support.tensors import overwrite, size_of, values_of

SMALL_FIELD = 2**20  # bytes that are always copied: it takes microseconds, and NumPy's writes bump no version

_SHAPE_AND_DTYPE = attrgetter("shape", "dtype")
_PLAIN = (Tensor, torch.nn.Parameter)


class ArrayCopier:
    """Copies arrays of up to ``largest`` bytes while ``room`` lasts, and notes the tensors that it shares instead."""

    def __init__(self, largest: int, room: int) -> None:
        self._largest, self._room = largest, room
        self.shared: list[tuple[Tensor, int]] = []
        self.size = 0  # of the copies and of what is shared

    def __call__(self, array: Any) -> Any:
        if type(array) is Tensor and not array.requires_grad and array.layout is torch.strided and not array.is_nested:
            if (size := array.nbytes) <= self._largest and size <= self._room:
                self.size, self._room = self.size + size, self._room - size
                return array.clone()
        elif type(array) not in _PLAIN and isinstance(array, Tensor):
            with torch_private.without_function_modes():  # a subclass's `__torch_function__` is the user's code
                faithful = values_of(array) is array and not vars(array) and not hasattr(array, "__del__")
                twin = self._copy(array, size_of(array), faithful)
                return twin if twin is array else twin.as_subclass(type(array))
        if isinstance(array, np.ndarray):
            return self._copy(array, array.nbytes, type(array) is np.ndarray)
        return self._copy(array, size_of(array), True)

    def _copy(self, array: Any, size: int, faithful: bool) -> Any:
        self.size += size
        if faithful and size <= self._largest and size <= self._room and getattr(array, "grad_fn", None) is None:
            self._room -= size
            if isinstance(array, np.ndarray):
                return array.copy()
            return array.detach().clone().requires_grad_() if array.requires_grad else array.clone()
        if isinstance(array, Tensor):
            self.shared.append((array, torch_private.version(array)))
        return array


class KeptArguments:
    """The arguments of a step, as they were before it."""

    def __init__(self, arguments: tuple[Any, ...], copier: ArrayCopier) -> None:
        self._batch, self._others = Frozen(arguments[0] if arguments else None, copier), arguments[1:]
        self._shared, self.size, self.is_complete = copier.shared, copier.size, self._batch.is_complete

    @property
    def were_altered(self) -> bool:
        return bool(self._shared) and any(torch_private.version(tensor) != version for tensor, version in self._shared)

    def view(self) -> tuple[Any, ...]:
        """Return the saved arguments without copying their tensors. The caller must not write to them."""
        return self._batch.thaw(), *self._others

    def copy(self, room: int) -> tuple[Any, ...]:
        """Return a copy of the arguments for a replay, whose undo log covers the tensors that are not copied."""
        return self._batch.thaw(ArrayCopier(SMALL_FIELD, room)), *self._others


class TensorCopies:
    """Copies of tensors, made with one op for each dtype and device."""

    def __init__(self, tensors: list[Tensor], recycled: TensorCopies | None = None) -> None:
        self.tensors, self._layout = tensors, list(map(_SHAPE_AND_DTYPE, tensors))
        if recycled is not None and recycled._layout == self._layout:
            self.copies: list[Tensor] = recycled.copies
            self._groups: list[tuple[list[Tensor], list[int]]] = recycled._groups
            self.size: int = recycled.size
        else:
            self.copies = [torch.empty_like(tensor, requires_grad=False) for tensor in tensors]
            groups: dict[tuple[torch.dtype, torch.device], list[int]] = {}
            for index, tensor in enumerate(tensors):
                groups.setdefault((tensor.dtype, tensor.device), []).append(index)
            self._groups = [([self.copies[index] for index in group], group) for group in groups.values()]
            self.size = sum(copy.nbytes for copy in self.copies)
        if tensors:
            with torch.no_grad():
                for copies, group in self._groups:
                    torch_private.foreach_copy(copies, list(map(tensors.__getitem__, group)))

    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        return [(t, copy) for t, copy in zip(self.tensors, self.copies, strict=True) if t.shape == copy.shape]


@dataclass(eq=False, slots=True)
class State:
    """The program's state before a step, as far as steps are known to change it."""

    objects: ObjectSnapshot
    buffers: list[Tensor | None]  # what each of the slots held
    buffer_slots: list[BufferSlot]
    copies: TensorCopies
    size: int

    def saved_buffers(self, names: Collection[str]) -> list[tuple[Tensor, Tensor]]:
        """Return those of the named buffers whose values before the step were kept, each with its copy."""
        held = {id(b) for (name, _, _), b in zip(self.buffer_slots, self.buffers, strict=True) if name in names}
        return [pair for pair in self.copies.pairs() if id(pair[0]) in held]

    def restore_buffers(self, only: set[str] | None = None) -> None:
        copies = {id(tensor): copy for tensor, copy in self.copies.pairs()}
        for (name, slots, key), buffer in zip(self.buffer_slots, self.buffers, strict=True):
            if only is None or name in only:
                slots[key] = buffer
                if buffer is not None and id(buffer) in copies:
                    overwrite(buffer, copies[id(buffer)])


@dataclass(slots=True)
class Context:
    """The random states and gradient flags that a step depends on. They are small, and kept as long as its batch."""

    rng_state: Tensor
    global_rng_state: ObjectSnapshot  # from the last inspection: still right for a stream that nothing has used since
    device_rng_states: RandomStates
    trainable: Sequence[tuple[Tensor, bool]]
    grad_enabled: bool


@dataclass(eq=False, slots=True)
class Step:
    """One run of `training_step`: the snapshot from before it, as far as that is kept, and what it was seen to do."""

    moment: Moment
    arguments: KeptArguments | None = None
    state: State | None = None
    context: Context | None = None
    draws: Sequence[Draw] = ()
    run: Callable[..., None] | None = None  # in the place of `Replayable.replay_step`, if it is no training step
    failure: Finding | None = None  # why it raised, if it was skipped for that
    is_over: bool = False  # its batch had ended when its update was judged
    evicted: bool = False  # its batch was given up to stay within the budget
    unread_losses: list[Tensor] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    updates: list[int] = field(default_factory=list)  # the optimizers that have updated their weights in it

    @property
    def batch(self) -> Any:
        return None if self.arguments is None else next(iter(self.arguments.view()), None)

    @property
    def has_bad_loss(self) -> bool:
        return not all(map(math.isfinite, self.losses))

    @property
    def trainable(self) -> Sequence[tuple[Tensor, bool]]:
        return () if self.context is None else self.context.trainable
