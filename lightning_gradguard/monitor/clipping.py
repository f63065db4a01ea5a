"""Recording by how much a program clips its gradients, so that their norms from before that can be told."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from lightning_gradguard.support import torch_private

_EPSILON = 1e-6  # torch's, in the factor by which it clips


class Clip(NamedTuple):
    """One call of `clip_grad_norm_`. Its norm is read with the update's other numbers, so it costs no further pass."""

    parameters: Iterable[Tensor]
    limit: float
    norm: Tensor

    @property
    def scalar(self) -> Tensor:
        return (self.norm if type(self.norm) is Tensor else torch_private.local_shard(self.norm)).float()


def unclipped(
    parameters: Sequence[Tensor], norms: list[float], clips: Sequence[Clip], totals: Sequence[float]
) -> list[float]:
    """Return the norms that gradients had before some clips, whose total norms were ``totals``."""
    for clip, total in zip(clips, totals, strict=True):
        if math.isfinite(total) and 0 < clip.limit < total + _EPSILON:
            clipped, factor = set(map(id, clip.parameters)), (total + _EPSILON) / clip.limit
            norms = [norm * factor if id(p) in clipped else norm for p, norm in zip(parameters, norms, strict=True)]
    return norms
