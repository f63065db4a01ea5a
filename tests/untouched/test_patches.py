"""Exactly what is patched while a healthy run trains. Each of these has a habit that would notice it, if one could."""

import builtins
import inspect
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_gradguard import LoopGuard
from tests.harness import Model, batches, fit, mse

WATCHED = ("torch", "numpy", "os", "io", "time", "threading", "queue", "socket", "warnings")
EVERY_ROUTE = {"_BaseDataLoaderIter._next_index"}
PLAIN_LOOPS = {
    "Optimizer.__init__",
    "GradScaler.scale",
    "DataLoader.__iter__",
    "_BaseDataLoaderIter.__next__",
    *(f"{context}.__{end}__" for context in ("no_grad", "inference_mode") for end in ("enter", "exit")),
    "torch.save",
    "torch.serialization.save",
    "torch.nn.utils.clip_grads_with_norm_",
    "torch.nn.utils.clip_grad._clip_grads_with_norm_",
    "torch.autograd._engine_run_backward",
    "torch.distributed.distributed_c10d._update_default_pg",
}


def callables():
    modules = [builtins, *(each for name, each in list(sys.modules.items()) if name.partition(".")[0] in WATCHED)]
    modules = list(filter(inspect.ismodule, modules))
    classes = [value for module in modules for value in list(vars(module).values()) if issubclass(type(value), type)]
    return {
        (id(owner), f"{owner.__name__}.{name}"): value
        for owner in (*modules, *classes)
        for name, value in list(vars(owner).items())
        if callable(value)
    }


def changed(before):
    return {key[1] for key, value in callables().items() if before.get(key, value) is not value}


def test_callback():
    seen = []

    def step(model, batch):
        if model.index == 18:
            seen.append(changed(before) if seen else callables())
        return mse(model, batch)

    fit(Model(step), batches(21), guard=False)
    before = seen[0]
    fit(Model(step), batches(21))
    assert seen[1] == EVERY_ROUTE


def test_plain_loop():
    net = nn.Linear(2, 1)
    torch.optim.SGD(net.parameters(), lr=0.1)  # torch wraps the `step` of a class when it is first built
    before = callables()
    with LoopGuard() as guard:
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for x in DataLoader(torch.randn(21, 2)):
            guard.begin_step(x)
            optimizer.zero_grad()
            net(x).square().sum().backward()
            optimizer.step()
        assert changed(before) == EVERY_ROUTE | PLAIN_LOOPS
    assert changed(before) == set()
