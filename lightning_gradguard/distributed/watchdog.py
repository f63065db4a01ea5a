"""A thread that acts on a peer's word while this rank's own thread is stuck."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any


class AbortWatchdog:
    """Runs ``action`` once if ``key`` appears in the store. It asks only after an ``interval`` with no progress."""

    def __init__(self, store: Any, key: str, action: Callable[[], None], interval: float) -> None:
        self.progressed = False
        self._store, self._key, self._action, self._interval = store, key, action, interval
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="gradguard-watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(self._interval)

    def _watch(self) -> None:
        with contextlib.suppress(RuntimeError):  # the store's host has gone
            while not self._stopped.wait(self._interval):
                progressed, self.progressed = self.progressed, False
                if not progressed and self._store.check([self._key]):
                    self._action()
                    return
