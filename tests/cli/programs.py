"""Small programs for the command to work on, as source: a fix is an edit to that source."""

import contextlib
import textwrap
from pathlib import Path

import lightning as L
import torch
from torch.utils.data import DataLoader

from lightning_gradguard import GradGuard

_TEMPLATE = """\
import dataclasses, random
import lightning as L
import numpy as np
import torch
from torch import nn
{top}
class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 1)
{init}
    def training_step(self, batch, batch_idx):
{step}
    def configure_optimizers(self):
        return {optimizer}
{methods}
"""
LOG = "return self.net(batch.log()).square().mean()"
SAFE_LOG = "return self.net(batch.clamp(min=1e-6).log()).square().mean()"
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def source(step=LOG, *, init="", top="", methods="", optimizer="torch.optim.SGD(self.parameters(), lr=0.01)"):
    def block(text, indent):
        return textwrap.indent(textwrap.dedent(text).strip("\n"), " " * indent)

    parts = {"top": block(top, 0), "init": block(init, 8), "step": block(step, 8), "methods": block(methods, 4)}
    return _TEMPLATE.format(optimizer=optimizer, **parts)


def positive(rows=32):
    return torch.rand(rows, 4) + 0.5


def with_a_zero():
    """Row 3 of batch 2 has no logarithm."""
    data = positive()
    data[19, 1] = 0
    return data


def fail(module, data=None, *, guard=None, collate=None, callbacks=(), **options):
    """Train until the guard reports, and return that finding's folder."""
    guard = GradGuard(report_dir="reports", **{"save_repro": True, **(guard or {})})
    trainer = L.Trainer(accelerator="cpu", callbacks=[*callbacks, guard], **{"max_epochs": 1, **QUIET, **options})
    before = set(Path("reports").glob("step*"))
    with contextlib.suppress(RuntimeError):
        trainer.fit(module, DataLoader(with_a_zero() if data is None else data, batch_size=8, collate_fn=collate))
    (folder,) = set(Path("reports").glob("step*")) - before
    return folder
