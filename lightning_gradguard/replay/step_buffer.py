"""The steps whose gradients have not all been applied yet, and the one before them."""

from __future__ import annotations

from typing import Any

from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.replay.replayable import Replayable
from lightning_gradguard.replay.snapshot import Recorder, Step

# Manual optimization need never step, and must not hold on to every batch.
_MOST_MANUAL_STEPS = 64
_MOST_WAITING_STEPS = 16  # for a second optimizer that steps less often


class StepBuffer:
    def __init__(self, host: Replayable) -> None:
        self._host = host
        self.recorder = Recorder(host)
        self.steps: list[Step] = []
        self.previous: Step | None = None
        self._stepped: set[int] = set()  # the optimizers that stepped during the latest step
        self._since: dict[int, Step] = {}  # by optimizer: the last step in which it stepped

    @property
    def latest(self) -> Step | None:
        return self.steps[-1] if self.steps else None

    def before(self, step: Step) -> Step | None:
        position = self.steps.index(step)
        return self.steps[position - 1] if position else self.previous

    def feeding(self, index: int) -> list[Step]:
        """The steps whose gradients an optimizer is about to apply."""
        since = self._since.get(index)
        return self.steps[self.steps.index(since) + 1 :] or self.steps[-1:] if since in self.steps else self.steps

    def begin(self, arguments: tuple[Any, ...]) -> Step:
        if self._stepped and not self._others_are_waiting():
            self._retire(len(self.steps))
        elif not self._host.automatic:
            self._retire(len(self.steps) + 1 - (_MOST_WAITING_STEPS if self._stepped else _MOST_MANUAL_STEPS))
        self._stepped = set()
        self.steps.append(self.recorder.begin(arguments))
        return self.steps[-1]

    def note_step(self, index: int) -> None:
        self._stepped.add(index)
        if self.steps:
            self._since[index] = self.steps[-1]

    def clear(self) -> None:
        self.steps, self.previous, self._since = [], None, {}

    def _others_are_waiting(self) -> bool:
        return not self._host.automatic and any(
            index not in self._stepped and any(parameter.grad is not None for parameter in parameters_of(optimizer))
            for index, optimizer in enumerate(self._host.optimizers)
        )

    def _retire(self, count: int) -> None:
        for _ in range(count):
            if self.previous is not None:
                self.recorder.release(self.previous)
            self.previous = self.steps.pop(0)
        self._since = {index: step for index, step in self._since.items() if step in self.steps}
