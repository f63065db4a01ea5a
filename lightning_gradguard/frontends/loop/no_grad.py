"""Hearing of the passes that a program runs under `no_grad` or `inference_mode`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from lightning_gradguard.support.ownership import is_own_file
from lightning_gradguard.support.patches import Patches
from lightning_gradguard.support.torch_private import transparent

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

# Called when a pass begins. What it returns is closed when that pass ends.
OnPass = Callable[[], contextlib.ExitStack | None]


def listen(cls: Any, patches: Patches, on_pass: OnPass) -> None:
    """Wrap one of those context managers. torch enters them in every update, so each wrapper is a single frame."""
    enter, leave, watched = cls.__enter__, cls.__exit__, dict[int, contextlib.ExitStack]()

    @functools.wraps(enter)
    @transparent
    def on_enter(self: object) -> Any:
        if is_dynamo_compiling() or not torch.is_grad_enabled():
            return enter(self)
        result = enter(self)
        if not torch.is_grad_enabled() and _is_programs(sys._getframe(1)) and (watching := on_pass()) is not None:
            watched[id(self)] = watching
        return result

    @functools.wraps(leave)
    @transparent
    def on_exit(self: object, *error: Any) -> Any:
        if is_dynamo_compiling() or id(self) not in watched:
            return leave(self, *error)
        try:
            watched.pop(id(self)).__exit__(*error)
        finally:
            leave(self, *error)
        return None

    patches.set(cls, "__enter__", on_enter)
    patches.set(cls, "__exit__", on_exit)


@transparent
def _is_programs(frame: FrameType) -> bool:
    """Return whether the program itself turns gradients off in this frame, by a `with` block or a decorator."""
    code = frame.f_code
    if code.co_name == "decorate_context":
        code = getattr(frame.f_locals.get("func"), "__code__", code)
    # A generator's block may stay open while other code runs.
    return not code.co_flags & _SUSPENDS and is_own_file(code.co_filename)
