"""Gradients that are spread over a device mesh."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor


def shard_count(gradient: Tensor) -> int | None:
    """Return the number of distinct shards of a DTensor once it is `reduced`, or None for any other tensor."""
    spread: Any = gradient
    if not hasattr(spread, "placements"):
        return None
    sizes = zip(spread.device_mesh.shape, spread.placements, strict=True)
    return math.prod(size for size, placement in sizes if not (placement.is_replicate() or placement.is_partial()))


def reduced(gradient: Tensor) -> Tensor:
    """Return a gradient with its pending reductions done, since the norms of addends do not give the norm of a sum."""
    spread: Any = gradient
    if not any(placement.is_partial() for placement in getattr(spread, "placements", ())):
        return gradient
    from torch.distributed.tensor import Replicate

    whole: Tensor = spread.redistribute(placements=[Replicate() if p.is_partial() else p for p in spread.placements])
    return whole
