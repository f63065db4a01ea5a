"""Finding where values computed from some parameters are detached from the graph on their way to the loss.

Those parameters are the "suspects". Only function calls are traced, not ops, so this can also run outside a replay.
"""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard.source.dataflow import flows
from lightning_gradguard.source.stack import Frame, Stack
from lightning_gradguard.support import torch_private
from lightning_gradguard.support.ownership import Ownership
from lightning_gradguard.support.tensors import IdentityMap, storage_of, tensors_in, values_of
from lightning_gradguard.trace.graph import leaves_of
from lightning_gradguard.trace.observer import FunctionCall, Observer
from lightning_gradguard.trace.tracer import Tracer

ESCAPES = ("item", "__float__", "__int__", "tolist", "numpy", "__array__")
CONSTRUCTORS = ("tensor", "as_tensor", "asarray", "new_tensor")
# Calls that take only a shape, dtype or device from their first argument, or from all but their first.
_SHAPE_OF_FIRST = ("grad", "grad=", "grad_fn", "requires_grad=", "_base", "register_hook", "retain_grad")
_SHAPE_OF_REST = ("to", "type_as", "view_as", "expand_as", "reshape_as")
_ARITHMETIC = ("add", "sub", "mul", "div", "pow", "full", "fill", "setitem", "tensor", "where", "clamp", "lerp")
_GATHERS = ("all_gather", "all_to_all", "reduce_scatter")  # they write to their first argument
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
_LOSSES = ("cross_entropy", "kl_div", "cosine_similarity", "_loss")

How = Literal["function", "no_grad", "custom function", "frozen", "unseen"]


@dataclass(eq=False)
class Cut:
    """A call whose result depends on a suspect parameter, but is not connected to it in the autograd graph."""

    order: int
    name: str
    stack: Stack | None
    how: How
    next_node: int = 0  # the number that autograd's next node would have got
    discrete: bool = False  # its result was boolean or integer


@dataclass(frozen=True)
class Flow:
    """The suspects that a value depends on, as bit sets: ``attached`` through the graph, or ``severed`` by a cut."""

    attached: int = 0
    severed: dict[Cut, int] = field(default_factory=dict)
    reentered: bool = False  # a Python number or an array went into it after a suspect's value had left torch
    returned: frozenset[Escape] = frozenset()  # the escapes whose values are known to have come back that way

    def __or__(self, other: Flow) -> Flow:
        if other is _NOTHING or self is _NOTHING:
            return self if other is _NOTHING else other
        attached = self.attached | other.attached
        cuts = self.severed.keys() | other.severed.keys()
        # While one route is still attached, a cut on another is only a stop-gradient.
        severed = {cut: (self.severed.get(cut, 0) | other.severed.get(cut, 0)) & ~attached for cut in cuts}
        severed = {cut: bits for cut, bits in severed.items() if bits}
        return Flow(attached, severed, self.reentered or other.reentered, self.returned | other.returned)

    def cut_by(self, cut: Cut) -> Flow:
        return Flow(0, {**self.severed, cut: self.attached}, self.reentered, self.returned)


_NOTHING = Flow()


@dataclass
class Loss:
    """The root of a backward pass, and the suspects that it depends on."""

    flow: Flow
    value: Tensor
    leaves: set[int]
    constant: Stack | None  # where it was made, if from no tensor at all
    steps_before: int


@dataclass(eq=False)
class Escape:
    """A call such as `item()` or `numpy()` that took a value computed from a suspect out of torch.

    Whether the value comes back is decided by reading the source, or by a replay with `Nudge`.
    """

    name: str
    frames: tuple[Frame, ...]
    flow: Flow
    values: list[object] = field(default_factory=list)  # the last few Python floats that it gave


