"""The thread that frees a rank on NCCL, against a real store. test_ddp.py has the whole story, on a GPU."""

import threading
import time

import torch.distributed as dist

from lightning_gradguard.distributed.watchdog import AbortWatchdog


def test_it_acts_once_the_key_appears():
    store, acted = dist.HashStore(), threading.Event()
    watchdog = AbortWatchdog(store, "abandoned", acted.set, 0.01)
    assert not acted.wait(0.1)
    store.set("abandoned", "-")
    assert acted.wait(10)
    watchdog.stop()


def test_it_does_nothing_once_stopped():
    store, acted = dist.HashStore(), threading.Event()
    AbortWatchdog(store, "abandoned", acted.set, 0.2).stop()
    store.set("abandoned", "-")
    assert not acted.wait(0.5)


def test_it_leaves_the_store_alone_while_steps_complete():
    store, acted = dist.HashStore(), threading.Event()
    store.set("abandoned", "-")
    watchdog, end = AbortWatchdog(store, "abandoned", acted.set, 0.5), time.monotonic() + 1.2
    while time.monotonic() < end:
        watchdog.progressed = True
        time.sleep(0.005)
    assert not acted.is_set() and acted.wait(10)
