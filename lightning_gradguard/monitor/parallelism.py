"""How a model is spread over the ranks, read from torch's own objects, whichever framework has built them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_gradguard.monitor.module_index import ModuleIndex, parameters_of
from lightning_gradguard.monitor.partitioned import partitioned_among
from lightning_gradguard.monitor.shards import shard_count
from lightning_gradguard.support import distributed_private
from lightning_gradguard.support.ownership import is_a


class Parallelism:
    """A model's use of DDP, FSDP, DTensors and engines. ``wrappers`` are the known modules around it."""

    def __init__(
        self, module_index: ModuleIndex, wrappers: Sequence[nn.Module | None], optimizers: Sequence[Optimizer]
    ) -> None:
        self._index, self._wrappers = module_index, wrappers
        modules = [*wrappers, *(module for _, module in module_index.modules)]
        self.ddp = next((each for each in wrappers if isinstance(each, DistributedDataParallel)), None)
        self.fsdp1: Any = next((each for each in modules if is_a(each, "FullyShardedDataParallel")), None)
        self.engines = list(partitioned_among(optimizers))
        # The model's own forward pass then takes collectives.
        self.replays_together = self.fsdp1 is not None or any(map(_is_dtensor, module_index.parameters.values()))
        self.is_sharded = self.replays_together or bool(self.engines)
        self.unreplayable = None if self.fsdp1 is None else "a step under FSDP1 cannot be replayed"
        if any(isinstance(each, nn.DataParallel) and len(each.device_ids) > 1 for each in modules):
            self.unreplayable = "a step under `nn.DataParallel` runs on other threads, and cannot be replayed"

    def copies_of(self, gradient: Tensor) -> int:
        """Return how many of a sharded model's ranks hold the same values of this gradient."""
        if (parts := shard_count(gradient)) is None and self.fsdp1 is not None:
            parts = 1 if self.fsdp1.sharding_strategy.name == "NO_SHARD" else self.fsdp1.process_group.size()
        return dist.get_world_size() // (parts or 1)

    def is_shared(self, optimizer: Optimizer, optimizers: Sequence[Optimizer], *, by_default: bool) -> bool:
        """Return whether every rank of the job takes each of an optimizer's steps, on one model.

        ``by_default`` is the answer for an optimizer that holds no parameter which the ranks synchronize.
        """
        if self.engines:
            return any(engine is optimizer or engine.drives(optimizer) for engine in self.engines)
        if self.is_sharded:
            return by_default or self.fsdp1 is not None or any(map(_is_dtensor, parameters_of(optimizer)))
        ddps = [each for each in self._wrappers if isinstance(each, DistributedDataParallel)]
        held = set(map(id, (*parameters_of(optimizer), *self._index.behind_master_copies(optimizer, optimizers))))
        reducing = [ddp for ddp in ddps if not held.isdisjoint(_reduced_by(ddp))]
        if not reducing:
            return by_default or not ddps
        whole = (ddp for ddp in reducing if ddp.process_group.size() == dist.get_world_size())
        return not all(map(distributed_private.is_joining, whole))


def _is_dtensor(parameter: Tensor) -> bool:
    return is_a(parameter, "DTensor")


def _reduced_by(ddp: DistributedDataParallel) -> list[int]:
    return [id(parameter) for name, parameter in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore]