class Cuts(Observer):
    """Follows the values of the ``suspects`` to each loss. ``known`` lists tensors that existed before the step."""

    def __init__(self, tracer: Tracer, suspects: Sequence[Tensor], known: Iterable[Tensor], owner: Ownership) -> None:
        self._tracer, self.suspects, self._ownership = tracer, suspects, owner
        self._source_shows = functools.cache(flows)
        self._bits = {id(parameter): 1 << index for index, parameter in enumerate(suspects)}
        self._flows: IdentityMap[Flow] = IdentityMap()
        self._made: IdentityMap[Flow] = IdentityMap()  # by storage, for an alias that was made out of sight
        self._written: IdentityMap[Flow] = IdentityMap()  # by storage, for views that predate a write
        self._constants: IdentityMap[Stack] = IdentityMap()
        self._freezes: dict[int, Cut] = {}
        self._inputs = _NOTHING
        self._order = 0
        self.losses: list[Loss] = []
        self.escapes: dict[tuple[Frame, ...], Escape] = {}
        self.steps: list[Any] = []
        for tensor in known:
            self._flows.set(tensor, _NOTHING)

    def members(self, bits: int) -> list[Tensor]:
        """Return the suspect parameters in a bit set."""
        return [parameter for index, parameter in enumerate(self.suspects) if bits >> index & 1]

    def before_function(self, call: FunctionCall) -> None:
        self._inputs = _NOTHING
        for tensor in (tensors := _value_inputs(call)):
            self._inputs |= self._flow_of(tensor)
        if self.escapes and (_takes_python_values(call) or any(map(self._is_from_outside, tensors))):
            self._inputs |= Flow(reentered=True, returned=self._returning(call))
        if call.name == "backward" or (call.name == "grad" and call.kwargs):
            roots = list(tensors_in(call.args[0]))
            flow = _NOTHING
            for root in roots:
                flow |= self._flow_of(root)
            leaves, constant = {id(leaf) for leaf in leaves_of(roots)}, self._constants.get(roots[0])
            if call.name == "backward" or not all(root.requires_grad for root in roots):
                self.losses.append(Loss(flow, roots[0].detach(), leaves, constant, len(self.steps)))

    def after_function(self, call: FunctionCall) -> None:
        flow, subject = self._inputs, call.args[0] if call.args else None
        if call.name in ("requires_grad=", "requires_grad_") and id(subject) in self._bits:
            self._freezes[id(subject)] = self._cut(call.name, "frozen")
        elif call.name in ESCAPES:
            if flow.attached or flow.severed:
                frames = Stack.here().frames[_own_depth() :]
                flow = flow.cut_by(self._cut(call.name, "function")) if flow.attached else flow
                escape = self.escapes.setdefault(frames, Escape(call.name, frames, _NOTHING))
                escape.flow |= flow
                escape.values = [*escape.values[-7:], *[call.result] * (type(call.result) is float)]
        elif call.name in ("__setitem__", "data=") and isinstance(subject, Tensor):
            self._derive(call.name, subject, flow, in_place=True)
        elif call.name == "broadcast_tensors":  # each result has the values of one input only
            for source, result in zip(tensors_in(call.args), call.result, strict=True):
                if result is not source:
                    self._derive(call.name, result, self._flow_of(source), in_place=False)
        elif call.name.startswith(_GATHERS):
            for result in tensors_in(subject):
                self._derive(call.name, result, flow, in_place=True)
        else:
            for result in tensors_in(call.result):
                writes = (call.name.endswith("_") and not call.name.endswith("__")) or call.name.startswith("__i")
                if writes or result is not subject:  # `contiguous` and `to` may hand back their input untouched
                    self._derive(call.name, result, flow, in_place=writes and result is subject)
                self._note_constant(call, result)

    def on_wrap(self, name: str, source: Tensor, wrapper: Tensor) -> None:
        flow = self._flow_of(source)
        self._flows.set(wrapper, flow.cut_by(self._cut(name, "function")) if flow.attached else flow)

    def on_optimizer_step(self, optimizer: Optimizer) -> None:
        self.steps.append(optimizer)

    def _is_from_outside(self, tensor: Tensor) -> bool:
        """Return whether a tensor was made by a call that is not traced, such as `torch.Tensor(array)`."""
        return self._flows.get(tensor) is None and self._made.get(storage_of(tensor)) is None

    def _returning(self, call: FunctionCall) -> frozenset[Escape]:
        """Return the escapes whose value this call receives: as the same float object, or according to the source."""
        given, entry = {*map(id, (*call.args, *call.kwargs.values()))}, self._user_frames(Stack.here().frames)
        return frozenset(
            escape
            for escape in self.escapes.values()
            if not given.isdisjoint(map(id, escape.values))
            or self._source_shows(self._user_frames(escape.frames), entry)
        )

    def _user_frames(self, frames: Sequence[Frame]) -> tuple[Frame, ...]:
        """Return the frames in the user's code. A comprehension's frame replaces that of the function around it."""
        own = [frame for frame in frames if self._ownership.owns_file(frame.code.co_filename)]
        inner = [None, *(frame.code.co_name for frame in own)]
        return tuple(frame for frame, name in zip(own, inner, strict=False) if name not in _COMPREHENSIONS)

    def _derive(self, name: str, result: Tensor, flow: Flow, *, in_place: bool) -> None:
        """Store the `Flow` of a call's result, with a new cut if the result is detached from the graph."""
        if id(result) in self._bits:
            return
        # A view taken with gradients off claims to require them, but leads nowhere.
        if flow.attached and (result.grad_fn is None or not (torch.is_grad_enabled() or in_place)):
            flow = flow.cut_by(self._cut(name, "function", result))
        self._flows.set(result, flow)
        if flow is not _NOTHING:
            storage = storage_of(result)
            if in_place:
                self._written.set(storage, flow | (self._written.get(storage) or _NOTHING))
            elif self._made.get(storage) is None:
                self._made.set(storage, flow)

    def _note_constant(self, call: FunctionCall, result: Tensor) -> None:
        sources = [self._constants.get(tensor) for tensor in _value_inputs(call)]
        if result.numel() == 1 and all(sources):
            self._constants.set(result, next(iter(sources), None) or Stack.here(modules=True))

    def _flow_of(self, tensor: Tensor) -> Flow:
        if bit := self._bits.get(id(tensor)):
            freeze = self._freezes.get(id(tensor))
            return Flow(0, {freeze: bit}) if freeze is not None and not tensor.requires_grad else Flow(bit)
        storage, flow = storage_of(tensor), self._flows.get(tensor)
        if flow is None:
            flow = self._made.get(storage) or (Flow(reentered=True) if self.escapes else _NOTHING)
            if flow.attached and tensor.grad_fn is None:
                flow = flow.cut_by(Cut(self._order, "", None, "unseen"))
        if (written := self._written.get(storage)) is not None:
            flow |= written if tensor.grad_fn is not None else dataclasses.replace(written, attached=0)
        if isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction):
            # A custom function runs with gradients off, and is joined to the graph only once it returns.
            for cut, bits in flow.severed.items():
                if cut.how == "custom function" and torch_private.node_number(tensor.grad_fn) < cut.next_node:
                    flow |= Flow(bits)
        return flow

    def _cut(self, name: str, how: How, result: Tensor | None = None) -> Cut:
        stack = Stack.here(modules=True).with_variables(self._ownership)
        if how == "function" and not torch.is_grad_enabled():
            how = "no_grad" if stack.function_call() is None else "custom function"
        self._order += 1
        discrete = result is not None and not (result.is_floating_point() or result.is_complex())
        return Cut(self._order, name, stack, how, torch_private.next_node_number(), discrete)


