"""Keeping the guard's own work out of what is compiled, and out of what is followed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling

from lightning_gradguard.core.follower import Follower
from lightning_gradguard.support import torch_private


class _Following(Protocol):
    """Whatever has the fit's follower."""

    follower: Follower


_E = TypeVar("_E", bound=_Following)
_P = ParamSpec("_P")
_R = TypeVar("_R")


def event(method: Callable[Concatenate[_E, _P], _R]) -> Callable[Concatenate[_E, _P], _R]:
    """Marks a method that may be called from inside the user's step."""
    switch = torch_private.frame_evaluation_switch()

    def unobserved(engine: _E, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        tracer = engine.follower.tracer
        if tracer is None or tracer.paused:
            return method(engine, *args, **kwargs)
        tracer.paused = True
        try:
            return method(engine, *args, **kwargs)
        finally:
            tracer.paused = False

    disabled = torch.compiler.disable(unobserved)

    @functools.wraps(method)
    @torch_private.transparent
    def quickly(engine: _E, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        """For a fraction of what `compiler.disable` costs a call."""
        if switch is None or is_dynamo_compiling() or engine.follower.tracer is not None:
            return cast(_R, disabled(engine, *args, **kwargs))
        callback = switch(None)
        try:
            return method(engine, *args, **kwargs)
        finally:
            switch(callback)

    return quickly
