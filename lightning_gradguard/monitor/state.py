"""Scanning weights, buffers and optimizer state, and knowing when a scan is worth its cost."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard.monitor.grad_stats import GradStats
from lightning_gradguard.monitor.module_index import ModuleIndex, is_from_torch, parameters_of
from lightning_gradguard.monitor.norms import join_vectors, read_norms
from lightning_gradguard.support.tensors import Summary, floats_of

Role = Literal["parameter", "buffer", "optimizer state"]

_SAFE_UPDATE = 1e17  # a gradient norm times a rate, whose square fits in float32


@dataclass(frozen=True)
class Poison:
    """A weight, buffer or optimizer state that is not finite."""

    role: Role
    name: str
    tensor: Tensor
    values: Summary
    optimizer: int | None = None
    key: str | None = None  # within the optimizer's state, such as `exp_avg_sq`

    @property
    def label(self) -> str:
        return self.name if self.key is None else f"{self.name} ({self.key})"


class StateScanner:
    """Remembers what is non-finite already, so that only new poison is returned."""

    def __init__(self, module_index: ModuleIndex) -> None:
        self._module_index = module_index
        self._known: dict[str, bool] = {}  # by label: whether it holds NaN, and not only infinities

    @property
    def known(self) -> set[str]:
        return set(self._known)

    def scan(self, optimizers: Sequence[Optimizer]) -> list[Poison]:
        entries = list(self._entries(optimizers))
        norms, _ = read_norms([entry[2] for entry in entries])
        poisons = [self._poison(*entry, norm=norm) for entry, norm in zip(entries, norms, strict=True)]
        return [poison for poison in poisons if poison is not None]

    def to_read(self, buffers: Sequence[tuple[str, Tensor]]) -> list[Tensor]:
        """While everything is finite, buffers need not be told apart."""
        tensors = [buffer for _, buffer in buffers]
        return tensors if self._known or not tensors else join_vectors(tensors)

    def among_buffers(self, buffers: Sequence[tuple[str, Tensor]], norms: Sequence[float]) -> list[Poison]:
        """``norms`` are those of `to_read`."""
        if not self._known and math.isfinite(sum(norms)):
            return []
        if len(norms) != len(buffers):
            norms, _ = read_norms([buffer for _, buffer in buffers])
        poisons = [self._poison("buffer", *buffer, norm=norm) for buffer, norm in zip(buffers, norms, strict=True)]
        return [poison for poison in poisons if poison is not None]

    def accept(self, poisons: Sequence[Poison]) -> None:
        self._known.update((poison.label, bool(poison.values.nan)) for poison in poisons)

    def _poison(
        self,
        role: Role,
        name: str,
        tensor: Tensor,
        optimizer: int | None = None,
        key: str | None = None,
        *,
        norm: float,
    ) -> Poison | None:
        label = name if key is None else f"{name} ({key})"
        if math.isfinite(norm):
            self._known.pop(label, None)
            return None
        values = floats_of(tensor)
        if values is None or self._known.get(label, -1) >= math.isnan(norm):
            return None
        return Poison(role, name, tensor, Summary.of(values), optimizer, key)

    def _entries(self, optimizers: Sequence[Optimizer]) -> Iterator[tuple[Role, str, Tensor, int | None, str | None]]:
        for name, parameter in self._module_index.parameters.items():
            yield "parameter", name, parameter, None, None
        for name, buffer in self._module_index.buffers().items():
            yield "buffer", name, buffer, None, None
        for index, optimizer in enumerate(optimizers):
            for position, parameter in enumerate(parameters_of(optimizer)):
                state = getattr(optimizer, "state", {}).get(parameter)
                name = self._module_index.name_of(parameter) or f"parameter {position}"
                for key, value in state.items() if isinstance(state, dict) else ():
                    if isinstance(value, Tensor):
                        yield "optimizer state", name, value, index, str(key)


def is_fragile(optimizer: Optimizer) -> bool:
    """Whether its settings let any update from finite gradients leave the weights or its state non-finite."""
    epsilons = [group.get("eps") for group in optimizer.param_groups]
    if any(isinstance(epsilon, int | float) and not epsilon >= 1e-37 for epsilon in epsilons):
        return True
    return isinstance(optimizer, torch.optim.LBFGS) or any(p.dtype is torch.float16 for p in parameters_of(optimizer))


def safe_norm(optimizer: Optimizer) -> float:
    """A gradient norm up to which `could_overflow` is false for one that is not fragile, at any rates up to 1."""
    for group in optimizer.param_groups:
        if isinstance(decay := group.get("weight_decay"), int | float) and not 0 <= decay <= 2:
            return 0.0
    return _SAFE_UPDATE if is_from_torch(optimizer) else 0.0


def could_overflow(optimizer: Optimizer, stats: GradStats, fragile: bool) -> bool:
    """Whether an update from these finite gradients might still leave the weights or its state non-finite."""
    if fragile or not stats.parameters:
        return bool(stats.parameters)
    if 0 in stats.norms and not is_from_torch(optimizer):
        return True  # optimizers that normalise their update divide by this
    for group in optimizer.param_groups:
        rate, decay = group.get("lr"), group.get("weight_decay")
        if isinstance(decay, (int, float)) and isinstance(rate, float) and not 0 <= rate * decay <= 2:
            return True
    return stats.norm * max(1.0, sum(map(abs, stats.learning_rates))) > _SAFE_UPDATE
