"""Every way in which a plain loop can take an update is checked, and a stop or a budget outlives the optimizer."""

import contextlib
import re
import subprocess
import sys

import pytest
import torch
from torch import nn

from lightning_gradguard import GradGuardError, LoopGuard
from tests.frontends.loop.test_several import guarded, routes

FIRST_CLOSURE = """
model, calls = network().eval(), 0
x, y = torch.randn(32, 4, device=DEVICE), torch.randn(32, 1, device=DEVICE)
before = [parameter.clone() for parameter in model.parameters()]
def closure():
    global calls
    calls += 1
    optimizer.zero_grad()
    loss = (model(x) - y).square().mean() * (torch.nan if calls >= AT else 1)
    loss.backward()
    return loss
optimizer = torch.optim.OPTIMIZER
try:
    optimizer.step(closure)
finally:
    print("unmoved", all(map(torch.equal, before, model.parameters())))
"""


@pytest.mark.parametrize("action", ["raise", "skip"])
@pytest.mark.parametrize(
    ("optimizer", "at"),
    [("Adam(model.parameters())", 1), ("LBFGS(model.parameters(), line_search_fn='strong_wolfe')", 10)],
)
def test_first_step_with_a_closure_is_checked(optimizer, at, action):
    result = guarded(FIRST_CLOSURE.replace("OPTIMIZER", optimizer).replace("AT", str(at)), False, action=action)
    assert result.value("unmoved") == "True" and result.code == (action == "raise"), result.output
    assert [finding["kind"] for finding in result.alarms] == ["nonfinite_forward"]


COMPILED = """
graphs = []
def backend(graph, inputs):
    graphs.append([str(node.target) for node in graph.graph.nodes if node.op.startswith("call")])
    return graph.forward
model = network()
optimizer = adam(model)
step = torch.compile(optimizer.step, backend=backend)
for x, y in loader(nan=True):
    guard and guard.begin_step(x, y)
    optimizer.zero_grad()
    (model(x) - y).square().mean().backward()
    step()
report(model)
print("graphs", graphs)
"""


@routes
def test_compiled_step_is_checked(announced):
    result = guarded(COMPILED, announced, action="skip")
    assert result.value("finite") == "True" and ("nonfinite_input", None) in result.blamed, result.output


def test_compiled_step_keeps_its_graphs():
    plain, watched = (
        guarded(
            COMPILED.replace("guard and ", "False and ").replace("graphs = []", "graphs = []; guard.close()"),
            True,
            "--fixed",
        ),
        guarded(COMPILED, False, "--fixed"),
    )
    assert watched.weights == plain.weights and watched.value("graphs") == plain.value("graphs") != "[]"


NEW_OPTIMIZERS = """
model, batches = network(), torch.randn(6, 4, 8, 4, device=DEVICE)
batches[1 : LAST + 1, :, 0, 0] = torch.nan
for epoch in range(6):
    optimizer = adam(model)
    for x in batches[epoch]:
        guard and guard.begin_step(x)
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    print("sum", float(model[0].weight.detach().sum()))
"""


@routes
def test_stop_outlives_the_optimizer(announced):
    result = guarded(NEW_OPTIMIZERS.replace("LAST", "1"), announced, action="stop")
    assert len(set(re.findall("sum (.*)", result.output))) == 1 and result.alarms, result.output


@routes
def test_budget_for_skips_outlives_the_optimizer(announced):
    result = guarded(NEW_OPTIMIZERS.replace("LAST", "5"), announced, action="skip")
    assert result.code == 1 and "10 steps in a row had been skipped" in result.output, result.output


def test_loop_guard_imports_no_other_framework():
    source = """
import sys, torch
from lightning_gradguard import GradGuardError, LoopGuard
net = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
with LoopGuard("skip", log_statistics=True) as guard:
    for x in torch.randn(5, 8, 4).index_fill(0, torch.tensor(3), torch.nan):
        guard.begin_step(x)
        optimizer.zero_grad()
        net(x).square().mean().backward()
        optimizer.step()
    print(guard.metrics()["gradguard/skipped_steps"], {"torchmetrics", "lightning", "transformers"} & set(sys.modules))
"""
    assert (
        subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, check=True).stdout
        == "1.0 set()\n"
    )


def overflowing(net, x):
    return net[2](net[1](net[0](x * 2e3) * 2e2)).float().abs().mean()


@pytest.mark.parametrize("width", [8, 1024])
def test_overflow_under_autocast_is_tried_in_fp32(width):
    net = nn.Sequential(nn.Linear(4, width), nn.Linear(width, width), nn.Linear(width, 1))
    optimizer, scaler = torch.optim.SGD(net.parameters(), lr=1e-9), torch.amp.GradScaler("cpu")
    with LoopGuard() as guard:
        for x in torch.randn(1, 8, 4):
            guard.begin_step(x)
            with torch.autocast("cpu", torch.float16):
                loss = overflowing(net, x)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert guard.findings[0].evidence["triage"].endswith("finite in fp32")


AROUND_DDP = """
dist.init_process_group("gloo")
model = network()
wrapped, optimizer = torch.nn.parallel.DistributedDataParallel(model), adam(model)
for x, y in list(loader())[rank::2] * 12:
    guard and guard.begin_step(x, y)
    optimizer.zero_grad()
    (model(x) - y).square().mean().backward()
    optimizer.step()
    dist.barrier()
"""


@routes
def test_step_that_goes_round_ddp_is_told_to_call_the_wrapper(announced):
    result = guarded(AROUND_DDP, announced, "--fixed", ranks=2)
    assert {(f["kind"], "through the DDP wrapper" in f["help"]) for f in result.alarms} == {("replica_drift", True)}


TWO_GROUPS = """
dist.init_process_group("gloo")
groups = [dist.new_group([0, 1]), dist.new_group([2, 3])]
model = torch.nn.parallel.DistributedDataParallel(network(), process_group=groups[rank // 2])
optimizer = adam(model)
for x, y in loader(nan=True) if rank == 3 else loader():
    guard.begin_step(x, y)
    optimizer.zero_grad()
    (model(x) - y).square().mean().backward()
    optimizer.step()
dist.barrier()
print(f"rank{rank}", int(next(iter(optimizer.state.values()))["step"]))
"""


def test_skip_stays_in_its_process_group():
    result = guarded(TWO_GROUPS, True, action="skip", ranks=4)
    assert [result.value(f"rank{rank}") for rank in range(4)] == ["8", "8", "7", "7"], result.output


def test_update_after_an_unwrapped_step_that_raised_is_checked():
    net = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    step = optimizer.step
    with pytest.raises(GradGuardError), LoopGuard():
        for index, x in enumerate(torch.randn(6, 8, 4)):
            optimizer.zero_grad()
            (net(x).sum() * (torch.nan if index == 4 else 1)).backward()
            optimizer.param_groups[0]["lr"] = "fast" if index == 3 else 0.01
            with pytest.raises(TypeError) if index == 3 else contextlib.nullcontext():
                step()
    assert index == 4 and net.weight.isfinite().all()
