"""Higher-order ops, partly compiled models, float8 and the sharded scaler."""

import socket

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.nn.attention.flex_attention import flex_attention

from lightning_gradguard import GradGuard
from tests.harness import Model, assert_untouched, batches, fit, is_finite, mse, state_of, twice


def attend(x):
    tokens = x.repeat(1, 4)[:, None, None, :]
    return flex_attention(tokens, tokens, tokens)[:, 0, 0, :4]


HIGHER_ORDER = {"cond": lambda x: torch.cond(x[0, 0] > 0, torch.sin, torch.cos, (x,)), "flex_attention": attend}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", HIGHER_ORDER)
def test_nan_is_traced_through_a_higher_order_op(name):
    model = Model(lambda m, b: mse(m, (HIGHER_ORDER[name](b[0]), b[1])), spare=nn.Linear(1, 1))
    outcome = fit(model, batches(8, spoil=[2, 5]), GradGuard("skip"))
    assert outcome.only("nonfinite_input").samples == (2,) and outcome.error is None and is_finite(model)


def counting_backend(runs):
    return lambda graph, _: lambda *args: runs.append(1) or graph(*args)


@pytest.mark.parametrize("first", [0, 1, 9])
@pytest.mark.parametrize("replay", [True, False])
def test_part_that_must_compile_whole_stays_compiled_whenever_it_first_runs(first, replay):
    """The unused layer, and with no replays the NaN, make the guard want to follow live steps."""
    runs = []

    def build():
        torch.compiler.reset()
        runs.clear()
        part = torch.compile(lambda x: x.sin() + 1, fullgraph=True, backend=counting_backend(runs))

        def step(model, batch):
            return mse(model, (part(batch[0]) if model.index >= first else batch[0], batch[1]))

        return Model(step, spare=nn.Linear(1, 1))

    assert_untouched(build, batches(12), GradGuard(replay=replay))
    assert len(runs) == 12 - first
    outcome = fit(build(), batches(12, spoil=0), GradGuard("skip", replay=replay))
    assert outcome.error is None and len(outcome.alarms) == 1 and len(runs) == 12 - first, outcome.describe()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_values_are_checked(dtype):
    data = [[x.to(dtype), y] for x, y in batches(spoil=3)]
    assert fit(Model(lambda m, b: mse(m, (b[0].float(), b[1]))), data).only("nonfinite_input").samples == (2,)

    def build(value):
        model = Model(lambda m, b: mse(m, b) * m.gain.float().sum())
        model.register_buffer("gain", torch.full((2,), value).to(dtype))
        return model

    assert_untouched(lambda: build(1.0))
    assert fit(build(torch.nan)).only("nonfinite_state").parameters == ("gain",)


def test_sharded_scaler(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))

    def plugins():
        return [MixedPrecision("16-mixed", "cpu", ShardedGradScaler("cpu", init_scale=2.0**17))]

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        plain, guarded = twice(Model, batches(8, spoil=6), plugins=plugins)
    finally:
        dist.destroy_process_group()
    assert guarded.only("nonfinite_input", "warning").batch_idx == 6 and state_of(guarded) == state_of(plain)
