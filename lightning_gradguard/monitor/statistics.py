"""Gradient statistics for the Trainer's loggers."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence

from torch import Tensor

from lightning_gradguard.monitor.grad_stats import GradStats
from lightning_gradguard.monitor.history import module_of_each, square_norms_by_module
from lightning_gradguard.monitor.module_index import ModuleIndex


class Statistics:
    """Gathers gradient norms between two logged steps. They already cover the whole job, so need no collective."""

    def __init__(self, module_index: ModuleIndex, depth: int) -> None:
        self._module_index, self._depth = module_index, depth
        self._norms: defaultdict[int, list[float]] = defaultdict(list)
        self._by_module: dict[str, float] = {}
        self._scale: float | None = None

    def modules(self, optimized: Iterable[Tensor]) -> list[str]:
        """Return the names of the modules that can train. Ranks may differ in others, such as a network for scoring."""
        held, modules = set(map(id, optimized)), module_of_each(self._module_index, self._depth)
        parameters = self._module_index.parameters.values()
        return list(dict.fromkeys(modules[id(p)] for p in parameters if p.requires_grad or id(p) in held))

    def module_squares(self, stats: GradStats | None) -> dict[str, float]:
        """Return this rank's part of each module's squared gradient norm."""
        modules = module_of_each(self._module_index, self._depth) if self._depth else {}
        squares = {} if stats is None else square_norms_by_module(modules, stats.parameters, stats.norms)
        return {name: squares.get(name, 0.0) for name in modules.values()}

    def note_step(self, index: int, norm: float, scale: float | None, by_module: Sequence[tuple[str, float]]) -> None:
        self._scale = scale
        if math.isfinite(norm):
            self._norms[index].append(norm)
            self._by_module.update((name, math.sqrt(square)) for name, square in by_module if square)

    def take(self, optimizers: int) -> dict[str, float]:
        """Return the statistics gathered since the last call, and clear them."""
        values = {f"grad_norm/{name}": norm for name, norm in self._by_module.items()}
        for index, norms in self._norms.items():
            key = "grad_norm" if optimizers == 1 else f"grad_norm_optimizer{index}"
            values |= {key: norms[-1], f"{key}_max": max(norms), f"{key}_mean": statistics.fmean(norms)}
        self._norms.clear()
        self._by_module.clear()
        return values if self._scale is None else values | {"loss_scale": self._scale}
