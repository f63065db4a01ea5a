"""A record keeps its index when the step is given a copy of the loader's batch, and gets none on a doubt."""

import itertools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_gradguard import GradGuardError, LoopGuard
from tests.harness import DEVICE

BAD = 42


def moved(batches):
    return ([part.to(DEVICE, copy=True) for part in batch] for batch in batches)


def fetched_ahead(batches):
    return (current for current, _ in itertools.pairwise(moved(batches)))


def fetched_all_at_once(batches):
    return list(moved(batches))


def with_some_left_out(batches):
    return (batch for number, batch in enumerate(moved(batches)) if number % 3 != 1)


def cast(batches):
    return ([x.to(DEVICE, torch.float32), y.to(DEVICE, copy=True)] for x, y in batches)


def transposed_in_memory(batches):
    return ([x.T.contiguous().T, y] for x, y in moved(batches))


def targets_stay_behind(batches):
    return ([x.to(DEVICE), y] for x, y in batches)


def rows_reversed(batches):
    return ([x.flip(0), y] for x, y in moved(batches))


def indices(feed, dtype=torch.float32):
    inputs = torch.randn(80, 100, dtype=dtype)
    inputs[BAD, 0] = torch.nan
    loader = DataLoader(TensorDataset(inputs, torch.randn(80, 1)), 8)
    model = nn.Linear(100, 1).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    with pytest.raises(GradGuardError) as caught, LoopGuard() as guard:
        for x, y in feed(loader):
            guard.begin_step(x, y)
            optimizer.zero_grad()
            (model(x) - y.to(DEVICE)).square().mean().backward()
            optimizer.step()
    assert [finding.kind for finding in guard.findings] == ["nonfinite_input"]
    return [record["index"] for record in caught.value.finding.records]


@pytest.mark.parametrize(
    "feed", [moved, fetched_ahead, fetched_all_at_once, with_some_left_out, transposed_in_memory, targets_stay_behind]
)
def test_index_survives(feed):
    assert indices(feed) == [BAD]


def test_index_survives_a_cast():
    assert indices(cast, torch.float64) == [BAD]


def test_rows_in_another_order_get_no_index():
    assert indices(rows_reversed) == [None]
