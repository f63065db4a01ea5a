"""Schedules that are made for updates and stepped by the epoch, and layers that a Python list hides."""

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, OneCycleLR

from lightning_gradguard import LoopGuard
from tests.checks.programs import Classifier, train
from tests.harness import DEVICE

SCHEDULES = {
    "one cycle": lambda optimizer, length: OneCycleLR(optimizer, 0.01, length),
    "cosine": CosineAnnealingLR,
    "function": lambda optimizer, length: LambdaLR(optimizer, lambda step: 1 - step / length),
}


@pytest.mark.filterwarnings("ignore:A `OneCycleLR` scheduler")
@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize(("length", "interval"), [(60, "epoch"), (60, "step"), (4, "epoch")])
def test_schedule(name, length, interval):
    class Scheduled(Classifier):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [{"scheduler": SCHEDULES[name](optimizer, length), "interval": interval}]

    alarms = train(Scheduled(), batches=20, epochs=3).alarms
    assert [(each.kind, "interval" in each.help) for each in alarms] == [("stalled_update", True)] * (
        (length, interval) == (60, "epoch")
    )


def test_plain_loop():
    net, data = nn.Linear(8, 1).to(DEVICE), torch.utils.data.DataLoader(torch.randn(160, 8), 8)
    optimizer = torch.optim.SGD(net.parameters())
    schedule = OneCycleLR(optimizer, 0.01, epochs=3, steps_per_epoch=20)
    with LoopGuard() as guard:
        for _ in range(3):
            for x in data:
                guard.begin_step(x)
                optimizer.zero_grad()
                net(x.to(DEVICE)).square().mean().backward()
                optimizer.step()
            schedule.step()
    assert [each.kind for each in guard.findings] == ["stalled_update"]


@pytest.mark.parametrize("is_a_fixed_helper", [False, True])
def test_layers_in_a_list(is_a_fixed_helper):
    class Listed(Classifier):
        def __init__(self):
            super().__init__()
            self.layers = [nn.Linear(4, 4, device=DEVICE).train(not is_a_fixed_helper)]

        def forward(self, x):
            return self.layers[0](self.net(x))

    alarms = train(Listed(), batches=20, epochs=1).alarms
    expected = [(("layers[0].weight", "layers[0].bias"), True)] * (not is_a_fixed_helper)
    assert [(each.parameters, "nn.ModuleList" in each.help) for each in alarms] == expected
