"""The one line that says that a CUDA graph's updates go unchecked."""

from __future__ import annotations

import weakref

from torch.optim import Optimizer

from lightning_gradguard.report.publisher import say

_announced: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def announce_capture(optimizer: Optimizer) -> None:
    """Say, once for each optimizer, that its step is being captured."""
    if optimizer not in _announced:
        _announced.add(optimizer)
        say("gradguard: an update is being captured in a CUDA graph, and the graph's replays are not checked\n")
