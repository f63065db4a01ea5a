"""What is kept of each step, so that it can be run again or taken back.

Copying everything on every step is too dear. While watching, the recorder compares all reachable state before and
after the step; from then on it copies only what it has seen change.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_gradguard.replay.object_snapshot import Holder, ObjectSnapshot, global_generators, holders_of
from lightning_gradguard.replay.reachable import Reachable, reachable
from lightning_gradguard.replay.replayable import Moment, Replayable
from lightning_gradguard.support import torch_private
from lightning_gradguard.support.devices import device_rng_state
from lightning_gradguard.support.nested import map_arrays
from lightning_gradguard.support.tensors import overwrite, values_of

_SMALL_BATCH_FIELD = 2**20  # bytes; a larger one is copied only if steps are seen to write to their batch
_LARGE_BATCH_FIELD = 2**28
_SMALL_BUFFER = 2**14  # elements
_LARGEST_LEARNED = 2**26  # bytes of one tensor
_LONGEST_LEARNED = 4096  # items of one container
_SHAPE_AND_DTYPE = attrgetter("shape", "dtype")


def copy_arguments(arguments: tuple[Any, ...], limit: int, shared: list[tuple[Tensor, int]]) -> tuple[Any, ...]:
    """A copy of a step's arguments. Tensors above ``limit`` bytes are not copied, and are listed in ``shared``."""
    copies: dict[int, Any] = {}

    def copy(array: Any) -> Any:
        if id(array) not in copies:
            if isinstance(array, np.ndarray):
                copies[id(array)] = array.copy() if array.nbytes <= limit else array
            elif array.numel() * array.element_size() > limit or array.grad_fn is not None:
                shared.append((array, torch_private.version(array)))
                copies[id(array)] = array
            else:
                copies[id(array)] = array.detach().clone().requires_grad_() if array.requires_grad else array.clone()
        return copies[id(array)]

    return tuple([map_arrays(argument, copy) for argument in arguments])


class TensorCopies:
    """Copies of tensors, made with one op for each dtype and device."""

    def __init__(self, tensors: list[Tensor], recycled: TensorCopies | None) -> None:
        self.tensors, self._layout = tensors, list(map(_SHAPE_AND_DTYPE, tensors))
        if recycled is not None and recycled._layout == self._layout:
            self.copies: list[Tensor] = recycled.copies
            self._groups: list[tuple[list[Tensor], list[int]]] = recycled._groups
        else:
            self.copies = [torch.empty_like(tensor, requires_grad=False) for tensor in tensors]
            groups: dict[tuple[torch.dtype, torch.device], list[int]] = {}
            for index, tensor in enumerate(tensors):
                groups.setdefault((tensor.dtype, tensor.device), []).append(index)
            self._groups = [([self.copies[index] for index in group], group) for group in groups.values()]
        if tensors:
            with torch.no_grad():
                for copies, group in self._groups:
                    torch_private.foreach_copy(copies, [tensors[index] for index in group])

    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        return [(t, copy) for t, copy in zip(self.tensors, self.copies, strict=True) if t.shape == copy.shape]


@dataclass(eq=False, slots=True)
class Step:
    """One run of `training_step`: the state before it, and what it was seen to do."""

    moment: Moment
    arguments: tuple[Any, ...]
    shared: list[tuple[Tensor, int]]
    state: ObjectSnapshot
    global_rng_state: ObjectSnapshot
    device_rng_state: Tensor | None
    buffers: list[Tensor | None]  # what each of the inventory's slots held
    buffer_slots: list[tuple[str, dict[str, Tensor | None], str]]
    copies: TensorCopies
    trainable: list[tuple[Tensor, bool]]
    grad_enabled: bool
    unread_losses: list[Tensor] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    updates: list[int] = field(default_factory=list)  # the optimizers that have updated their weights in it

    @property
    def batch(self) -> Any:
        return self.arguments[0] if self.arguments else None

    @property
    def batch_was_altered(self) -> bool:
        return any(torch_private.version(tensor) != version for tensor, version in self.shared)

    def saved_buffer(self, name: str) -> Tensor | None:
        """A buffer's values before this step, if they were kept."""
        held = next((b for (slot, _, _), b in zip(self.buffer_slots, self.buffers, strict=True) if slot == name), None)
        return next((copy for tensor, copy in self.copies.pairs() if tensor is held), None)

    def restore_buffers(self, only: set[str] | None = None) -> None:
        copies = {id(tensor): copy for tensor, copy in self.copies.pairs()}
        for (name, slots, key), buffer in zip(self.buffer_slots, self.buffers, strict=True):
            if only is None or name in only:
                slots[key] = buffer
                if buffer is not None and id(buffer) in copies:
                    overwrite(buffer, copies[id(buffer)])


