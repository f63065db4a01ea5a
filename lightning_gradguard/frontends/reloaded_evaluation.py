"""An evaluation outside Lightning, whose batches are loaded again and replayed one at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lightning_gradguard.checks.context import Context
from lightning_gradguard.monitor.draws import Draw
from lightning_gradguard.replay.reload import load_batch
from lightning_gradguard.replay.replayable import Actions
from lightning_gradguard.replay.step import ArrayCopier, KeptArguments, Step
from lightning_gradguard.support.tensors import is_nonfinite

MOST_BATCHES = 20_000  # that are noted

# Scores one batch, which is from this draw if any, and reports the value with this name as the loss.
Scorer = Callable[[str, Any, Draw | None, Actions], None]


class Scored(NamedTuple):
    """The record of one batch that was evaluated."""

    number: int  # in its pass over the loader
    draw: Draw
    loss: Tensor | None = None


class ReloadedEvaluation:
    """The `Evaluation` of some batches, or of ``data`` that came from no loader. ``watchers`` say who reads a value."""

    def __init__(
        self,
        context: Context,
        values: dict[str, Tensor],
        batches: Sequence[Scored],
        score: Scorer,
        *,
        data: object = None,
        watchers: Mapping[str, str] = {},
    ) -> None:
        self._context, self._values, self._batches, self._score = context, values, batches, score
        self._data, self._watchers = data, watchers

    def values(self) -> dict[str, Tensor]:
        return self._values

    def consequences(self, name: str) -> list[str]:
        return [self._watchers[name]] if name in self._watchers else []

    def is_running(self, name: str) -> bool:
        return any(batch.loss is not None for batch in self._batches)

    def was_a_number(self, name: str) -> bool:
        return False

    def first_bad_batch(self, name: str) -> int | None:
        return next((each.number for each in self._batches if each.loss is not None and is_nonfinite(each.loss)), None)

    def batches(self, name: str, only: int | None, also: Callable[[], list[Tensor]]) -> Iterator[Step]:
        if not self._batches:
            yield self._step(name, self._data, 0, None)
        for number, draw, _ in self._batches:
            if only in (None, number):
                if (batch := load_batch(draw, number, self._context.replayer.sandbox)) is None:
                    return
                yield self._step(name, batch, number, draw)

    def closing(self, name: str) -> None:
        return None

    def _step(self, name: str, batch: object, number: int, draw: Draw | None) -> Step:
        step = Step(self._context.host.moment()._replace(batch_idx=number))
        self._context.step_buffer.recorder.keep_all_state(step)
        step.arguments, step.draws = KeptArguments((batch,), ArrayCopier(0, 0)), [] if draw is None else [draw]
        step.run = lambda arguments, actions, **_: self._score(name, arguments[0], draw, actions)
        return step
