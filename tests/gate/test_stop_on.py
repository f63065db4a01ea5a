"""`stop_on` makes a kind's warning end the run."""

import re
from pathlib import Path

import lightning as L
import optuna
import pytest
import torch

from benchmarks.loopback import placement
from lightning_gradguard import GradGuard, GradGuardError
from tests.checks.programs import Classifier, Regressor, data, each_step, loader_of, records
from tests.distributed.launch import launch, result_of
from tests.frontends.loop.launch import run
from tests.frontends.test_last_good import RUINED_AT, Ruined
from tests.harness import fit, state_of


@pytest.mark.parametrize("action", ["raise", "skip", "stop"])
def test_divergence_ends_the_run(action):
    outcome = fit(Ruined(), data(400), GradGuard(action, stop_on=["Divergence"]), min_epochs=1)
    assert outcome.alarms[-1].kind == "divergence" and outcome.alarms[-1].severity == "error"
    assert isinstance(outcome.error, GradGuardError) if action != "stop" else outcome.error is None
    assert RUINED_AT < outcome.trainer.global_step < 300


def test_other_kinds_still_only_warn():
    outcome = fit(Ruined(), data(300), GradGuard(stop_on="graph_cut"))
    assert outcome.error is None and outcome.alarms[-1].severity == "warning" and outcome.trainer.global_step == 300


def test_spike_is_stopped_before_its_update():
    x, label, y = records(16 * 60)
    y[16 * 50] = 1e5
    outcome = fit(Regressor(), loader_of(x, label, y), GradGuard(stop_on="gradient_spike"))
    assert outcome.only("gradient_spike", "error").records[0]["index"] == 16 * 50
    torch.manual_seed(0)
    assert state_of(outcome) == state_of(fit(Regressor(), loader_of(x, label, y), False, max_steps=50))


class Leaking(Classifier):
    total = 0

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        if self.global_rank == 1:
            self.total += loss
        return loss


def leaking_on_the_second_rank(rank, action):
    return result_of(fit(Leaking(), data(600), GradGuard(action, stop_on="graph_leak"), **placement(), strategy="ddp"))


@pytest.mark.slow
@pytest.mark.parametrize("action", ["raise", "stop"])
def test_warning_of_one_rank_stops_all(action):
    results, printed = launch(leaking_on_the_second_rank, action)
    assert [result.error for result in results] == [None if action == "stop" else "GradGuardError"] * 2, printed
    assert all(result.alarms[-1].kind == "graph_leak" and result.steps < 300 for result in results), printed
    assert (results[0].state, results[0].steps) == (results[1].state, results[1].steps)


def test_plain_loop_is_stopped():
    program = """
        from kit import *

        model = network()
        optimizer = adam(model)
        for epoch in range(20):
            for x, y in loader():
                optimizer.zero_grad()
                (model[3](model[:3](x).detach()) - y).square().mean().backward()
                optimizer.step()
        print("finished")
    """
    result = run(program, guard=["--stop-on", "graph_cut"])
    assert result.code == 1 and "error[graph_cut]" in result.output and "finished\n" not in result.output


@pytest.mark.cpu(reason="the manual's recipe chooses no device")
def test_manuals_recipe_prunes_a_trial_that_diverges_without_a_nan():
    class Model(Classifier):
        def __init__(self, lr):
            super().__init__()
            self.rate = lr

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.loss(batch))

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return each_step(
                optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.01 + 3 * (step > 99))
            )

    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return data(12)

        def val_dataloader(self):
            return data(1, seed=2)

    manual = (Path(__file__).parents[2] / "docs/sweeps.md").read_text()
    names = {"L": L, "optuna": optuna, "GradGuard": GradGuard, "Model": Model, "data": Data()}
    exec(re.search(r"def objective.*?(?=```)", manual, re.DOTALL)[0], names)
    study = optuna.create_study()
    for rate in (1.0, 0.003):
        study.enqueue_trial({"lr": rate})
    study.optimize(names["objective"], 2)
    assert [trial.state.name for trial in study.trials] == ["PRUNED", "COMPLETE"]
