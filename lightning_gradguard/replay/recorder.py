"""Taking the snapshot before each step.

Copying everything on every step costs too much. On an inspected step, the recorder compares all reachable state before
and after; from then on it copies only what it has seen change.
"""

from __future__ import annotations

from collections.abc import Collection
from operator import attrgetter, call
from typing import Any

import torch
from torch import Tensor, nn

from lightning_gradguard.monitor.digests import Digest, digests_of
from lightning_gradguard.monitor.module_index import BufferSlot
from lightning_gradguard.replay.object_snapshot import Holder, ObjectSnapshot, global_generators, holders_of
from lightning_gradguard.replay.reachable import ROUTINE, Reachable, reachable
from lightning_gradguard.replay.replayable import Replayable
from lightning_gradguard.replay.step import SMALL_FIELD, ArrayCopier, Context, KeptArguments, State, Step, TensorCopies
from lightning_gradguard.support import torch_private
from lightning_gradguard.support.devices import rng_readers, rng_states
from lightning_gradguard.support.ownership import is_metric
from lightning_gradguard.support.tensors import size_of, values_of

_SMALL_BUFFER = 2**14  # elements
_IS_TRAINABLE = attrgetter("requires_grad")
_NO_COPIES = TensorCopies([])


class Recorder:
    """Makes each step's `KeptArguments`, `State` and `Context`. The first two take a third of ``budget`` at most."""

    def __init__(self, host: Replayable, budget: int) -> None:
        self._host, self._room = host, budget // 3
        self._rng_readers = rng_readers(host.device)
        self._changing: dict[object, Holder] = {}
        self._changing_tensors: set[int] = set()
        self._holders: list[Holder] = []
        self._growing: list[Holder] = []
        self._tensors: list[Tensor] = []
        self._slots = host.module_index.buffer_slots
        self._copied_slots: list[int] = []
        self._holders_size = 0
        self._replaced_size = 0  # of the tensors that a step replaces, and that its snapshot then keeps alive
        self._writes_to_batch: bool | None = None  # not known before the first step
        self._global_rng_state = ObjectSnapshot(())
        self._inspection: tuple[ObjectSnapshot, list[tuple[Tensor, int]]] | None = None
        self._digests: dict[int, Digest] = {}  # of the large buffers, by id, before an inspected step
        self.spare: TensorCopies | None = None  # no step needs these any more, so the next one can use their memory
        self.is_comparing = True  # whether `end` has anything to look at
        self.copied_buffers: list[BufferSlot] = []

    def survey(self) -> Reachable:
        return reachable(self._host.stateful(), self._host.module_index.ownership)

    def inspect(self, found: Reachable) -> None:
        """Snapshot all reachable state, so that `end` can find what the next step changes."""
        # A metric's state is large, changes in every step, and does not feed the loss.
        metrics = tuple(f"{name}." for name, module in self._host.module_index.modules if is_metric(module))
        tensors = [
            tensor
            for path, tensor in found.tensors.values()
            if not isinstance(tensor, nn.Parameter) and not path.startswith(metrics) and values_of(tensor) is tensor
        ]
        self._rng_readers = rng_readers(self._host.device, (t.device for _, t in found.tensors.values()))
        holders = [*found.holders, *global_generators()]
        self._changing = {holder.key: holder for holder in holders if holder.key in self._changing}
        self._changing_tensors &= {id(tensor) for tensor in tensors}
        self._global_rng_state = ObjectSnapshot(global_generators())
        self._inspection = ObjectSnapshot(holders), [(tensor, torch_private.version(tensor)) for tensor in tensors]
        self._digests = self._digests_of_large_buffers()
        self._plan(tensors)

    def keep_state(self, step: Step) -> None:
        host, slots, spare, self.spare = self._host, self._slots, self.spare, None
        parameters, readers = host.module_index.parameters.values(), self._rng_readers
        step.context = Context(
            torch.default_generator.get_state(),
            self._global_rng_state,
            dict(zip(readers, map(call, readers.values()), strict=True)),
            () if host.automatic else list(zip(parameters, map(_IS_TRAINABLE, parameters), strict=True)),
            host.automatic or torch.is_grad_enabled(),
        )
        buffers: list[Tensor | None] = []
        tensors = self._tensors
        if slots:
            tensors = tensors[:]
            for _, registry, key in slots:
                buffers.append(registry.get(key))
            for position in self._copied_slots:
                if (buffer := buffers[position]) is not None:
                    tensors.append(buffer)
        copies = TensorCopies(tensors, spare) if tensors else _NO_COPIES
        if self._inspection is None:
            # A list that grows with the run is dropped when it gets long, and not at the next inspection.
            holders, size = list(self._holders), self._holders_size
            for holder in self._growing:
                if (more := holder.size) <= ROUTINE.largest and size + more <= ROUTINE.total:
                    holders.append(holder)
                    size += more
            objects = ObjectSnapshot(holders)
        else:
            objects, size = self._inspection[0], sum(holder.size for holder in self._inspection[0].holders())
        step.state = State(objects, buffers, slots, copies, copies.size + size + self._replaced_size)

    def keep_all_state(self, step: Step) -> None:
        """Snapshot all state for code that was never inspected. Only small tensors outside lists are copied."""
        found = self.survey()
        tensors = [
            tensor
            for path, tensor in found.tensors.values()
            if "[" not in path and not isinstance(tensor, nn.Parameter) and values_of(tensor) is tensor
            if tensor.numel() <= _SMALL_BUFFER
        ]
        slots, device = self._host.module_index.buffer_slots, rng_states(self._rng_readers)
        buffers = [registry.get(key) for _, registry, key in slots]
        step.state = State(ObjectSnapshot(found.holders), buffers, slots, TensorCopies(tensors), 0)
        step.context = Context(torch.default_generator.get_state(), ObjectSnapshot(()), device, (), False)

    def keep_arguments(self, step: Step, arguments: tuple[Any, ...]) -> None:
        # A large field is copied only while steps may be writing to their batch.
        largest = SMALL_FIELD if self._writes_to_batch is False else self._room
        step.arguments = KeptArguments(arguments, copier := ArrayCopier(largest, self._room))
        self.is_comparing = self._inspection is not None or bool(copier.shared)

    def end(self, step: Step) -> None:
        if not self._writes_to_batch:
            self._writes_to_batch = step.arguments is not None and step.arguments.were_altered
        if self._inspection is not None:
            (before, versions), self._inspection = self._inspection, None
            differences = before.differences()
            self._changing.update((holder.key, holder) for holder, _ in differences)
            self._changing_tensors.update(id(t) for t, version in versions if torch_private.version(t) != version)
            after = self._digests_of_large_buffers()
            self._changing_tensors.update(k for k, old in self._digests.items() if after.get(k, old).bits != old.bits)
            self._replaced_size = sum(_replaced_size(holder, saved) for holder, saved in differences)
            self._plan([tensor for tensor, _ in versions])

    def forget(self, keys: Collection[object]) -> None:
        """Stop saving the objects with these keys, so that they can be freed."""
        self._changing = {key: holder for key, holder in self._changing.items() if key not in keys}
        self._growing = [holder for holder in self._growing if holder.key not in keys]

    def _digests_of_large_buffers(self) -> dict[int, Digest]:
        """Take the digests of the buffers that are not copied yet, since a write through `.data` moves no version."""
        buffers = self._host.module_index.buffers().values()
        large = {
            id(b): b for b in buffers if values_of(b) is b and b.numel() > _SMALL_BUFFER and size_of(b) <= self._room
        }
        return digests_of({key: buffer for key, buffer in large.items() if key not in self._changing_tensors})

    def _plan(self, tensors: list[Tensor]) -> None:
        index = self._host.module_index
        # The user's own modules are cheap to copy, and may begin to change an attribute at any time.
        own = [vars(m) for _, m in index.modules if m is index.module or index.ownership.owns_type(type(m))]
        self._holders = holders_of(own)
        keys = {holder.key for holder in self._holders}
        self._growing = [holder for key, holder in self._changing.items() if key not in keys]
        self._holders_size = sum(holder.size for holder in self._holders)

        buffers = [registry.get(key) for _, registry, key in index.buffer_slots]
        registered = {id(buffer): buffer for buffer in buffers if buffer is not None and values_of(buffer) is buffer}
        others = [tensor for tensor in tensors if id(tensor) not in registered]
        wanted = [
            tensor
            for group, if_small in ((registered.values(), True), (others, self._inspection is not None))
            for tensor in group
            if id(tensor) in self._changing_tensors or (if_small and tensor.numel() <= _SMALL_BUFFER)
        ]
        chosen, room = set[int](), self._room
        for tensor in sorted(wanted, key=size_of):
            if (room := room - size_of(tensor)) >= 0:
                chosen.add(id(tensor))
        self._slots = index.buffer_slots
        self._copied_slots = [position for position, buffer in enumerate(buffers) if id(buffer) in chosen]
        self.copied_buffers = [index.buffer_slots[position] for position in self._copied_slots]
        self._tensors = [tensor for tensor in others if id(tensor) in chosen]


def _replaced_size(holder: Holder, saved: object) -> int:
    def tensors(copy: Any) -> dict[int, Tensor]:
        items = copy.values() if type(copy) is dict else copy if type(copy) is list else [copy]
        return {id(item): item for item in items if issubclass(type(item), Tensor)}

    present = tensors(holder.kind.save(holder.target))
    return sum(size_of(tensor) for key, tensor in tensors(saved).items() if key not in present)
