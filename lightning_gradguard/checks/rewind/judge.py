"""Judging from the losses whether the weights are damaged. It holds no tensor, so every rank judges alike."""

from __future__ import annotations

import statistics
from collections import deque

_WINDOW = 10  # updates, whose median is the level of the loss
_GIVEN_BACK = 0.4  # of the progress, from which a loss is high
_NEAR = 0.15  # of the progress, within which the level counts as the best
_NOISE = 4  # median deviations of the loss, which are no rise
_ENOUGH = 3.0  # evidence for a rewind; one trial gives at most 1
_FADING = 0.7  # of the evidence, with each update that adds none
_TRIALS_SAVED, _TRIALS_EARNED = 8, 0.1  # the most in a row that may show nothing, and those that each update allows
_NEW_LEVEL = 200  # updates, after which a loss that has stayed high is the run's own
_RESTART, _GRACE = 2, 100  # times the rate, in one update; and the updates that a restart has to pay off


class Judge:
    """Measures the loss in progress: the first loss less that at the last good copy.

    A ratio would not do. A collapse may not triple the loss, while a new stage of a curriculum multiplies it by 25.
    """

    def __init__(self) -> None:
        self._first: list[float] = []
        self._losses: deque[float] = deque(maxlen=_WINDOW)
        self._start = self._best = self._level = self._spread = 0.0
        self._since_good = self._grace = self._high_in_a_row = 0
        self._rate = self._highest_rate = self._peak = self._evidence = 0.0
        self._trials = float(_TRIALS_SAVED)

    @property
    def _margin(self) -> float:
        progress = max(self._start - self._level, 0.1 * abs(self._level))
        return max(_GIVEN_BACK * progress, _NOISE * self._spread)

    @property
    def is_high(self) -> bool:
        """Whether the last loss has given back much of the progress."""
        return self._high_in_a_row > 0

    @property
    def is_in_doubt(self) -> bool:
        """Whether the loss has been high for a while, and it is still open whether that is damage."""
        return bool(self._losses) and statistics.median(self._losses) > self._level + self._margin

    @property
    def is_damaged(self) -> bool:
        return self._evidence >= _ENOUGH

    def add(self, loss: float, rate: float) -> None:
        """Take in the loss and the learning rate of an update."""
        self._losses.append(loss)
        if len(self._first) < 3:
            self._first.append(loss)
            # Where the loss runs away at once, only the very first is the untrained one.
            self._start = self._best = self._level = min(statistics.median(self._first), 2 * abs(self._first[0]))
        if _RESTART * self._rate <= rate <= self._highest_rate:
            self.begin_stage()
        self._rate, self._highest_rate = rate, max(self._highest_rate, rate)
        self._since_good, self._grace = self._since_good + 1, max(self._grace - 1, 0)
        self._high_in_a_row = (self._high_in_a_row + 1) * (loss > self._level + self._margin)
        self._peak = max(self._peak, statistics.median(self._losses))
        self._trials, self._evidence = min(self._trials + _TRIALS_EARNED, _TRIALS_SAVED), self._evidence * _FADING

    def begin_stage(self) -> None:
        """Allow for a rise that the program means, as after a warm restart. The old weights do win those trials."""
        self._grace = _GRACE

    def wants_trial(self) -> bool:
        """Return whether to try the old weights on the last batch. One high loss is only a hard batch."""
        return self._high_in_a_row >= 2 and self._trials >= 1

    def note_trial(self, loss: float, old_loss: float) -> None:
        """Weigh a batch's loss against that of the old weights. If they fail too, it is the data that has changed."""
        least = self._margin * (1 / _GIVEN_BACK + 1 if self._grace else 0.75)
        if old_loss <= self._level + self._margin and loss - old_loss > least:
            self._evidence = self._evidence / _FADING + min((loss - old_loss) / (2 * least), 1)
        else:
            self._trials -= 1

    def is_good(self) -> bool:
        """Return whether the state is worth a copy: the level is near its best, or has been higher for too long."""
        if len(self._losses) < _WINDOW or self._evidence > 0.5:
            return False
        level = statistics.median(self._losses)
        near = self._best + max(_NEAR * (self._start - self._best), _NOISE / 2 * self._spread)
        return (level <= near and not self.is_high) or self._since_good >= _NEW_LEVEL

    def note_copy(self) -> tuple[float, float]:
        """Record that the state has been copied. Return the level and the spread of the loss, for `trust`."""
        level = statistics.median(self._losses)
        if self._since_good >= _NEW_LEVEL:
            self._start, self._best = max(self._start, self._peak), level
        self._best, self._since_good = min(self._best, level), 0
        return level, statistics.median(abs(loss - level) for loss in self._losses)

    def trust(self, level: float, spread: float) -> None:
        """Measure from a copy that a rewind would now go back to."""
        self._level, self._spread = level, spread

    def after_rewind(self) -> None:
        self._losses.clear()
        self._since_good = self._high_in_a_row = self._grace = 0
        self._evidence, self._peak, self._trials = 0, self._level, _TRIALS_SAVED
