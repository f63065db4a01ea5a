"""A skip puts back the buffers that fed its optimizer and no others, before anything can keep them."""

import lightning.pytorch.callbacks as callbacks
import pytest
import torch

from lightning_gradguard import GradGuard
from tests.harness import Model, adam, batches, fit, fp16, is_finite, normed, one_each, state_of


@pytest.mark.parametrize(("every", "counted"), [(1, [8, 7]), (3, [8, 5])])
def test_skip_leaves_the_statistics_of_the_model_whose_updates_stand(every, counted):
    def step(model, batch):
        first, second = model.optimizers()
        model.manual_backward(model.net(batch[1].expand(-1, 4)).square().mean())
        first.step()
        first.zero_grad()
        model.manual_backward(model.other(batch[0]).square().mean())
        if model.index % every == every - 1:
            second.step()
            second.zero_grad()

    model = Model(step, one_each("net", "other"), manual=True, net=normed(), other=normed())
    outcome = fit(model, batches(8, spoil=5), GradGuard("skip"))
    assert outcome.error is None and is_finite(model), outcome.describe()
    assert [int(net[1].num_batches_tracked) for net in (model.net, model.other)] == counted


def fused(model):
    return torch.optim.Adam(model.parameters(), lr=0.01, fused=True)


@pytest.mark.skipif(not hasattr(callbacks, "WeightAveraging"), reason="this Lightning has no such callback")
@pytest.mark.parametrize(
    ("action", "optimizers", "options"),
    [("skip", adam, dict), ("skip", fused, dict), ("stop", adam, dict), ("skip", fused, lambda: fp16(init_scale=8.0))],
)
def test_average_of_the_weights_keeps_nothing_of_a_deferred_step_that_was_cancelled(action, optimizers, options):
    outcomes = []
    for sync in ("eager", "deferred"):
        torch.manual_seed(0)
        average = callbacks.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.9))
        model, guard = Model(optimizers=optimizers, net=normed()), GradGuard(action, sync=sync)
        outcomes.append(fit(model, batches(20, spoil=14), guard, [average], **options()))
        assert outcomes[-1].error is None and is_finite(model), outcomes[-1].describe()
    assert action == "stop" or state_of(outcomes[0]) == state_of(outcomes[1])
