"""What checks are told of evaluations: each batch, the passes that are followed, and a validation that has ended."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from lightning_gradguard.monitor.draws import Draw
from lightning_gradguard.replay.step import Step
from lightning_gradguard.trace.tracer import Tracer


class HeldOut(NamedTuple):
    """A batch that the program evaluates on."""

    batch: object
    draws: Sequence[Draw]
    number: int  # in this pass over its loader
    loader: object  # the same for all of one loader's batches


class Pass(NamedTuple):
    """A stretch of the program, outside any step, to whose ``tracer`` a check may add observers."""

    tracer: Tracer
    batch: object
    is_declared: bool  # it is known to be an evaluation; a hook is one only if it scores something
    is_whole: bool  # all of it is traced, and not only the calls of the model


class Evaluation(Protocol):
    """A finished validation run. Its steps replay like training steps, with a logged value in place of the loss."""

    def values(self) -> dict[str, Tensor]:
        """Return the values that the validation has logged, by name."""

    def consequences(self, name: str) -> list[str]:
        """Return a sentence for each callback or scheduler that monitors ``name``, on what a NaN does to it."""

    def is_running(self, name: str) -> bool:
        """Return whether each batch logs ``name``, as opposed to a metric object or an epoch-end hook."""

    def was_a_number(self, name: str) -> bool:
        """Return whether a replay has logged a Python number under ``name``, and not a tensor."""

    def first_bad_batch(self, name: str) -> int | None:
        """Return the first batch after which the running value of ``name`` was not finite, if there is one."""

    def batches(self, name: str, only: int | None, also: Callable[[], list[Tensor]]) -> Iterator[Step]:
        """Reload and yield all batches as steps, or ``only`` one. The tensors from ``also`` count as losses too."""

    def closing(self, name: str) -> Step | None:
        """Return a step that replays the epoch-end hooks and the metric that compute ``name``, if there are any."""
