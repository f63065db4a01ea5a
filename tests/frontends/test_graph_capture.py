"""While a CUDA graph is captured the guard reads nothing, and it says once that such updates are not checked."""

import pytest
import torch
from torch import nn

from lightning_gradguard import LoopGuard
from tests.frontends.loop.launch import run
from tests.harness import Model, batches, fit, mse

pytestmark = pytest.mark.cuda
NOTICE = "the graph's replays are not checked"


def update(model, optimizer, x):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()


@pytest.mark.parametrize("is_announced", [False, True])
def test_plain_loop_is_checked_before_and_after(is_announced, capfd):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).cuda(), torch.randn(8, 4, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with LoopGuard("skip") as guard:
        for _ in range(3):
            guard.begin_step(x)
            update(model, optimizer, x)
        for _ in range(2):
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                if is_announced:
                    guard.begin_step(x)
                update(model, optimizer, x)
        assert not guard.findings
        for spoiled in [x * torch.nan]:
            guard.begin_step(spoiled)
            update(model, optimizer, spoiled)
    assert [finding.kind for finding in guard.findings] == ["nonfinite_input"]
    assert capfd.readouterr().err.count(NOTICE) == 1


def test_command_leaves_a_capture_alone():
    result = run(
        """
        import torch
        from kit import network, report, table
        model, (x, y) = network(), table()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        def train(steps):
            for _ in range(steps):
                optimizer.zero_grad()
                (model(x) - y).square().mean().backward()
                optimizer.step()

        train(3)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            train(2)
        report(model)
        """
    )
    assert (result.code, result.findings, result.output.count(NOTICE)) == (0, [], 1), result.output


def test_manual_step_that_captures_itself_raises_no_alarm(capfd):
    def step(model, batch):
        optimizer = model.optimizers()

        def train():
            optimizer.zero_grad()
            model.manual_backward(mse(model, batch))
            optimizer.step()

        if model.index < 3:
            train()
        elif model.index == 3:
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                train()
        else:
            model.net.weight.data.mul_(0.999)  # as a replay does: no call of the optimizer, and no new version

    fit(Model(step, manual=True), batches(150)).assert_silent()
    assert capfd.readouterr().err.count(NOTICE) == 1
