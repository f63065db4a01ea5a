"""The advice that only two ranks can test."""

import pytest
import torch
import torch.distributed.nn
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from benchmarks.loopback import placement
from tests.checks.cures import advised, assert_trains
from tests.distributed.launch import launch
from tests.harness import Model, batches, fit, mse

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def ddp(**wrapper):
    return {**placement(), "strategy": DDPStrategy(**wrapper), "use_distributed_sampler": False}


def with_spare(weight):
    """``weight`` gives the spare layer's share of the loss on a batch, or None."""

    def step(model, batch):
        share = weight(model.index)
        return mse(model, batch) + (0 if share is None else share * model.spare(batch[0]).square().mean())

    return Model(step, spare=nn.Linear(4, 1))


def gathering(gather):
    return Model(lambda m, b: gather(m, m.net(b[0])).square().mean())


BROKEN = {
    "unused": (
        lambda: with_spare(lambda index: 1 if index % 2 else None),
        ("unused_parameters", "`requires_grad_(False)`", "a zero weight", "ddp_find_unused_parameters_true"),
    ),
    "gather": (
        lambda: gathering(lambda m, z: m.all_gather(z)),
        ("graph_cut", "sync_grads=True", "torch.distributed.nn.all_gather"),
    ),
}


def break_one(rank, name):
    build, expected = BROKEN[name]
    return advised(fit(build(), batches(4, seed=rank), **ddp()), *expected).kind


def follow_all(rank):
    frozen = with_spare(lambda index: None)
    frozen.spare.requires_grad_(False)
    cures = [
        (frozen, {}),
        (with_spare(lambda index: index % 2), {}),
        (with_spare(lambda index: 1 if index % 2 else None), {"find_unused_parameters": True}),
        (gathering(lambda m, z: m.all_gather(z, sync_grads=True)), {}),
        (gathering(lambda m, z: torch.cat(torch.distributed.nn.all_gather(z))), {}),
        (Model(lambda m, b: 0 * m.net(b[0]).sum() if m.index == rank else mse(m, b)), {}),
    ]
    return [
        assert_trains(model, batches(4, seed=rank), **ddp(**options)).trainer.global_step for model, options in cures
    ]


@pytest.mark.parametrize("name", BROKEN)
def test_broken_job_gets_the_advice(name):
    assert launch(break_one, name)[0] == [BROKEN[name][1][0]] * 2


def test_each_alternative_cures():
    assert launch(follow_all)[0] == [[4] * 6] * 2
