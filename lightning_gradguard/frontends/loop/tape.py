"""The results of `next(...)` in a live step, kept so that its replay need not advance any iterator."""

from __future__ import annotations

import builtins
import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from lightning_gradguard.frontends.loop.call import LoopArguments, Taped
from lightning_gradguard.frontends.loop.copies import Origin
from lightning_gradguard.replay.object_snapshot import ObjectSnapshot, global_generators, holders_of
from lightning_gradguard.replay.step import Step
from lightning_gradguard.source.program import names_in
from lightning_gradguard.support.nested import namespace_of, walk
from lightning_gradguard.support.patches import Patches
from lightning_gradguard.support.torch_private import transparent

Handler = Callable[..., Any]

_MOST_TAPED = 1024  # calls of `next` in one step
_handlers: dict[int, Handler] = {}  # by thread
_answering: set[int] = set()  # threads; the calls that an iterator makes in turn are not the step's own


@transparent
def taped_next(*args: Any) -> Any:
    """Call Python's `next` through this thread's handler, if any, so that the running step records the result."""
    if is_dynamo_compiling():
        return builtins.next(*args)
    thread = threading.get_ident()
    if thread in _answering or (handler := _handlers.get(thread)) is None:
        return builtins.next(*args)
    _answering.add(thread)
    try:
        return handler(*args)
    finally:
        _answering.discard(thread)


def shadow_next(namespace: dict[str, Any], patches: Patches) -> None:
    """Put `taped_next` among a module's globals as `next`, so that no other module is affected."""

    def remove() -> None:
        if namespace.get("next") is taped_next:
            del namespace["next"]

    if "next" not in namespace and not any(map(_is_compiled_with_next, list(namespace.values()))):
        namespace["next"] = taped_next
        patches.on_undo(remove)


def _is_compiled_with_next(value: object) -> bool:
    """Return whether this is a numba function that uses `next`. numba reads globals late, and needs the builtin."""
    function = namespace_of(value).get("py_func")
    return isinstance(function, FunctionType) and "next" in names_in(function.__code__)


@transparent
def is_answering() -> bool:
    """Return whether this thread is inside a call of `next` that went to a handler."""
    return threading.get_ident() in _answering


def drop_handler(thread: int) -> None:
    _handlers.pop(thread, None)


def set_handler(handler: Handler | None) -> Handler | None:
    """Set this thread's handler of `next`, and return the previous one."""
    before = _handlers.pop(threading.get_ident(), None)
    if handler is not None:
        _handlers[threading.get_ident()] = handler
    return before


def add_result(step: Step, iterator: object, value: object, origin: Origin | None, room: int) -> None:
    """Add what a call of `next` has returned to a step's batch."""
    kept = step.arguments
    if not isinstance(kept, LoopArguments):
        return
    call = kept.call
    parts = (part for _, part in walk(value, ""))
    if len(call.tape) >= _MOST_TAPED:
        call.refusal = f"the step calls `next` more than {_MOST_TAPED} times"
    elif isinstance(value, Taped):
        call.tape.append(value)
        call.taped_iterators.add(id(iterator))
    elif any(isinstance(p, torch.nn.Module) or (isinstance(p, Tensor) and p.requires_grad) for p in parts):
        call.tape.append(Taped())  # as in `next(model.parameters())`
    else:
        name = f"next #{len(call.tape) + 1}"
        kept.add(name, value, max(room - kept.size, 0))
        call.note_origins({name: origin})
        call.taped_iterators.add(id(iterator))
        step.draws = call.draws
        streams = [*global_generators(), *holders_of([torch.default_generator])]
        call.tape.append(Taped(name, rng_state=ObjectSnapshot(streams)))
