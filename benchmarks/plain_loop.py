"""What a healthy step of a plain loop costs under `LoopGuard`, as a ratio to the unguarded step of the same round.

python -m benchmarks.plain_loop --workloads transformer --steps 200
"""

from __future__ import annotations

import contextlib
import functools
import sys

import numpy as np
import torch

from benchmarks import results
from benchmarks.harness.contenders import BASELINE
from benchmarks.harness.estimates import spelled
from benchmarks.harness.fit import Boundary, Feed, Fit
from benchmarks.harness.machine import Machine, new_parser, opened
from benchmarks.harness.relay import BLOCK, race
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
        in_bf16 = functools.partial(torch.autocast, self._machine.device.type, torch.bfloat16)
        autocast = in_bf16 if self.precision == "bf16-mixed" else contextlib.nullcontext
        with LoopGuard() if self._guarded else contextlib.nullcontext() as guard:
            self._findings = [] if guard is None else guard.findings
            for index, batch in enumerate(Feed(self.pool, steps, boundary)):
                if guard is not None:
                    guard.begin_step(batch)
                optimizer.zero_grad()
                with autocast():
                    loss = module.training_step(batch, index)
                loss.backward()
                optimizer.step()


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=_NAMES, default=_NAMES)
    parser.add_argument("--steps", type=results.at_least(1), default=200, help="rounds of one step each")
    parser.add_argument("--blocks", type=results.at_least(0), default=0, help=f"rounds of {BLOCK} steps, for a GPU")
    args = parser.parse_args()
    if args.precision not in ("32-true", "bf16-mixed"):
        parser.error("a plain loop is timed in 32-true or bf16-mixed")
    records, rows = {}, []
    with opened(args, distributed=False) as machine:
        for name in args.workloads:
            fits = [PlainFit(WORKLOADS[name], machine, guarded=guarded) for guarded in (False, True)]
            singly, in_blocks = np.hsplit(race(fits, [1] * args.steps + [BLOCK] * args.blocks, machine), [args.steps])
            turns, blocks = summarize(singly[1], singly[0]), summarize(in_blocks[1], in_blocks[0])
            assert turns is not None
            records[name] = {"turns": turns, "blocks": blocks}
            in_words = spelled(blocks["ratio"]) if blocks else "not run"
            rows.append([name, f"{turns['median_ms']:.2f}", spelled(turns["ratio"]), in_words])
            header = ["Workload", "Step, ms", "Ratio, taking turns", f"Ratio, blocks of {BLOCK}"]
            markdown = results.write("plain_loop", args, {"workloads": records}, results.table(header, rows))
    print(markdown)
    return 0


if __name__ == "__main__":
    sys.exit(main())
