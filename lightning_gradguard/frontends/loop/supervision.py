"""Keeping the loop front end's own work, and its failures, out of the program's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar

import torch

from lightning_gradguard.core.supervisor import Supervisor
from lightning_gradguard.frontends.loop.session import Session
from lightning_gradguard.support import torch_private
from lightning_gradguard.support.torch_private import transparent


class _Tracker(Protocol):
    """The part of a `Tracker` that supervision needs."""

    supervisor: Supervisor

    @property
    def session(self) -> Session | None: ...


class _Supervised(Protocol):
    """Whatever works for a tracker."""

    @property
    def tracker(self) -> _Tracker: ...


_T = TypeVar("_T", bound=_Supervised)
_P = ParamSpec("_P")
_R = TypeVar("_R")


def supervised(method: Callable[Concatenate[_T, _P], _R]) -> Callable[Concatenate[_T, _P], _R | None]:
    """Marks the guard's own work: it is neither compiled nor followed, and its failure is one `internal_error`."""
    switch = torch_private.frame_evaluation_switch()
    action = method if switch is not None else torch.compiler.disable(method)

    @functools.wraps(method)
    @transparent
    def run(owner: _T, /, *args: _P.args, **kwargs: _P.kwargs) -> _R | None:
        callback, tracker = switch and switch(None), owner.tracker
        session = tracker.session  # which a garbage collection must not take away meanwhile
        tracer = None if session is None else session.engine.follower.tracer
        if tracer is not None:
            was_paused, tracer.paused = tracer.paused, True
        try:
            return action(owner, *args, **kwargs)
        except Exception as error:
            tracker.supervisor.note("following the loop", error)
            return None
        finally:
            if tracer is not None:
                tracer.paused = was_paused
            if switch is not None:
                switch(callback)

    return run
