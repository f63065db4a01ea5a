"""Continuing after a step has raised, by substituting a NaN loss that every rank then sees and skips."""

from __future__ import annotations

import math

from torch import Tensor, nn

from lightning_gradguard.frontends.lightning.adapter import LightningAdapter
from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.support import distributed_private


def can_resume(adapter: LightningAdapter, world_size: int) -> bool:
    """Return whether training can go on after a failed step: other ranks must wait for nothing but its gradients."""
    if world_size == 1:
        return not adapter.sharded
    if adapter.ddp is None or adapter.ddp.static_graph or adapter.syncs_logs or not adapter.automatic:
        return False
    return not any(getattr(module, "sparse", False) is True for _, module in adapter.module_index.modules)


def stand_in_loss(adapter: LightningAdapter, *, arms_ddp: bool) -> Tensor:
    """Return a NaN loss that reaches every parameter, as DDP and a scaler need.

    Pass ``arms_ddp`` if DDP's forward pass did not finish.
    """
    held = (parameter for optimizer in adapter.optimizers for parameter in parameters_of(optimizer))
    trainable = {p: None for p in (*adapter.module_index.parameters.values(), *held) if p.requires_grad}
    sums = [
        parameter.sum().real.float().to(adapter.device)
        for parameter in trainable
        if not nn.parameter.is_lazy(parameter)
    ]
    loss: Tensor = sum(sums[1:], sums[0]) * math.nan
    return distributed_private.finish_forward(adapter.ddp, loss) if arms_ddp and adapter.ddp is not None else loss
