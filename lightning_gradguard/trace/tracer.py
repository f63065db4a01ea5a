"""The two ways of following a step, op by op and call by call, behind one observer interface."""

from __future__ import annotations

import bisect
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from lightning_gradguard.support import torch_private
from lightning_gradguard.support.patches import Patches
from lightning_gradguard.support.tensors import is_plain, tensors_in
from lightning_gradguard.trace import ctc
from lightning_gradguard.trace.functions import forget_known_functions
from lightning_gradguard.trace.stack import SharedFrames, Stack

# Batch norm updates its statistics without its schema saying so.
_STATISTICS = ("running_mean", "running_var")
# Torch frees the nodes that Python has touched recursively, which overflows an 8 MB stack at a depth of about 50,000.
MOST_NODES = 30_000
_MOMENTA = {"momentum", "exponential_average_factor"}  # the second is cuDNN's and MIOpen's name for it


class GraphTooLarge(Exception):
    """The step builds more autograd nodes than can be looked at safely."""

    def __init__(self) -> None:
        super().__init__(f"its graph has more than {MOST_NODES:,} nodes")


class Aborted(BaseException):
    """Ends a step that must not go on unobserved. Not an `Exception`, which the step might catch."""


@dataclass(frozen=True)
class Signature:
    """What an op's schema says about it."""

    namespace: str
    name: str
    arguments: tuple[str, ...]
    writes: tuple[str, ...]
    updates_statistics: bool
    is_view: bool
    pointwise: bool
    random: bool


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
    )


@dataclass(eq=False)
class Op:
    """One op that ran. It holds no tensor."""

    index: int
    name: str
    stack: Stack
    # For an op that computes a derivative: its node's name, and the forward op that made that node.
    node: str | None = None
    forward: Op | None = None
    custom_node: bool = False

    @property
    def source(self) -> tuple[Op, Stack]:
        """The forward op that answers for this one, and the call to blame."""
        if self.forward is None:
            return self, self.stack
        if self.custom_node and (applied := self.forward.stack.function_call()) is not None:
            return self.forward, applied
        return self.forward.source


@dataclass
class OpCall:
    """An op with its tensors, for as long as it runs."""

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
        return self.args[position] if position < len(self.args) else self.kwargs.get(name)

    @property
    def outputs(self) -> list[Tensor]:
        """Results and overwritten arguments, each once."""
        return list({id(t): t for t in (*tensors_in(self.result), *self.written, *self.statistics)}.values())


@dataclass
class FunctionCall:
    """A call of torch's Python API. An observer may replace ``args`` before it runs."""

    name: str  # for a property, `grad` reads it and `grad=` sets it
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any = None


class Observer:
    """Told of what happens in a step. Its own tensor ops are not traced."""

    def before_op(self, call: OpCall) -> None: ...

    def after_op(self, call: OpCall) -> None: ...

    def op_failed(self, call: OpCall, error: Exception) -> None: ...

    def before_function(self, call: FunctionCall) -> None: ...

    def after_function(self, call: FunctionCall) -> None: ...

    def on_loss(self, loss: Tensor) -> None:
        """A loss is handed to Lightning or a scaler, before any scaling."""

    def on_scale(self, scaled: Tensor) -> None:
        """A scaler has multiplied a loss by its scale."""

    def before_backward(self, roots: Sequence[Tensor], *, accumulates: bool, retains: bool) -> None:
        """The engine is entered: by `backward`, or by `grad`, which accumulates nothing."""

    def after_backward(self) -> None: ...

    def on_parameter(self, source: Tensor, parameter: Tensor) -> None:
        """`nn.Parameter(source)`, which neither mode sees."""

    def on_unscale(self, optimizer: Optimizer) -> None: ...

    def on_optimizer_step(self, optimizer: Optimizer) -> None: ...


