"""The rules of ``benchmarks/cases/README.md``. A run passes if it has no problems."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.scoring.case import Case
from benchmarks.scoring.launch import Outcome
from benchmarks.scoring.rank import PROGRAM_FILE

_ALARMS_PER_RANK = 2
_SYMPTOMS_WITHOUT_ERROR = ("nonfinite", "silent", "hang")
_TRACEBACK = re.compile(r"Traceback (?:of forward call|\(most recent)")
_PROGRAM_FRAME = re.compile(rf'{re.escape(PROGRAM_FILE)}", line (\d+)')


def broken_problems(case: Case, outcome: Outcome) -> Iterator[str]:
    """What keeps the guard's run of a broken program from passing."""
    kinds = case.accepted("kind")
    found = [finding["kind"] for finding in outcome.findings]
    if not outcome.complete:
        yield "a rank hung or died"
    candidates = [list(_mistakes(case, alarm)) for alarm in outcome.alarms if alarm["kind"] in kinds]
    yield from min(candidates, key=len, default=[f"no {' or '.join(kinds)} alarm among {found}"])
    if len(outcome.alarms) > _ALARMS_PER_RANK * case.ranks:
        yield f"{len(outcome.alarms)} alarms for one cause"
    if "internal_error" in found:
        yield "the guard itself failed"
    if case.origin_lines and _blamed(outcome) and not guard_names_line(case, outcome):
        yield f"a wrong line is among those blamed: {[span['line'] for span in _blamed(outcome)]}"
    if outcome.errors and not _error_is_explained(case, outcome):
        yield f"an unrelated error, or one with no note: {outcome.errors[0]}"
    if kinds[0] != "nonfinite_state" and not outcome.finite:
        yield "weights or buffers were left non-finite"


def healthy_problems(outcome: Outcome, unguarded: Outcome) -> Iterator[str]:
    if not outcome.complete:
        yield "a rank hung or died"
    yield from (f"stopped by {error}" for error in outcome.errors)
    yield from (f"a false {alarm['kind']} alarm" for alarm in outcome.alarms)
    if [ending.fingerprint for ending in outcome.endings] != [ending.fingerprint for ending in unguarded.endings]:
        yield "the final weights or random state differ from an unguarded run's"
    if [ending.calls for ending in outcome.endings] != [ending.calls for ending in unguarded.endings]:
        yield "a step was run again while training went on"
    if not outcome.finite:
        yield "the final weights are not finite"


def guard_names_line(case: Case, outcome: Outcome) -> bool:
    spans = _blamed(outcome)
    return bool(spans) and all(_lies_on(span, case.origin_lines) for span in spans)


def anomaly_mode_names_line(case: Case, outcome: Outcome) -> bool:
    tracebacks = map(_PROGRAM_FRAME.findall, _TRACEBACK.split(outcome.output))
    return bool(outcome.errors) and any(int(lines[-1]) in case.origin_lines for lines in tracebacks if lines)


def _blamed(outcome: Outcome) -> list[dict[str, Any]]:
    return [alarm["origin"] for alarm in outcome.alarms if alarm["origin"] and alarm["origin"].get("line")]


def _lies_on(span: dict[str, Any], lines: frozenset[int]) -> bool:
    return Path(span.get("file") or "").name == PROGRAM_FILE and span.get("line") in lines


def _error_is_explained(case: Case, outcome: Outcome) -> bool:
    symptom = case.expect["unguarded"]
    allowed = "^GradGuardError" + ("" if symptom in _SYMPTOMS_WITHOUT_ERROR else f"|{symptom}")
    return any(ending.explained and re.search(allowed, ending.error or "") for ending in outcome.endings)


def _mistakes(case: Case, alarm: dict[str, Any]) -> Iterator[str]:
    """What an alarm of the right kind gets wrong."""
    origin, expect = alarm["origin"] or {}, case.expect
    if alarm["kind"] == "nonfinite_input" and origin.get("line"):
        yield "a line is blamed for bad data"
    if case.origin_lines and not _lies_on(origin, case.origin_lines):
        yield f"the origin is line {origin.get('line')}, not one of {sorted(case.origin_lines)}"
    if case.related_lines and not any(_lies_on(span, case.related_lines) for span in alarm["related"]):
        yield f"no related span is on one of the lines {sorted(case.related_lines)}"
    if "module" in expect and origin.get("module") != expect["module"]:
        yield f"the module is {origin.get('module')!r}, not {expect['module']!r}"
    for key in ("batch_idx", "rank", "optimizer"):
        if key in expect and alarm.get(key) not in case.accepted(key):
            yield f"{key} is {alarm.get(key)!r}, not {expect[key]!r}"
    for key in ("parameters", "samples"):
        if key in expect and set(alarm.get(key) or ()) != set(expect[key]):
            yield f"{key} are {alarm.get(key)!r}, not {expect[key]!r}"
