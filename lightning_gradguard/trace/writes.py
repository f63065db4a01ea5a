"""Tracking in-place writes, to find the one that overwrote a tensor that autograd had saved for backward."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.source.stack import Stack
from lightning_gradguard.support import torch_private
from lightning_gradguard.support.tensors import IdentityMap, notation, storage_of, values_of
from lightning_gradguard.trace.observer import FunctionCall, Observer, Op, OpCall
from lightning_gradguard.trace.places import Place, Places, byte_extent
from lightning_gradguard.trace.tracer import Tracer

CONFLICT_MESSAGE = "modified by an inplace operation"
_SHAPE = re.compile(r"\[[\w.]+ \[([\d, ]*)\]\]")
_VERSIONS = re.compile(r"is at version (\d+); expected version (\d+)")


@dataclass(frozen=True)
class Complaint:
    """The shape and versions given in torch's "modified by an inplace operation" error."""

    shape: tuple[int, ...] | None
    saved_version: int | None
    version: int | None

    @classmethod
    def of(cls, message: str) -> Complaint:
        shape, versions = _SHAPE.search(message), _VERSIONS.search(message)
        sizes = tuple(map(int, re.findall(r"\d+", shape[1]))) if shape else None
        return cls(sizes, int(versions[2]), int(versions[1])) if versions else cls(sizes, None, None)


@dataclass(frozen=True)
class Write:
    """One in-place modification of a tensor."""

    time: int  # ops that had begun before it
    name: str
    stack: Stack
    route: Literal["op", "optimizer", "data", "fused optimizer"]
    through_alias: bool = False
    without_grad: bool = False
    changed: Tensor | None = None  # for a write that torch cannot see: which elements of the storage it changed

    @property
    def is_silent(self) -> bool:
        """Whether the write bypasses autograd's version counter, so that torch raises no error."""
        return self.route in ("data", "fused optimizer")


@dataclass
class _Memory:
    """The writes to one storage, its last read, and the tensors through which it was used."""

    extent: range | None
    writes: list[Write] = field(default_factory=list)
    last_read: int = -1  # by a forward op that did not also write to it
    users: set[int] = field(default_factory=set)  # the ids of the tensors through which ops used it


@dataclass(frozen=True)
class _Use:
    """An op's use of a tensor, which autograd may have saved."""

    memory: _Memory
    shape: tuple[int, ...]
    tensor: str
    version: int
    is_output: bool
    arguments: tuple[str, ...]  # the op's names for it


@dataclass(frozen=True)
class Conflict:
    """An in-place write, and the op whose saved tensor it overwrote."""

    saver: Op
    saved_at: Stack
    write: Write
    tensor: str
    is_output: bool
    place: Place | None


