"""What runs inside one process of a case."""

from __future__ import annotations

import dataclasses
import hashlib
import importlib
import json
import multiprocessing
import os
import random
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch
from torch import Tensor, nn

from benchmarks import loopback, quiet
from lightning_gradguard import GradGuard, GradGuardError

GUARD, ANOMALY_MODE = "gradguard", "detect-anomaly"
PROGRAM_FILE = "program.py"


@dataclass(frozen=True)
class Job:
    folder: Path  # holds the program, and receives each rank's output and ending
    ranks: int
    port: int
    fixed: bool
    tool: str | None
    device: str


@dataclass
class Ending:
    error: str | None = None
    explained: bool = False  # the error is the guard's own, or carries a note
    finite: bool = False
    fingerprint: str | None = None  # of the final weights, buffers and random states
    calls: int = 0  # of `training_step`


def train(job: Job, rank: int) -> None:
    _enter(job, rank)
    ending, module, masks = Ending(), None, set()
    try:
        pl.seed_everything(0, verbose=False)
        module, loader, options = importlib.import_module(Path(PROGRAM_FILE).stem).build(job.fixed)
        masks = _infinite_buffers(module)
        trainer = _trainer(job, options)
        _count_steps(trainer, ending)
        trainer.fit(module, loader)
    except BaseException as error:
        traceback.print_exc()
        by_guard = isinstance(error, GradGuardError)
        ending.error = f"{(GradGuardError if by_guard else type(error)).__name__}: {error}"
        ending.explained = by_guard or hasattr(error, "__notes__")
    if module is not None:
        state = _plain_state(module)
        spoiled = (tensor.isnan() if name in masks else ~tensor.isfinite() for name, tensor in state.items())
        ending.finite = not any(elements.any() for elements in spoiled)
        ending.fingerprint = _fingerprint(state)
    (job.folder / f"{rank}.ending").write_text(json.dumps(dataclasses.asdict(ending)))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # an orderly exit could wait for a process group whose peer has gone


def _count_steps(trainer: pl.Trainer, ending: Ending) -> None:
    """Through the context that each live or replayed step runs in. A wrapper of the step would be compiled with it."""
    plugin, calls = trainer.precision_plugin, 0
    context = plugin.train_step_context

    def counted() -> Any:
        nonlocal calls
        calls += 1
        return context()

    plugin.train_step_context = counted
    trainer.callbacks.append(pl.callbacks.LambdaCallback(teardown=lambda *_, **__: setattr(ending, "calls", calls)))


def _enter(job: Job, rank: int) -> None:
    """Make this process look as if the user, or torchrun, had started it in the job's folder."""
    os.chdir(job.folder)
    sys.path.insert(0, str(job.folder))
    with open(f"{rank}.log", "wb") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    multiprocessing.set_start_method(None, force=True)  # a loader's workers must not inherit the fork server's
    quiet.silence_lightning()
    torch.set_num_threads(1)
    os.environ.pop("GRADGUARD", None)
    if job.ranks > 1:
        os.environ.update(loopback.rank_environment(rank, job.ranks, job.port, job.device))
    if job.device == "cuda":  # or two unguarded runs would differ too
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.utils.deterministic.fill_uninitialized_memory = False


def _trainer(job: Job, case_options: dict[str, Any]) -> pl.Trainer:
    placement = {"accelerator": job.device, **loopback.placement(), "strategy": "ddp" if job.ranks > 1 else "auto"}
    options = placement | quiet.TRAINER_OPTIONS | case_options | {"detect_anomaly": job.tool == ANOMALY_MODE}
    if job.tool == GUARD:
        options["callbacks"] = [*options.get("callbacks", []), GradGuard(report_dir=job.folder / "reports")]
    return pl.Trainer(**options)


def _plain_state(module: nn.Module) -> dict[str, Tensor]:
    return {
        name: (torch.view_as_real(value) if value.is_complex() else value.to_dense()).double().cpu()
        for name, value in module.state_dict().items()
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
    }


def _infinite_buffers(module: nn.Module) -> set[str]:
    """Before training, these are masks: their infinities are meant."""
    buffers = dict(module.named_buffers())
    return {name for name, tensor in _plain_state(module).items() if name in buffers and tensor.isinf().any()}


def _fingerprint(state: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(repr((random.random(), np.random.rand())).encode())
    on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    for tensor in (*state.values(), torch.get_rng_state(), *on_gpu):
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()
