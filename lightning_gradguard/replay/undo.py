"""Undoing what a replay does to tensors that existed before it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lightning_gradguard.replay.errors import ReplayFailed
from lightning_gradguard.source.stack import Stack
from lightning_gradguard.support import torch_private
from lightning_gradguard.support.ownership import in_package
from lightning_gradguard.support.tensors import IdentityMap, overwrite, storage_of, tensors_in, values_of
from lightning_gradguard.trace.observer import FunctionCall, Observer, OpCall
from lightning_gradguard.trace.tracer import Tracer


class UndoLog(Observer):
    """An observer that copies memory just before its first write, up to ``room`` bytes.

    Weights that nothing writes to cost no memory.
    """

    def __init__(self, known: Iterable[Tensor], room: int) -> None:
        self._room = room
        self._undo = contextlib.ExitStack()
        self._new: IdentityMap[bool] = IdentityMap()
        self._saved: set[tuple[Any, ...]] = set()
        self._aliases: list[tuple[Tensor, Tensor]] = []
        for tensor in known:
            if values_of(tensor) is not None:
                # A live graph may have saved any of them, and must not find its version moved.
                self._undo.enter_context(torch_private.preserve_version(tensor))
            if values_of(tensor) is tensor:
                self._aliases.append((tensor, tensor.detach()))
                if tensor.is_leaf:
                    self._undo.callback(tensor.requires_grad_, tensor.requires_grad)

    def save(self, tensor: Tensor) -> None:
        values = values_of(tensor)
        if values is None or not values.numel() or self._new.get(storage_of(values)):
            return
        key = values.device, values.data_ptr(), values.shape, values.stride(), values.dtype
        if key not in self._saved:
            self._room -= values.nbytes
            if self._room < 0:
                raise ReplayFailed("the step writes to more memory than a diagnosis may copy")
            self._saved.add(key)
            self._undo.enter_context(torch_private.preserve_version(tensor))
            self._undo.callback(overwrite, values.detach(), values.detach().clone())

    def before_op(self, call: OpCall) -> None:
        if (call.written or call.statistics) and not _inside_fsdp(call.op.stack):
            for tensor in (*call.written, *call.statistics):
                self.save(tensor)
        if isinstance(stream := call.argument("dropout_state"), Tensor):  # cuDNN's RNNs draw from it in place
            self.save(stream)
        generator = call.argument("generator")
        if isinstance(generator, torch.Generator):
            self._undo.callback(generator.set_state, generator.get_state())

    def after_op(self, call: OpCall) -> None:
        if not (call.signature.is_view or call.written or call.op.name == "lift_fresh"):
            inputs = [storage_of(tensor) for tensor in call.inputs]
            for storage in map(storage_of, tensors_in(call.result)):
                if not any(storage is other for other in inputs):
                    self._new.set(storage, True)

    def before_function(self, call: FunctionCall) -> None:
        if call.name in ("numpy", "__array__"):  # NumPy writes without an op
            self.save(call.args[0])

    def restore(self) -> None:
        for tensor, alias in self._aliases:
            if tensor.data_ptr() != alias.data_ptr() or tensor.shape != alias.shape:
                tensor.data = alias
        self._undo.close()


def _inside_fsdp(stack: Stack) -> bool:
    """Return whether an op was called by FSDP, whose writes need no undoing: it frees that memory again itself."""
    return stack.depth_of(lambda code: in_package(code.co_filename, "torch.distributed.fsdp")) is not None


class OldGraphDetacher(Observer):
    """An observer that detaches tensors from earlier graphs, which the replay's backward would run and free."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._stand_ins: dict[int, Tensor] = {}
        # Each tensor that came with such a graph, the leaf that took its place, and where it was first used.
        self.carried: list[tuple[Tensor, Tensor, Stack]] = []

    def before_function(self, call: FunctionCall) -> None:
        if any(self._is_old(tensor) for tensor in tensors_in((call.args, call.kwargs))):
            call.args = self._swap(call.args)
            call.kwargs = {name: self._swap(value) for name, value in call.kwargs.items()}

    def is_old_node(self, node: Any) -> bool:
        return node is not None and torch_private.node_number(node) < self._tracer.first_node

    def _is_old(self, tensor: Tensor) -> bool:
        return self.is_old_node(tensor.grad_fn)

    def _swap(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._swap, value))
        if not isinstance(value, Tensor) or not self._is_old(value):
            return value
        if id(value) not in self._stand_ins:
            leaf = value.detach().requires_grad_()
            with torch.enable_grad():
                self._stand_ins[id(value)] = leaf.clone()
            self.carried.append((value, leaf, Stack.here(modules=True)))
        return self._stand_ins[id(value)]
