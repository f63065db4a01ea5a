"""The last checkpoint from before a ruin outlasts the run, and a healthy run keeps the files that it would have had."""

import re

import fsspec
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_gradguard import GradGuard
from tests.checks.programs import Classifier, data, each_step
from tests.checks.rewind.programs import NewTask
from tests.harness import fit

RUINED_AT = 150
KEEPING = {
    "one name": {"filename": "latest", "enable_version_counter": False},
    "last": {"save_top_k": 0, "save_last": True},
    "newest two": {"save_top_k": 2, "monitor": "step", "mode": "max"},
    "newest and last": {"save_last": True},
}


class Ruined(Classifier):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return each_step(optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [RUINED_AT], gamma=300))


def train(model, folder, keeping, guard=None, batches=330):
    saver = ModelCheckpoint(folder, every_n_train_steps=20, **KEEPING[keeping])
    outcome = fit(model, data(batches), guard, [saver], enable_checkpointing=True)
    files, path = fsspec.url_to_fs(folder)
    steps = {}
    for name in files.ls(path, detail=False):
        with files.open(name) as file:
            steps[name.rpartition("/")[2]] = torch.load(file, weights_only=False)["global_step"]
    return outcome, steps


@pytest.mark.parametrize(("keeping", "folder"), [*((each, "saved") for each in KEEPING), ("last", "memory://ruin")])
def test_newest_checkpoint_from_before_the_ruin_is_named_and_kept(keeping, folder):
    outcome, steps = train(Ruined(), folder, keeping)
    (finding,) = (finding for finding in outcome.alarms if finding.kind == "divergence")
    named = re.split(r"[/\\]", finding.evidence["checkpoint"])[-1]
    assert {name: step for name, step in steps.items() if step < 300} == {named: 140}
    assert max(steps.values()) == 320


def test_run_that_ends_before_the_verdict_keeps_it_too():
    _, steps = train(Ruined(), "saved", "last", batches=180)
    assert sorted(steps.values()) == [140, 180]


@pytest.mark.parametrize("keeping", ["one name", "newest and last"])
@pytest.mark.parametrize("batches", [140, 300])
def test_healthy_run_whose_loss_jumps_ends_with_its_own_files(keeping, batches):
    outcome, steps = train(NewTask(), "guarded", keeping, batches=batches)
    outcome.assert_silent()
    assert steps == train(NewTask(), "plain", keeping, False, batches)[1]


def test_run_that_is_stopped_cleanly_does_not_save_over_it():
    outcome, steps = train(Ruined(), "saved", "one name", GradGuard("stop", stop_on="divergence"))
    assert steps[outcome.alarms[-1].evidence["checkpoint"].rpartition("/")[2]] == 140
