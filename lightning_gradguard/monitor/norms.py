"""Norms of many tensors, and a few scalars, for a fixed number of ops and one read from the device."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter

import torch
from torch import Tensor

from lightning_gradguard.support import torch_private
from lightning_gradguard.support.tensors import floats_of

_HALVES = (torch.float16, torch.bfloat16)
_FLOATS = (torch.float32, torch.float64, *_HALVES)
_ORDINARY = (Tensor, torch.nn.Parameter)
_KIND, _DEVICE = attrgetter("__class__", "dtype", "layout", "device"), attrgetter("device")
_SHORT = 2**14  # elements


def read_norms(tensors: Sequence[Tensor], scalars: Sequence[Tensor] = ()) -> tuple[list[float], list[float]]:
    """Return the L2 norm of each tensor's local values, and the value of each 0-d scalar.

    A norm is non-finite only if its tensor holds a non-finite value: one that merely overflowed is computed again.
    """
    return launch_norms(tensors, scalars)()


def launch_norms(tensors: Sequence[Tensor], scalars: Sequence[Tensor]) -> Callable[[], tuple[list[float], list[float]]]:
    """Queue the work of `read_norms` on the device. Only the function that is returned waits for it."""
    if len(kinds := set(map(_KIND, tensors))) == 1:
        cls, dtype, layout, device = kinds.pop()
        usual = cls is Tensor and layout is torch.strided and dtype in _FLOATS
        if usual and {device, *map(_DEVICE, scalars)} == {device}:
            pieces = torch_private.foreach_norm(tensors, torch.float32 if dtype in _HALVES else None)
            return partial(_checked, tensors, torch.stack([*pieces, *scalars]))
    with torch.no_grad():
        stacks = _launch_mixed(tensors, scalars)

    def read() -> tuple[list[float], list[float]]:
        numbers = {index: n for indices, stack in stacks for index, n in zip(indices, stack.tolist(), strict=True)}
        return _checked(tensors, [numbers.get(index, 0.0) for index in range(len(tensors) + len(scalars))])

    return read


def join_vectors(tensors: list[Tensor]) -> list[Tensor]:
    """Concatenate the short vectors among these tensors, since a norm costs more per tensor than per value."""
    vectors: list[Tensor] = []
    others: list[Tensor] = []
    for tensor in tensors:
        is_short = type(tensor) is Tensor and tensor.ndim == 1 and tensor.numel() <= _SHORT
        (vectors if is_short else others).append(tensor)
    try:
        return [torch.cat(vectors), *others] if len(vectors) > 1 else tensors
    except RuntimeError:  # they are sparse, or on several devices
        return tensors


def _checked(tensors: Sequence[Tensor], values: Tensor | list[float]) -> tuple[list[float], list[float]]:
    numbers = values if isinstance(values, list) else values.tolist()
    norms = numbers[: len(tensors)]
    if not math.isfinite(sum(norms)):
        with torch.no_grad():
            _redo_overflows(tensors, norms)
    return norms, numbers[len(tensors) :]


def _launch_mixed(tensors: Sequence[Tensor], scalars: Sequence[Tensor]) -> list[tuple[list[int], Tensor]]:
    """Queue one fused norm per dtype and device. Return each device's results, with their positions."""
    groups: defaultdict[tuple[torch.dtype, torch.device], dict[int, Tensor]] = defaultdict(dict)
    for index, tensor in enumerate(tensors):
        ordinary = type(tensor) in _ORDINARY and tensor.layout is torch.strided and tensor.dtype in _FLOATS
        if (values := tensor if ordinary else floats_of(tensor)) is not None:
            groups[values.dtype, values.device][index] = values
    results: defaultdict[torch.device, dict[int, Tensor]] = defaultdict(dict)
    for (dtype, device), members in groups.items():
        norms = torch_private.foreach_norm(list(members.values()), torch.float32 if dtype in _HALVES else None)
        results[device].update(zip(members, norms, strict=True))
    for index, scalar in enumerate(scalars, len(tensors)):
        results[scalar.device][index] = scalar
    return [(list(pieces), torch.stack(list(pieces.values()))) for pieces in results.values()]


def _redo_overflows(tensors: Sequence[Tensor], norms: list[float]) -> None:
    """Recompute infinite norms in place, dividing by the largest value first, since squares overflow before values."""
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
    """Return a loss as a detached, real, 0-d tensor that is finite only if the loss is."""
    scalar = (loss if type(loss) is Tensor else torch_private.local_shard(loss)).detach()
    if scalar.is_complex():
        scalar = scalar.abs()
    if scalar.dtype in _HALVES:
        scalar = scalar.float()  # as the norms are: CUDA stacks tensors of mixed dtypes with a launch for each
    return scalar.mean() if scalar.ndim else scalar
