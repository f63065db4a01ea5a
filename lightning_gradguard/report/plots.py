"""The geometry of the report's plots. The template does the drawing, so that every name is HTML-escaped."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

WIDTH, HEIGHT = 880, 170
LEFT, RIGHT, TOP, BOTTOM = 64, 866, 16, 146
EVENTS = ("fault", "spike", "skipped", "overflow", "rewind")
SHADES = 8

_WIDE_RANGE = 50  # the ratio of extremes above which an axis is logarithmic
_FAR = 1e300  # beyond this, differences overflow
_MOST_STEPS, _MOST_SERIES = 1000, 256  # several times what the guard stores


@dataclass(frozen=True)
class Mark:
    """One step's point on a plot, with its event, if any."""

    x: float
    y: float | None  # None for a value that is not finite, or not known
    event: str | None
    title: str


@dataclass(frozen=True)
class Plot:
    """One series over the last steps, laid out for SVG."""

    title: str
    line: str  # an SVG path, broken where values are not finite
    marks: list[Mark]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


@dataclass(frozen=True)
class HeatMap:
    """Each module's gradient norm over the last steps."""

    rows: list[tuple[str, str, list[tuple[str, str]]]]  # name, last finite value, and each cell's class and title
    steps: tuple[str, str]
    extent: tuple[str, str]


def number(value: Any) -> float | None:
    """Convert a stored value to a float, or to None if it is no number. JSON holds non-finite ones as strings."""
    try:
        return None if value is None else float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def _is_drawable(value: float | None) -> bool:
    return value is not None and abs(value) < _FAR


def _require_drawable(steps: int, series: int) -> None:
    if steps > _MOST_STEPS or series > _MOST_SERIES:
        raise ValueError(f"it has more than {_MOST_STEPS} steps or {_MOST_SERIES} series")


def _label(value: float | None) -> str:
    return "none" if value is None else f"{value:.3g}" if not 1000 <= abs(value) < 1e6 else f"{value:.0f}"


def history_plots(history: Any) -> list[Plot]:
    if not isinstance(history, dict) or not history.get("global_step"):
        return []
    count = len(history["global_step"])
    _require_drawable(count, len(history))
    rows = [{name: column[i] for name, column in history.items() if len(column) == count} for i in range(count)]
    optimizers = list(dict.fromkeys(row.get("optimizer") for row in rows))
    plots = []
    for key, title in (("loss", "Loss"), ("norm", "Gradient norm"), ("rate", "Learning rate"), ("scale", "Loss scale")):
        for optimizer in optimizers:
            own = [row for row in rows if row.get("optimizer") == optimizer]
            if any(row.get(key) is not None for row in own):
                plots.append(_plot(title + f", optimizer {optimizer}" * (len(optimizers) > 1), own, key))
    return plots


def _plot(title: str, rows: Sequence[dict[str, Any]], key: str) -> Plot:
    values = [number(row.get(key)) for row in rows]
    finite = [value for value in values if value is not None and _is_drawable(value)]
    low, high = min(finite, default=0.0), max(finite, default=0.0)
    logarithmic = low > 0 and high > _WIDE_RANGE * low
    if logarithmic:
        low, high = math.log10(low), math.log10(high)

    def y_of(value: float) -> float:
        share = ((math.log10(value) if logarithmic else value) - low) / (high - low) if high > low else 0.5
        return round(BOTTOM - share * (BOTTOM - TOP), 1)

    def x_of(index: int) -> float:
        return round(LEFT + (RIGHT - LEFT) * (index / (len(rows) - 1) if len(rows) > 1 else 0.5), 1)

    marks: list[Mark] = []
    line = []
    for index, (row, value) in enumerate(zip(rows, values, strict=True)):
        y = y_of(value) if value is not None and _is_drawable(value) else None
        event = row.get("event") if row.get("event") in EVENTS else None
        if y is not None:  # a move is followed by a line of no length, which shows as a dot if it stands alone
            line.append(f"L{x_of(index)} {y}" if marks and marks[-1].y is not None else f"M{x_of(index)} {y}h0")
        text = f"step {row['global_step']}: {_label(value)}" + (f", {event}" if event else "")
        marks.append(Mark(x_of(index), y, event, text))
    levels = [low + (high - low) * share for share in (0, 0.5, 1)] if high > low else finite[:1]
    levels = [10**level for level in levels] if logarithmic else levels
    stride = math.ceil(len(rows) / 8)
    return Plot(
        title + (" (log scale)" if logarithmic else ""),
        "".join(line),
        marks,
        [(x_of(index), str(rows[index]["global_step"])) for index in range(len(rows) - 1, -1, -stride)],
        [(y_of(level), _label(level)) for level in levels],
    )


def heat_map(module_norms: Any) -> HeatMap | None:
    """Build a heat map with one row for each module, shaded by the logarithm of its gradient norm."""
    if not isinstance(module_norms, dict) or not (module_norms.get("norms") and module_norms.get("global_step")):
        return None
    steps = module_norms["global_step"]
    _require_drawable(len(steps), len(module_norms["norms"]))
    norms = {name: [number(value) for value in values] for name, values in module_norms["norms"].items() if values}
    positive = [value for values in norms.values() for value in values if value and 0 < value < math.inf]
    least, most = min(positive, default=0.0), max(positive, default=0.0)

    def shade(value: float | None) -> str:
        if value is None or not math.isfinite(value):
            return "none" if value is None else "bad"
        if value <= least or math.log(most) <= math.log(least):
            return "s0"
        return f"s{round((SHADES - 1) * (math.log(value) - math.log(least)) / (math.log(most) - math.log(least)))}"

    rows = [
        (
            name,
            _label(next((value for value in reversed(values) if _is_drawable(value)), None)),
            [(shade(value), f"step {step}: {_label(value)}") for step, value in zip(steps, values, strict=False)],
        )
        for name, values in norms.items()
    ]
    return HeatMap(rows, (str(steps[0]), str(steps[-1])), (_label(least), _label(most)))
