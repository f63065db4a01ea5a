"""The `Observer` interface, and the descriptions of ops and function calls that an observer receives."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard.source.stack import Stack
from lightning_gradguard.support import torch_private
from lightning_gradguard.support.tensors import tensors_in

# Batch norm updates its statistics without its schema saying so.
_STATISTICS = ("running_mean", "running_var")
_MOMENTA = {"momentum", "exponential_average_factor"}  # the second is cuDNN's and MIOpen's name for it
_GROUPS = {"process_group", "group_name"}


@dataclass(frozen=True)
class Signature:
    """The properties of an op that its schema and tags declare."""

    namespace: str
    name: str
    arguments: tuple[str, ...]
    writes: tuple[str, ...]
    updates_statistics: bool
    is_view: bool
    pointwise: bool
    random: bool
    defaults: Mapping[str, Any] = field(default_factory=dict)  # torch leaves out the arguments that have these values

    @property
    def is_collective(self) -> bool:
        """Whether the op communicates with other ranks, whatever its namespace."""
        return not _GROUPS.isdisjoint(self.arguments) or (self.namespace.startswith("c10d") and "tag" in self.arguments)


@functools.cache
def signature_of(function: Any) -> Signature:
    schema = torch_private.op_schema(function)
    if schema is None:  # a higher-order op, such as `cond`: what runs inside it is not followed
        return Signature("higher_order", function.__name__, (), (), False, False, False, random=True)
    namespace, _, name = schema.name.partition("::")
    arguments = tuple(argument.name for argument in schema.arguments)
    writes = tuple(a.name for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write)
    aliases = any(result.alias_info is not None for result in schema.returns)
    return Signature(
        namespace=namespace,
        name=name,
        arguments=arguments,
        writes=writes,
        updates_statistics="running_mean" in arguments and not _MOMENTA.isdisjoint(arguments),
        is_view=(aliases and not writes and name != "lift_fresh") or name == "_unsafe_view",
        pointwise=torch.Tag.pointwise in function.tags or name == "rsub",
        random=torch.Tag.nondeterministic_seeded in function.tags,
        defaults={each.name: each.default_value for each in schema.arguments if each.has_default_value()},
    )


@dataclass(eq=False)
class Op:
    """The record of one op that ran. It holds no tensors."""

    index: int
    name: str
    stack: Stack
    # For an op that computes a derivative: its node's name, and the forward op that made that node.
    node: str | None = None
    forward: Op | None = None
    custom_node: bool = False

    @property
    def source(self) -> tuple[Op, Stack]:
        """The forward op that this op derives from (itself, in a forward pass), and the stack to report for it."""
        if self.forward is None:
            return self, self.stack
        if self.custom_node and (applied := self.forward.stack.function_call()) is not None:
            return self.forward, applied
        return self.forward.source


@dataclass
class OpCall:
    """An op with its arguments and result. It is kept only while the op runs."""

    op: Op
    function: Any
    signature: Signature
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Tensor] = field(init=False)
    written: list[Tensor] = field(init=False)
    statistics: list[Tensor] = field(init=False)
    result: Any = None

    def __post_init__(self) -> None:
        self.inputs = list(tensors_in((self.args, self.kwargs)))
        self.written = list(tensors_in([self.argument(name) for name in self.signature.writes]))
        updates = self.signature.updates_statistics and self.argument("training") is not False
        self.statistics = list(tensors_in([self.argument(name) for name in _STATISTICS])) if updates else []

    def argument(self, name: str) -> Any:
        if name not in self.signature.arguments:
            return None
        position = self.signature.arguments.index(name)
        return (
            self.args[position]
            if position < len(self.args)
            else self.kwargs.get(name, self.signature.defaults.get(name))
        )

    @property
    def outputs(self) -> list[Tensor]:
        """The op's result tensors and the arguments that it overwrote, without duplicates."""
        return list({id(t): t for t in (*tensors_in(self.result), *self.written, *self.statistics)}.values())


@dataclass
class FunctionCall:
    """A call of torch's Python API. An observer may replace ``args`` before it runs."""

    name: str  # for a property, `grad` reads it and `grad=` sets it
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any = None


class Observer:
    """Base class for receivers of a traced step's events. An observer's own tensor ops are not traced."""

    def before_op(self, call: OpCall) -> None: ...

    def after_op(self, call: OpCall) -> None: ...

    def op_failed(self, call: OpCall, error: Exception) -> None: ...

    def before_function(self, call: FunctionCall) -> None: ...

    def after_function(self, call: FunctionCall) -> None: ...

    def on_loss(self, loss: Tensor) -> None:
        """Handle a loss that is passed to Lightning or to a gradient scaler, before any scaling."""

    def on_scale(self, scaled: Tensor) -> None:
        """Handle a loss that a gradient scaler has just multiplied by its scale."""

    def before_backward(self, roots: Sequence[Tensor], *, accumulates: bool, retains: bool) -> None:
        """Handle the start of a backward pass. ``accumulates`` is True for `backward` and False for `grad`."""

    def after_backward(self) -> None: ...

    def on_wrap(self, name: str, source: Tensor, wrapper: Tensor) -> None:
        """Handle a call of `nn.Parameter(source)` or `Variable(source)`, which the function mode does not see."""

    def on_unscale(self, optimizer: Optimizer) -> None: ...

    def on_optimizer_step(self, optimizer: Optimizer) -> None: ...