class Tracer:
    """Runs observers over whatever executes inside `following`.

    When an observer fails, a live step goes on unobserved. With ``aborts``, as in a replay, the step is ended.
    """

    def __init__(self, execute: Callable[[OpCall], Any] | None = None, *, aborts: bool = False) -> None:
        forget_known_functions()
        self._aborts = aborts
        self.observers: list[Observer] = []
        self.ops: list[Op] = []
        self.first_node = torch_private.next_node_number()
        self.inside_function = False
        self.paused = False
        self.failure: Exception | None = None  # an observer's own bug, kept from the program that it watches
        self._execute = execute or run_op
        self._node_numbers: list[int] = []  # for each op, the number that the next node would get
        self._writers: list[int] = []
        self._frames = SharedFrames()

    @contextlib.contextmanager
    def following(self, *, ops: bool, functions: bool) -> Iterator[None]:
        with torch_private.without_modes():  # if a name that the modes need is gone, fail here and not in the step
            torch_private.running_node()
        with contextlib.ExitStack() as modes:
            if ops:
                # Node numbers are per thread, and CUDA would run backward on threads of its own.
                modes.enter_context(torch.autograd.set_multithreading_enabled(False))
                ctc.accept_cpu_lengths(modes.enter_context(Patches()))
                torch_private.route_higher_order_ops(_op_mode_class())
                modes.enter_context(_op_mode_class()(self))
            if functions:
                modes.enter_context(Patches()).set_for_thread(torch, "from_numpy", self._following(torch.from_numpy))
                modes.enter_context(_FunctionMode(self))
            yield

    def _following(self, function: Callable[[Any], Tensor]) -> Callable[[Any], Tensor]:
        """For a function that no mode sees."""

        def followed(source: Any, /) -> Tensor:
            if torch.compiler.is_dynamo_compiling() or self.paused or self.inside_function:
                return function(source)
            call = FunctionCall("from_numpy", (source,), {}, function(source))
            self.announce("before_function", call)
            self.announce("after_function", call)
            return cast(Tensor, call.result)

        return followed

    def announce(self, event: str, *args: Any, **kwargs: Any) -> None:
        with torch_private.without_modes():
            self.tell(event, *args, **kwargs)

    def tell(self, event: str, *args: Any, **kwargs: Any) -> None:
        if self.failure is None:
            try:
                if torch_private.next_node_number() - self.first_node > MOST_NODES:
                    raise GraphTooLarge
                for observer in self.observers:
                    getattr(observer, event)(*args, **kwargs)
            except Exception as error:
                self.failure = error
                self._abort_if_asked()

    def _abort_if_asked(self) -> None:
        if self._aborts:
            raise Aborted

    def maker_of(self, node: Any) -> Op | None:
        """The op for which autograd made a node; None if that was before this trace began."""
        number = torch_private.node_number(node)
        position = bisect.bisect_right(self._node_numbers, number)
        if number < self.first_node:
            return None
        if "CopySlices" in node.name():  # made after the write to a view, not before it
            writer = bisect.bisect_left(self._writers, position)
            return self.ops[self._writers[writer - 1]] if writer else None
        # Autograd may copy or detach what it saves before it runs the op itself.
        nearby = [op for op in self.ops[position : position + 4] if op.stack.frames == self.ops[position].stack.frames]
        named = [
            op for op in nearby if node.name().lower().startswith(op.name.replace("_", "").removesuffix("forward"))
        ]
        return next(iter(named or nearby), None)

    def record(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            call = self._begin(function, args, kwargs) if self.failure is None else None
        except Exception as error:
            call, self.failure = None, error
        if call is None:
            self._abort_if_asked()
            return function(*args, **kwargs)
        self.tell("before_op", call)
        try:
            call.result = self._execute(call)
        except Exception as error:
            self.tell("op_failed", call, error)
            raise
        self.tell("after_op", call)
        return call.result

    def _begin(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OpCall:
        signature = signature_of(function)
        op = Op(len(self.ops), signature.name, self._frames.share(Stack.here(modules=True)))
        node = torch_private.running_node()
        if node is not None and not _is_recomputation(op.stack):
            op.node, op.forward = node.name(), self.maker_of(node)
            op.custom_node = isinstance(node, torch.autograd.function.BackwardCFunction)
        self.ops.append(op)
        self._node_numbers.append(torch_private.next_node_number())
        if signature.writes:
            self._writers.append(op.index)
        return OpCall(op, function, signature, args, kwargs)


def run_op(call: OpCall) -> Any:
    result = call.function(*call.args, **call.kwargs)
    if call.signature.name.startswith("_foreach_"):  # their kernels bump versions at a level that a mode skips
        torch.autograd.graph.increment_version([t for t in call.written if not t.is_inference()])
    return result


def _is_recomputation(stack: Stack) -> bool:
    """Whether an op inside backward belongs to a checkpoint's second forward pass."""
    for frame in stack.frames:
        if frame.code is torch_private.engine_entry().__code__:
            return False
        if frame.code.co_filename.endswith("checkpoint.py"):
            return True
    return False


@functools.cache
def _op_mode_class() -> Any:
    """Defined on first use, since its base class is private."""

    class OpMode(torch_private.dispatch_mode_class()):  # type: ignore[misc]
        """Hands each op to the tracer."""

        supports_higher_order_operators = True

        def __init__(self, tracer: Tracer) -> None:
            super().__init__()
            self._tracer = tracer

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            """Let code that is compiled under this mode compile as it would without it."""
            return True

        @classmethod
        def is_infra_mode(cls) -> bool:
            """Releases without the method above give up compiling, on every thread, while any other mode is on."""
            return not hasattr(torch_private.dispatch_mode_class(), "ignore_compile_internals")

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            with torch_private.without_function_modes():
                if self._tracer.paused:
                    return func(*args, **(kwargs or {}))
                if types and not all(is_plain(tensor) for tensor in tensors_in((args, kwargs))):
                    return NotImplemented  # let the subclass turn this into ops on ordinary tensors, and trace those
                return self._tracer.record(func, args, kwargs or {})

    return OpMode


class _FunctionMode(TorchFunctionMode):
    """Tells the observers of each call of torch's Python API."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling() or self._tracer.paused:
            return func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            name = getattr(func.__self__, "__name__", "") + ("=" if name == "__set__" else "")
        tracer, call = self._tracer, FunctionCall(name, args, kwargs or {})
        outer, tracer.inside_function = tracer.inside_function, True
        try:
            with torch_private.without_function_modes():
                tracer.tell("before_function", call)
            call.result = func(*call.args, **call.kwargs)
            with torch_private.without_function_modes():
                tracer.tell("after_function", call)
        finally:
            tracer.inside_function = outer
        return call.result
