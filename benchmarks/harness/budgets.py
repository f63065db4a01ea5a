"""The guard's two memory budgets, under a program whose accumulation, batches and state can each be scaled up."""

from __future__ import annotations

import contextlib
import io
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import lightning.pytorch as pl
import torch
from torch import Tensor, nn

from benchmarks import quiet
from benchmarks.harness.fit import Boundary
from benchmarks.harness.machine import Machine
from benchmarks.harness.peaks import step_peaks
from benchmarks.results import Record
from lightning_gradguard import GradGuard
from lightning_gradguard.replay.budget import budget_for

_WIDTH = 256
_ROWS_IN_A_MEBIBYTE = 2**20 // (4 * _WIDTH)


class Load(NamedTuple):
    accumulation: int
    batch: int  # MiB
    state: int  # MiB, which every step writes to


USUAL = Load(accumulation=4, batch=2, state=4)
LOADS = {
    "usual": USUAL,
    **{f"10x-{name}": USUAL._replace(**{name: 10 * value}) for name, value in USUAL._asdict().items()},
    "10x-all": Load(*(10 * value for value in USUAL)),
}


class Contrastive(pl.LightningModule):
    """Keeps a queue of features in a buffer, and its last output in an attribute."""

    def __init__(self, load: Load) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(_WIDTH, 8), nn.BatchNorm1d(8))
        self.register_buffer("queue", torch.zeros(load.state * _ROWS_IN_A_MEBIBYTE, _WIDTH))

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        self.queue[batch_idx] = batch[0]
        self.last_output = self.net(batch).detach()
        return self.net(batch).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def _train(load: Load, machine: Machine, mark: Boundary, guard: GradGuard | None, spoiled: bool) -> None:
    def batches() -> Iterator[Tensor]:
        for index in range(2 * load.accumulation):
            mark(index)
            batch = torch.randn(load.batch * _ROWS_IN_A_MEBIBYTE, _WIDTH, device=machine.device)
            batch[5, 0] = torch.nan if spoiled and index == 2 * load.accumulation - 1 else 0
            yield batch

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        pl.Trainer(
            accelerator=machine.device.type,
            devices=1,
            max_epochs=1,
            default_root_dir=folder,
            accumulate_grad_batches=load.accumulation,
            callbacks=[guard] if guard else [],
            **quiet.TRAINER_OPTIONS,
        ).fit(Contrastive(load), batches())


def _peak(load: Load, machine: Machine, guard: GradGuard | None, *, spoiled: bool = False) -> int:
    return max(step_peaks(lambda mark: _train(load, machine, mark, guard, spoiled), machine))


def measure_budgets(load: Load, machine: Machine) -> Record:
    budget, failing = budget_for(machine.device), GradGuard("skip")
    unguarded, healthy = _peak(load, machine, None), _peak(load, machine, GradGuard())
    diagnosis = _peak(load, machine, failing, spoiled=True)
    return {
        **load._asdict(),
        "healthy_bytes": healthy - unguarded,
        "healthy_budget": budget.healthy,
        "diagnosis_bytes": diagnosis - healthy,
        "diagnosis_budget": budget.diagnosis,
        "found": [finding.kind for finding in failing.findings],
    }
