"""A history of the last optimizer steps, made of numbers that were read anyway."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from lightning_gradguard.monitor.module_index import ModuleIndex

Event = Literal["skipped", "overflow", "spike", "fault", "rewind"]

JUMP = 3  # times the learning rate, in one update
_LENGTH = 200
_REPORTED_DEPTH = 2
_MOST_MODULES = 24


@dataclass(slots=True)
class Entry:
    """The record of one optimizer step."""

    global_step: int
    epoch: int
    optimizer: int
    loss: float | None
    norm: float
    scale: float | None
    event: Event | None
    parameters: Sequence[Tensor]
    norms: Sequence[float]
    rates: Sequence[float]

    @property
    def was_applied(self) -> bool:
        return self.event not in ("skipped", "overflow") and math.isfinite(self.norm)


class History:
    """The recent optimizer steps. Findings plot them, and the checks review them several at a time."""

    def __init__(self, module_index: ModuleIndex) -> None:
        self._module_index = module_index
        self.entries: deque[Entry] = deque(maxlen=_LENGTH)
        self.unreviewed: list[Entry] = []

    def take_unreviewed(self) -> list[Entry]:
        entries, self.unreviewed = self.unreviewed, []
        return entries

    def rate_of(self, optimizer: int) -> str | None:
        """Describe an optimizer's highest learning rate in its last update, and any recent jump of it."""
        rates = [
            (entry.global_step, max(entry.rates))
            for entry in self.entries
            if entry.optimizer == optimizer and entry.rates
        ]
        for (_, before), (step, rate) in reversed(list(itertools.pairwise(rates))):
            if rate >= JUMP * before > 0 and rates[-1][1] > 2 * before:
                return f"{rates[-1][1]:.3g}, after a jump from {before:.3g} at step {step}"
        return f"{rates[-1][1]:.3g}" if rates else None

    def as_evidence(self) -> dict[str, Any]:
        if not self.entries:
            return {}
        columns = ("global_step", "optimizer", "loss", "norm", "scale", "event")
        history = {column: [getattr(entry, column) for entry in self.entries] for column in columns}
        history["rate"] = [max(entry.rates, default=None) for entry in self.entries]
        modules = module_of_each(self._module_index, _REPORTED_DEPTH)
        if len(set(modules.values())) > _MOST_MODULES:
            modules = module_of_each(self._module_index, 1)
        rows = [square_norms_by_module(modules, entry.parameters, entry.norms) for entry in self.entries]
        names = list(dict.fromkeys(name for row in rows for name in row))[:_MOST_MODULES]
        norms = {name: [math.sqrt(row[name]) if name in row else None for row in rows] for name in names}
        return {"history": history, "module_norms": {"global_step": history["global_step"], "norms": norms}}


def module_of_each(module_index: ModuleIndex, depth: int) -> dict[int, str]:
    """Map each parameter's id to its module's name, cut to ``depth``. A top-level parameter gets its own name."""
    return {id(p): ".".join(name.split(".")[:-1][:depth]) or name for name, p in module_index.parameters.items()}


def square_norms_by_module(
    modules: dict[int, str], parameters: Sequence[Tensor], norms: Sequence[float]
) -> dict[str, float]:
    squares: dict[str, float] = {}
    for parameter, norm in zip(parameters, norms, strict=True):
        if (name := modules.get(id(parameter))) is not None:
            squares[name] = squares.get(name, 0.0) + norm * norm
    return squares
