"""A job whose last rank meets a corrupt sample: ``job.py STRATEGY NODES REPORT_DIR``."""

import sys

import lightning as L

from lightning_gradguard import GradGuard
from tests.harness import QUIET, Model, batches, loader


class Job(Model):
    def train_dataloader(self):
        return loader(batches(spoil=3 if self.global_rank == 1 else None, seed=self.global_rank))


if __name__ == "__main__":
    strategy, nodes, guard = sys.argv[1], int(sys.argv[2]), GradGuard(report_dir=sys.argv[3])
    options = {"strategy": strategy, "num_nodes": nodes, "devices": 2 // nodes, "use_distributed_sampler": False}
    try:
        L.Trainer(accelerator="cpu", max_epochs=1, callbacks=[guard], **options, **QUIET).fit(Job())
    finally:
        # In one write, and at once: the ranks share a pipe, and the launcher may kill this one.
        print(f"findings: {[finding.kind for finding in guard.findings]}", flush=True)
