"""The time limit of a diagnosis, enforced on whichever thread it runs."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial

from lightning_gradguard.replay.errors import ReplayFailed, ReplayRefused
from lightning_gradguard.support import async_exceptions, signals
from lightning_gradguard.support.patches import Patches
from lightning_gradguard.trace.observer import Observer, OpCall

_POLL = 0.05  # seconds between looks at the clock, and between attempts to break into a step


class Expired(BaseException):
    """The time limit has passed. This is no `Exception`, so that the step's own `except Exception` lets it through."""


class Deadline(Observer):
    """An observer that ends a replay once its time is up, or a signal asks the program to end."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._end = time.monotonic() + seconds

    @property
    def remaining(self) -> float:
        return -1.0 if signals.is_interrupted() else self._end - time.monotonic()

    def check(self) -> None:
        if self.remaining < 0:
            raise Expired

    def failure(self) -> ReplayFailed:
        """Return the error that says why the time is up."""
        if signals.is_interrupted():
            return ReplayRefused("the diagnosis gave way to a signal")
        return ReplayFailed(f"the replay passed its time limit of {self.seconds:g} s")

    def before_op(self, call: OpCall) -> None:
        self.check()

    def run(self, action: Callable[[], None]) -> None:
        """Run ``action``, and raise `Expired` in it once the time is up, even inside a sleep or a Python loop.

        The user's own timer is left running.
        """
        armed, done, turn = [True], threading.Event(), threading.Lock()

        def ring(interrupt: Callable[[], object]) -> None:
            while not done.wait(_POLL):
                with turn:
                    if armed and self.remaining < 0:
                        interrupt()

        with self._by_signal(armed) if has_signals() else self._by_exception() as interrupt:
            ringer = threading.Thread(target=ring, args=(interrupt,), name="gradguard-deadline", daemon=True)
            try:
                try:
                    ringer.start()
                    action()
                finally:
                    armed.clear()
            finally:
                # An exception that is already on its way must land here, and not in the sandbox's cleaning up.
                with contextlib.suppress(Expired), turn:
                    armed.clear()
                    if not has_signals():
                        async_exceptions.drain()
                done.set()
                ringer.join()

    @contextlib.contextmanager
    def _by_signal(self, armed: list[bool]) -> Iterator[Callable[[], object]]:
        previous = signal.signal(signal.SIGURG, lambda *_: self.check() if armed else None)
        try:
            yield partial(signal.pthread_kill, threading.get_ident(), signal.SIGURG)  # a late one is ignored
        finally:
            signal.signal(signal.SIGURG, signal.SIG_DFL if previous is None else previous)

    @contextlib.contextmanager
    def _by_exception(self) -> Iterator[Callable[[], object]]:
        """Yield a function that interrupts this thread with an asynchronous exception.

        Such an exception is delivered only between bytecodes, so sleeps and waits are cut short to let it in.
        """
        sleep, wait = time.sleep, threading.Condition.wait

        def bounded(seconds: float | None) -> float:
            limit = min(max(self.remaining, 0) + 2 * _POLL, threading.TIMEOUT_MAX)
            return limit if seconds is None else min(seconds, limit)

        with Patches() as patches:
            patches.set_for_thread(time, "sleep", lambda seconds: sleep(bounded(seconds)))
            patches.set_for_thread(threading.Condition, "wait", lambda on, timeout=None: wait(on, bounded(timeout)))
            yield partial(async_exceptions.raise_in, threading.get_ident(), Expired)


def has_signals() -> bool:
    """Return whether a signal can wake this thread from any wait, which holds only for the main thread on POSIX."""
    return hasattr(signal, "pthread_kill") and threading.current_thread() is threading.main_thread()
