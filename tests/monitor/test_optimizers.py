"""An update is harmful if its finite gradient is sure to overflow in the optimizer, and only then."""

from functools import partial

import pytest
import torch
from torch import nn, optim

from lightning_gradguard import GradGuard
from lightning_gradguard.monitor.optimizers import gradient_limit
from tests.harness import Model, adam, batches, fit, state_of, twice

OPTIMIZERS = [optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Adadelta, optim.Adagrad]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("cls", [*OPTIMIZERS, partial(optim.SGD, lr=16.0)])
def test_a_gradient_over_the_limit_does_overflow(cls, dtype):
    weight = nn.Parameter(torch.ones(2, dtype=dtype))
    optimizer = cls([weight])
    weight.grad = torch.full_like(weight, 1.02 * gradient_limit(optimizer, optimizer.param_groups[0], dtype))
    assert weight.grad.isfinite().all()
    optimizer.step()
    assert not all(tensor.isfinite().all() for tensor in (weight, *optimizer.state[weight].values()))


def absolute(model, batch):
    return (model.net(batch[0]) - batch[1]).abs().mean()


@pytest.mark.parametrize("sync", ["eager", "deferred"])
def test_such_an_update_is_skipped_exactly(sync):
    data, outcomes = batches(16, spoil=12, value=1e25), []
    for given, guard in ((data, GradGuard("skip", sync=sync)), (data[:12] + data[13:], False)):
        torch.manual_seed(0)
        outcomes.append(fit(Model(absolute, adam), given, guard))
    assert outcomes[0].error is None and state_of(outcomes[0]) == state_of(outcomes[1])
    assert outcomes[0].only("nonfinite_state").samples == (2,)


@pytest.mark.parametrize("sync", ["eager", "deferred"])
@pytest.mark.parametrize(
    ("cls", "options"),
    [(optim.Adam, {"gradient_clip_val": 1.0}), (optim.Adamax, {}), (partial(optim.SGD, lr=1e-30), {})],
)
def test_a_gradient_that_is_clipped_or_never_squared_is_applied(cls, options, sync):
    data = batches(16, spoil=12, value=1e25)
    plain, guarded = twice(
        lambda: Model(absolute, lambda m: cls(m.parameters())), data, GradGuard(sync=sync), **options
    )
    assert guarded.error is None and state_of(guarded) == state_of(plain)
