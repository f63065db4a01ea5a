"""A time limit that also interrupts code which runs no torch op."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

from lightning_gradguard.trace.tracer import Observer, OpCall

_REPEAT = 0.25  # seconds between interruptions, in case the step swallows one


class Expired(BaseException):
    """Not an `Exception`, so that the step's own `except Exception` lets it through."""


class Deadline(Observer):
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._end = time.monotonic() + seconds

    @property
    def remaining(self) -> float:
        return self._end - time.monotonic()

    def before_op(self, call: OpCall) -> None:
        if self.remaining < 0:
            raise Expired

    @contextlib.contextmanager
    def enforced(self) -> Iterator[None]:
        """Where signals are to be had, break into sleeps and Python loops too. The user's own timer is left running."""
        if not hasattr(signal, "pthread_kill") or threading.current_thread() is not threading.main_thread():
            yield
            return
        done, thread = threading.Event(), threading.get_ident()

        def interrupt(*_: object) -> None:
            if not done.is_set():
                raise Expired

        def ring() -> None:
            wait = min(max(self.remaining, 0), threading.TIMEOUT_MAX)
            while not done.wait(wait):
                signal.pthread_kill(thread, signal.SIGURG)  # ignored by default, so a late one does no harm
                wait = _REPEAT

        previous = signal.signal(signal.SIGURG, interrupt)
        threading.Thread(target=ring, name="gradguard-deadline", daemon=True).start()
        try:
            yield
        finally:
            done.set()
            signal.signal(signal.SIGURG, signal.SIG_DFL if previous is None else previous)
