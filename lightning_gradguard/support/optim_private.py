"""The private names of torch that are needed to check a step without waiting for the device.

They follow the rules of `torch_private`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard.support.private import find, require

_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_GLOBAL_HOOKS = (
    "torch.optim.optimizer:_global_optimizer_pre_hooks",
    "torch.optim.optimizer:_global_optimizer_post_hooks",
)


def foreach_largest(tensors: Sequence[Tensor], dtype: torch.dtype | None) -> Sequence[Tensor]:
    """Return the largest magnitude in each tensor."""
    if (fused := find("torch:_foreach_norm")) is None:
        return [torch.linalg.vector_norm(tensor, math.inf, dtype=dtype) for tensor in tensors]
    return cast("Sequence[Tensor]", fused(tensors, math.inf, dtype=dtype))


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Return whether the optimizer has step hooks other than the guard's. Return True if that cannot be told."""
    registries = [*map(vars(optimizer).get, _HOOKS), *map(find, _GLOBAL_HOOKS)]
    if None in registries:
        return True
    for hooks in registries:
        for hook in hooks.values():  # type: ignore[union-attr]
            if not (getattr(hook, "__module__", None) or "").startswith("lightning_gradguard."):
                return True
    return False


@functools.cache
def can_copy_unless() -> bool:
    return find("torch:_fused_sgd_") is not None


def copy_unless(flag: Tensor, targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy dense tensors of one dtype if a float32 flag on their device is 0. The sources may be overwritten.

    This uses fused SGD's first step, which copies gradients to momentum buffers, and does nothing if `found_inf` is
    set.
    """
    settings = {"weight_decay": 0.0, "momentum": 1.0, "lr": 0.0, "dampening": 0.0, "nesterov": False, "maximize": False}
    require("torch:_fused_sgd_")(
        sources, sources, targets, **settings, is_first_step=True, grad_scale=None, found_inf=flag
    )


def copy_integers_if(flag: Tensor, targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy integer tensors if a flag of their dtype and on their device is 1, and leave them if it is 0."""
    changes = require("torch:_foreach_sub")(targets, sources)
    require("torch:_foreach_mul_")(changes, flag)
    require("torch:_foreach_sub_")(targets, changes)
