"""Norms that are copied to the CPU asynchronously, and a flag for bad values that is computed on the device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import compress, repeat
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor

from lightning_gradguard.monitor.norms import launch_norms
from lightning_gradguard.support import optim_private, torch_private

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_KIND, _DEVICE = attrgetter("__class__", "dtype", "layout", "requires_grad"), attrgetter("device")
_DTYPE = attrgetter("dtype")
_USUAL = {(Tensor, dtype, torch.strided, False) for dtype in _FLOATS}


class LateNorms:
    """A single-use, asynchronous `launch_norms`. It keeps none of the tensors, so they are freed as usual.

    It also takes each tensor's largest magnitude, which identifies a norm that merely overflowed, and replaces it.
    """

    def __init__(self) -> None:
        self.values: Tensor | None = None  # on the device; None if the tensors were unusual, and must be read at once
        self._count = 0
        self.largest: list[float] = []
        self.dtypes: set[torch.dtype] = set()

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
            self.dtypes.add(dtype)
            places = list(compress(range(count), map(is_, map(_DTYPE, tensors), repeat(dtype))))
            group, wider = list(map(tensors.__getitem__, places)), torch.float32 if dtype.itemsize == 2 else None
            norms, largest = torch_private.foreach_norm(group, wider), optim_private.foreach_largest(group, wider)
            for at, norm, value in zip(places, norms, largest, strict=True):
                pieces[at], pieces[count + at] = norm, value
        self.values = torch.stack([*pieces, *scalars])
        on_host = self.values.to("cpu", non_blocking=True, copy=True)  # pinned, where that matters
        arrival = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

        def read() -> tuple[list[float], list[float]]:
            if arrival is not None:
                arrival.synchronize()
            numbers = on_host.tolist()
            self.largest = numbers[count : 2 * count]
            norms = numbers[:count]
            if math.inf in norms:
                norms = [
                    largest if math.isinf(norm) else norm for norm, largest in zip(norms, self.largest, strict=True)
                ]
            return norms, numbers[2 * count :]

        return read

    def any_bad(self, gradients: int, limit: float | None, others: int, scalars: int) -> Tensor:
        """Return a boolean on the device: whether a gradient is over the limit, or anything is not finite.

        ``gradients`` counts the first tensors, ``others`` those after them, and ``scalars`` the first scalars. With no
        ``limit``, the gradients are left out.
        """
        values, count, tensors = self.values, self._count, gradients + others
        assert values is not None
        first = gradients if limit is None else 0
        plain = torch.cat([values[count + first : count + tensors], values[2 * count : 2 * count + scalars]])
        bad = values[first:tensors].isnan().any() | ~plain.isfinite().all()
        if limit is None or limit >= torch.finfo(values.dtype).max:
            return bad
        return bad | (plain[:gradients].double() > limit).any()
