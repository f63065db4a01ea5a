"""A patch that keeps `ctc_loss` working with lengths on the CPU while ops are traced.

Torch normally converts length tensors to lists, so a program may leave them on the CPU. Under a dispatch mode torch
passes them to the kernel unchanged, and a GPU kernel rejects them.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_gradguard.support.patches import Patches
from lightning_gradguard.support.tensors import is_plain

_LENGTHS = slice(2, 4)


def accept_cpu_lengths(patches: Patches) -> None:
    patches.set_for_thread(torch, "ctc_loss", partial(_with_listed_lengths, torch.ctc_loss))


def _with_listed_lengths(ctc_loss: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    lengths = args[_LENGTHS]
    if len(lengths) == 2 and all(map(_holds_integers, lengths)) and any(length.is_cpu for length in lengths):
        listed = [length.reshape(-1).tolist() for length in lengths]
        args = (*args[: _LENGTHS.start], *listed, *args[_LENGTHS.stop :])
    return ctc_loss(*args, **kwargs)


def _holds_integers(value: object) -> bool:
    return isinstance(value, Tensor) and is_plain(value) and value.dtype in (torch.int32, torch.int64)
