"""The memory that the guard may hold, in total."""

from __future__ import annotations

from typing import NamedTuple

import torch

_LEAST = 2**27  # bytes
_SHARE_OF_GPU = 0.02
_DIAGNOSIS = 4  # times as much


class Budget(NamedTuple):
    """Memory limits in bytes: for the steps that a healthy run keeps, and on top of that for a replay's copies."""

    healthy: int
    diagnosis: int


def budget_for(device: torch.device) -> Budget:
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
    healthy = max(_LEAST, int(memory * _SHARE_OF_GPU))
    return Budget(healthy, _DIAGNOSIS * healthy)
