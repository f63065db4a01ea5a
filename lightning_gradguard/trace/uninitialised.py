"""Distinguishing the NaNs that `torch.empty` found in memory from NaNs that were written there later.

A replay is often allocated the failed step's memory, with its NaNs. A Triton kernel or an extension may then fill it,
unseen by the tracer and perhaps with the same NaNs. So the old values get a bit pattern that no arithmetic produces.
"""

from __future__ import annotations

import torch
from torch import Tensor

ALLOCATIONS = ("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided")

# By bytes in an element. Each is a quiet NaN in every float of its size.
_MARKS = {2: (torch.int16, 0x7FFD), 4: (torch.int32, 0x7FFD5555), 8: (torch.int64, 0x7FFD555555555555)}


def mark(values: Tensor) -> None:
    """Overwrite each non-finite element with a NaN whose bit pattern marks it as uninitialised."""
    parts = _real(values)
    dtype, bits = _MARKS[parts.element_size()]
    parts.view(dtype).masked_fill_(~parts.isfinite(), bits)


def is_untouched(values: Tensor) -> bool:
    """Return whether every non-finite element still has the bit pattern that `mark` wrote."""
    parts = _real(values)
    dtype, bits = _MARKS[parts.element_size()]
    return bool((parts.isfinite() | (parts.view(dtype) == bits)).all())


def _real(values: Tensor) -> Tensor:
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
