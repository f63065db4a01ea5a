"""`scale_collapse`: the loss scale keeps falling, because no scale cures the overflow."""

from __future__ import annotations

import dataclasses

from lightning_gradguard.finding import Finding
from lightning_gradguard.monitor.overflows import LOWEST_USEFUL_SCALE, Overflows
from lightning_gradguard.support import words

_STALLED = 8  # skips in a row


def finding_for(cause: Finding, scale: float, overflows: Overflows) -> Finding:
    """``cause`` explains the non-finite values of a replay at the lowest useful scale."""
    stalled = overflows.in_a_row >= _STALLED or scale < LOWEST_USEFUL_SCALE
    skipped = f"{words.counted(overflows.in_a_row, 'step')} in a row, {overflows.skipped} in all"
    tested = () if cause.certainty == "unlocated" else (f"it fails at a scale of 1/{1 / LOWEST_USEFUL_SCALE:g} too",)
    return dataclasses.replace(
        cause,
        kind="scale_collapse",
        severity="error" if stalled else "warning",
        summary=f"the loss scale has fallen to {scale:g} and keeps falling: {cause.summary}",
        evidence={"scale": scale, "skipped": skipped, **cause.evidence},
        notes=(*cause.notes, *tested),
    )
