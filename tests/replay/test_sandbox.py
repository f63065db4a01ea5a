"""Random programs with odd batches, state and side effects: the guard changes none, healthy or diagnosed."""

import collections
import random
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lightning_gradguard import GradGuard
from tests.harness import SEEDED, Model, Runs, batches, fit, mse, scheduled, state_of, twice
from tests.support.test_frozen import AsGiven, Attributes, Pair, Record, Slotted


class Sampler(torch.utils.data.Dataset):
    count = 0


def counter():
    count = 0

    def tick():
        nonlocal count
        count += 1
        return count

    return tick


def bump(owner, name):
    setattr(owner, name, getattr(owner, name) + 1)
    return getattr(owner, name)


def grow(items):
    items.append(len(items))
    return len(items)


def own_optimizer():
    weight = torch.ones(1, requires_grad=True)
    return weight, torch.optim.Adam([weight], lr=0.1)


def train_own(weight, optimizer):
    optimizer.zero_grad()
    weight.square().sum().backward()
    optimizer.step()
    return weight.item()


def counting_class():
    return type("Counting", (), {"calls": 0, "__module__": __name__})()


def reschedule(model):
    model.lr_schedulers().step()
    return model.lr_schedulers().last_epoch


# How to make some state, and a step's use of it, which returns a number that depends on all earlier uses.
RESTORED = {
    "slots": (lambda: Slotted(0), lambda state, _: bump(state, "x")),
    "namespace": (lambda: types.SimpleNamespace(n=0), lambda state, _: bump(state, "n")),
    "dataset": (Sampler, lambda state, _: bump(state, "count")),
    "closure": (counter, lambda state, _: state()),
    "class": (counting_class, lambda state, _: bump(type(state), "calls")),
    "wide dict": (lambda: {n: [] for n in range(1000)}, lambda state, _: grow(state[700])),
    "long list": (lambda: [None] * 100_000, lambda state, _: grow(state) - 100_000),
    "deque": (lambda: collections.deque(maxlen=4), lambda state, _: state.append(sum(state) + 1) or state[-1]),
    "order": (lambda: collections.OrderedDict.fromkeys(range(5)), lambda s, _: s.move_to_end(n := next(iter(s))) or n),
    "array": (lambda: np.zeros(3), lambda state, _: np.add(state, 1, out=state)[0]),
    "tensor": (lambda: torch.zeros(3), lambda state, _: state.add_(1)[0].item()),
    "generator": (lambda: np.random.default_rng(0), lambda state, _: state.random()),
    "global random": (lambda: None, lambda *_: random.random() + np.random.rand() + torch.rand(1).item()),
    "optimizer": (own_optimizer, lambda state, _: train_own(*state)),
    "scheduler": (lambda: None, lambda _, model: reschedule(model)),
}
BEYOND_ANY_SANDBOX = {
    "iterator": (lambda: iter(range(10**6)), lambda state, _: next(state)),
    "shared memory": (Runs, lambda state, _: state.note()),
}
EFFECTS = RESTORED | BEYOND_ANY_SANDBOX
WRAPPERS = {
    "list": (lambda inner: [0, inner], lambda batch: batch[1]),
    "popped": (lambda inner: {"inner": inner, "name": "a"}, lambda batch: batch.pop("inner")),
    "slots": (Slotted, lambda batch: batch.x),
    "record": (Record, lambda batch: batch.x),
    "pair": (lambda inner: Pair((inner, np.ones(3, ">f8"))), lambda batch: batch.x),
    "deque": (lambda inner: collections.deque([inner]), lambda batch: batch.popleft()),
    "attributes": (lambda inner: Attributes(x=inner), lambda batch: batch.x),
}
SUSPICIOUS = {
    "nothing": lambda model, x: model.branch(x).mean(),
    "unused": lambda model, x: 0,
    "logged": lambda model, x: 0 * (model.branch(x).mean().item() > 0),
    "warm-up": lambda model, x: (model.branch(x).detach() if model.global_step < 11 else model.branch(x)).mean(),
}


def program(effects, wrappers, suspicious="nothing", spoil=None):
    def step(model, batch):
        for name in reversed(wrappers):
            batch = WRAPPERS[name][1](batch)
        batch = [part.to(model.device) for part in batch]
        numbers = [float(EFFECTS[name][1](state, model)) for name, state in zip(effects, model.states, strict=True)]
        model.numbers.append(numbers)
        batch[0].mul_(0.5)
        return mse(model, batch) * (1 + sum(numbers) / 1000) + SUSPICIOUS[suspicious](model, batch[0])

    def build():
        states = [EFFECTS[name][0]() for name in effects]
        return AsGiven(step, scheduled(torch.optim.SGD), states=states, numbers=[], branch=nn.Linear(4, 1))

    def data():
        wrapped = batches(13, spoil)
        for name in wrappers:
            wrapped = list(map(WRAPPERS[name][0], wrapped))
        return wrapped

    return build, data


nesting = st.lists(st.sampled_from(sorted(WRAPPERS)), max_size=3)


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@SEEDED
@given(
    st.lists(st.sampled_from(sorted(EFFECTS)), max_size=5),
    nesting,
    st.sampled_from(sorted(SUSPICIOUS)),
    st.integers(1, 2),
)
def test_healthy_program_is_untouched(effects, wrappers, suspicious, accumulation):
    plain, guarded = twice(*program(effects, wrappers, suspicious), accumulate_grad_batches=accumulation, max_epochs=1)
    guarded.assert_silent()
    assert plain.error is None and guarded.model.numbers == plain.model.numbers
    assert state_of(guarded) == state_of(plain) and guarded.random_state == plain.random_state


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@SEEDED
@given(st.lists(st.sampled_from(sorted(RESTORED)), max_size=6), nesting, st.integers(0, 12))
def test_diagnosis_takes_its_side_effects_back(effects, wrappers, spoil):
    plain, guarded = twice(*program(effects, wrappers, spoil=spoil), GradGuard("skip"))
    assert guarded.only("nonfinite_input").samples == (2,) and guarded.error is None
    assert guarded.model.numbers == plain.model.numbers and guarded.random_state == plain.random_state


@pytest.mark.parametrize(
    ("edited", "quoted"),
    [
        ("def decibels(x):\n    return x.abs().log10()\n\n\n{}", False),
        ("def distance(x):\n    return (x * 0).tanh()\n", False),
        ("def distance(x:\n  (\n", False),
        ("{}\n\ndef later():\n    pass\n", True),
    ],
)
def test_edited_source_is_quoted_only_where_it_still_holds(edited, quoted, monkeypatch):
    source = "def distance(x):\n    return (x * 0).sqrt()\n"
    Path("edited_losses.py").write_text(source)
    monkeypatch.syspath_prepend(Path.cwd())
    distance = __import__("edited_losses").distance
    del sys.modules["edited_losses"]
    Path("edited_losses.py").write_text(edited.format(source))
    origin = fit(Model(lambda m, b: distance(m.net(b[0])).sum())).error.finding.origin
    assert (origin.line, bool(origin.source), "has been edited" in origin.label) == (2, quoted, not quoted)
