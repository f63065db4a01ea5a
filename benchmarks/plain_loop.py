"""What a healthy step of a plain loop costs under `LoopGuard`, as a ratio to the unguarded step of the same round.

python -m benchmarks.plain_loop --workloads transformer --steps 200
"""

from __future__ import annotations

import contextlib
import sys

from benchmarks import results
from benchmarks.harness.contenders import BASELINE
from benchmarks.harness.estimates import spelled
from benchmarks.harness.fit import Boundary, Feed, Fit
from benchmarks.harness.machine import Machine, new_parser, opened
from benchmarks.harness.relay import race
from benchmarks.harness.workloads import WORKLOADS, Workload
from benchmarks.overhead import summarize
from lightning_gradguard import Finding, LoopGuard

_NAMES = ["mlp", "resnet", "transformer"]


class PlainFit(Fit):
    """The same network and batches, with no Trainer."""

    def __init__(self, workload: Workload, machine: Machine, *, guarded: bool) -> None:
        super().__init__(workload, BASELINE, machine)
        self._guarded, self._findings = guarded, list[Finding]()

    @property
    def findings(self) -> list[Finding]:
        return self._findings

    def run(self, steps: int, boundary: Boundary) -> None:
        module, optimizer = self.module, self.module.configure_optimizers()
        with LoopGuard() if self._guarded else contextlib.nullcontext() as guard:
            self._findings = [] if guard is None else guard.findings
            for index, batch in enumerate(Feed(self.pool, steps, boundary)):
                if guard is not None:
                    guard.begin_step(batch)
                optimizer.zero_grad()
                module.training_step(batch, index).backward()
                optimizer.step()


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=_NAMES, default=_NAMES)
    parser.add_argument("--steps", type=results.at_least(1), default=200, help="rounds of one step each")
    args = parser.parse_args()
    records, rows = {}, []
    with opened(args, distributed=False) as machine:
        for name in args.workloads:
            fits = [PlainFit(WORKLOADS[name], machine, guarded=guarded) for guarded in (False, True)]
            plain, guarded = race(fits, [1] * args.steps, machine)
            records[name] = record = summarize(guarded, plain)
            rows.append([name, f"{record['median_ms']:.2f}", spelled(record["ratio"])])
    print(
        results.write(
            "plain_loop", args, {"workloads": records}, results.table(["Workload", "Step, ms", "Ratio"], rows)
        )
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
