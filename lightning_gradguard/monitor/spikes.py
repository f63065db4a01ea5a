"""The recent range of an optimizer's gradient norm."""

from __future__ import annotations

import statistics
from collections import deque
from dataclasses import dataclass
from typing import Any

_LEAST_HISTORY = 20  # steps, since the first norms of a run say little of the later ones
_WINDOW = 200  # steps, over which the median and the peak are taken
# A norm joins the baseline this many steps late, so that a divergence cannot drag the baseline up behind it.
_LAG = 5
# Norms may come this close to the recent peak as a share of the factor. Runs with heavy tails set their own bar.
_PEAK_SHARE = 0.2
_NEW_LEVEL = 10  # spikes in a row after which they are the range


@dataclass(frozen=True)
class Spike:
    """A gradient norm that is far above the recent range, with that range."""

    norm: float
    median: float
    peak: float
    steps: int


class Baseline:
    """One optimizer's recent gradient norms."""

    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=_WINDOW + _LAG)
        self._highest = 0.0  # of the whole run: what it has already survived is no spike
        self._streak = 0
        self._members = 0

    def observe(self, norm: float, members: int, factor: float) -> Spike | None:
        """Record a gradient norm, or return a `Spike` if it is far above the recent ones.

        ``members`` counts the parameters with a gradient. A new maximum means that some were unfrozen: start afresh.
        """
        if members > self._members or self._streak >= _NEW_LEVEL:
            self._recent.clear()
            self._members, self._streak = max(members, self._members), 0
        if norm > self._highest and len(self._recent) >= _LEAST_HISTORY:
            settled = list(self._recent)[:-_LAG]
            median, peak = statistics.median(settled), max(settled)
            if norm > factor * median and norm > factor * _PEAK_SHARE * peak:
                self._streak += 1
                return Spike(norm, median, peak, len(settled))
        self._streak = 0
        if norm > 0:
            self._recent.append(norm)
            if len(self._recent) == _LEAST_HISTORY:
                self._drop_early_outlier(factor)
            elif len(self._recent) > _LEAST_HISTORY and self._recent[-_LAG - 1] > self._highest:
                self._highest = self._recent[-_LAG - 1]
        return None

    def _drop_early_outlier(self, factor: float) -> None:
        """Replace one early burst with the median. It came before there was a range, and must not widen it."""
        norms, median = list(self._recent), statistics.median(self._recent)
        start = end = norms.index(max(norms))
        while end < len(norms) and norms[end] > factor * _PEAK_SHARE * median / 2:
            end += 1
        others = norms[:start] + norms[end:]
        is_descent = start == 0 and end > 1  # the first steps of many runs
        if others and not is_descent and norms[start] > factor * max(median, _PEAK_SHARE * max(others)):
            norms[start:end] = [median] * (end - start)
            self._recent = deque(norms, self._recent.maxlen)
        self._highest = max(self._highest, *norms[:-_LAG])

    def state_dict(self) -> dict[str, Any]:
        return {"recent": list(self._recent), "highest": self._highest, "members": self._members}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._recent.clear()
        self._recent.extend(state["recent"])
        self._highest, self._members = state["highest"], state["members"]
