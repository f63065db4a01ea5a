"""The tracer, which reports a step's ATen ops and its calls of torch's Python API to a list of observers."""

from __future__ import annotations

import bisect
import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_gradguard.source.functions import forget_known_functions
from lightning_gradguard.source.stack import SharedFrames, Stack
from lightning_gradguard.support import torch_private
from lightning_gradguard.support.patches import Patches
from lightning_gradguard.support.tensors import is_plain, tensors_in
from lightning_gradguard.trace import ctc
from lightning_gradguard.trace.observer import FunctionCall, Observer, Op, OpCall, signature_of

# Torch frees the nodes that Python has touched recursively, which overflows an 8 MB stack at a depth of about 50,000.
MOST_NODES = 30_000


class GraphTooLarge(Exception):
    """Raised when a step builds more autograd nodes than can be inspected safely."""

    def __init__(self) -> None:
        super().__init__(f"its graph has more than {MOST_NODES:,} nodes")


class Aborted(BaseException):
    """Raised to end a step whose observer has failed. It is not an `Exception`, which the step might catch."""


class Tracer:
    """Reports whatever runs inside the `following` context to its observers.

    If an observer fails, the step continues untraced. With ``aborts``, as in a replay, `Aborted` is raised instead.
    """

    def __init__(
        self, execute: Callable[[OpCall], Any] | None = None, *, aborts: bool = False, most_calls: float = math.inf
    ) -> None:
        forget_known_functions()
        self._aborts, self.calls_left = aborts, most_calls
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
        self._modes: list[object] = []  # its function modes that have been entered

    @property
    def is_inside_call(self) -> bool:
        """Whether a followed call is running. `following` cannot end then, since torch would put its mode back on."""
        return any(mode not in torch_private.function_modes() for mode in self._modes)

    @contextlib.contextmanager
    def following(self, *, ops: bool, functions: bool) -> Iterator[None]:
        """Trace the block's ATen ops (``ops``), its calls of torch's Python API (``functions``), or both."""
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
                patches, variable_type = modes.enter_context(Patches()), type(torch.autograd.Variable)
                patches.set_for_thread(torch, "from_numpy", self._traced_from_numpy(torch.from_numpy))
                patches.set_for_thread(
                    nn.Parameter, "__new__", self._traced_constructor("nn.Parameter", nn.Parameter.__new__)
                )
                patches.set_for_thread(variable_type, "__call__", self._traced_constructor("Variable", type.__call__))
                mode = _FunctionMode(self)
                if not self._aborts:
                    patches.set_for_thread(torch.overrides, "has_torch_function", _hiding(mode))
                (inner := modes.enter_context(contextlib.ExitStack())).enter_context(mode)
                self._modes.append(mode)
                inner.callback(self._modes.remove, mode)
                if not self._aborts and (entry := torch_private.compiled_entry()) is not None:
                    patches.set_for_thread(*entry, self._stopping_at_compiled_code(getattr(*entry), mode, inner))
            yield

    def _stopping_at_compiled_code(
        self, enter: Callable[[Any], Any], mode: object, stack: contextlib.ExitStack
    ) -> Callable[[Any], Any]:
        """Wrap the entry to compiled code so that tracing stops there, or Dynamo would compile for the mode too."""

        @torch_private.transparent
        def entered(compiler: Any) -> Any:
            if compiler and torch_private.innermost_function_mode() is mode:
                self.failure = RuntimeError("the step has entered compiled code")
                stack.close()
            return enter(compiler)

        return entered

    def _traced_from_numpy(self, function: Callable[[Any], Tensor]) -> Callable[[Any], Tensor]:
        """Wrap `torch.from_numpy`, which no torch mode sees, so that the observers are told of its calls."""

        def followed(source: Any, /) -> Tensor:
            if torch.compiler.is_dynamo_compiling() or self.paused or self.inside_function:
                return function(source)
            call = FunctionCall("from_numpy", (source,), {}, function(source))
            self.announce("before_function", call)
            self.announce("after_function", call)
            return cast(Tensor, call.result)

        return followed

    def _traced_constructor(self, name: str, constructor: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Wrap a constructor that starts a new graph on a tensor's values, so that it sends `on_wrap`."""

        def wrap(cls: type, *args: Any, **kwargs: Any) -> Tensor:
            wrapper = constructor(cls, *args, **kwargs)
            source = args[0] if args else kwargs.get("data")
            if isinstance(source, Tensor) and not (torch.compiler.is_dynamo_compiling() or self.paused):
                self.announce("on_wrap", name, source, wrapper)
            return wrapper

        return wrap

    def announce(self, event: str, *args: Any, **kwargs: Any) -> None:
        """Send an event to the observers with torch's modes turned off, so that their own ops are not traced."""
        with torch_private.without_modes():
            self.tell(event, *args, **kwargs)

    def tell(self, event: str, *args: Any, **kwargs: Any) -> None:
        """Call the method named ``event`` on every observer. After an observer has failed, do nothing."""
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
        """Return the op that created an autograd node, or None if the node is older than this trace."""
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
        """Run one op, add it to ``ops``, and tell the observers before and after."""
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


def _hiding(mode: TorchFunctionMode) -> Callable[[Any], bool]:
    """Return `has_torch_function` as it would answer without a mode. Attention asks before it takes its fast path."""
    original = torch.overrides.has_torch_function

    def has_torch_function(arguments: Any) -> bool:
        if torch_private.innermost_function_mode() is not mode:
            return bool(original(arguments))
        mode.__exit__(None, None, None)
        try:
            return bool(original(arguments))
        finally:
            mode.__enter__()

    return has_torch_function


def run_op(call: OpCall) -> Any:
    result = call.function(*call.args, **call.kwargs)
    if call.signature.name.startswith("_foreach_"):  # their kernels bump versions at a level that a mode skips
        torch.autograd.graph.increment_version([t for t in call.written if not t.is_inference()])
    return result


def _is_recomputation(stack: Stack) -> bool:
    """Return whether an op that runs during backward belongs to a checkpoint's second forward pass."""
    for frame in stack.frames:
        if frame.code is torch_private.engine_entry().__code__:
            return False
        if frame.code.co_filename.endswith("checkpoint.py"):
            return True
    return False


@functools.cache
def _op_mode_class() -> Any:
    """Return the dispatch mode class. It is defined on first use, since its base class is private to torch."""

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
            """Claim to be an infrastructure mode on torch releases that lack `ignore_compile_internals`.

            Those releases stop compiling, on every thread, while any other kind of mode is active.
            """
            return not hasattr(torch_private.dispatch_mode_class(), "ignore_compile_internals")

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            with torch_private.without_function_modes():
                if self._tracer.paused or torch_private.is_fake_mode_active():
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
        if torch.compiler.is_dynamo_compiling() or self._tracer.paused or self._tracer.calls_left <= 0:
            return func(*args, **(kwargs or {}))
        self._tracer.calls_left -= 1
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
