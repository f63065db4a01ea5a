"""Right lines and false alarms, for the guard and for anomaly mode, on the programs in benchmarks/cases.

We wrote those cases and developed the guard against them, and their answers are model-labelled.
"""

from __future__ import annotations

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks import results
from benchmarks.results import Record
from benchmarks.scoring import verdicts
from benchmarks.scoring.case import CASE_FILES, load
from benchmarks.scoring.launch import run
from benchmarks.scoring.rank import ANOMALY_MODE, GUARD

_NAMES_LINE = {GUARD: verdicts.guard_names_line, ANOMALY_MODE: verdicts.anomaly_mode_names_line}
_MEASURES = {
    "right_line": "Right line, of broken programs that have one",
    "broken_passes": "Whole diagnosis right, of all broken programs",
    "false_alarm": "False alarms, of healthy programs",
    "healthy_passes": "Finished quietly and bit-identical, of healthy programs",
}


def score(name: str, device: str) -> dict[str, Record]:
    """Each tool's marks on one case. A measure that does not apply is left out."""
    case, scores = load(name), {}
    unguarded = run(case, fixed=True, tool=None, device=device)
    for tool, names_line in _NAMES_LINE.items():
        healthy = run(case, fixed=True, tool=tool, device=device)
        problems = list(verdicts.healthy_problems(healthy, unguarded))
        marks: Record = {"false_alarm": bool(healthy.alarms or healthy.errors), "healthy_passes": not problems}
        # Anomaly mode gives only tracebacks, so it is scored on lines alone.
        if case.breaks_on(device) and (tool == GUARD or case.origin_lines):
            broken = run(case, fixed=False, tool=tool, device=device)
            if case.origin_lines:
                marks["right_line"] = names_line(case, broken)
            if tool == GUARD:
                broken_problems = list(verdicts.broken_problems(case, broken))
                marks["broken_passes"] = not broken_problems
                problems += broken_problems
        # Only first lines are kept: the rest of an error holds this machine's paths.
        scores[tool] = marks | {"problems": [problem.splitlines()[0] for problem in problems]}
    print(f"{name}: {'; '.join(scores[GUARD]['problems']) or 'ok'}", file=sys.stderr)
    return scores


def total(cases: dict[str, dict[str, Record]], tool: str, measure: str) -> Record:
    marks = [scores[tool][measure] for scores in cases.values() if measure in scores[tool]]
    return {"count": sum(marks), "of": len(marks)}


def tabulate(totals: dict[str, Record]) -> str:
    def spelled(tally: Record) -> str:
        return f"{tally['count']} of {tally['of']}" if tally["of"] else "not scored"

    rows = [
        [title, *(spelled(tallies[measure]) for tallies in totals.values())] for measure, title in _MEASURES.items()
    ]
    return results.table(["Measure", *totals], rows)


def main() -> None:
    parser = results.new_parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASE_FILES, metavar="NAME", help="default: all")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--jobs", type=results.at_least(1), default=1, help="cases that run at once")
    args = parser.parse_args()
    names = args.cases or list(CASE_FILES)
    with ThreadPoolExecutor(args.jobs) as pool:
        cases = dict(zip(names, pool.map(partial(score, device=args.device), names), strict=True))
    totals = {tool: {measure: total(cases, tool, measure) for measure in _MEASURES} for tool in _NAMES_LINE}
    results.save("accuracy", args, {"totals": totals, "cases": cases}, tabulate(totals))


if __name__ == "__main__":
    main()
