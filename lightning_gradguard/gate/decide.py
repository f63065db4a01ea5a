"""The decision about an update: apply it, skip it, or stop the run."""

from __future__ import annotations

from typing import Literal, NamedTuple

from lightning_gradguard.finding import Finding
from lightning_gradguard.kinds import KINDS
from lightning_gradguard.options import Options


class Verdict(NamedTuple):
    """The action chosen for an update. ``refusal`` says why a run that asked for skips is stopped instead."""

    action: Literal["apply", "skip", "stop"]
    refusal: str | None = None
    is_clean: bool = False  # the fit ends with no exception


class Situation(NamedTuple):
    """The facts about an update that all ranks know, apart from its diagnosis."""

    harmful: bool  # by the numbers alone; no explanation can lift this, except one that the user ignores
    can_skip: bool  # the step can be cancelled, on every rank
    over_budget: str | None  # why one more skip would be too many
    is_stored: bool = True  # a weight may hold the fault already, so that no skip can take it back


def decide(finding: Finding, options: Options | None, situation: Situation) -> Verdict:
    """Choose what becomes of an update. ``options`` are those for the finding's kind, or None if it is ignored."""
    if options is None or options.action == "warn" or (finding.severity == "info" and not situation.harmful):
        return Verdict("apply")
    cures = {"yes": True, "no": False, "unless stored": not situation.is_stored, "on request": options.skip_spikes}
    curable = cures[KINDS[finding.kind].cured_by_skip]
    if options.action == "skip" and curable and situation.can_skip:
        return Verdict("skip") if situation.over_budget is None else Verdict("stop", situation.over_budget)
    if not situation.harmful and finding.severity != "error" and finding.kind not in options.stop_on:
        return Verdict("apply")
    if options.action == "stop":
        return Verdict("stop", is_clean=situation.can_skip)
    return Verdict("stop", "this update cannot be skipped safely" if options.action == "skip" and curable else None)
