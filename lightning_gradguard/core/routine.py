"""Ordinary updates, which are recorded and passed without asking any check."""

from __future__ import annotations

import math

from lightning_gradguard.core.check import Check
from lightning_gradguard.core.dispatch import Checks
from lightning_gradguard.core.skips import Skips
from lightning_gradguard.core.update import PendingUpdate
from lightning_gradguard.monitor.history import Entry, History


class Routine:
    """The checks say in advance up to which gradient norm they have no doubt, and hear of such updates in bulk."""

    def __init__(self, checks: Checks, history: History, skips: Skips, world_size: int) -> None:
        self._checks, self._history, self._skips, self._world_size = checks, history, skips, world_size
        self._members = -1  # parameters with a gradient in the last update that was judged
        self._unheard: list[Entry] = []
        self.limit = 0.0  # for the running batch

    def passes(self, update: PendingUpdate) -> bool:
        stats = update.stats
        if stats is None or not 0 < stats.norm <= self.limit or len(stats.parameters) != self._members:
            return False
        loss, rates = sum(stats.losses), stats.learning_rates
        if stats.missing or not (stats.losses and update.steps and math.isfinite(loss + sum(stats.other_norms))):
            return False
        if not (rates and min(rates) >= 0 and sum(rates) <= 1):
            return False
        step = update.steps[-1]
        epoch, _, number = step.moment
        entry = Entry(number, epoch, update.index, loss, stats.norm, None, None, stats.parameters, stats.norms, rates)
        self._history.entries.append(entry)
        self._history.unreviewed.append(entry)
        self._unheard.append(entry)
        step.updates.append(update.index)
        return True

    def before_judging(self, update: PendingUpdate) -> None:
        if self._unheard:
            self.catch_up()
        self._members = -1 if update.stats is None else len(update.stats.parameters)

    def catch_up(self) -> None:
        entries, self._unheard = self._unheard, []
        if entries:
            self._skips.note_clean_steps(len(entries))
            self._checks.notify(Check.after_ordinary, entries, self._members * self._world_size)
