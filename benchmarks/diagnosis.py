"""Time and peak memory from a failure to its diagnosis on the transformer, in units of a healthy unguarded step.

The time includes the failing step itself, and writing the report.
"""

from __future__ import annotations

import numpy as np

from benchmarks import results
from benchmarks.harness.contenders import BASELINE
from benchmarks.harness.faults import FAULTS, diagnose
from benchmarks.harness.fit import Fit
from benchmarks.harness.machine import Machine, new_parser, opened
from benchmarks.harness.peaks import healthy_peak, step_peaks
from benchmarks.harness.relay import race
from benchmarks.harness.workloads import WORKLOADS
from benchmarks.results import Record

_TRANSFORMER = WORKLOADS["transformer"]
_BASELINE_STEPS = 10


def measure(kind: str, repeats: int, machine: Machine) -> Record:
    step_seconds, diagnoses = [], []
    for _ in range(repeats):  # in pairs, against drift
        steps = race([Fit(_TRANSFORMER, BASELINE, machine)], [1] * _BASELINE_STEPS, machine)
        step_seconds.append(float(np.median(steps)))
        diagnoses.append(diagnose(_TRANSFORMER, kind, machine))
    return {
        "op": diagnoses[0].finding.origin.op,
        "certainty": diagnoses[0].finding.certainty,
        "step_seconds": step_seconds,
        "seconds": [diagnosis.seconds for diagnosis in diagnoses],
        "step_peak_bytes": healthy_peak(_TRANSFORMER, BASELINE, machine),
        "peak_bytes": step_peaks(lambda mark: diagnose(_TRANSFORMER, kind, machine, mark), machine)[-1],
    }


def tabulate(faults: dict[str, Record]) -> str:
    header = ["Fault", "Step, ms", "Diagnosis, s", "In steps, median", "In steps, slowest", "Peak memory, in steps"]
    rows = []
    for kind, result in faults.items():
        in_steps = np.divide(result["seconds"], result["step_seconds"])
        times = [1000 * np.median(result["step_seconds"]), np.median(result["seconds"])]
        ratios = [np.median(in_steps), in_steps.max(), result["peak_bytes"] / result["step_peak_bytes"]]
        rows.append([kind, *(f"{number:.2f}" for number in times + ratios)])
    return results.table(header, rows)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--repeats", type=results.at_least(1), default=5, help="the first also pays for lazy imports")
    args = parser.parse_args()
    with opened(args) as machine:
        faults = {kind: measure(kind, args.repeats, machine) for kind in FAULTS}
    results.save("diagnosis", args, {"faults": faults}, tabulate(faults))


if __name__ == "__main__":
    main()
