"""A transformer that fails on a chosen step, and the time from there to the guard's diagnosis."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import lightning.pytorch as pl
from torch import Tensor, nn

from benchmarks.harness.contenders import GUARD
from benchmarks.harness.fit import Boundary, Fit
from benchmarks.harness.machine import Machine
from benchmarks.harness.relay import WARM_UP
from benchmarks.harness.workloads import WORKLOADS, Batch, Classifier, Shape, Workload
from lightning_gradguard import Finding, GradGuardError

# The root of a negative number is NaN. The root of zero is finite, but its derivative is not.
FAULTS = {"nonfinite_forward": -1.0, "nonfinite_backward": 0.0}

_FAILING_STEP = WARM_UP


class Tripwire(nn.Module):
    gain = 1.0

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + (self.gain * hidden[..., :1].float().square().add(1)).sqrt()


class FailingTransformer(Classifier):
    def __init__(self, shape: Shape, kind: str) -> None:
        super().__init__(WORKLOADS["transformer"].build(shape).network)
        self._position, self._failing_gain = shape.depth // 2, FAULTS[kind]
        self.network.blocks.insert(self._position, Tripwire())

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        self.network.blocks[self._position].gain = self._failing_gain if batch_idx == _FAILING_STEP else 1.0
        return super().training_step(batch, batch_idx)


def failing(transformer: Workload, kind: str) -> Workload:
    return replace(transformer, build=lambda shape: FailingTransformer(shape, kind))


@dataclass(frozen=True)
class Diagnosis:
    finding: Finding
    seconds: float  # from the start of the failing step until the error, with its report written, reaches the Trainer


class _OnException(pl.Callback):
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_exception(self, trainer: pl.Trainer, module: pl.LightningModule, exception: BaseException) -> None:
        self._action()


def diagnose(transformer: Workload, kind: str, machine: Machine, boundary: Boundary = lambda _: None) -> Diagnosis:
    fit, moments = Fit(failing(transformer, kind), GUARD, machine), []

    def note_time() -> None:
        machine.line_up()
        moments.append(time.perf_counter())

    def between_steps(done: int) -> None:
        boundary(done)
        if done == _FAILING_STEP:
            note_time()

    fit.callbacks.append(_OnException(note_time))
    try:
        fit.run(_FAILING_STEP + 1, between_steps)
    except GradGuardError as error:
        finding = error.finding
    else:
        raise RuntimeError(f"the guard missed a {kind} fault")
    # Giving up is quick, so only a right answer is worth timing.
    if finding.kind != kind or finding.origin is None or finding.origin.module_type != Tripwire.__name__:
        raise RuntimeError(f"the guard did not trace a {kind} fault to its source: {finding.summary}")
    return Diagnosis(finding, moments[1] - moments[0])
