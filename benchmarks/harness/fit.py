"""One contender training one workload, in a real Trainer of its own."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy

from benchmarks import quiet
from benchmarks.harness.contenders import CONTENDERS
from benchmarks.harness.machine import Machine
from benchmarks.harness.workloads import Batch, Workload
from lightning_gradguard import Finding, GradGuard

Boundary = Callable[[int], object]  # called between steps, with the number of steps done

# Inputs and targets cycle with different periods, so the loss cannot fall to zero however long the run.
_INPUTS, _TARGETS = 3, 4
_LOSS_SCALE = 256.0  # low and fixed: several contenders take a scaler's ordinary overflow for a fault


class Feed:
    """The data loader. From one fetch to the next is a whole pass of Lightning's loop, with every callback's hooks."""

    def __init__(self, pool: Sequence[Batch], steps: int, boundary: Boundary) -> None:
        self._pool, self._steps, self._boundary = pool, steps, boundary

    def __len__(self) -> int:
        # Given a length, Lightning does not fetch ahead. One more batch gives the last step its closing boundary.
        return self._steps + 1

    def __iter__(self) -> Iterator[Batch]:
        for done in range(len(self)):
            self._boundary(done)
            # Fresh tensors, as from a real loader: whoever keeps a batch pays for it.
            yield self._pool[done % _INPUTS][0].clone(), self._pool[done % _TARGETS][1].clone()


class Fit:
    def __init__(self, workload: Workload, contender: str, machine: Machine) -> None:
        self._workload, self._machine = workload, machine
        shape = workload.shapes[machine.size]
        torch.manual_seed(0)
        with machine.device:
            self.module = workload.build(shape)
        torch.manual_seed(1 + machine.rank)
        batches = (workload.draw_batch(shape) for _ in range(max(_INPUTS, _TARGETS)))
        self.pool = [(inputs.to(machine.device), targets.to(machine.device)) for inputs, targets in batches]
        self._options = CONTENDERS[contender](self.module)
        self.callbacks: list[pl.Callback] = self._options.pop("callbacks", [])

    @property
    def precision(self) -> str:
        return self._workload.precision or self._machine.precision

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.module.parameters())

    @property
    def findings(self) -> list[Finding]:
        return [finding for guard in self.callbacks if isinstance(guard, GradGuard) for finding in guard.findings]

    def run(self, steps: int, boundary: Boundary) -> None:
        module = torch.compile(self.module) if self._workload.compiled else self.module
        with tempfile.TemporaryDirectory() as folder:
            trainer = pl.Trainer(
                max_epochs=1,
                default_root_dir=folder,
                callbacks=list(self.callbacks),
                **quiet.TRAINER_OPTIONS,
                **self._placement(),
                **self._precision_options(),
                **self._options,
            )
            trainer.fit(module, Feed(self.pool, steps, boundary))

    def require_healthy(self) -> None:
        """A guard that raised an alarm, or switched a check off, was not doing the work that is to be measured."""
        if alarms := [finding.summary for finding in self.findings if finding.severity != "info"]:
            raise RuntimeError(f"the guard reported on a healthy workload: {alarms}")

    def _placement(self) -> dict[str, Any]:
        machine = self._machine
        options: dict[str, Any] = {"accelerator": machine.device.type, "devices": machine.local_ranks}
        if machine.world_size > 1:
            # Each backward of a GAN reaches only one of its networks.
            strategy = DDPStrategy(find_unused_parameters=not self.module.automatic_optimization)
            options |= {"strategy": strategy, "num_nodes": machine.world_size // machine.local_ranks}
        return options

    def _precision_options(self) -> dict[str, Any]:
        if self.precision != "16-mixed":
            return {"precision": self.precision}
        # On a CPU, `precision="16-mixed"` would fall back to bf16 with no scaler.
        device = self._machine.device.type
        scaler = torch.amp.GradScaler(device, init_scale=_LOSS_SCALE, growth_interval=2**31 - 1)
        return {"plugins": [MixedPrecision("16-mixed", device, scaler)]}
