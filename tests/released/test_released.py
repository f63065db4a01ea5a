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
from torch.utils.data import DataLoader

import lightning_gradguard
from lightning_gradguard.cli import main
from tests.harness import Model, batches, fit, is_finite, skipped


def releases_with(name):
    paths = sorted(folder for folder in Path(__file__).parent.iterdir() if (folder / name).exists())
    assert paths, f"no release has a {name}"
    return pytest.mark.parametrize("release", paths, ids=lambda path: path.name)


def records(bad):
    return [{"x": torch.ones(4) * (n not in bad), "review_id": n} for n in range(32)]


@releases_with("guards.pickle")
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
    assert dataclasses.replace(finding) == finding and list(finding.records) == stored.get("records", [])
    outcome = fit(Model(), batches(spoil=3), used)
    assert outcome.error is None and is_finite(outcome.model)
    assert used.findings[-1].kind == "nonfinite_input" and list(Path("reports").glob("*/repro"))
    for guard in others:
        fit(Model(), guard=guard).assert_silent()


@releases_with("error.pickle")
def test_pickled_error_keeps_its_finding(release):
    error = pickle.loads((release / "error.pickle").read_bytes())
    assert isinstance(error, lightning_gradguard.GradGuardError) and error.finding.origin.op == "log"


@releases_with("report/finding.json")
def test_finding_is_shown_with_every_field(release, capsys):
    assert main(["show", str(release / "report"), "--json"]) == 0
    shown, stored = json.loads(capsys.readouterr().out), json.loads((release / "report/finding.json").read_text())
    assert {key: shown[key] for key in stored} == stored


@releases_with("report/repro")
def test_repro_fails_again(release, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copy(release / "train.py", "released_train.py")
    assert main(["replay", str(release / "report"), "--model", "released_train.py:Model"]) == 1
    assert "the failure recurs: nonfinite_forward" in capsys.readouterr().out
    del sys.modules["released_train"]


@pytest.mark.filterwarnings("ignore:The loaded checkpoint was produced with Lightning")
@releases_with("run.ckpt")
def test_callback_state_is_carried_on(release):
    save = LambdaCallback(on_train_epoch_start=lambda trainer, _: trainer.save_checkpoint("again.ckpt"))
    fit(Model(), callbacks=[save], ckpt_path=release / "run.ckpt", max_epochs=2).assert_silent()
    stored, again = (torch.load(path)["gradguard"] for path in (release / "run.ckpt", "again.ckpt"))
    assert sum(stored["skips"]["by_cause"].values()) == 1 and {key: again[key] for key in stored} == stored


@releases_with("skipped.jsonl")
def test_records_keep_their_values_in_every_view(release, capsys):
    record = "`train_dataloader.dataset[19]`, `path='scans/19.png'`, `review_id=119`"
    assert main(["show", str(release)]) == 0
    finding, _, summary = capsys.readouterr().out.partition("1 skipped batch")
    assert record in finding and f"{record}: nonfinite_forward at train.py:11" in summary
    assert main(["show", str(release / "skipped.jsonl"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == skipped(release)
    assert main(["report", str(release), "-o", "page.html"]) == 0 and "review_id=119" in Path("page.html").read_text()


@releases_with("loop_guard.pickle")
def test_pickled_loop_guard_keeps_its_options_and_findings_and_guards_again(release):
    guard = pickle.loads((release / "loop_guard.pickle").read_bytes())
    (finding,) = guard.findings
    assert type(guard) is lightning_gradguard.LoopGuard and "`review_id=119`" in str(finding)
    model = runpy.run_path(str(release / "loop.py"))["run"](guard, DataLoader(records(bad=[11]), 8))
    assert is_finite(model) and [found.origin.op for found in guard.findings] == ["log", "log"]
    assert [(r["row"], r["fields"]) for r in skipped("loop_reports")[0]["records"]] == [(3, {})]
