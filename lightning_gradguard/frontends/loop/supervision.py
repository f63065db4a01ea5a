"""Isolating the loop front end's own code, and its failures, from the user's program."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar

import torch

from lightning_gradguard.frontends.loop.fit import LoopFit
from lightning_gradguard.report.supervisor import Supervisor
from lightning_gradguard.support.uncompiled import uncompiled


class _Tracker(Protocol):
    """The part of a `Tracker` that supervision needs."""

    supervisor: Supervisor

    @property
    def fit(self) -> LoopFit | None: ...


class _Supervised(Protocol):
    """Any object that works for a `Tracker`."""

    @property
    def tracker(self) -> _Tracker: ...


_T = TypeVar("_T", bound=_Supervised)
_P = ParamSpec("_P")
_R = TypeVar("_R")


def supervised(method: Callable[Concatenate[_T, _P], _R]) -> Callable[Concatenate[_T, _P], _R | None]:
    """Decorate a method so that it is neither compiled nor traced, and its failure becomes one `internal_error`.

    The method does not run while a CUDA graph is captured, which any read of the device would make void.
    """

    @uncompiled
    @functools.wraps(method)
    def run(owner: _T, /, *args: _P.args, **kwargs: _P.kwargs) -> _R | None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return None
        tracker = owner.tracker
        fit = tracker.fit  # which a garbage collection must not take away meanwhile
        tracer = None if fit is None else fit.session.follower.tracer
        if tracer is not None:
            was_paused, tracer.paused = tracer.paused, True
        try:
            return method(owner, *args, **kwargs)
        except Exception as error:
            tracker.supervisor.note("following the loop", error)
            return None
        finally:
            if tracer is not None:
                tracer.paused = was_paused

    return run
