"""The whole way, in real processes: two ranks fail, one process replays it, and the fix is verified."""

import json
import os
import subprocess
import sys
from pathlib import Path

TRAIN = """\
from typing import NamedTuple

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_gradguard import GradGuard


class Batch(NamedTuple):
    counts: torch.Tensor


class Model(L.LightningModule):
    def __init__(self, counts=None):
        super().__init__()
        self.records = None if counts is None else counts.tolist()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 1))

    def training_step(self, batch, batch_idx):
        assert self.all_gather(batch.counts).shape == (2, 8, 4)
        loss = self.net(batch.counts.log()).square().mean()
        self.log("loss", loss, sync_dist=True, batch_size=8)
        return loss

    def train_dataloader(self):
        return DataLoader([Batch(torch.tensor(row)) for row in self.records[self.global_rank :: 2]], batch_size=8)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    counts = torch.arange(1.0, 257).view(64, 4)
    counts[37, 2] = 0  # on rank 1, in row 2 of batch 2
    guard = GradGuard(report_dir="reports", save_repro=True)
    options = dict(accelerator="cpu", devices=2, strategy="ddp_fork", max_epochs=1, logger=False, callbacks=[guard])
    trainer = L.Trainer(use_distributed_sampler=False, **options)
    trainer.fit(Model(counts))
"""


def python(*arguments):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=240, env=environment)


def test_a_fault_on_one_rank_is_replayed_and_its_fix_verified(program, gradguard):
    Path("program.py").write_text(TRAIN)
    run = python("program.py")
    assert run.returncode != 0
    (path,) = Path("reports").glob("*/finding.json")
    finding = json.loads(path.read_text())
    assert (finding["kind"], finding["rank"], finding["batch_idx"]) == ("nonfinite_forward", 1, 2), run.stderr

    replay = "replay", "reports", "--model", "program:Model"
    recurred = python("-m", "lightning_gradguard", *replay)
    assert recurred.returncode == 1, recurred.stdout + recurred.stderr
    assert f"program.py:{finding['origin']['line']}" in recurred.stdout
    assert "rank 1 of 2" in recurred.stdout

    program(TRAIN.replace("counts.log()", "counts.log1p()"))
    verified = gradguard(*replay)
    assert verified.code == 0, verified
