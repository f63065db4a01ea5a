"""What a healthy step costs under each way of watching it, as a ratio to the unguarded step of the same round.

python -m benchmarks.overhead --device cuda --devices 8 --precision bf16-mixed
torchrun --nproc-per-node 8 -m benchmarks.overhead --device cuda
"""

from __future__ import annotations

import argparse
import dataclasses
import os
import subprocess
import sys

import numpy as np

from benchmarks import loopback, results
from benchmarks.harness import plot
from benchmarks.harness.contenders import BASELINE, CONTENDERS
from benchmarks.harness.estimates import median_interval, spelled
from benchmarks.harness.fit import Fit
from benchmarks.harness.machine import Machine, new_parser, opened, under_torchrun
from benchmarks.harness.peaks import healthy_peak
from benchmarks.harness.relay import BLOCK, race
from benchmarks.harness.workloads import WORKLOADS, Workload
from benchmarks.results import Record

_TOY_STEPS, _TOY_BLOCKS = 4, 1


def parse_arguments() -> argparse.Namespace:
    parser = new_parser(__doc__)
    parser.add_argument("--devices", type=results.at_least(1), help="ranks on this machine, under DDP if above 1")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--steps", type=results.at_least(1), help="rounds of one step each (default: by workload)")
    parser.add_argument("--blocks", type=results.at_least(0), help=f"rounds of {BLOCK} steps (default: by workload)")
    parser.add_argument("--batch", type=results.at_least(1), help="samples on each rank (default: by workload)")
    args = parser.parse_args()
    args.contenders = list(dict.fromkeys([BASELINE, *args.contenders]))
    if under_torchrun():
        started = int(os.environ["LOCAL_WORLD_SIZE"])
        if args.devices not in (None, started):
            parser.error(f"--devices is {args.devices}, but torchrun started {started} ranks here")
        args.devices = started
    return args


def summarize(seconds: np.ndarray, baseline: np.ndarray) -> Record | None:
    if not len(seconds):
        return None
    return {
        "median_ms": 1000 * float(np.median(seconds)),
        "ratio": median_interval(seconds / baseline),
        "ratio_of_totals": float(seconds.sum() / baseline.sum()),  # unlike a median, it counts rare slow steps
        "ms": (1000 * seconds).round(4).tolist(),
    }


def measure(workload: Workload, args: argparse.Namespace, machine: Machine) -> Record:
    steps, blocks = (_TOY_STEPS, _TOY_BLOCKS) if args.size == "toy" else (workload.steps, workload.blocks)
    steps, blocks = args.steps or steps, blocks if args.blocks is None else args.blocks
    if args.batch is not None:
        shape = dataclasses.replace(workload.shapes[machine.size], batch=args.batch)
        workload = dataclasses.replace(workload, shapes={machine.size: shape})
    fits = [Fit(workload, contender, machine) for contender in args.contenders]
    singly, in_blocks = np.hsplit(race(fits, [1] * steps + [BLOCK] * blocks, machine), [steps])
    if machine.is_cuda:
        healthy_peak(workload, BASELINE, machine)  # this thread's cuBLAS workspace would count against the first
    contenders = {
        contender: {
            "turns": summarize(singly[index], singly[0]),
            "blocks": summarize(in_blocks[index], in_blocks[0]),
            "peak_bytes_by_rank": machine.gather(healthy_peak(workload, contender, machine)),
        }
        for index, contender in enumerate(args.contenders)
    }
    return {
        "shape": dataclasses.asdict(workload.shapes[machine.size]),
        "parameters": fits[0].parameter_count,
        "precision": fits[0].precision,
        "contenders": contenders,
    }


def tabulate(workloads: dict[str, Record]) -> str:
    header = [
        "Workload",
        "Contender",
        "Step, ms",
        "Ratio, taking turns",
        f"Ratio, blocks of {BLOCK}",
        "Peak MiB by rank",
    ]
    rows = [
        [
            name,
            contender,
            f"{result['turns']['median_ms']:.2f}",
            spelled(result["turns"]["ratio"]),
            spelled(result["blocks"]["ratio"]) if result["blocks"] else "not run",
            ", ".join(map(results.mebibytes, result["peak_bytes_by_rank"])),
        ]
        for name, workload in workloads.items()
        for contender, result in workload["contenders"].items()
    ]
    return results.table(header, rows)


def write(workloads: dict[str, Record], args: argparse.Namespace, machine: Machine) -> str:
    record = {"ranks": machine.world_size, "workloads": workloads}
    markdown = results.write("overhead", args, record, tabulate(workloads))
    ranks = "one process" if machine.world_size == 1 else f"DDP on {machine.world_size} ranks"
    plot.draw(workloads, f"Cost of a healthy step: {args.device.upper()}, {ranks}", args.out / "overhead.png")
    return markdown


def main() -> int:
    args = parse_arguments()
    if (args.devices or 1) > 1 and not under_torchrun():
        command = [*loopback.torchrun(args.devices), "-m", "benchmarks.overhead", *sys.argv[1:]]
        return subprocess.run(command, env=loopback.GLOO_ENVIRONMENT | os.environ, check=False).returncode
    workloads, markdown = {}, ""
    with opened(args, distributed=under_torchrun()) as machine:
        for name in args.workloads:
            if machine.rank == 0:
                print(f"timing {name}", file=sys.stderr)
            workloads[name] = measure(WORKLOADS[name], args, machine)
            if machine.rank == 0:
                markdown = write(workloads, args, machine)  # now, so that a run which is cut short keeps its figures
    if machine.rank == 0:
        print(markdown)
    return 0


if __name__ == "__main__":
    sys.exit(main())
