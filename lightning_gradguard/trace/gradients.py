"""Recording what a step does to an optimizer's gradients between backward and the update."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from types import FrameType
from typing import Any, cast

from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard.monitor.grad_stats import Stamp, stamp_of
from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.source.stack import Stack
from lightning_gradguard.support.ownership import Ownership
from lightning_gradguard.support.tensors import is_nonfinite, storage_of, tensors_in
from lightning_gradguard.trace.graph import leaves_of, nodes_of
from lightning_gradguard.trace.observer import FunctionCall, Observer

_SCALED = "lightning_gradguard.scaled"  # in the metadata of the node that multiplies a loss by the scale
_READS = ("isfinite", "isnan", "isinf", "item", "__float__")
_CLIP_LIMITS = {
    "clip_grad_norm_": "max_norm",
    "clip_grad_value_": "clip_value",
    "_clip_grads_with_norm_": "max_norm",
    "clip_gradients": "gradient_clip_val",
}


@dataclass(frozen=True)
class Clip:
    """A call that clips gradients."""

    stack: Stack
    limit: float
    given: object  # the very object that the program passed as the limit


@dataclass
class Handling:
    """What happened to one optimizer's gradients before it stepped."""

    plain_backward: Stack | None = None
    clip_while_scaled: Clip | None = None
    cleared: Stack | None = None
    frozen: Stack | None = None
    read_bad_loss: Stack | None = None  # the first look at a loss of its parameters that is not finite
    had_gradients: bool = False
    backwards: int = 0


class Gradients(Observer):
    """Records a `Handling` for each step of one optimizer. It traces no ops, so it can run outside a replay."""

    def __init__(self, optimizer: Optimizer, ownership: Ownership | None = None) -> None:
        """With ``ownership``, the stacks that clear or freeze also have the variables of the user's frames."""
        self._ownership = ownership
        self._optimizer, self._parameters = optimizer, parameters_of(optimizer)
        self._ids = {id(parameter) for parameter in self._parameters}
        self._pass: tuple[Stack | None, Stamp] = None, ()
        self._scaled_storages: set[int] = set()
        self._current = Handling()
        self._at_step: list[Handling] = []

    @property
    def handling(self) -> Handling:
        """The first `Handling` with an unscaled backward or a clip of scaled gradients, or else the first of all."""
        handlings = [*self._at_step, self._current]
        return next((h for h in handlings if h.plain_backward or h.clip_while_scaled), handlings[0])

    @property
    def has_stepped(self) -> bool:
        """Whether a step of the optimizer has been observed."""
        return bool(self._at_step)

    def _here(self) -> Stack:
        stack = Stack.here(modules=True)
        return stack if self._ownership is None else stack.with_variables(self._ownership)

    def on_scale(self, scaled: Tensor) -> None:
        if scaled.grad_fn is not None:
            cast(Any, scaled.grad_fn).metadata[_SCALED] = True

    def before_function(self, call: FunctionCall) -> None:
        current = self._current
        if call.name == "backward":
            scaled = any(_SCALED in node.metadata for node in nodes_of(tensors_in(call.args[0])))
            self._pass = None if scaled else Stack.here(modules=True), stamp_of(self._parameters)
        elif call.name in _READS and call.args:
            if current.read_bad_loss is None and self._is_bad_loss(call.args[0]):
                current.read_bad_loss = Stack.here(modules=True)
        elif call.args and id(call.args[0]) in self._ids:
            if call.name == "grad=" and call.args[1] is None and call.args[0].grad is not None:
                current.cleared, current.plain_backward, current.clip_while_scaled = self._here(), None, None
            elif call.name in ("requires_grad=", "requires_grad_") and not current.had_gradients:
                wanted = call.args[1] if len(call.args) > 1 else call.kwargs.get("requires_grad", True)
                if not wanted and call.args[0].requires_grad:
                    current.frozen = self._here()
        elif self._scaled_storages and current.clip_while_scaled is None and call.name.endswith("_"):
            # Accelerate's `clip_grad_norm_` first unscales, and that write is no clip.
            written = tensors_in(call.args[: "unscale" not in call.name])
            if any(id(storage_of(tensor)) in self._scaled_storages for tensor in written):
                current.clip_while_scaled = _clip(call)

    def _is_bad_loss(self, value: Tensor) -> bool:
        is_bad = value.grad_fn is not None and value.numel() == 1 and is_nonfinite(value)
        return is_bad and not self._ids.isdisjoint(map(id, leaves_of([value])))

    def after_function(self, call: FunctionCall) -> None:
        if call.name != "backward":
            return
        plain, before = self._pass
        self._current.backwards += 1
        if stamp_of(self._parameters) == before:
            return  # it reached other parameters
        self._current.had_gradients, self._current.cleared = True, None
        if plain is not None:
            self._current.plain_backward = plain
        else:
            self._scaled_storages = {id(storage_of(p.grad)) for p in self._parameters if p.grad is not None}

    def on_unscale(self, optimizer: Optimizer) -> None:
        if optimizer is self._optimizer:
            self._scaled_storages = set()

    def on_optimizer_step(self, optimizer: Optimizer) -> None:
        if optimizer is self._optimizer:
            self._at_step.append(self._current)
            self._current, self._scaled_storages = Handling(), set()


def _clip(call: FunctionCall) -> Clip | None:
    """Return the `Clip` that an in-place call on gradients is part of, or None if no clipping limit is found."""
    bounds = [value for value in (*call.args, *call.kwargs.values()) if isinstance(value, int | float)]
    given: Any = max(reversed(bounds), key=abs) if bounds and call.name.startswith(("clamp", "clip")) else None
    frame: FrameType | None = sys._getframe()
    while frame is not None:  # the outermost such frame has the program's own object
        if (name := _CLIP_LIMITS.get(frame.f_code.co_name)) is not None and frame.f_locals.get(name) is not None:
            given = frame.f_locals[name]
        frame = frame.f_back
    return None if given is None else Clip(Stack.here(modules=True), abs(float(given)), given)
