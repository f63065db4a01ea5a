"""A background thread that acts while this rank's training thread is stuck."""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any


def _weakly(method: Any) -> Callable[..., Any]:
    owner, name = weakref.proxy(method.__self__), method.__name__
    return lambda *args: getattr(owner, name)(*args)


class Watchdog:
    """A thread that calls ``on_stall`` once the result of ``progress`` has not changed for ``stall`` seconds.

    It passes the length of the stall, and repeats at growing intervals until ``on_stall`` returns True. It calls
    ``on_progress`` when a stall is over.
    """

    def __init__(
        self,
        progress: Callable[[], object],
        stall: float,
        on_stall: Callable[[float], bool],
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        self._progress, self._stall, self._on_stall, self._on_progress = progress, stall, on_stall, on_progress
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="gradguard-watchdog", daemon=True)
        self._thread.start()

    @classmethod
    def for_methods(cls, progress: Callable[[], object], stall: float, *actions: Callable[..., Any]) -> Watchdog:
        """Create a watchdog that holds its bound methods weakly, and ends once their owner is freed."""
        return cls(_weakly(progress), stall, *map(_weakly, actions))

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(2 * self._stall)

    def _watch(self) -> None:
        shortest, longest = self._stall / 4, self._stall * 4
        # The fit, the store's host or the process group has gone, or torch lacks a name.
        # Nothing can be watched any more.
        with contextlib.suppress(Exception):
            last, since, stalled = self._progress(), time.monotonic(), 0.0
            while not self._stopped.wait(min(max(shortest, stalled / 16), longest)):
                if (now := self._progress()) != last:
                    if stalled >= self._stall:
                        self._on_progress()
                    last, since = now, time.monotonic()
                if (stalled := time.monotonic() - since) >= self._stall and self._on_stall(stalled):
                    return
