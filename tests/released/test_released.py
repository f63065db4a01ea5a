"""What a released version wrote, in a folder named for its commit, opens whole."""

import dataclasses
import json
import pickle
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

import lightning_gradguard
from lightning_gradguard.cli import main
from tests.harness import Model, batches, fit, is_finite

pytestmark = pytest.mark.parametrize(
    "release", sorted(path.parent for path in Path(__file__).parent.glob("*/run.ckpt"))
)


def test_pickled_guards_keep_their_class_options_and_findings(release):
    used, *others = pickle.loads((release / "guards.pickle").read_bytes())
    names = ["GradGuard", "NonFiniteGuard", "AutogradGuard", "ScalerGuard", "GradientMonitor"]
    assert [type(guard) for guard in (used, *others[:4])] == [getattr(lightning_gradguard, name) for name in names]
    stored = json.loads((release / "report/finding.json").read_text())
    (finding,) = used.findings
    assert (finding.summary, finding.origin.source, finding.samples) == (
        stored["summary"],
        tuple(stored["origin"]["source"]),
        (3,),
    )
    assert dataclasses.replace(finding) == finding
    outcome = fit(Model(), batches(spoil=3), used)
    assert outcome.error is None and is_finite(outcome.model)
    assert used.findings[-1].kind == "nonfinite_input" and list(Path("reports").glob("*/repro"))
    for guard in others:
        fit(Model(), guard=guard).assert_silent()


def test_pickled_error_keeps_its_finding(release):
    error = pickle.loads((release / "error.pickle").read_bytes())
    assert isinstance(error, lightning_gradguard.GradGuardError) and error.finding.origin.op == "log"


def test_finding_is_shown_with_every_field(release, capsys):
    assert main(["show", str(release / "report"), "--json"]) == 0
    shown, stored = json.loads(capsys.readouterr().out), json.loads((release / "report/finding.json").read_text())
    assert {key: shown[key] for key in stored} == stored


def test_repro_fails_again(release, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copy(release / "train.py", "released_train.py")
    assert main(["replay", str(release / "report"), "--model", "released_train.py:Model"]) == 1
    assert "the failure recurs: nonfinite_forward" in capsys.readouterr().out
    del sys.modules["released_train"]


@pytest.mark.filterwarnings("ignore:The loaded checkpoint was produced with Lightning")
def test_callback_state_is_carried_on(release):
    model = runpy.run_path(str(release / "train.py"))["Model"]()
    save = LambdaCallback(on_train_epoch_start=lambda trainer, _: trainer.save_checkpoint("again.ckpt"))
    fit(model, [torch.ones(8, 4)], callbacks=[save], ckpt_path=release / "run.ckpt", max_epochs=2).assert_silent()
    stored, again = (torch.load(path)["gradguard"] for path in (release / "run.ckpt", "again.ckpt"))
    assert sum(stored["skips"]["by_cause"].values()) == 1 and {key: again[key] for key in stored} == stored
