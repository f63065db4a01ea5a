"""DDP's "marked as ready twice", which a group of one rank raises too."""

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from benchmarks.loopback import placement
from tests.checks.programs import Classifier, train
from tests.distributed.launch import launch, result_of
from tests.harness import line_of


class Recurrent(Classifier):
    is_reentrant = True

    def __init__(self):
        super().__init__()
        self.block = nn.Linear(32, 32)

    def forward(self, x):
        hidden = self.net[0](x)
        for _ in range(2):
            hidden = checkpoint(self.block, hidden, use_reentrant=self.is_reentrant)  # origin
        return self.net[1:](hidden)


class PenaltyOnCheckpointedWeights(Recurrent):
    def forward(self, x):
        return self.net[1:](checkpoint(self.block, self.net[0](x), use_reentrant=True))  # origin

    def loss(self, batch):
        return super().loss(batch) + 0.01 * self.block.weight.square().sum()


class TiedHead(Recurrent):
    def forward(self, x):
        hidden = self.block(self.net[0](x))
        hidden = checkpoint(lambda h: F.linear(h, self.block.weight.T), hidden, use_reentrant=True)  # origin
        return self.net[1:](hidden)


class NotReentrant(Recurrent):
    is_reentrant = False


def run(rank, build, wrapper, guard=None):
    torch.manual_seed(0)
    return result_of(train(build(), 4, 1, guard=guard, strategy=DDPStrategy(**wrapper), **placement()))


@pytest.mark.parametrize("build", [Recurrent, PenaltyOnCheckpointedWeights, TiedHead])
def test_the_checkpoint_is_named(build):
    (result,), printed = launch(run, build, {}, ranks=1)
    (finding,) = result.alarms
    assert (finding.kind, result.error) == ("reduction_conflict", "RuntimeError"), printed
    assert "# origin" in line_of(finding.origin) and "block.weight" in finding.parameters


@pytest.mark.parametrize(("build", "wrapper"), [(NotReentrant, {}), (Recurrent, {"static_graph": True})])
def test_what_the_help_advises_is_healthy(build, wrapper):
    ((plain,), _), ((guarded,), _) = (launch(run, build, wrapper, guard, ranks=1) for guard in (False, None))
    assert (guarded.error, guarded.alarms, guarded.state) == (None, [], plain.state)
