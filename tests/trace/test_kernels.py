"""Layers that a GPU runs with kernels of its own, which have other names, outputs and hidden state."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_gradguard import GradGuard
from lightning_gradguard.trace.observer import signature_of
from lightning_gradguard.trace.tracer import Tracer
from tests.distributed.launch import launch
from tests.harness import DEVICE, Model, adam, assert_untouched, batches, fit, is_finite, mse, state_of, twice

PRECISIONS = ["32-true", "bf16-mixed"]


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.norm, self.head = nn.Conv2d(1, 8, 1), nn.BatchNorm2d(8), nn.Linear(32, 1)

    def forward(self, x):
        return self.head(F.dropout(self.norm(self.convolution(x.view(-1, 1, 2, 2))), 0.1).flatten(1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 8, 2, dropout=0.3, batch_first=True), nn.Linear(8, 1)

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):  # not every CPU has a bf16 LSTM
            return self.head(self.lstm(x[..., None])[0][:, -1])


class Attending(nn.Module):
    def __init__(self, masked=False):
        super().__init__()
        self.embed, self.head = nn.Linear(1, 16), nn.Linear(16, 1)
        self.register_buffer("mask", torch.full((4, 4), -torch.inf).triu(1) if masked else None, persistent=False)

    def forward(self, x):
        tokens = self.embed(x[:, None, :, None])
        mixed = F.scaled_dot_product_attention(tokens, tokens, tokens, self.mask, 0.1, is_causal=self.mask is None)
        return self.head(mixed.mean((1, 2)))


NETWORKS = {
    "convolution": Convolutional,
    "lstm": Recurrent,
    "attention": Attending,
    "masked attention": lambda: Attending(masked=True),
}
each_network = pytest.mark.parametrize("network", NETWORKS.values(), ids=NETWORKS)
each_precision = pytest.mark.parametrize("precision", PRECISIONS)


@each_network
@each_precision
def test_bad_input_is_followed_through(network, precision):
    outcome = fit(Model(net=network()), batches(spoil=3), precision=precision)
    finding = outcome.only("nonfinite_input")
    assert (finding.batch_idx, finding.samples) == (3, (2,)) and is_finite(outcome.model)


@each_network
@each_precision
def test_derivative_behind_it_is_blamed(network, precision):
    def step(model, batch):
        return (model.net(batch[0]).square() * batch[1].abs()).sqrt().mean()  # origin

    data = batches()
    data[3][1][5] = 0
    finding = fit(Model(step, net=network()), data, precision=precision).located("nonfinite_backward")
    assert (finding.origin.op, finding.certainty) == ("sqrt", "reproduced")


@each_network
def test_replay_of_a_run_that_goes_on_leaves_no_mark(network):
    def step(model, batch):
        return mse(model, batch) + batch[1][0].abs().log().sum()  # origin

    data = batches(8)
    data[3][1][0] = 0  # the loss is infinite, and its gradients are sound
    plain, guarded = twice(lambda: Model(step, net=network()), data)
    guarded.located("nonfinite_forward", "warning")
    assert state_of(guarded) == state_of(plain) and guarded.random_state == plain.random_state


@each_network
def test_audit_leaves_no_mark(network):
    assert_untouched(lambda: Model(net=network()), guard=GradGuard(audit=True))


@each_precision
def test_statistics_spoiled_by_a_second_pass_are_blamed_on_it(precision):
    def step(model, batch):
        loss = mse(model, batch)
        with torch.no_grad():
            model.twin(torch.ones(8, 8, 2, 2, device=DEVICE) / batch[1][..., None, None])  # origin
        return loss

    data = batches()
    data[3][1][5] = 0
    outcome = fit(Model(step, twin=nn.BatchNorm2d(8)), data, precision=precision)
    assert "twin.running_mean" in outcome.located("nonfinite_state").parameters and is_finite(outcome.model)


@pytest.mark.parametrize("kernel", ["native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"])
def test_every_batch_norm_kernel_is_known_to_write_its_statistics(kernel):
    assert signature_of(getattr(torch.ops.aten, kernel).default).updates_statistics


@pytest.mark.parametrize("functions", [False, True])
@pytest.mark.parametrize("shape", [(5, 2, 3), (5, 3)], ids=["batch", "one sequence"])
def test_traced_ctc_loss_takes_lengths_from_the_cpu_as_an_untraced_one_does(shape, functions):
    scores = torch.randn(shape, device=DEVICE).log_softmax(-1)
    targets = torch.tensor([1, 2], device=DEVICE).expand(*shape[1:-1], 2)
    arguments = scores, targets, torch.full(shape[1:-1], 4), torch.full(shape[1:-1], 2, dtype=torch.int32)
    original, ran = torch.ctc_loss, []
    tracer = Tracer(lambda call: ran.append(call.function) or call.function(*call.args, **call.kwargs))
    with tracer.following(ops=True, functions=functions):
        traced = nn.CTCLoss()(*arguments)
    assert torch.ops.aten._ctc_loss.default in ran  # the overload for tensors wants them on the scores' device
    assert traced == nn.CTCLoss()(*arguments) and torch.ctc_loss is original


def test_replay_draws_the_devices_own_random_numbers():
    def step(model, batch):
        kept = F.dropout(torch.ones_like(batch[0]), 0.4).sum(1, keepdim=True)
        model.empty_rows = (kept[:, 0] == 0).nonzero().flatten().tolist()
        return (model.net(batch[0]) / kept).mean()  # origin

    outcome = fit(Model(step), batches(60))
    assert list(outcome.located("nonfinite_forward").samples) == outcome.model.empty_rows


@pytest.mark.cuda
def test_parameters_on_two_devices():
    class Offloading(Model):
        def on_fit_start(self):
            self.table.cpu()

    def step(model, batch):
        scale = (model.table(batch[1].cpu()).square() * batch[1].cpu().abs()).sqrt().mean()  # origin
        return mse(model, batch) + scale.to(model.device)

    def build():
        return Offloading(step, adam, table=nn.Linear(1, 2))

    assert_untouched(build, accelerator="cuda")
    data = batches()
    data[3][1][5] = 0
    assert fit(build(), data, accelerator="cuda").located("nonfinite_backward").batch_idx == 3


def failing_kernel(rank):
    def step(model, batch):
        scores = model.net(batch[0]).sigmoid()
        if model.index == 5:
            torch.cuda._sleep(10**9)  # so that the host reaches the guard's read before the kernel runs
        return F.binary_cross_entropy(scores, torch.ones_like(scores))

    guard = GradGuard()
    try:
        error = fit(Model(step), batches(spoil=5), guard, accelerator="cuda").error
    except RuntimeError as raised:
        error = raised
    return str(error), [finding.kind for finding in guard.findings]


@pytest.mark.cuda
@pytest.mark.unsimulated(reason="it has no queue; tests/checks/data covers this")
def test_failed_kernel_that_surfaces_in_the_guards_read_stays_the_users_error():
    ((message, kinds),), _ = launch(failing_kernel, ranks=1)
    assert "device-side assert" in message and kinds == ["invalid_input"]