class Nudge(Observer):
    """Perturbs the values that leave torch at one `Escape`, to test whether the loss depends on them."""

    def __init__(self, escape: Escape) -> None:
        self._frames = escape.frames

    def before_function(self, call: FunctionCall) -> None:
        if call.name not in ESCAPES or Stack.here().frames[_own_depth() :] != self._frames:
            return
        values: Tensor = call.args[0].detach()
        if values_of(values) is not None and values.layout is torch.strided and values.numel():
            # Probabilities stay probabilities and indices stay valid; the roll defeats scores that only rank.
            if values.is_floating_point() or values.is_complex():
                values = values * 0.83 + 0.05
            else:
                values = torch.where(values.bool(), values.long() - 1, 1).to(values.dtype)
            call.args = (values.flatten().roll(1).view(values.shape), *call.args[1:])


def _own_depth() -> int:
    """Return the number of frames between an observer's method and the call that it observes."""
    depth, frame = 0, sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_name != "__torch_function__":
        depth, frame = depth + 1, frame.f_back
    return depth + 1


def _value_inputs(call: FunctionCall) -> list[Tensor]:
    """Return the tensor arguments whose values a call uses, without shape templates and the targets of losses."""
    name = call.name
    if name in _SHAPE_OF_FIRST or name.endswith("_like") or name.startswith("new"):
        return [] if name in _SHAPE_OF_FIRST else list(tensors_in((call.args[1:], call.kwargs)))
    if name in _SHAPE_OF_REST:
        return list(tensors_in(call.args[:1]))
    tensors = list(tensors_in((call.args, call.kwargs)))
    if any(word in name for word in _LOSSES) and len(tensors) > 1 and tensors[0].requires_grad:
        return [tensor for tensor in tensors if tensor.requires_grad]  # a target is meant to have no gradient
    return tensors


def _takes_python_values(call: FunctionCall) -> bool:
    """Return whether an arithmetic call or a constructor is given a list, a NumPy value or a non-literal number."""
    if not any(word in call.name for word in _ARITHMETIC) and call.name not in (*CONSTRUCTORS, "from_numpy"):
        return False
    values = [*call.args, *call.kwargs.values()]
    if any(isinstance(value, list | np.ndarray | np.generic) for value in values):
        return True
    numbers = [value for value in values if type(value) in (int, float)]
    if not numbers:
        return False
    literals = [constant for frame in Stack.here().frames for constant in frame.code.co_consts]
    return not all(any(number is literal for literal in literals) for number in numbers)
