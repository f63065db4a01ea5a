"""The norms of the weights at earlier steps, which tell weights that ran away from an objective that changed."""

from __future__ import annotations

import bisect
import math
import statistics
from collections import deque
from collections.abc import Collection, Mapping
from operator import attrgetter
from typing import NamedTuple

_MOST_SAMPLES = 32
_STEP = attrgetter("global_step")


class _Sample(NamedTuple):
    """The norm of each weight, by name, before one step."""

    global_step: int
    norms: Mapping[str, float]


class Growth:
    """Keeps samples of the weights' norms. Growth is that of the median tensor, so that no embedding hides it."""

    def __init__(self) -> None:
        self._samples: deque[_Sample] = deque(maxlen=_MOST_SAMPLES)

    def note(self, global_step: int, norms: Mapping[str, float]) -> None:
        if not self._samples or global_step > self._samples[-1].global_step:
            self._samples.append(_Sample(global_step, norms))

    def since(self, onset: int, names: Collection[str], within: float = math.inf) -> float:
        """Return the most that these weights have grown from a step on, in at most ``within`` further steps.

        The nearest sample is older than that step, so the growth that was usual until then is taken out.
        """
        samples = list(self._samples)
        at = max(bisect.bisect_right(samples, onset, key=_STEP) - 1, 0)
        later = [sample for sample in samples[at + 1 :] if sample.global_step <= onset + within]
        if not later:
            return 1.0
        base, usual = samples[at], 1.0
        if at:
            share = (onset - base.global_step) / (base.global_step - samples[at - 1].global_step)
            usual = max(_ratio(base, samples[at - 1], names), 1.0) ** min(share, 2)
        return max(_ratio(sample, base, names) for sample in later) / usual


def _ratio(now: _Sample, before: _Sample, names: Collection[str]) -> float:
    ratios = [now.norms[name] / norm for name in names if name in now.norms and (norm := before.norms.get(name))]
    return statistics.median(ratios) if ratios else 1.0
