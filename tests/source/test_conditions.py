"""Which conditions make a cut a possible phase, and when such a suspicion is told."""

import argparse
import copy
import itertools

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_gradguard import GradGuard
from tests.harness import Model, batches, fit, mse

SETTINGS = {"step": "mse"}
ARGUMENTS = argparse.Namespace(epoch=3)
progress = {"turns": 0}


def is_early(model):
    return model.global_step < 1000


def is_plain(model):
    return model.criterion == "mse"


def chosen(model, value):
    return value.detach() if model.current_epoch < 9 else value


def through(value, *, cuts):
    return value.detach() if cuts else value


FIXED = {
    "attribute": lambda m, z: z.detach() if m.criterion == "mse" else z,
    "table": lambda m, z: z.detach() if SETTINGS["step"] == "mse" else z,
    "arguments": lambda m, z: z.detach() if ARGUMENTS.epoch > 1 else z,
    "training": lambda m, z: z.detach() if m.training else z,
    "function": lambda m, z: z.detach() if is_plain(m) else z,
    "argument": lambda m, z: through(z, cuts=True),
    "default": lambda m, z: z.detach() if getattr(m, "absent", True) else z,
}
VARIABLE = {
    "property": lambda m, z: z.detach() if m.current_epoch < 9 else z,
    "trainer": lambda m, z: z.detach() if m.trainer.current_epoch < 9 else z,
    "attribute": lambda m, z: z.detach() if m.index < 1000 else z,
    "table": lambda m, z: z.detach() if progress["turns"] < 9 else z,
    "iterator": lambda m, z: z.detach() if next(m.clock) < 1000 else z,
    "buffer": lambda m, z: z.detach() if m.net.bias < 1000 else z,
    "function": lambda m, z: z.detach() if is_early(m) else z,
    "argument": lambda m, z: through(z, cuts=m.current_epoch < 9),
    "helper": chosen,
}


def branching(cut):
    def step(model, batch):
        loss = mse(model, batch) + cut(model, model.branch(batch[0])).mean()
        if loss < model.best:  # which no loss reads
            model.best = loss.item()
        return loss

    return Model(step, branch=nn.Linear(4, 3), criterion="mse", clock=itertools.count(), best=1e9)


def told(model, steps=40, fails_at=None):
    """Each finding's severity, and how many steps had ended before it."""
    guard, counts = GradGuard(), []

    def note(*_):
        counts.append(len(guard.findings))
        if len(counts) == fails_at:
            raise OSError("the disk is full")

    def count_epoch(*_):
        progress["turns"] += 1

    fit(model, batches(steps), guard, [LambdaCallback(on_train_batch_start=note, on_train_epoch_end=count_epoch)])
    progress["turns"] = 0
    return [(f.kind, f.severity, sum(count <= at for count in counts)) for at, f in enumerate(guard.findings)]


@pytest.mark.parametrize("name", FIXED)
def test_cut_under_a_setting_is_certain(name):
    assert told(branching(FIXED[name])) == [("graph_cut", "warning", 10)]


@pytest.mark.parametrize("name", VARIABLE)
def test_cut_under_something_that_changes_is_a_suspicion_at_half_of_the_run(name):
    assert told(branching(VARIABLE[name])) == [("graph_cut", "info", 20)]


def test_suspicion_is_told_when_an_exception_ends_the_run(capsys):
    assert told(branching(VARIABLE["property"]), fails_at=15) == [("graph_cut", "info", 15)]
    assert "gradguard: the graph is cut" in capsys.readouterr().err


def test_optimizer_that_never_stepped_is_suspected_when_an_exception_ends_the_run():
    def step(model, batch):
        model.zero_grad()
        model.manual_backward(mse(model, batch))

    assert told(Model(step, manual=True), 60, fails_at=50) == [("stalled_update", "info", 50)]


def test_target_network_does_not_make_a_teacher_of_the_one_that_it_copies():
    def step(model, batch):
        with torch.no_grad():
            target = model.target(batch[0])
        return (model.net[1](model.net[0](batch[0]).detach()) - target - batch[1]).square().mean()  # origin

    net = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1))
    model = Model(step, lambda m: torch.optim.SGD(m.net.parameters(), lr=0.01), net=net, target=copy.deepcopy(net))
    assert fit(model, batches(12)).located("graph_cut", "warning").parameters == ("net.0.weight", "net.0.bias")
