"""`scale_collapse`: the loss scale keeps falling, because no scale cures the overflow."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.nonfinite.values import ValueRule
from lightning_gradguard.checks.roles import Check
from lightning_gradguard.finding import Finding
from lightning_gradguard.gate.numbers import Numbers
from lightning_gradguard.gate.roles import Alarm, Rule
from lightning_gradguard.gate.update import Update
from lightning_gradguard.monitor.overflows import LOWEST_USEFUL_SCALE, Overflows
from lightning_gradguard.support import words

KIND = "scale_collapse"
_STALLED = 8  # skips in a row


class CollapseRule(Rule, Check):
    """Counts each optimizer's overflows, and replays the step at a very low scale when they stop looking routine."""

    name = "the check of the loss scale"

    def __init__(self, context: Context, values: ValueRule) -> None:
        self._wanted, self._values = context.policy.wants(KIND), values
        self._overflows: defaultdict[int, Overflows] = defaultdict(Overflows)

    def before_update(self, update: Update) -> None:
        self.tests_sound_updates |= update.stats is not None and update.stats.scale is not None

    def test(self, update: Update, total: Numbers, sums: Sequence[float]) -> Alarm | None:
        self.tests_sound_updates = update.scaler is not None or bool(self._overflows)
        scale = None if update.stats is None else update.stats.scale
        if scale is None or update.skipper is None or not total.params_with_grad:
            return None
        self.tests_sound_updates = True
        sinking = self._overflows[update.index].note_step(scale, overflowed=bool(total.overflow))
        if not self._wanted or not (sinking or (scale < LOWEST_USEFUL_SCALE and total.in_values)):
            return None
        explain = partial(self._explain, update, total, scale, LOWEST_USEFUL_SCALE if sinking else 1.0)
        return Alarm(total.finding(), explain, total.harmful, mark="overflow")

    def _explain(self, update: Update, total: Numbers, scale: float, tried: float) -> Finding | None:
        # With no cause to show, a lower scale may yet cure it.
        cause = self._values.cause_of(update, scale=tried, certain=scale < LOWEST_USEFUL_SCALE or total.in_values)
        if cause is None or self._values.is_about_weights(cause):
            return cause
        return _finding_for(cause, scale, tried, self._overflows[update.index])

    def metrics(self) -> dict[str, float]:
        return {"skipped_steps": sum(overflows.skipped for overflows in self._overflows.values())}

    def state_dict(self) -> dict[str, Any]:
        return {"overflows": {str(index): overflows.state_dict() for index, overflows in self._overflows.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._overflows.update({int(index): Overflows(**fields) for index, fields in state["overflows"].items()})


def _finding_for(cause: Finding, scale: float, tried: float, overflows: Overflows) -> Finding:
    """Build the `scale_collapse` finding from ``cause``, which explains the non-finite values of a replay."""
    stalled = overflows.in_a_row >= _STALLED or scale < LOWEST_USEFUL_SCALE
    skipped = f"{words.counted(overflows.in_a_row, 'step')} in a row"
    skipped += f", {overflows.skipped} in all" * (overflows.skipped > overflows.in_a_row)
    replayed_at = f"1/{1 / tried:g}" if tried < 1 else f"{tried:g}"
    tested = () if cause.certainty == "unlocated" else (f"it fails at a scale of {replayed_at} too",)
    return dataclasses.replace(
        cause,
        kind=KIND,
        severity="error" if stalled else "warning",
        summary=f"the loss scale has fallen to {scale:g} and keeps falling: {cause.summary}",
        evidence={"scale": scale, "skipped": skipped, **cause.evidence},
        notes=(*cause.notes, *tested),
    )
