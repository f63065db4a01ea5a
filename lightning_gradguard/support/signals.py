"""Deferring signal handlers. A handler that ran inside a replay would see a rewound model and a muted Trainer."""

from __future__ import annotations

import contextlib
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType

_waiting: dict[int, FrameType | None] | None = None  # only the main thread uses it
# Ctrl-C, and what schedulers send shortly before they kill a job.
_URGENT = {getattr(signal, name, None) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")}


def is_interrupted() -> bool:
    """Return whether a deferred signal asks the program to end."""
    return _waiting is not None and not _URGENT.isdisjoint(_waiting)


def came_from_handler(error: BaseException) -> bool:
    """Return whether one of the program's signal handlers raised ``error``, which can happen anywhere."""
    handlers = [handler for number in signal.valid_signals() if callable(handler := signal.getsignal(number))]
    functions = [getattr(handler, "func", handler) for handler in handlers]
    codes = [getattr(each, "__code__", None) for function in functions for each in (function, type(function).__call__)]
    return any(frame.f_code in (*codes, _deliver.__code__) for frame, _ in traceback.walk_tb(error.__traceback__))


def _deliver(handler: Callable[[int, FrameType | None], object], number: int, frame: FrameType | None) -> None:
    handler(number, frame)


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Defer Python's signal handlers until the outermost such block ends."""
    global _waiting
    if _waiting is not None or threading.current_thread() is not threading.main_thread():
        yield
        return
    waiting = _waiting = {}
    handlers = {int(n): handler for n in signal.valid_signals() if callable(handler := signal.getsignal(n))}
    try:
        for number in handlers:
            signal.signal(number, waiting.__setitem__)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        _waiting = None
        for received, frame in waiting.items():
            _deliver(handlers[received], received, frame)
