"""The examples and the installed package, each run as a user would run it."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.loopback import free_port
from tests.harness import reports

ROOT = Path(__file__).parents[1]


def python(*arguments, **environment):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "MASTER_PORT": str(free_port())} | environment
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
    return done.returncode, done.stdout


@pytest.mark.parametrize(
    ("name", "fails", "headline", "line"),
    [
        ("focal_loss", False, "error[nonfinite_backward]", "focus = (1 - confidence) ** self.gamma"),
        ("inplace_conflict", True, "error[inplace_conflict]", "gate += 0.1"),
        ("graph_cut", False, "warning[graph_cut]", "largest_loss = nn.functional"),
        ("two_optimizers_fp16", True, "error[optimizer_without_gradients]", "mask_loss = torch.tensor("),
    ],
)
def test_program(name, fails, headline, line):
    code, output = python(ROOT / "examples" / f"{name}.py")
    assert bool(code) == fails and headline in output, output
    if name == "focal_loss":  # the README shows a part of its output, whose numbers differ between machines
        shown = (ROOT / "README.md").read_text().partition("```text")[2].partition("```")[0]
        assert {row for row in re.sub(r"\d+", "N", shown).splitlines() if "-->" not in row} <= set(
            re.sub(r"\d+", "N", output).splitlines()
        )
    lines = output.splitlines()
    assert line in lines[next(at for at, text in enumerate(lines) if text.startswith("   |") and "^^" in text) - 1]


@pytest.mark.parametrize(("config", "ending"), [("stop", "GradGuardError"), ("skip_ddp", "skipped 2 optimizer steps")])
def test_yaml_config(config, ending):
    code, output = python(ROOT / "examples/corrupt_sample.py", "fit", "--config", ROOT / "examples" / f"{config}.yaml")
    assert bool(code) == (config == "stop") and ending in output, output
    assert output.count("error[nonfinite_input]") == len(reports("lightning_logs")) == 1


def test_transformers_trainer():
    code, output = python(ROOT / "examples/transformers_trainer.py")
    assert code == 0 and ".data)[123]`" in output and "skipped 1 optimizer step" in output, output


def test_deepspeed_engine():
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", free_port()]
    code, output = python(
        *launcher, ROOT / "examples/deepspeed_engine.py", DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES=""
    )
    assert code == 0 and "errors.sum() / mask.sum()" in output and "rank 1 of 2" in output, output


def test_run_that_blows_up_recovers_by_itself():
    code, output = python(ROOT / "examples/rewind.py")
    without, rewound = map(float, re.findall(r"held-out accuracy (\S+)", output))
    assert code == 0 and "warning[rewind]" in output and Path("rewind.png").exists(), output
    assert without < 0.5 and rewound > 0.9


PROGRAM = """
import lightning as L, torch, lightning_gradguard

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
    def training_step(self, batch, batch_idx):
        return self.weight.sqrt().sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

print(lightning_gradguard.__file__)
L.Trainer(accelerator="cpu", max_epochs=1, logger=False).fit(Model(), torch.utils.data.DataLoader([0]))
"""


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_installed_package_diagnoses_a_failure_outside_the_checkout(route, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site-packages"
    shutil.copytree(
        ROOT / "lightning_gradguard", source / "lightning_gradguard", ignore=shutil.ignore_patterns("*.pyc")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    if route == "wheel":
        assert python("-m", "build", "--wheel", "--no-isolation", source)[0] == 0
        (target,) = source.glob("dist/*.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
            subprocess.run([*git, *command], check=True)
        target = f"git+file://{source}"
    code, output = python(
        "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", site, target
    )
    assert code == 0, output
    Path("train.py").write_text(PROGRAM)
    _, output = python("train.py", PYTHONPATH=str(site), GRADGUARD="1")
    assert str(site) in output and "error[nonfinite_backward]" in output and "train.py:9" in output, output
    assert (site / "lightning_gradguard/py.typed").exists()
