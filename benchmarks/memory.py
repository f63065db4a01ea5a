"""The guard's extra peak memory: tensors by the allocator's records, Python objects by tracemalloc.

First on the healthy workloads; then against its two budgets, at ten times the usual accumulation, batch and state.
"""

from __future__ import annotations

import gc
import tracemalloc

from benchmarks import results
from benchmarks.harness.budgets import LOADS, measure_budgets
from benchmarks.harness.contenders import BASELINE, DEFERRED, GUARD
from benchmarks.harness.fit import Fit
from benchmarks.harness.machine import Machine, new_parser, opened
from benchmarks.harness.peaks import HEALTHY_STEPS, healthy_peak
from benchmarks.harness.workloads import WORKLOADS, Workload
from benchmarks.results import Record


def python_peak(workload: Workload, contender: str, machine: Machine) -> int:
    fit = Fit(workload, contender, machine)
    gc.collect()
    tracemalloc.start()
    try:
        fit.run(HEALTHY_STEPS, lambda _: None)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def measure(workload: Workload, machine: Machine) -> Record:
    # Imports, compilation and library workspaces come once, and would count against whoever ran first.
    rehearsal = Fit(workload, GUARD, machine)
    rehearsal.run(HEALTHY_STEPS, lambda _: None)
    rehearsal.require_healthy()
    tensors = {contender: healthy_peak(workload, contender, machine) for contender in (BASELINE, GUARD, DEFERRED)}
    python = {contender: python_peak(workload, contender, machine) for contender in (BASELINE, GUARD)}
    batch = sum(tensor.nbytes for tensor in rehearsal.pool[0])
    return {
        "peak_tensor_bytes": tensors,
        "peak_python_bytes": python,
        "batch_bytes": batch,
        "extra_share_beyond_batch": max(tensors[GUARD] - tensors[BASELINE] - batch, 0) / tensors[BASELINE],
        "extra_share_deferred": tensors[DEFERRED] / tensors[BASELINE] - 1,
    }


def tabulate(workloads: dict[str, Record]) -> str:
    def extra(peaks: dict[str, int]) -> str:
        return results.mebibytes(peaks[GUARD] - peaks[BASELINE])

    header = ["Workload", "Unguarded peak, MiB", "Extra tensors, MiB", "One batch, MiB", "Extra beyond one batch"]
    rows = [
        [
            name,
            results.mebibytes(result["peak_tensor_bytes"][BASELINE]),
            extra(result["peak_tensor_bytes"]),
            results.mebibytes(result["batch_bytes"]),
            f"{result['extra_share_beyond_batch']:.2%}",
            f"{result['extra_share_deferred']:.2%}",
            extra(result["peak_python_bytes"]),
        ]
        for name, result in workloads.items()
    ]
    return results.table([*header, "Extra in all, deferred", "Extra Python objects, MiB"], rows)


def holds(result: Record) -> bool:
    return all(result[f"{path}_bytes"] <= result[f"{path}_budget"] for path in ("healthy", "diagnosis"))


def tabulate_budgets(loads: dict[str, Record]) -> str:
    header = [
        "Load",
        "Accumulation",
        "Batch, MiB",
        "State, MiB",
        "Healthy, MiB",
        "Diagnosis, MiB",
        "Found",
        "In budget",
    ]
    rows = [
        [
            name,
            *(result[key] for key in ("accumulation", "batch", "state")),
            *(
                f"{result[f'{path}_bytes'] / 2**20:.1f} of {result[f'{path}_budget'] / 2**20:.0f}"
                for path in ("healthy", "diagnosis")
            ),
            ", ".join(result["found"]),
            "yes" if holds(result) else "no",
        ]
        for name, result in loads.items()
    ]
    return results.table(header, rows)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--loads", nargs="*", choices=LOADS, default=list(LOADS))
    args = parser.parse_args()
    with opened(args) as machine:
        workloads = {name: measure(WORKLOADS[name], machine) for name in args.workloads}
        loads = {name: measure_budgets(LOADS[name], machine) for name in args.loads}
    tables = f"{tabulate(workloads)}\n{tabulate_budgets(loads)}"
    results.save("memory", args, {"workloads": workloads, "budgets": loads}, tables)
    if not all(map(holds, loads.values())):
        raise SystemExit("a budget was exceeded")


if __name__ == "__main__":
    main()
