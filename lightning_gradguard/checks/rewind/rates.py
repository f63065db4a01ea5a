"""A cap on the learning rates that leaves every scheduler alone."""

from __future__ import annotations

import math
from typing import Any

from torch.optim import Optimizer


class RateCap:
    """Lowers the rates only while an optimizer steps. A scheduler would undo a lasting change, or build on it."""

    def __init__(self) -> None:
        self.caps: dict[int, float] = {}  # on each optimizer's highest rate, by its index
        self._scheduled: list[tuple[dict[str, Any], Any]] = []

    def effective(self, index: int, rate: float) -> float:
        return min(rate, self.caps.get(index, math.inf))

    def apply(self, index: int, optimizer: Optimizer, rate: float) -> None:
        """Scale all of an optimizer's rates so that the highest, ``rate``, is at its cap, until `release`."""
        self.release()
        if rate > (capped := self.effective(index, rate)):
            self._scheduled = [(group, group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None]
            for group, scheduled in self._scheduled:
                group["lr"] = scheduled * (capped / rate)

    def release(self) -> None:
        for group, scheduled in self._scheduled:
            group["lr"] = scheduled
        self._scheduled = []
