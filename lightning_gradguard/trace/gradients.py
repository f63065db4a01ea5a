"""What a step does to an optimizer's gradients between backward and the update."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor

from lightning_gradguard.monitor.grad_stats import Stamp, stamp_of
from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.support.tensors import storage_of
from lightning_gradguard.trace.graph import nodes_of
from lightning_gradguard.trace.stack import Stack
from lightning_gradguard.trace.tracer import FunctionCall, Observer, OpCall

SCALED = "lightning_gradguard.scaled"  # in the metadata of the node that multiplies a loss by the scale
_CLIP_LIMITS = {"clip_grad_norm_": "max_norm", "clip_grad_value_": "clip_value", "_clip_grads_with_norm_": "max_norm"}


@dataclass(frozen=True)
class Clip:
    stack: Stack
    limit: float


@dataclass
class Handling:
    """What happened to one optimizer's gradients before it stepped."""

    plain_backward: Stack | None = None
    clip_while_scaled: Clip | None = None
    cleared: Stack | None = None
    frozen: Stack | None = None
    had_gradients: bool = False
    backwards: int = 0


class Gradients(Observer):
    """``at_step`` holds the handling up to each step of the optimizer."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer, self._parameters = optimizer, parameters_of(optimizer)
        self._ids = {id(parameter) for parameter in self._parameters}
        self._passes: list[tuple[Stack | None, Stamp]] = []
        self._scaled_storages: set[int] = set()
        self.current = Handling()
        self.at_step: list[Handling] = []

    def before_backward(self, roots: Sequence[Tensor], *, accumulates: bool, retains: bool) -> None:
        scaled = any(SCALED in node.metadata for node in nodes_of(roots))
        self._passes.append((None if scaled else Stack.here(modules=True), stamp_of(self._parameters)))

    def after_backward(self) -> None:
        plain, before = self._passes.pop()
        self.current.backwards += 1
        if self._passes or stamp_of(self._parameters) == before:
            return  # a checkpoint's inner pass, or one that reached other parameters
        self.current.had_gradients, self.current.cleared = True, None
        if plain is not None:
            self.current.plain_backward = plain
        else:
            self._scaled_storages = {id(storage_of(p.grad)) for p in self._parameters if p.grad is not None}

    def before_function(self, call: FunctionCall) -> None:
        if not call.args or id(call.args[0]) not in self._ids:
            return
        if call.name == "grad=" and call.args[1] is None and call.args[0].grad is not None:
            self.current.cleared, self.current.plain_backward = Stack.here(modules=True), None
            self.current.clip_while_scaled = None
        elif call.name in ("requires_grad=", "requires_grad_") and not self.current.had_gradients:
            wanted = call.args[1] if len(call.args) > 1 else call.kwargs.get("requires_grad", True)
            if not wanted and call.args[0].requires_grad:
                self.current.frozen = Stack.here(modules=True)

    def after_op(self, call: OpCall) -> None:
        if self._passes or not any(id(storage_of(tensor)) in self._scaled_storages for tensor in call.written):
            return
        if self.current.clip_while_scaled is None and (limit := _clip_limit(call)) is not None:
            self.current.clip_while_scaled = Clip(call.op.stack, limit)

    def on_unscale(self, optimizer: Any) -> None:
        if optimizer is self._optimizer:
            self._scaled_storages = set()

    def on_optimizer_step(self, optimizer: Any) -> None:
        if optimizer is self._optimizer:
            self.at_step.append(self.current)
            self.current, self._scaled_storages = Handling(), set()


def _clip_limit(call: OpCall) -> float | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if (name := _CLIP_LIMITS.get(frame.f_code.co_name)) is not None and name in frame.f_locals:
            return float(frame.f_locals[name])
        frame = frame.f_back
    bounds = [abs(value) for value in call.args if isinstance(value, int | float)]
    return max(bounds) if "clamp" in call.op.name and bounds else None
