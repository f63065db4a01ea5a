"""Records, skipped exceptions and clean stops under DDP."""

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.distributions import Normal
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.loopback import placement
from lightning_gradguard import GradGuard
from tests.distributed.launch import launch, result_of
from tests.harness import Model, fit, mse, normed, skipped

BAD = [5, 6, 40, 77, 78, 120]


def likelihood(model, batch):
    return -Normal(model.net(batch[0]), 1.0).log_prob(batch[1]).mean()


def logs_together(model, batch):
    loss = likelihood(model, batch)
    model.log("loss", loss, sync_dist=True)
    return loss


def gathers(model, batch):
    return likelihood(model, batch) + 0 * model.all_gather(batch[1]).sum()


def train(rank, step, action, window):
    x = torch.randn(160, 4)
    x[BAD, 1] = torch.nan
    loader = DataLoader(TensorDataset(x, torch.randn(160, 1)), 4, shuffle=True)
    options = {**placement(), "strategy": DDPStrategy(), "accumulate_grad_batches": window, "max_epochs": 2}
    outcome = fit(Model(step, net=normed()), loader, GradGuard(action, max_skip_share=1), **options)
    return result_of(outcome, lambda outcome: [p.tolist() for p in outcome.model.parameters()])


@pytest.mark.parametrize(("step", "window"), [(mse, 1), (likelihood, 1), (likelihood, 3)])
def test_ranks_skip_together_and_list_their_own_records(step, window):
    (first, second), printed = launch(train, step, "skip", window)
    assert first.error is second.error is None, printed + first.text + second.text
    assert first.state == second.state and {finding.kind for finding in first.alarms} == {"nonfinite_input"}
    assert sorted(record["index"] for entry in skipped() for record in entry["records"]) == sorted(BAD * 2)
    assert {entry["rank"] for entry in skipped()} == {0, 1}


@pytest.mark.parametrize("step", [logs_together, gathers])
def test_exception_is_not_skipped_where_a_peer_would_wait(step):
    results, _ = launch(train, step, "skip", 1)
    assert all(result.error for result in results) and "ValueError" in [result.error for result in results]


@pytest.mark.parametrize("step", [mse, likelihood])
def test_ranks_stop_cleanly_together(step):
    (first, second), printed = launch(train, step, "stop", 1)
    assert first.error is second.error is None, printed
    assert (first.state, first.steps) == (second.state, second.steps) and first.steps < 20
    assert first.alarms[0].records[0]["index"] in BAD