class Writes(Observer):
    """Records the tensors that each op used, and every in-place write to them.

    With ``audit``, ``silent`` collects the overwritten tensors that backward read without an error from torch.
    """

    def __init__(self, tracer: Tracer, places: Places, *, audit: bool = False) -> None:
        self._tracer, self._places, self._audit = tracer, places, audit
        self._memory: IdentityMap[_Memory] = IdentityMap()
        self._uses: dict[int, list[_Use]] = {}
        self._data_aliases: IdentityMap[bool] = IdentityMap()
        self._rebound: IdentityMap[Write] = IdentityMap()
        self._before: dict[int, Tensor] = {}
        self.silent: list[Conflict] = []

    def conflict_at(self, node: Any, complaint: Complaint) -> Conflict | None:
        """Return the write that overwrote a tensor saved by this autograd node, or None if none was seen."""
        saver = self._tracer.maker_of(node)
        if saver is None:
            return None
        ops, saved_at = [saver], saver.source[1]
        if isinstance(node, torch.autograd.function.BackwardCFunction) and (applied := saver.stack.function_call()):
            inside = itertools.takewhile(lambda op: _same_call(op, applied), self._tracer.ops[saver.index :])
            ops, saved_at = list(inside), applied
        candidates, refused = [], {name for name, _ in torch_private.saved_tensor_errors(node)}
        for use in (use for op in ops for use in self._uses.get(op.index, ())):
            counted = [write for write in use.memory.writes if not write.is_silent]
            # An op can also spoil its own operand, as `x.mul_(x)` does.
            later = [w for w in counted if w.time > ops[-1].index] or [w for w in counted if w.time >= saver.index]
            if later:
                own = later[0].time <= ops[-1].index
                named = bool(refused & set(use.arguments))
                fit = (use.shape != complaint.shape, not named, own, use.version != complaint.saved_version)
                candidates.append((fit, use, later[0]))
        if not candidates:
            return None
        _, use, write = min(candidates, key=lambda candidate: candidate[0])
        return Conflict(saver, saved_at, write, use.tensor, use.is_output, self._places.at(use.memory.extent))

    def writes_to(self, tensor: Tensor) -> list[Write]:
        memory, rebound = self._memory.get(storage_of(torch_private.local_shard(tensor))), self._rebound.get(tensor)
        return [*(memory.writes if memory else ()), *([rebound] if rebound else ())]

    def is_read_after(self, tensor: Tensor, write: Write) -> bool:
        memory = self._memory_of(tensor)
        return memory is not None and memory.last_read >= write.time

    def before_op(self, call: OpCall) -> None:
        self._before = {id(t): t.clone() for t in call.written if self._audit and self._is_data_alias(t)}
        if self._audit and call.op.forward is not None:
            self._check_read(call)

    def after_op(self, call: OpCall) -> None:
        results = [tensor for tensor in call.outputs if not any(tensor is other for other in call.inputs)]
        uses = self._uses[call.op.index] = []
        for tensor in call.written:
            self._record_write(call, tensor)
        for tensor in (*call.inputs, *results):
            if (memory := self._memory_of(tensor)) is not None and not tensor.is_nested:
                is_output = any(tensor is result for result in (*results, *call.written))
                if not call.signature.is_view:
                    memory.users.add(id(tensor))
                    memory.last_read = memory.last_read if is_output or call.op.node else call.op.index
                text = f"{notation(tensor)} on {tensor.device}"
                names = [name for name in call.signature.arguments if call.argument(name) is tensor]
                version = torch_private.version(tensor)
                uses.append(
                    _Use(memory, tuple(tensor.shape), text, version, is_output, (*names, *["result"] * is_output))
                )

    def before_function(self, call: FunctionCall) -> None:
        if call.name == "data=":
            self._rebound.set(call.args[0], Write(len(self._tracer.ops), ".data =", Stack.here(modules=True), "data"))

    def after_function(self, call: FunctionCall) -> None:
        if call.name == "data":
            self._data_aliases.set(call.result, True)

    def on_optimizer_step(self, optimizer: Optimizer) -> None:
        fused = any(group.get("fused") for group in optimizer.param_groups)
        route: Literal["optimizer", "fused optimizer"] = "fused optimizer" if fused else "optimizer"
        write = Write(len(self._tracer.ops), f"{type(optimizer).__name__}.step", Stack.here(), route)
        for parameter in parameters_of(optimizer):
            if parameter.grad is not None and (memory := self._memory_of(parameter)) is not None:
                memory.writes.append(write)

    def _memory_of(self, tensor: Tensor) -> _Memory | None:
        storage = storage_of(torch_private.local_shard(tensor))
        memory = self._memory.get(storage)
        if memory is None and storage is not None:
            memory = _Memory(byte_extent(tensor))
            self._memory.set(storage, memory)
        return memory

    def _is_data_alias(self, tensor: Tensor) -> bool:
        return bool(self._data_aliases.get(tensor) or self._data_aliases.get(torch_private.view_base(tensor)))

    def _record_write(self, call: OpCall, tensor: Tensor) -> None:
        memory = self._memory_of(tensor)
        if memory is None:
            return
        changed = None
        if (before := self._before.get(id(tensor))) is not None and values_of(tensor) is tensor:
            changed = torch.zeros(tensor.untyped_storage().nbytes() // tensor.element_size(), dtype=torch.bool)
            _view_like(changed, tensor).copy_(before != tensor)
        memory.writes.append(
            Write(
                time=call.op.index,
                name=call.op.name,
                stack=call.op.stack,
                route="data" if self._is_data_alias(tensor) else "op",
                through_alias=bool(memory.users) and id(tensor) not in memory.users,
                without_grad=not torch.is_grad_enabled(),
                changed=changed,
            )
        )

    def _check_read(self, call: OpCall) -> None:
        """Add to ``silent`` each input of a backward op that a silent write has changed since the forward op."""
        assert call.op.forward is not None
        saver, saved_at = call.op.source
        for tensor in call.inputs:
            writes = self.writes_to(tensor)
            if call.signature.is_view:  # a view reads nothing, but hides that its base's `.data` was reassigned
                writes = [write for write in writes if write is self._rebound.get(tensor)]
            for write in writes:
                if write.is_silent and write.time > call.op.forward.index and _overlaps(write, tensor):
                    text = f"{notation(tensor)} on {tensor.device}"
                    self.silent.append(Conflict(saver, saved_at, write, text, False, self._places.of(tensor)))


def _same_call(op: Op, applied: Stack) -> bool:
    inside = op.stack.function_call()
    return inside is not None and inside.frames[-len(applied.frames) :] == applied.frames


def _view_like(flat: Tensor, tensor: Tensor) -> Tensor:
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _overlaps(write: Write, tensor: Tensor) -> bool:
    return write.changed is None or bool(_view_like(write.changed, tensor).any())
