"""Each page's example is run as printed, and again with its diff applied."""

import contextlib
import re
from pathlib import Path

import pytest
import torch

from lightning_gradguard.kinds import KINDS
from lightning_gradguard.report import files, manual

PAGES = Path(__file__).parents[2] / "lightning_gradguard/report/kinds"
BETWEEN_RANKS = ("replica_drift", "rank_desync", "duplicate_data")  # their examples need several processes
FAULTS = [kind for kind in KINDS if kind not in ("internal_error", *BETWEEN_RANKS)]
# No single training step shows these, so there is nothing to replay.
SILENT = (
    "divergence",
    "rewind",
    "nonfinite_validation",
    "zero_gradient",
    "stalled_update",
    "stale_gradient",
    "graph_leak",
    "eval_mode_training",
    "loss_input_mismatch",
    "train_mode_evaluation",
    "validation_overlap",
    "resume_mismatch",
)


def examples(kind):
    broken, diff = (re.search(f"```{name}\n(.*?)```", manual.page(kind), re.S)[1] for name in ("python", "diff"))
    before, after = ("".join(row[1:] for row in diff.splitlines(True) if row[0] in keep) for keep in (" -", " +"))
    assert broken.count(before) == 1
    return broken, broken.replace(before, after)


def alarms():
    findings = [files.load(path) for path in Path().rglob("finding.json")]
    return {finding.kind for finding in findings if finding.severity != "info"}


@pytest.mark.parametrize("kind", SILENT)
def test_broken_example_of_a_silent_fault_warns_and_trains_on(kind, program):
    trainer = program(examples(kind)[0]).trainer
    assert trainer.current_epoch == trainer.max_epochs
    assert alarms() == {kind}


def test_odd_batch_keeps_its_exception_and_has_no_repro(program):
    with pytest.raises(ValueError, match="more than 1 value"):
        program(examples("odd_batch")[0].replace("GradGuard()", "GradGuard(save_repro=True)"))
    assert alarms() == {"odd_batch"} and not list(Path().rglob("repro.json"))


@pytest.mark.parametrize("kind", [kind for kind in FAULTS if kind not in (*SILENT, "odd_batch")])
def test_broken_example_gives_its_kind_and_so_does_its_replay(kind, program, gradguard, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    broken = examples(kind)[0].replace("GradGuard()", "GradGuard(save_repro=True)")
    with contextlib.suppress(RuntimeError, AssertionError, IndexError):
        program(broken)
    assert alarms() == {kind}
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    program(broken.partition("trainer = ")[0])
    result = gradguard("replay", min(Path().rglob("finding.json")), "--model", "program:Model")
    assert (result.code, result.out.splitlines()[-1]) == (1, f"replay: the failure recurs: {kind}")


@pytest.mark.parametrize("kind", FAULTS)
def test_fixed_example_trains_with_no_alarm(kind, program, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    trainer = program(examples(kind)[1]).trainer
    assert trainer.global_step > 0
    assert all(torch.isfinite(weight).all() for weight in trainer.lightning_module.parameters())
    assert alarms() == set()


@pytest.mark.parametrize("kind", KINDS)
def test_explain_prints_the_page(kind, gradguard):
    assert gradguard("explain", kind) == (0, (PAGES / f"{kind}.md").read_text(), "")


def test_explain_lists_the_kinds_and_corrects_a_typo(gradguard):
    assert [line.split()[0] for line in gradguard("explain").out.splitlines()] == list(KINDS)
    result = gradguard("explain", "graph_cat")
    assert result.code == 2
    assert "Did you mean graph_cut?" in result.err
