"""What an optimizer's settings say about whether an update from finite gradients can overflow."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import optim
from torch.optim import Optimizer

from lightning_gradguard.monitor.grad_stats import GradStats
from lightning_gradguard.monitor.module_index import is_from_torch, parameters_of

LEAST_LIMIT = 255.0  # no `gradient_limit` that is worth testing is lower: its square is about the largest fp16
_SAFE_UPDATE = 1e17  # a gradient norm times a rate, whose square fits in float32
_ADAMS = (optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam, optim.SparseAdam)


def is_fragile(optimizer: Optimizer) -> bool:
    """Return whether an optimizer's settings let any update from finite gradients give non-finite weights or state."""
    epsilons = [group.get("eps") for group in optimizer.param_groups]
    if any(isinstance(epsilon, int | float) and not epsilon >= 1e-37 for epsilon in epsilons):
        return True
    return isinstance(optimizer, torch.optim.LBFGS) or any(p.dtype is torch.float16 for p in parameters_of(optimizer))


def could_overflow(optimizer: Optimizer, stats: GradStats, fragile: bool) -> bool:
    """Return whether an update from these finite gradients might still leave the weights or its state non-finite."""
    if fragile or not stats.parameters:
        return bool(stats.parameters)
    if 0 in stats.norms and not is_from_torch(optimizer):
        return True  # optimizers that normalise their update divide by this
    for group in optimizer.param_groups:
        rate, decay = group.get("lr"), group.get("weight_decay")
        if isinstance(decay, (int, float)) and isinstance(rate, float) and not 0 <= rate * decay <= 2:
            return True
    return stats.norm * max(1.0, sum(map(abs, stats.learning_rates))) > _SAFE_UPDATE


def gradient_limit(optimizer: Optimizer, group: dict[str, Any], dtype: torch.dtype) -> float:
    """Return the size from which one gradient value is sure to overflow the optimizer's state, or the weight.

    It is infinite for optimizers from outside torch, which may clip or normalize a gradient before they use it.
    """
    if not (is_from_torch(optimizer) and dtype.is_floating_point):
        return math.inf
    largest = torch.finfo(dtype).max
    if isinstance(optimizer, optim.SGD):
        rate = group["lr"]
        return 2 * largest / rate if isinstance(rate, int | float) and rate > 0 else math.inf
    # The others add a share of the gradient's square to a running sum.
    if isinstance(optimizer, _ADAMS):
        kept = group["betas"][1]
    elif isinstance(optimizer, optim.RMSprop | optim.Adadelta):
        kept = group.get("alpha", group.get("rho"))
    else:
        kept = 0 if isinstance(optimizer, optim.Adagrad) else 1
    return math.sqrt(largest) / math.sqrt(1 - kept) if isinstance(kept, int | float) and kept < 1 else math.inf
