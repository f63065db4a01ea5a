"""Checksums of tensors, which show whether a weight has changed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from lightning_gradguard.monitor.norms import read_norms
from lightning_gradguard.support.tensors import floats_of

_K = TypeVar("_K")

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Digest(NamedTuple):
    """A tensor's norm and a checksum of its bits. The norm alone would lose a small update to rounding."""

    norm: float
    bits: float  # the sum of the values' bit patterns, in a few digits


def digests_of(tensors: Mapping[_K, Tensor]) -> dict[_K, Digest]:
    """Return the digest of each tensor that holds real floats, with one read from the device."""
    floats = {key: floats_of(tensor) for key, tensor in tensors.items()}
    values = {key: v.detach() for key, v in floats.items() if v is not None and not v.is_complex()}
    views = [v.view(_INTEGERS[v.element_size()]) for v in values.values()]
    # In their own type, since a wider sum would copy them; it wraps around.
    sums = [(view.sum(dtype=view.dtype).long() % 2**24).float() for view in views]
    norms, bits = read_norms(list(values.values()), sums) if values else ([], [])
    return dict(zip(values, map(Digest, norms, bits), strict=True))
