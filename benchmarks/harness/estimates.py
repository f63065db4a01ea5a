"""A median with its uncertainty."""

from __future__ import annotations

import numpy as np

_RESAMPLES = 2000


def median_interval(samples: np.ndarray) -> dict[str, float]:
    """The median and its 95% percentile-bootstrap interval. With a handful of samples, that is just their range."""
    resamples = np.random.default_rng(0).choice(samples, (_RESAMPLES, len(samples)))
    low, high = np.percentile(np.median(resamples, axis=1), [2.5, 97.5])
    return {"median": float(np.median(samples)), "low": float(low), "high": float(high)}


def spelled(estimate: dict[str, float]) -> str:
    median, low, high = (f"{estimate[key]:.3f}" for key in ("median", "low", "high"))
    # One sample has no spread, which is not the same as being certain.
    return median if estimate["low"] == estimate["high"] else f"{median} ({low} to {high})"
