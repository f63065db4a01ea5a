"""The course of one optimizer's loss: where it started, how far it fell, and since when it has been diverging."""

from __future__ import annotations

import itertools
import math
import statistics
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from lightning_gradguard.monitor.history import JUMP, Entry

BLOCK = 8  # updates
_MOST_BLOCKS = 256
_AROUND = 16  # blocks
_RECENT = 4 * BLOCK
_NEAR = 3  # times the first loss
_FAINT = 0.1  # of the loss that has been gained; low, since a sign only holds a checkpoint back for a while
_MOST_SIGNS = 8
_AFTER_A_SPIKE = 8 * BLOCK  # steps, in which a rise of the loss is dated back to it


class Level(NamedTuple):
    """The median loss, gradient norm and learning rate of a few updates, and the position of the first of them."""

    global_step: int
    epoch: int
    loss: float
    norm: float
    rate: float

    @classmethod
    def of(cls, points: Sequence[Level]) -> Level:
        losses, norms, rates = (statistics.median(column) for column in list(zip(*points, strict=True))[2:])
        return cls(points[0].global_step, points[0].epoch, losses, norms, rates)


class Trend:
    """One optimizer's loss over time, kept as medians of blocks of updates so that no single batch counts."""

    def __init__(self) -> None:
        self.first: list[Level] = []  # the very first updates, one by one
        self.recent: deque[Level] = deque(maxlen=_RECENT)  # the last ones, likewise
        self.blocks: deque[Level] = deque(maxlen=_MOST_BLOCKS)
        self.best: Level | None = None
        self.survived_rate = 0.0  # the highest on the way to the best
        self._highest_rate = 0.0
        self.updates = 0
        self.spikes: deque[Level] = deque(maxlen=_MOST_SIGNS)
        self.jump: tuple[Level, float] | None = None  # the last of the learning rate, with the rate before it

    def add(self, entry: Entry) -> bool:
        """Record an update, and return whether it has completed a block."""
        if entry.loss is None or not entry.was_applied or not math.isfinite(entry.loss):
            return False
        self.recent.append(Level(entry.global_step, entry.epoch, entry.loss, entry.norm, max(entry.rates, default=0)))
        self.updates += 1
        self._note_signs(entry)
        if self.updates <= BLOCK:
            self.first.append(self.recent[-1])
        if self.updates % BLOCK:
            return False
        self.blocks.append(block := Level.of(list(self.recent)[-BLOCK:]))
        self._highest_rate = max(self._highest_rate, block.rate)
        if len(self.blocks) > 1 and (level := self.last(2)).loss < (math.inf if self.best is None else self.best.loss):
            self.best, self.survived_rate = level, self._highest_rate
        return True

    def _note_signs(self, entry: Entry) -> None:
        now, before = self.recent[-1], self.recent[-2].rate if len(self.recent) > 1 else 0
        if entry.event == "spike":
            self.spikes.append(now)
        # A warm-up's first steps multiply a small rate, and a restart returns to one that the run has had.
        if self.updates > BLOCK and now.rate >= JUMP * max(before, self._highest_rate) > 0:
            self.jump = now, before

    @property
    def untrained(self) -> Level:
        """The level at the start: the median of the first three updates, or the first if they already diverge."""
        three = self.first[:3]
        return three[0] if abs(three[-1].loss) > 10 * abs(three[0].loss) else Level.of(three)

    @property
    def is_resumed(self) -> bool:
        """Whether the record began after the first epoch, so that its first loss is that of a trained model."""
        return self.first[0].epoch > 0

    @property
    def size(self) -> float:
        """The scale for judging a loss as large. It is at least 1, since a loss near zero may grow to 1 harmlessly."""
        return max(abs(self.untrained.loss), 1.0)

    @property
    def noise(self) -> float:
        """The median change of the loss from one block to the next, in the blocks around the best one."""
        blocks, best = list(self.blocks), self.best.global_step if self.best is not None else 0
        at = sum(block.global_step < best for block in blocks)
        around = blocks[max(at - _AROUND, 0) : at + _AROUND // 2]
        return statistics.median(abs(a.loss - b.loss) for a, b in itertools.pairwise(around))

    def first_sign(self) -> int | None:
        """Return the step since which there has been any sign of trouble, by a far lower bar than a finding needs."""
        if not self.recent:
            return None
        now, start, best = self.recent[-1].global_step, self.untrained.loss, (self.best or self.untrained).loss
        limit = best + _FAINT * max(start - best, abs(start) if self.best is None else _FAINT * abs(start))
        points = [*self.blocks, Level.of(list(self.recent)[-3:])]
        raised = list(itertools.takewhile(lambda level: not level.loss <= limit, reversed(points)))
        rise = raised[-1].global_step if raised and self.best is not None else now + 1
        if raised and self.best is None and self.recent[-1].loss > limit + abs(start):
            rise = self.first[0].global_step
        signs = [spike.global_step for spike in self.spikes if 0 <= rise - spike.global_step <= _AFTER_A_SPIKE]
        if self.jump is not None and (raised or now - self.jump[0].global_step <= _AFTER_A_SPIKE):
            signs += [self.jump[0].global_step] * (self.recent[-1].rate > 2 * self.jump[1])
        return first if (first := min([rise, *signs])) <= now else None

    def forget_from(self, global_step: int) -> None:
        """Drop the record of the updates from this step on."""
        for levels in (self.recent, self.blocks, self.spikes):
            while len(levels) > (levels is not self.spikes) and levels[-1].global_step >= global_step:
                levels.pop()
        self.jump = self.jump if self.jump is not None and self.jump[0].global_step < global_step else None

    def last(self, count: int, before: int = 0) -> Level:
        """Return the medians of the last ``count`` blocks, after leaving out the newest ``before`` blocks."""
        end = len(self.blocks) - before
        return Level.of([self.blocks[index] for index in range(max(end - count, 0), end)])

    def onset(self, *, rising: bool = True) -> Level:
        """Return where the present divergence began: at a jump of the rate or a spike, or else with the loss."""
        rise = self.rise(rising=rising)
        signs = [spike for spike in self.spikes if 0 <= rise.global_step - spike.global_step <= _AFTER_A_SPIKE]
        if self.jump is not None and self.jump[0].global_step <= rise.global_step and rise.rate > 2 * self.jump[1]:
            signs.append(self.jump[0])
        return min([rise, *signs])

    def rise(self, *, rising: bool = True) -> Level:
        """Return the point after the last one at which the loss was ordinary."""
        singles = [*self.first, *self.recent] if self.updates <= BLOCK + _RECENT else list(self.recent)
        points = sorted({*singles, *(block for block in self.blocks if block.global_step < singles[0].global_step)})
        start, best = self.untrained.loss, self.best.loss if self.best is not None else self.untrained.loss
        limit = (start + best) / 2 if best < start - abs(start) / 4 else start + abs(start)
        if self.recent[-1].loss > 10 * self.size:
            limit = max(limit, start + abs(start))
        elif rising and len(self.blocks) > BLOCK and best < (level := self.last(3).loss) < _NEAR * self.size:
            limit, points = min(limit, (level + best) / 2), list(self.blocks)  # single losses are too noisy for that
        ordinary = [at for at, p in enumerate(points) if (p.loss <= limit if rising else p.loss > -3 * self.size)]
        return points[min(max(ordinary, default=0) + 1, len(points) - 1)]
