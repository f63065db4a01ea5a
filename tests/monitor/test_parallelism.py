"""The logged norm is that of the whole gradient, however its parts are spread over the ranks."""

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from benchmarks.loopback import placement
from lightning_gradguard import GradientMonitor
from tests.distributed.launch import launch
from tests.harness import Model, batches, fit


class Spread(Model):
    """Sharded, replicated, plain and partial gradients."""

    def configure_model(self):
        self.mesh = self.device_mesh["tensor_parallel"]
        parallelize_module(self.net, self.mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        self.gain = nn.Parameter(distribute_tensor(torch.ones(3), self.mesh, [Replicate()]))

    def on_after_backward(self):
        addend = torch.full((3,), 5.0 if self.global_rank else -4.0, device=self.device)
        self.gain.grad = DTensor.from_local(addend, self.mesh, [Partial()])
        whole = [p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad for p in self.parameters()]
        self.norm = float(torch.cat([gradient.flatten() for gradient in whole]).norm())


class Latest(CSVLogger):
    def log_metrics(self, metrics, step=None):
        self.latest = metrics


def logged_and_true(rank):
    net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4), nn.Linear(4, 1))
    model = Spread(optimizers=lambda model: torch.optim.SGD(model.parameters(), 0.01, foreach=False), net=net)
    options = {"strategy": ModelParallelStrategy(1, 2), "logger": (logger := Latest(".")), "log_every_n_steps": 1}
    outcome = fit(model, batches(1), GradientMonitor(), use_distributed_sampler=False, **options, **placement())
    assert outcome.error is None, repr(outcome.error)
    return logger.latest["gradguard/grad_norm"], model.norm


def test_tensor_parallel_norm():
    for logged, true in launch(logged_and_true)[0]:
        assert logged == pytest.approx(true, rel=1e-5)
