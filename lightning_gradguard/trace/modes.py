"""Which call put each layer into eval mode, for the layers that behave otherwise there."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_gradguard.support.patches import Patches
from lightning_gradguard.trace.stack import Stack


class Switch(NamedTuple):
    """One call of `eval()`, or of `train(False)`."""

    stack: Stack
    module: weakref.ref[nn.Module]  # on which it was called
    without_grad: bool


def depends_on_mode(module: nn.Module) -> bool:
    """Dropout that drops something, and normalization with running statistics."""
    held = vars(module)
    rates = [held.get("dropout")] + [held.get(name) for name in ("p", "drop_prob") if _is_random(module)]
    return bool(held.get("track_running_stats")) or any(isinstance(rate, float) and rate > 0 for rate in rates)


def _is_random(module: nn.Module) -> bool:
    return any(word in type(module).__name__ for word in ("Drop", "StochasticDepth"))


class ModeSwitches:
    """``switched`` holds each layer until `train()` is next called on it."""

    def __init__(self) -> None:
        self.switched: weakref.WeakKeyDictionary[nn.Module, Switch] = weakref.WeakKeyDictionary()
        self._running: Switch | None = None
        self._patches = Patches()

    def install(self, patches: Patches) -> None:
        original = nn.Module.train

        def train(module: nn.Module, mode: bool = True) -> Any:
            outermost = not mode and self._running is None
            with contextlib.suppress(Exception):  # such as for a module that cannot be hashed
                if outermost:
                    self._running = Switch(Stack.here(), weakref.ref(module), not torch.is_grad_enabled())
                if mode:
                    self.switched.pop(module, None)
                elif module.training and self._running is not None and depends_on_mode(module):
                    self.switched[module] = self._running
            try:
                return original(module, mode)
            finally:
                self._running = None if outermost else self._running

        self._patches.set_for_thread(nn.Module, "train", train)
        patches.on_undo(self.remove)

    def remove(self) -> None:
        self._patches.undo()
