"""`gradguard replay` builds a model that takes arguments: from its hyperparameters, or from a config."""

import contextlib
import sys
from pathlib import Path

import pytest
import yaml

from lightning_gradguard import GradGuardError
from tests.cli.programs import fail

PROGRAM = """
import lightning as L, torch
from lightning.pytorch.cli import LightningCLI
from torch import nn

class Model(L.LightningModule):
    def __init__(self, width: int, activation: nn.Module | None = None, sizes: tuple[int, ...] = (),
                 floor: float = {floor}):
        super().__init__()
        {saving}
        self.floor = floor
        self.net = nn.Sequential(nn.Linear(4, width), activation or nn.Identity(), nn.Linear(width, 1))
        self.extra = nn.Parameter(torch.ones(sizes))

    def training_step(self, batch, batch_idx):
        return self.net(batch.clamp(min=self.floor).log()).square().mean() * self.extra.mean()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.tensor([[1.0] * 4] * 5 + [[0.0] * 4]), batch_size=2)
{optimizer}
"""
OPTIMIZER = "    def configure_optimizers(self):\n        return torch.optim.SGD(self.parameters(), lr=0.01)"
CONFIG = """
trainer:
  accelerator: cpu
  max_epochs: 1
  logger: {{class_path: CSVLogger, init_args: {{save_dir: logs}}}}
  callbacks:
    - class_path: lightning_gradguard.GradGuard
      init_args: {{save_repro: true, report_dir: reports}}
optimizer: {{class_path: SGD, init_args: {{lr: 1e-2}}}}
model: {model}
"""
ARGUMENTS = "{width: 5, sizes: [2, 3], activation: torch.nn.Tanh}"


def source(floor=0.0, saving="self.save_hyperparameters()", optimizer=OPTIMIZER):
    return PROGRAM.format(floor=floor, saving=saving, optimizer=optimizer)


def test_class_gets_its_saved_hyperparameters_and_a_new_default_counts(program, gradguard):
    fail(program(source()).Model(5, sizes=(2, 3)))
    assert gradguard("replay", "reports", "--model", "program:Model").code == 1
    program(source(floor=1e-6))
    assert gradguard("replay", "reports", "--model", "program:Model").code == 0


def test_argument_that_was_not_saved_is_named_and_can_come_from_a_file(program, gradguard):
    fail(program(source(saving="")).Model(5))
    result = gradguard("replay", "reports", "--model", "program:Model")
    assert result.code == 2 and "`Model` needs `width`" in result.err
    Path("hparams.yaml").write_text(yaml.dump({"width": 5, "sizes": ()}))
    assert gradguard("replay", "reports", "--model", "program:Model", "--config", "hparams.yaml").code == 1


@pytest.mark.parametrize("names_class", [False, True])
def test_lightning_cli_config(names_class, program, gradguard, monkeypatch):
    module = program(source(saving="", optimizer=""))
    model = f"{{class_path: program.Model, init_args: {ARGUMENTS}}}" if names_class else ARGUMENTS
    Path("typed.yaml").write_text(CONFIG.format(model=model))
    monkeypatch.setattr(sys, "argv", ["train.py"])
    with contextlib.suppress(GradGuardError):
        module.LightningCLI(None if names_class else module.Model, args=["fit", "--config", "typed.yaml"])
    for config in ("typed.yaml", *Path("logs").rglob("config.yaml")):
        result = gradguard("replay", "reports", "--config", config, *["--model", "program:Model"] * (not names_class))
        assert result.code == 1 and "nonfinite_forward" in result.out, result


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "does not exist"),
        ("model: [", "not valid YAML"),
        ("- 1", "no settings"),
        ("model: {width: 5}", "--model"),
    ],
)
def test_bad_config(text, cause, program, gradguard):
    fail(program(source()).Model(5))
    text and Path("config.yaml").write_text(text)
    result = gradguard("replay", "reports", "--config", "config.yaml")
    assert result.code == 2 and cause in result.err and "Traceback" not in result.err