class Recorder:
    def __init__(self, host: Replayable) -> None:
        self._host = host
        self._changing: dict[int, Holder] = {}
        self._changing_tensors: set[int] = set()
        self._always: list[Holder] = []
        self._tensors: list[Tensor] = []
        self._copied_slots: list[int] = []
        self._copied_buffers: list[tuple[str, dict[str, Tensor | None], str]] = []
        self._slots = host.module_index.buffer_slots
        self._batch_limit = _SMALL_BATCH_FIELD
        self._global_rng_state = ObjectSnapshot(())
        self._watch: tuple[ObjectSnapshot, list[tuple[Tensor, int]], list[Any]] | None = None
        self._spare: list[TensorCopies] = []
        self._first = True

    @property
    def copied_buffers(self) -> list[tuple[str, dict[str, Tensor | None], str]]:
        return self._copied_buffers

    def survey(self) -> Reachable:
        return reachable(self._host.stateful(), self._host.module_index.ownership)

    def watch(self, found: Reachable) -> None:
        """Compare everything before and after the next step."""
        host = self._host
        # A metric's state is large, changes in every step, and does not feed the loss.
        metrics = tuple(f"{name}." for name, module in host.module_index.modules if isinstance(module, Metric))
        tensors = [
            tensor
            for path, tensor in found.tensors.values()
            if not isinstance(tensor, nn.Parameter) and not path.startswith(metrics) and values_of(tensor) is tensor
        ]
        holders = [holder for holder in found.holders if holder.size <= _LONGEST_LEARNED]
        alive = {id(holder.target) for holder in holders} | {id(holder.target) for holder in global_generators()}
        self._changing = {key: holder for key, holder in self._changing.items() if key in alive}
        self._changing_tensors &= {id(tensor) for tensor in tensors}
        self._global_rng_state = ObjectSnapshot(global_generators())
        versions = [(tensor, torch_private.version(tensor)) for tensor in tensors]
        self._watch = ObjectSnapshot([*holders, *global_generators()]), versions, holders
        self._plan(tensors)

    def begin(self, arguments: tuple[Any, ...]) -> Step:
        host, shared = self._host, list[tuple[Tensor, int]]()
        slots = self._slots
        buffers = [registry.get(key) for _, registry, key in slots]
        tensors = [buffer for index in self._copied_slots if (buffer := buffers[index]) is not None] + self._tensors
        limit = _LARGE_BATCH_FIELD if self._first else self._batch_limit
        parameters = () if host.automatic else host.module_index.parameters.values()
        return Step(
            moment=host.moment(),
            arguments=copy_arguments(arguments, limit, shared) if host.unreplayable is None else (),
            shared=shared,
            state=ObjectSnapshot(self._always) if self._watch is None else self._watched_state(),
            global_rng_state=self._global_rng_state,
            device_rng_state=device_rng_state(host.device),
            buffers=buffers,
            buffer_slots=slots,
            copies=TensorCopies(tensors, self._spare.pop() if self._spare else None),
            trainable=[(parameter, parameter.requires_grad) for parameter in parameters],
            grad_enabled=host.automatic or torch.is_grad_enabled(),
        )

    def end(self, step: Step) -> None:
        self._first = False
        if step.shared and step.batch_was_altered:
            self._batch_limit = _LARGE_BATCH_FIELD
        if self._watch is not None:
            (before, versions, _), self._watch = self._watch, None
            self._changing.update((id(holder.target), holder) for holder in before.changed())
            self._changing_tensors.update(id(t) for t, version in versions if torch_private.version(t) != version)
            self._plan([tensor for tensor, _ in versions])

    def release(self, step: Step) -> None:
        """A step will not be needed again, so the next one can use its memory."""
        self._spare.append(step.copies)

    def _watched_state(self) -> ObjectSnapshot:
        assert self._watch is not None
        return ObjectSnapshot([*self._watch[2], *global_generators(), *holders_of([torch.default_generator])])

    def _plan(self, tensors: list[Tensor]) -> None:
        module_index = self._host.module_index
        # The user's own modules are cheap to copy, and may begin to change an attribute at any time.
        own = [
            vars(m)
            for _, m in module_index.modules
            if m is module_index.module or module_index.ownership.owns_type(type(m))
        ]
        holders = [*holders_of([torch.default_generator, *own]), *self._changing.values()]
        self._always = list({id(h.target): h for h in holders if h.size <= _LONGEST_LEARNED}.values())

        def worth_copying(tensor: Tensor | None, always: bool) -> bool:
            if tensor is None or values_of(tensor) is not tensor:
                return False
            changing = id(tensor) in self._changing_tensors and tensor.nbytes <= _LARGEST_LEARNED
            return changing or (always and tensor.numel() <= _SMALL_BUFFER)

        buffers = [registry.get(key) for _, registry, key in module_index.buffer_slots]
        self._slots = module_index.buffer_slots
        self._copied_slots = [index for index, buffer in enumerate(buffers) if worth_copying(buffer, True)]
        self._copied_buffers = [module_index.buffer_slots[index] for index in self._copied_slots]
        registered = {id(buffer) for buffer in buffers}
        self._tensors = [t for t in tensors if id(t) not in registered and worth_copying(t, self._watch is not None)]
