"""Recording by how much a program clips its gradients, so that their norms from before that can be told."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from lightning_gradguard.support import torch_private
from lightning_gradguard.support.patches import Patches

_EPSILON = 1e-6  # torch's, in the factor by which it clips
_MOST_CLIPS = 1024  # before one update


class Clip(NamedTuple):
    """One call of `clip_grad_norm_`. Its norm is read with the update's other numbers, so it costs no further pass."""

    parameters: Iterable[Tensor]
    limit: float
    norm: Tensor

    @property
    def scalar(self) -> Tensor:
        return (self.norm if type(self.norm) is Tensor else torch_private.local_shard(self.norm)).float()


def listen(patches: Patches, clips_of_thread: Callable[[], list[Clip] | None]) -> None:
    """Wrap torch's clipping by norm, so that each call is added to the calling thread's list, if it has one."""
    for owner, name in torch_private.clippers():
        patches.set(owner, name, _recording(getattr(owner, name), clips_of_thread))


def _recording(original: Callable[..., None], clips_of_thread: Callable[[], list[Clip] | None]) -> Callable[..., None]:
    @functools.wraps(original)
    @torch_private.transparent
    def clip(parameters: Any, max_norm: float, total_norm: Tensor, *args: Any, **kwargs: Any) -> None:
        if is_dynamo_compiling() or (clips := clips_of_thread()) is None:
            return original(parameters, max_norm, total_norm, *args, **kwargs)
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        original(parameters, max_norm, total_norm, *args, **kwargs)
        if isinstance(total_norm, Tensor) and not total_norm.ndim and len(clips) < _MOST_CLIPS:
            clips.append(Clip(parameters, float(max_norm), total_norm))
        return None

    return clip


def unclipped(
    parameters: Sequence[Tensor], norms: list[float], clips: Sequence[Clip], totals: Sequence[float]
) -> list[float]:
    """Return the norms that gradients had before some clips, whose total norms were ``totals``."""
    for clip, total in zip(clips, totals, strict=True):
        if math.isfinite(total) and 0 < clip.limit < total + _EPSILON:
            clipped, factor = set(map(id, clip.parameters)), (total + _EPSILON) / clip.limit
            norms = [norm * factor if id(p) in clipped else norm for p, norm in zip(parameters, norms, strict=True)]
    return norms
