"""A validation that has just ended, as a front end offers it to the checks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Protocol

from torch import Tensor

from lightning_gradguard.replay.step import Step


class Evaluation(Protocol):
    """Its steps can be replayed like training steps. They offer what they log under a name as their loss."""

    def values(self) -> dict[str, Tensor]:
        """What it has logged."""

    def consequences(self, name: str) -> list[str]:
        """What a NaN under this name does to each of the things that monitor it."""

    def is_running(self, name: str) -> bool:
        """Whether each batch logs a value under this name, as opposed to a metric or a closing hook."""

    def was_a_number(self, name: str) -> bool:
        """Whether a replay has logged a Python number under this name, and not a tensor."""

    def first_bad_batch(self, name: str) -> int | None:
        """The first after which the running value was not finite; None if it has none, or that stayed finite."""

    def batches(self, name: str, only: int | None, also: Callable[[], list[Tensor]]) -> Iterator[Step]:
        """Loaded again: all of them, or ``only`` one. The tensors from ``also`` count as losses too."""

    def closing(self, name: str) -> Step:
        """The hooks and metrics that sum it up."""
