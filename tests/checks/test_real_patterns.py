"""Programs in the styles that people really write, broken and sound."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelPruning, StochasticWeightAveraging
from torch import nn

from tests.harness import (
    DEVICE,
    Model,
    adam,
    assert_untouched,
    batches,
    fit,
    fp16,
    has_related,
    is_finite,
    mse,
    normed,
    one_each,
)


def ctc(model, batch):
    scores = model.net(batch[0]).log_softmax(1).view(4, 2, 3)
    lengths = torch.tensor([4, 1 if model.index == 3 else 4])
    return F.ctc_loss(scores, torch.tensor([[1, 2], [2, 1]]).to(DEVICE), lengths, torch.tensor([2, 2]))  # origin


def entropy(model, batch):
    chance = (model.net(batch[0]) * (1e4 if model.index == 3 else 1)).softmax(1)
    return -(chance * chance.log()).sum(1).mean()  # origin


def group_mean(model, batch):
    group = (torch.arange(8, device=DEVICE) % (2 if model.index == 3 else 3))[:, None].expand(8, 3)
    totals = batch[0].new_zeros(3, 3).scatter_add(0, group, model.net(batch[0]))
    means = totals / batch[0].new_zeros(3, 3).scatter_add(0, group, batch[0].new_ones(8, 3))  # origin
    return means.square().mean()


def masked_maximum(model, batch):
    hidden = model.net(batch[0]).masked_fill(
        torch.arange(8, device=DEVICE)[:, None] == 7 + (model.index != 3), -math.inf
    )
    return F.layer_norm(hidden.view(4, 2, 3).amin(1), (3,)).square().mean()  # origin


def numpy_weight(model, batch):
    counts = (batch[1].cpu().numpy() < (-9 if model.index == 3 else 9)).sum(0).astype("float32")
    weight = torch.from_numpy(1 / counts)  # origin
    return (mse(model, batch) * weight.to(DEVICE)).sum()


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize("step", [ctc, entropy, group_mean, masked_maximum, numpy_weight])
def test_nonfinite_forward(step):
    outcome = fit(Model(step, net=nn.Linear(4, 3)))
    assert outcome.located("nonfinite_forward").batch_idx == 3 and is_finite(outcome.model)


def test_missing_targets_that_are_masked_too_late():
    def step(model, batch):
        error = (model.net(batch[0]) - batch[1]).square()
        return torch.where(batch[1].isnan(), 0, error).mean()

    data = batches()
    data[3][1][[1, 6]] = math.nan
    assert fit(Model(step), data).only("nonfinite_input").samples == (1, 6)


def test_recurrence_written_into_one_tensor():
    def step(model, batch):
        states = batch[0].new_zeros(3, 8, 4)
        for time in range(1, 3):
            hidden = model.net(states[time - 1] + batch[0]) * states[time - 1]  # related
            states[time] = hidden.tanh()  # origin
        return states.mean()

    assert has_related(fit(Model(step, net=nn.Linear(4, 4))).located("inplace_conflict"))


def test_product_assigned_into_its_own_slice():
    def step(model, batch):
        hidden = model.net(batch[0])
        hidden[:, :2] = hidden[:, :2] * hidden[:, 2:]  # origin  # related
        return hidden.mean()

    assert has_related(fit(Model(step, net=nn.Linear(4, 4))).located("inplace_conflict"))


def test_queue_that_is_refilled_before_backward():
    def step(model, batch):
        code = model.net(batch[0])
        scores = code @ model.queue.T  # related
        with torch.no_grad():
            model.queue[:8] = code  # origin
        return scores.logsumexp(1).mean()

    model = Model(step, net=nn.Linear(4, 4))
    model.register_buffer("queue", torch.randn(2**13, 4))
    assert fit(model).located("inplace_conflict").parameters == ("queue",)


def test_encoder_under_no_grad_is_blamed_at_the_call_and_not_inside():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            x = self.first(x)
            return self.second(x)

    def step(model, batch):
        with torch.no_grad():  # related
            features = model.encoder(batch[0])  # origin
        return mse(model, (features, batch[1]))

    finding = fit(Model(step, encoder=Encoder()), batches(12)).located("graph_cut")
    assert len(finding.parameters) == 4 and has_related(finding)


def test_layer_that_is_swapped_after_the_optimizer_was_built():
    class Swapping(Model):
        def on_train_start(self):
            self.net[3] = nn.Linear(6, 1, device=self.device)  # origin

    finding = fit(Swapping(net=normed()), batches(14)).located("unoptimized_parameters")
    assert finding.parameters == ("net.3.weight", "net.3.bias")


def test_input_nan_under_a_scaler_with_accumulation():
    outcome = fit(Model(net=normed()), batches(12, spoil=4), accumulate_grad_batches=3, **fp16())
    assert outcome.only("nonfinite_input", "warning").batch_idx == 4 and is_finite(outcome.model)


@pytest.mark.parametrize(
    "callback",
    [
        lambda: StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=1),
        lambda: ModelPruning("l1_unstructured", amount=0.2, use_lottery_ticket_hypothesis=False),
        lambda: GradientAccumulationScheduler({0: 4, 2: 1}),
    ],
)
def test_lightnings_own_callbacks(callback):
    assert_untouched(lambda: Model(net=normed()), callbacks=lambda: [callback()], max_epochs=4)


def sharpness_aware(model, batch):
    optimizer = model.optimizers()
    model.manual_backward(mse(model, batch))
    nudges = [0.05 * parameter.grad for parameter in model.parameters()]
    with torch.no_grad():
        torch._foreach_add_(list(model.parameters()), nudges)
    optimizer.zero_grad()
    model.manual_backward(mse(model, batch))
    with torch.no_grad():
        torch._foreach_sub_(list(model.parameters()), nudges)
    optimizer.step()
    optimizer.zero_grad()


def gradients_by_hand(model, batch):
    parameters = list(model.parameters())
    for parameter, gradient in zip(parameters, torch.autograd.grad(mse(model, batch), parameters), strict=True):
        parameter.grad = gradient
    model.optimizers().step()


def drops_bad_batches_itself(model, batch):
    loss = mse(model, batch) / (model.index % 4)
    model.zero_grad()
    if loss.isfinite():
        model.manual_backward(loss)
        model.optimizers().step()


@pytest.mark.parametrize("step", [sharpness_aware, gradients_by_hand, drops_bad_batches_itself])
def test_sound_manual_steps(step):
    assert_untouched(lambda: Model(step, manual=True, net=normed()), batches(14))


def test_actor_critic_with_a_target_network():
    def step(model, batch):
        for_critic, for_actor = model.optimizers()
        with torch.no_grad():
            wanted = batch[1] + 0.5 * model.target(model.actor(batch[0]))
        for_critic.zero_grad()
        model.manual_backward((model.net(batch[0]) - wanted).square().mean())
        for_critic.step()
        if model.index % 12 == 11:
            for_actor.zero_grad()
            model.manual_backward(-model.net(model.actor(batch[0])).mean())
            for_actor.step()

    def build():
        net = nn.Linear(4, 1)
        return Model(step, one_each("net", "actor"), True, net=net, actor=nn.Linear(4, 4), target=copy.deepcopy(net))

    assert_untouched(build, batches(26))


@pytest.mark.unsimulated(reason="it has no sparse tensors")
def test_sparse_and_packed_batches():
    def step(model, batch):
        adjacency, packed = batch
        return model.net(torch.sparse.mm(adjacency, model.rnn(packed)[0].data)).square().mean()

    def data():
        pack = nn.utils.rnn.pack_sequence
        return [(torch.eye(8).to_sparse(), pack([x[:5], x[5:]])) for x, _ in batches(12)]

    assert_untouched(lambda: Model(step, adam, rnn=nn.GRU(4, 4), spare=nn.Linear(1, 1)), data)


def test_a_replaced_layer_can_still_be_moved_by_swapping():
    class Rebuilt(Model):
        def configure_model(self):
            self.net = nn.Linear(4, 1)

    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        fit(Rebuilt()).assert_silent()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
