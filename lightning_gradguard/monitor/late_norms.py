"""Norms that travel to the host while the device works on, and the flag that follows from them on the device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from lightning_gradguard.monitor.norms import launch_norms
from lightning_gradguard.support import optim_private, torch_private

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_KIND, _DEVICE = attrgetter("__class__", "dtype", "layout", "requires_grad"), attrgetter("device")
_USUAL = {(Tensor, dtype, torch.strided, False) for dtype in _FLOATS}


class LateNorms:
    """Stands in for `launch_norms` once. It keeps none of the tensors, so they are freed as usual.

    The largest magnitude tells a norm that merely overflowed from one of non-finite values, and stands in for it.
    """

    def __init__(self) -> None:
        self._values: Tensor | None = None
        self._count = 0

    @property
    def is_queued(self) -> bool:
        """False if the tensors were unusual, and must be read at once."""
        return self._values is not None

    def launch(
        self, tensors: Sequence[Tensor], scalars: Sequence[Tensor]
    ) -> Callable[[], tuple[list[float], list[float]]]:
        kinds, devices = set(map(_KIND, tensors)), set(map(_DEVICE, (*tensors, *scalars)))
        if len(devices) != 1 or (device := devices.pop()).type not in ("cpu", "cuda"):
            return launch_norms(tensors, scalars)
        if not (kinds <= _USUAL and all(map(Tensor.numel, tensors))):
            return launch_norms(tensors, scalars)
        self._count = count = len(tensors)
        pieces: list[Any] = [None] * (2 * count)
        for _, dtype, _, _ in kinds:
            places = [at for at, tensor in enumerate(tensors) if tensor.dtype is dtype]
            group, wider = list(map(tensors.__getitem__, places)), torch.float32 if dtype.itemsize == 2 else None
            norms, largest = torch_private.foreach_norm(group, wider), optim_private.foreach_largest(group, wider)
            for at, norm, value in zip(places, norms, largest, strict=True):
                pieces[at], pieces[count + at] = norm, value
        self._values = torch.stack([*pieces, *scalars])
        on_host = self._values.to("cpu", non_blocking=True, copy=True)  # pinned, where that matters
        arrival = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

        def read() -> tuple[list[float], list[float]]:
            if arrival is not None:
                arrival.synchronize()
            numbers = on_host.tolist()
            pairs = zip(numbers[:count], numbers[count : 2 * count], strict=True)
            return [largest if math.isinf(norm) else norm for norm, largest in pairs], numbers[2 * count :]

        return read

    def any_nonfinite(self, tensors: int, scalars: int) -> Tensor:
        """A boolean on the device, about the first so many tensors and scalars."""
        values, count = self._values, self._count
        assert values is not None
        plain = torch.cat([values[count : count + tensors], values[2 * count : 2 * count + scalars]])
        return values[:tensors].isnan().any() | ~plain.isfinite().all()
