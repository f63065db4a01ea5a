"""Letting restricted unpicklers build a guard, which forecasting libraries save among a model's arguments.

`torch.load(weights_only=True)` and darts each refuse any class that is not on a list of their own. These classes only
hold values: none runs code when it is unpickled.
"""

from __future__ import annotations

import sys
from typing import Any

import torch

from lightning_gradguard.frontends.lightning.packages import on_import

_FIRST_HOME = "lightning_gradguard.callbacks.guards"  # under which the first release pickled its guards
_DARTS = "darts.utils.serialization"


def allow_loading(guards: list[type], parts: list[type]) -> None:
    allowed: list[Any] = [*guards, *parts, *((cls, f"{_FIRST_HOME}.{cls.__name__}") for cls in guards)]
    torch.serialization.add_safe_globals(allowed)
    waiting = [allowed]

    def tell_darts() -> None:
        if waiting and (add := getattr(sys.modules.get(_DARTS), "add_safe_globals", None)) is not None:
            add(waiting.pop())

    on_import("darts", tell_darts)
