"""The thread that acts while a rank is stuck."""

import itertools
import threading
import time

from lightning_gradguard.distributed.watchdog import Watchdog


def test_it_acts_on_a_stall_until_it_is_done():
    stalls = []
    watchdog = Watchdog(lambda: 0, 0.02, lambda seconds: stalls.append(seconds) or len(stalls) == 3)
    end = time.monotonic() + 10
    while len(stalls) < 3 and time.monotonic() < end:
        time.sleep(0.01)
    time.sleep(0.1)
    watchdog.stop()
    assert len(stalls) == 3 and 0.02 <= stalls[0] < stalls[1] < stalls[2]


def test_it_does_nothing_once_stopped():
    acted = threading.Event()
    Watchdog(lambda: 0, 0.2, lambda seconds: acted.set()).stop()
    assert not acted.wait(0.5)


def test_it_does_nothing_while_there_is_progress():
    acted = threading.Event()
    watchdog = Watchdog(itertools.count().__next__, 0.02, lambda seconds: acted.set())
    assert not acted.wait(0.3)
    watchdog.stop()


def test_it_tells_when_a_stall_is_over():
    stalled, moved = threading.Event(), threading.Event()
    watchdog = Watchdog(stalled.is_set, 0.02, lambda seconds: stalled.set(), moved.set)
    assert moved.wait(10)
    watchdog.stop()
