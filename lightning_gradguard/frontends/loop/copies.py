"""Recognising a copy of a loader's batch, such as one that was moved to a GPU, by a sample of its values."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_gradguard.monitor.draws import LateIndices
from lightning_gradguard.support import devices

_SAMPLED = 256  # elements of a tensor, or up to twice as many


class Origin(NamedTuple):
    """The loader and dataset indices of one batch. ``run`` numbers the passes over all loaders."""

    loader: weakref.ref[Any]
    indices: Any
    run: int


class Sample(NamedTuple):
    """Evenly spaced elements of a tensor, on the host."""

    shape: torch.Size
    values: Tensor


class Drawn(NamedTuple):
    """A batch that a loader has returned lately. It has samples only while steps are being given copies."""

    origin: Origin
    devices: dict[torch.Size, torch.device]  # of its tensors, by their shapes
    samples: Sequence[Sample]


def samples_of(tensors: Iterable[Tensor]) -> list[Sample]:
    """Sample the ordinary tensors among these. The values of a GPU's arrive later, so nothing waits for it."""
    samples = []
    for tensor in tensors:
        if type(tensor) is Tensor and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta):
            values, gap = tensor.detach(), tensor.numel() // _SAMPLED | 1  # odd, so that the column varies
            if values.is_contiguous():
                spaced = values.view(-1)[::gap]
            else:
                spaced = values.take(torch.arange(0, values.numel(), gap, device=values.device))
            samples.append(Sample(tensor.shape, spaced.to("cpu", non_blocking=tensor.is_cuda, copy=True)))
    return samples


class CopiedIndices(LateIndices):
    """The indices of the one recent batch whose values all of these tensors have, if there is just one."""

    def __init__(self, tensors: Sequence[Tensor], loader: weakref.ref[Any], candidates: Sequence[Drawn]) -> None:
        self._samples, self._loader, self._candidates = samples_of(tensors), loader, candidates
        self._devices = {tensor.device for tensor in tensors if tensor.is_cuda}
        self._indices: Any = None

    def find(self) -> Any:
        if candidates := self._candidates:
            self._candidates = ()
            for device in self._devices:
                if not devices.failure_of(device):  # otherwise what was queued before the failure has arrived
                    torch.cuda.current_stream(device).synchronize()
            origins = [origin for origin, _, sources in candidates if self._is_copy_of(sources)]
            found = {repr(origin.indices): origin.indices for origin in origins if origin.loader is self._loader}
            self._indices = found.popitem()[1] if len(found) == 1 else None
        return self._indices

    def _is_copy_of(self, sources: Sequence[Sample]) -> bool:
        is_telling = any(bool((values != values[:1]).any()) for _, values in self._samples)
        return is_telling and all(any(_are_alike(copy, source) for source in sources) for copy in self._samples)


def _are_alike(copy: Sample, source: Sample) -> bool:
    if copy.shape != source.shape:
        return False
    ours, theirs = copy.values, source.values.to(copy.values.dtype)
    return bool(((ours == theirs) | ((ours != ours) & (theirs != theirs))).all())
