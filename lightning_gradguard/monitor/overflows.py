"""Telling a scaler's routine overflows from a scale that will not stop falling."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

# Below this scale, fp16 loses more gradients to underflow than scaling saves.
LOWEST_USEFUL_SCALE = 2.0**-8
_HALVINGS = 8  # from a scale that worked
_CALIBRATION = 20  # skips before any scale has worked
_RETEST = 4


@dataclass
class Overflows:
    """The record of the steps that a scaler has skipped for one optimizer."""

    skipped: int = 0
    in_a_row: int = 0
    working_scale: float = 0.0  # the highest at which a step was taken lately
    since_test: int = _RETEST

    def note_step(self, scale: float, *, overflowed: bool) -> bool:
        """Record a step. Return whether the overflows have stopped looking routine, and are worth a replay."""
        if not overflowed:
            self.in_a_row = 0
            # It forgets slowly, so a scale that sinks by single skips is noticed and an honest drift is not.
            self.working_scale = max(scale, self.working_scale * 0.99)
            return False
        self.skipped, self.in_a_row, self.since_test = self.skipped + 1, self.in_a_row + 1, self.since_test + 1
        sinking = scale <= self.working_scale / 2**_HALVINGS or self.in_a_row >= _CALIBRATION
        if scale < LOWEST_USEFUL_SCALE or ((sinking or scale <= 1) and self.since_test >= _RETEST):
            self.since_test = 0
            return True
        return False

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)
