"""`stalled_update`, where a schedule that was made for updates is stepped once an epoch, or never."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Sequence

from torch.optim.lr_scheduler import LRScheduler, OneCycleLR

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.progress.stalled import KIND
from lightning_gradguard.checks.roles import Check
from lightning_gradguard.checks.wording import with_ignore_note
from lightning_gradguard.finding import Finding
from lightning_gradguard.finding.advice import Advice
from lightning_gradguard.monitor.history import Entry

_LEAST_UPDATES = 20
_LEAST_PER_STEP = 4  # updates for each of the scheduler's steps
_DEEPEST = 4


class ScheduleCheck(Check):
    """Compares the length that a scheduler was given with the number of updates, and with the steps that it takes."""

    name = "the check of the schedules"

    def __init__(self, context: Context) -> None:
        self._context, self._host = context, context.host
        self._updates: Counter[int] = Counter()
        self._schedulers: list[tuple[LRScheduler, int]] = []  # each with its count when it was found
        self._has_searched = False

    def review(self, entries: Sequence[Entry]) -> None:
        if not self._has_searched:
            self._has_searched = True
            found = map(self._context.schedulers_of, self._host.optimizers)
            self._schedulers = [(each, each.last_epoch) for schedulers in found for each in schedulers]
        self._updates.update(entry.optimizer for entry in entries if self._schedulers)

    def checkup(self, batches: int) -> Iterator[Finding]:
        return self._judge(self._host.planned_updates())

    def end_fit(self) -> Iterator[Finding]:
        return self._judge(self._updates.total())

    def _judge(self, planned: int | None) -> Iterator[Finding]:
        epochs = self._host.moment().epoch + 1
        for scheduler, first in self._schedulers:
            index = next((at for at, each in enumerate(self._host.optimizers) if each is scheduler.optimizer), -1)
            updates, steps = self._updates[index], scheduler.last_epoch - first
            # One that has never stepped may wait for its turn.
            if not planned or updates < _LEAST_UPDATES or not 0 < steps <= epochs or updates < _LEAST_PER_STEP * steps:
                continue
            lengths = [n for n in _numbers_in(scheduler, _DEEPEST) if abs(n - planned) <= max(0.02 * planned, 1)]
            if isinstance(scheduler, OneCycleLR) and scheduler.total_steps >= planned / 2:
                lengths = [scheduler.total_steps]
            if lengths:
                self._schedulers = []
                yield with_ignore_note(_finding_for(scheduler, index, lengths[0], updates))
                return


def _numbers_in(value: object, depth: int) -> Iterator[int]:
    """Yield the whole numbers that a scheduler was built with, also those that its functions hold."""
    parts: list[object] = []
    if type(value) is int:
        yield value
    elif isinstance(value, LRScheduler):
        parts = [part for name, part in vars(value).items() if name not in ("last_epoch", "_step_count")]
    elif isinstance(value, functools.partial):
        parts = [*value.args, *value.keywords.values()]
    elif isinstance(value, list | tuple):
        parts = list(value)
    for cell in getattr(value, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # it is empty
            parts.append(cell.cell_contents)
    for part in parts if depth else ():
        yield from _numbers_in(part, depth - 1)


def _finding_for(scheduler: LRScheduler, index: int, length: int, updates: int) -> Finding:
    progress = f"it is at {scheduler.last_epoch} after {updates} updates"
    summary = f"a schedule of {length} steps is stepped once an epoch: {progress}"
    help = Advice(
        "call the scheduler's `step()` after each update",
        'return it from `configure_optimizers` as `{"scheduler": scheduler, "interval": "step"}`',
    )
    rate = f"{max(map(float, scheduler.get_last_lr())):.3g}, from `{type(scheduler).__name__}`"
    return Finding(KIND, "warning", summary, help, "observed", optimizer=index, evidence={"rate": rate})
