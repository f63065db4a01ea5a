"""Norms of many tensors, and a few scalars, for a fixed number of ops and one read from the device."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_gradguard.support import torch_private
from lightning_gradguard.support.tensors import floats_of

_HALVES = (torch.float16, torch.bfloat16)
_FLOATS = (torch.float32, torch.float64, *_HALVES)
_ORDINARY = (Tensor, torch.nn.Parameter)


def read_norms(tensors: Sequence[Tensor], scalars: Sequence[Tensor] = ()) -> tuple[list[float], list[float]]:
    """The L2 norm of each tensor's local values, and the value of each 0-d scalar.

    A norm is non-finite only if its tensor holds a non-finite value: one that merely overflowed is computed again.
    """
    groups: dict[tuple[torch.dtype, torch.device], tuple[list[int], list[Tensor]]] = {}
    dtype = device = None
    for index, tensor in enumerate(tensors):
        if type(tensor) not in _ORDINARY or tensor.layout is not torch.strided or tensor.dtype not in _FLOATS:
            if (values := floats_of(tensor)) is None:
                continue
            tensor = values
        if tensor.dtype is not dtype or tensor.device != device:
            dtype, device = tensor.dtype, tensor.device
            places, members = groups.setdefault((dtype, device), ([], []))
        places.append(index)
        members.append(tensor)

    with torch.no_grad():
        results: dict[torch.device, tuple[list[int], list[Tensor]]] = {}
        for (dtype, device), (places, members) in groups.items():
            order, pieces = results.setdefault(device, ([], []))
            order += places
            pieces += torch_private.foreach_norm(members, torch.float32 if dtype in _HALVES else None)
        for index, scalar in enumerate(scalars, len(tensors)):
            order, pieces = results.setdefault(scalar.device, ([], []))
            order.append(index)
            pieces.append(scalar)
        numbers = [0.0] * (len(tensors) + len(scalars))
        for order, pieces in results.values():
            for index, number in zip(order, torch.stack(pieces).tolist(), strict=True):
                numbers[index] = number
        norms = numbers[: len(tensors)]
        if not math.isfinite(sum(norms)):
            _redo_overflows(tensors, norms)
    return norms, numbers[len(tensors) :]


def _redo_overflows(tensors: Sequence[Tensor], norms: list[float]) -> None:
    """Squares overflow long before values do. Dividing by the largest value first cannot."""
    suspects = [index for index, norm in enumerate(norms) if math.isinf(norm)]
    pairs = []
    for index in suspects:
        values = floats_of(tensors[index])
        assert values is not None
        largest = values.abs().amax()
        relative = torch.linalg.vector_norm(values / largest, dtype=torch.float32 if values.dtype in _HALVES else None)
        pairs.append(torch.stack([largest, relative]).to(tensors[suspects[0]].device))
    for index, (largest, relative) in zip(suspects, torch.stack(pairs).tolist() if pairs else (), strict=True):
        if math.isfinite(largest):
            norms[index] = min(largest * relative, torch.finfo(torch.float64).max)


def as_scalar(loss: Tensor) -> Tensor:
    """A loss as a detached, real, 0-d tensor that is finite only if the loss is."""
    scalar = torch_private.local_shard(loss).detach()
    if scalar.is_complex():
        scalar = scalar.abs()
    return scalar.mean() if scalar.ndim else scalar
