"""The ways to watch a run. Each prepares a module and returns its options for the Trainer."""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import SpikeDetection

from lightning_gradguard import GradGuard

BASELINE, CONTROL, GUARD, DEFERRED = "unguarded", "control", "gradguard", "deferred"


class IsFiniteLoop(pl.Callback):
    """The check that people write by hand."""

    def on_before_optimizer_step(self, trainer: pl.Trainer, module: pl.LightningModule, optimizer: Any) -> None:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None and not torch.isfinite(parameter.grad).all():
                    raise FloatingPointError("a gradient is not finite")


class NormCheck(pl.Callback):
    """The least that can stop a bad update: one fused norm, and one wait for it."""

    def on_before_optimizer_step(self, trainer: pl.Trainer, module: pl.LightningModule, optimizer: Any) -> None:
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        if not math.isfinite(sum(torch.stack(torch._foreach_norm(gradients)).tolist())):
            raise FloatingPointError("a gradient is not finite")


@functools.cache
def _with_own_code(function: types.FunctionType) -> types.FunctionType:
    return types.FunctionType(function.__code__.replace(), function.__globals__)


def _debug_underflow_overflow(module: pl.LightningModule) -> dict[str, Any]:
    from transformers.debug_utils import DebugUnderflowOverflow  # slow to import, and only this contender needs it

    class Debugger(DebugUnderflowOverflow):
        # The hook formats numbers as text: compiling it takes long and gains nothing.
        forward_hook = torch.compiler.disable(DebugUnderflowOverflow.forward_hook)

    Debugger(module)
    # Dynamo caches by code object and ignores module hooks, so this contender would run the others' unhooked graph.
    module.training_step = types.MethodType(_with_own_code(type(module).training_step), module)
    return {}


CONTENDERS: dict[str, Callable[[pl.LightningModule], dict[str, Any]]] = {
    BASELINE: lambda _: {},
    CONTROL: lambda _: {},
    GUARD: lambda _: {"callbacks": [GradGuard()]},
    DEFERRED: lambda _: {"callbacks": [GradGuard(sync="deferred")]},
    "rewind": lambda _: {"callbacks": [GradGuard(rewind=True)]},
    "norm-check": lambda _: {"callbacks": [NormCheck()]},
    "isfinite-loop": lambda _: {"callbacks": [IsFiniteLoop()]},
    "detect-anomaly": lambda _: {"detect_anomaly": True},
    # The same work as with the default tolerance, but a noisy loss cannot end the run.
    "spike-detection": lambda _: {"callbacks": [SpikeDetection(rtol=1e9)]},
    "debug-underflow-overflow": _debug_underflow_overflow,
}
