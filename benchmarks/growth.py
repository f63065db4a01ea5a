"""How the guard's cost grows: a step's at ten times the parameters or modules, a diagnosis's at ten times the ops."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import results
from benchmarks.harness.contenders import BASELINE, GUARD
from benchmarks.harness.estimates import median_interval, spelled
from benchmarks.harness.faults import FAULTS, diagnose, failing
from benchmarks.harness.fit import Fit
from benchmarks.harness.machine import Machine, new_parser, opened
from benchmarks.harness.relay import race
from benchmarks.harness.workloads import WORKLOADS, Shape, Workload
from benchmarks.results import Record

_FACTOR = 10
_MLP = {"toy": Shape(16, 2, 4), "full": Shape(256, 8, 32)}
# Narrow, so that the time goes to tracing and not to arithmetic.
_TRANSFORMER = {"toy": Shape(32, 1, 2, 4), "full": Shape(32, 6, 2, 16)}


class OpCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return op(*args, **(kwargs or {}))


def resized(name: str, shape: Shape, machine: Machine) -> Workload:
    return replace(WORKLOADS[name], shapes={machine.size: shape})


def step_costs(base: Shape, steps: int, machine: Machine) -> dict[str, Record]:
    stretch = math.sqrt(_FACTOR)  # an MLP's parameters go with the square of its width
    shapes = {
        "base": base,
        "more parameters": replace(base, width=round(base.width * stretch)),
        "more modules": replace(base, width=round(base.width / stretch), depth=base.depth * _FACTOR),
    }
    costs = {}
    for name, shape in shapes.items():
        fits = [Fit(resized("mlp", shape, machine), contender, machine) for contender in (BASELINE, GUARD)]
        unguarded, guarded = 1000 * race(fits, [1] * steps, machine)
        costs[name] = {
            "parameters": fits[0].parameter_count,
            "modules": len(list(fits[0].module.modules())),
            "step_ms": float(np.median(unguarded)),
            "guard_ms": median_interval(guarded - unguarded),
        }
    return costs


def count_ops(workload: Workload, machine: Machine) -> int:
    """In one forward and backward, which is what a replay traces."""
    fit = Fit(workload, BASELINE, machine)
    module = fit.module.to(machine.device)
    with OpCounter() as counter:
        module.training_step(fit.pool[0], 0).backward()
    return counter.count


def diagnosis_costs(base: Shape, kind: str, repeats: int, machine: Machine) -> list[Record]:
    workloads = [resized("transformer", replace(base, depth=base.depth * times), machine) for times in (1, _FACTOR)]
    diagnose(workloads[0], kind, machine)  # the first one pays for lazy imports, which would flatter the growth
    seconds = [[diagnose(workload, kind, machine).seconds for workload in workloads] for _ in range(repeats)]
    return [
        {"ops": count_ops(failing(workload, kind), machine), "seconds": float(median)}
        for workload, median in zip(workloads, np.median(seconds, axis=0), strict=True)
    ]


def tabulate(steps: dict[str, Record], diagnoses: dict[str, list[Record]]) -> str:
    step_rows = [
        [
            name,
            cost["parameters"],
            cost["modules"],
            f"{cost['step_ms']:.2f}",
            spelled(cost["guard_ms"]),
            f"{cost['step_ms'] / steps['base']['step_ms']:.1f}",
            f"{cost['guard_ms']['median'] / steps['base']['guard_ms']['median']:.1f}",
        ]
        for name, cost in steps.items()
    ]
    diagnosis_rows = [
        [
            kind,
            cost["ops"],
            f"{cost['seconds']:.2f}",
            *(f"{cost[key] / costs[0][key]:.1f}" for key in ("ops", "seconds")),
        ]
        for kind, costs in diagnoses.items()
        for cost in costs
    ]
    step_header = ["MLP", "Parameters", "Modules", "Step, ms", "Guard, ms", "Growth of step", "Growth of guard"]
    diagnosis_header = ["Fault", "Ops", "Diagnosis, s", "Growth of ops", "Growth of diagnosis"]
    return f"{results.table(step_header, step_rows)}\n{results.table(diagnosis_header, diagnosis_rows)}"


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--steps", type=results.at_least(1), default=300, help="timed steps of each MLP")
    parser.add_argument("--repeats", type=results.at_least(1), default=3, help="timed diagnoses of each transformer")
    args = parser.parse_args()
    with opened(args) as machine:
        steps = step_costs(_MLP[args.size], args.steps, machine)
        diagnoses = {kind: diagnosis_costs(_TRANSFORMER[args.size], kind, args.repeats, machine) for kind in FAULTS}
    results.save("growth", args, {"steps": steps, "diagnoses": diagnoses}, tabulate(steps, diagnoses))


if __name__ == "__main__":
    main()
