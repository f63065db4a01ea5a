"""The guard survives other releases of torch and Lightning, and leaves their settings as it found them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow


def python(*arguments, **environment):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])} | environment
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, check=False)


def test_no_private_name_can_take_protection_away():
    done = python(Path(__file__).with_name("hide_name.py"))
    results = dict(map(json.loads, done.stdout.splitlines()))
    assert len(results) > 40 and any(":_foreach_norm" in name for name in results), done.stderr
    problems = {}
    for name, runs in results.items():
        for run, seen in runs.items() if isinstance(runs, dict) else [("import", None)]:
            error, alarms = "GradGuardError" if run == "raise" else None, [3] * (run in ("raise", "skip"))
            protected = seen and (seen["error"], seen["finite"], seen["alarms"]) == (error, True, alarms)
            if not protected or len(seen["internal"]) > 1 or not all(torch.__version__ in s for s in seen["internal"]):
                problems[name, run] = seen or runs
    assert not problems, json.dumps(list(problems.items()), indent=1)


TRAINER = """
import importlib, sys
for name in sys.argv[2:]:
    if name == "guard":
        from lightning_gradguard import GradGuard
    else:
        package = importlib.import_module(name)
from lightning_utilities.core import rank_zero
trainer = package.Trainer(accelerator="cpu", logger=False, callbacks=[GradGuard()] if "guard" in sys.argv else [])
assert sum(isinstance(each, package.Callback) and "Guard" in type(each).__name__ for each in trainer.callbacks) == 1
assert rank_zero.log.name.startswith(sys.argv[1]), rank_zero.log.name
assert rank_zero.rank_zero_deprecation_category is package.utilities.rank_zero.LightningDeprecationWarning
"""


@pytest.mark.parametrize(
    ("package", "order"),
    [("lightning.pytorch", "guard {}"), *(("pytorch_lightning", order) for order in ("{} guard", "guard {}", "{}"))],
)
def test_lightnings_logger_and_deprecations_stay_the_programs(package, order):
    names = order.format(package).split()
    done = python("-c", TRAINER, package, *names, GRADGUARD=str(int(len(names) == 1)))
    assert done.returncode == 0, done.stderr


def test_import_failure_shows_its_cause_and_breaks_no_trainer():
    program = """
import lightning, torch.overrides
del torch.overrides.TorchFunctionMode
lightning.Trainer(accelerator="cpu", logger=False)
print("the Trainer was built")
from lightning_gradguard import GradGuard
"""
    done = python("-c", program, GRADGUARD="1")
    assert "the Trainer was built" in done.stdout and "gradguard: off" in done.stderr
    assert "TorchFunctionMode" in done.stderr.splitlines()[-1]
