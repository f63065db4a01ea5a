"""Same behaviour, same verdict: no name, counter, log or small method changes what is found, or when."""

import random
import runpy
from pathlib import Path

import lightning as L
import pytest

from benchmarks.scoring.case import CASE_FILES, load
from lightning_gradguard import GradGuard
from lightning_gradguard.kinds import SILENT_KINDS
from tests.checks.respelling import respelled
from tests.harness import QUIET, Outcome, state_of

KINDS = {*SILENT_KINDS, "graph_cut", "unoptimized_parameters", "optimizer_without_gradients"}
CASES = [case for case in map(load, CASE_FILES) if case.ranks == 1 and case.expect.get("unguarded") == "silent"]
CASES = [case for case in CASES if KINDS & set(case.accepted("kind")) and "transformers" not in case.program]

PHASES = """
import lightning as L
from tests.checks.programs import *

class Phased(L.LightningModule):
    def __init__(self, fixed):
        super().__init__()
        self.body, self.head = mlp(8, nn.Dropout(0.1)), nn.Linear(8, 4)
        self.patience = 30 if fixed else 0
        self.style = "plain"
        self.visits = 0

    def training_step(self, batch, batch_idx):
        self.visits += 1
        features = self.body(batch[0])
        if CONDITION:
            features = features.detach()
        return F.cross_entropy(self.head(features), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)

def build(fixed):
    return Phased(fixed), data(20), {"max_epochs": 2}
"""
PROGRAMS = {case.name: case.program for case in CASES} | {
    "warm_up": PHASES.replace("CONDITION", "self.visits < self.patience"),
    "setting": PHASES.replace("CONDITION", "self.style == 'plain' and not self.patience"),
}


class Clock(L.Callback):
    """Notes the step after which each finding was made."""

    def __init__(self, guard):
        self.guard, self.steps = guard, []

    def on_train_batch_start(self, trainer, *_):
        self.steps += [trainer.global_step] * (len(self.guard.findings) - len(self.steps))


def verdicts(source, name, fixed):
    Path(f"{name}.py").write_text(source)
    L.seed_everything(0, verbose=False)
    model, loader, options = runpy.run_path(str(Path(f"{name}.py").resolve()))["build"](fixed)
    guard = GradGuard()
    callbacks = [*options.pop("callbacks", ()), guard, clock := Clock(guard)]
    trainer = L.Trainer(accelerator="cpu", callbacks=callbacks, **QUIET | options)
    trainer.fit(model, loader)
    found = [(finding.kind, finding.severity, finding.global_step) for finding in guard.findings]
    return found, clock.steps, list(state_of(Outcome(model, trainer, guard, None)).values())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("fixed", [False, True], ids=["broken", "twin"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_spelling_changes_no_finding(name, fixed):
    *expected, state = verdicts(PROGRAMS[name], "original", fixed)
    assert any(severity != "info" for _, severity, _ in expected[0]) == (not fixed and name != "warm_up")
    for seed, is_suggestive in enumerate((False, True)):
        source = respelled(PROGRAMS[name], random.Random(f"{name} {seed}"), is_suggestive=is_suggestive)
        *found, same_state = verdicts(source, f"respelled{seed}", fixed)
        assert same_state == state, "the rewrite has changed the run"
        assert found == expected, source
