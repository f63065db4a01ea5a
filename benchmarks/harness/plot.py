"""The overhead benchmark's picture: one panel per workload, one row per contender."""

from __future__ import annotations

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.harness.contenders import BASELINE, GUARD
from benchmarks.results import Record


def draw(workloads: dict[str, Record], title: str, path: Path) -> None:
    figure = Figure(figsize=(8, 0.8 + 1.9 * len(workloads)), layout="constrained")
    panels = figure.subplots(len(workloads), squeeze=False)[:, 0]
    for panel, (name, workload) in zip(panels, workloads.items(), strict=True):
        _draw_panel(panel, name, workload["contenders"])
    figure.suptitle(title)
    panels[-1].set_xlabel("step time ÷ unguarded step time: median and 95% interval")
    figure.savefig(path, dpi=130)


def _draw_panel(panel: Axes, workload: str, contenders: dict[str, Record]) -> None:
    ratios = {name: result["turns"]["ratio"] for name, result in contenders.items() if name != BASELINE}
    for row, (name, ratio) in enumerate(ratios.items()):
        panel.barh(row, ratio["median"] - 1, left=1, color="tab:blue" if name == GUARD else "silver")
        panel.hlines(row, ratio["low"], ratio["high"], color="black", linewidth=1)
        label_at = max(ratio["high"], 1), row
        panel.annotate(f"{ratio['median']:.3f}", label_at, xytext=(4, 0), textcoords="offset points", va="center")
    panel.axvline(1, color="black", linewidth=0.6)
    panel.set_yticks(range(len(ratios)), list(ratios))
    panel.invert_yaxis()
    panel.margins(x=0.12)
    panel.spines[["top", "right"]].set_visible(False)
    panel.set_title(f"{workload}, {contenders[BASELINE]['turns']['median_ms']:.1f} ms a step", loc="left")
