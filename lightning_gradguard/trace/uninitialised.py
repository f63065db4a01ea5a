"""Telling what `torch.empty` left in memory from what was written there since.

A replay is often handed the failed step's memory, with its NaNs. A Triton kernel or an extension then fills it out of
the tracer's sight, perhaps with the same NaNs. So the leftovers are given a bit pattern that no arithmetic makes.
"""

from __future__ import annotations

import torch
from torch import Tensor

ALLOCATIONS = ("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided")

# By bytes in an element. Each is a quiet NaN in every float of its size.
_MARKS = {2: (torch.int16, 0x7FFD), 4: (torch.int32, 0x7FFD5555), 8: (torch.int64, 0x7FFD555555555555)}


def mark(values: Tensor) -> None:
    parts = _real(values)
    dtype, bits = _MARKS[parts.element_size()]
    parts.view(dtype).masked_fill_(~parts.isfinite(), bits)


def is_untouched(values: Tensor) -> bool:
    """Whether every one of these non-finite values still bears the mark."""
    parts = _real(values)
    dtype, bits = _MARKS[parts.element_size()]
    return bool((parts.isfinite() | (parts.view(dtype) == bits)).all())


def _real(values: Tensor) -> Tensor:
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
