"""Memory and depth are bounded in total. Past a budget the guard still protects, and says what it cannot explain."""

import gc
import subprocess
import sys
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from lightning_gradguard import GradGuard
from lightning_gradguard.replay import budget
from tests.harness import Model, batches, fit, is_finite, mse, normed, state_of

MIB = 2**20


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    monkeypatch.setattr(budget, "_LEAST", 16 * MIB)
    monkeypatch.setattr(budget, "_SHARE_OF_GPU", 0)


def tensor_bytes():
    tensors = [item for item in gc.get_objects() if type(item) is torch.Tensor and item.layout is torch.strided]
    return sum({t.data_ptr(): t.nbytes for t in tensors if t.nbytes >= MIB // 4 and torch._C._has_storage(t)}.values())


class Wide(list):
    """Makes each batch when it is asked for, with 2 MiB of padding."""

    def __getitem__(self, index):
        return [*super().__getitem__(index), torch.zeros(8, MIB // 16)]


def test_long_accumulation_holds_no_more_than_the_budget():
    def most_held(guard):
        held = []

        def step(model, batch):
            model.keys[model.index] = 1
            model.last = torch.zeros(MIB // 4)
            held.extend([tensor_bytes()] if model.index in (20, 39) else [])
            return mse(model, batch[:2])

        model = Model(step)
        model.register_buffer("keys", torch.zeros(MIB))
        gc.collect()
        before = tensor_bytes()
        assert fit(model, Wide(batches(40)), guard, accumulate_grad_batches=40).error is None
        return max(held) - before

    assert 8 * MIB < most_held(GradGuard()) - most_held(False) <= 16 * MIB


def test_stretch_with_no_update_holds_few_batches():
    seen = []

    def step(model, batch):
        seen.append(weakref.ref(batch[2]))
        assert sum(reference() is not None for reference in seen) <= 9

    assert fit(Model(step), Wide(batches(60)), accumulate_grad_batches=60).error is None


@pytest.mark.parametrize(("at", "kind"), [(1, "nonfinite_forward"), (18, "nonfinite_input")])
def test_skip_is_exact_past_the_budget_and_says_what_is_lost(at, kind):
    def run(data, guard):
        torch.manual_seed(0)
        return fit(Model(lambda m, b: mse(m, b[:2]), net=normed()), Wide(data), guard, accumulate_grad_batches=20)

    data = batches(40, spoil=at)
    skipped = run(data, GradGuard("skip"))
    finding = skipped.only(kind)
    assert finding.batch_idx == at and ("16 MiB" in " ".join(finding.notes)) == (at == 1)
    assert state_of(skipped) == state_of(run(data[20:], False))


def test_step_that_writes_more_than_a_diagnosis_may_copy_is_not_replayed_through():
    model = Model(lambda m, b: (m.table.add_(1), mse(m, b))[1], table=torch.zeros(10 * MIB))
    outcome = fit(model, batches(spoil=3), GradGuard("skip"))
    assert "more memory than a diagnosis may copy" in outcome.alarms[-1].notes[0]
    assert outcome.error is None and is_finite(model) and model.table.eq(6).all()


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_diagnosis_reads_no_mapped_file(mode):
    with open("volume", "wb") as file:
        file.truncate(16 * MIB)
    volume = np.memmap("volume", mode=mode)
    fit(Model(), batches(spoil=3))
    tracemalloc.start()
    try:
        fit(Model(volumes=[volume, volume[8:], np.asarray(volume)]), batches(spoil=3)).only("nonfinite_input")
        assert tracemalloc.get_traced_memory()[1] < 8 * MIB
    finally:
        tracemalloc.stop()


def train_deep_graph():
    def step(model, batch):
        hidden = model.net(batch[0])
        for _ in range(70_000 if model.index in (1, 2) else 1):
            hidden = hidden.neg()
        return (hidden * (model.index != 2)).square().sqrt().sum()

    outcome = fit(Model(step, spare=nn.Linear(1, 1)), batches(4), GradGuard("skip"))
    assert outcome.error is None and "more than 30,000 nodes" in outcome.alarms[-1].notes[0], outcome.describe()
    assert [finding.batch_idx for finding in outcome.alarms] == [2, 2]


@pytest.mark.slow
def test_very_deep_graph_is_neither_followed_nor_traced_to_a_crash():
    root = str(Path(__file__).parents[2])
    program = f"import sys; sys.path.insert(0, {root!r}); import {__name__} as tests; tests.train_deep_graph()"
    subprocess.run([sys.executable, "-c", program], check=True)
