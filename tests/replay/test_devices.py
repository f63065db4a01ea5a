"""A replay is safe and faithful on GPUs: no index out of range, each device's random state, and float8."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_gradguard import GradGuard, LoopGuard
from tests.harness import DEVICE, Model, assert_untouched, batches, fit, is_finite, mse


class Kernels(TorchDispatchMode):
    """Lists the kernels that have refused their arguments."""

    def __init__(self):
        super().__init__()
        self.refusals = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        try:
            return func(*args, **(kwargs or {}))
        except (IndexError, RuntimeError) as error:
            self.refusals.append(f"{func}: {error}")
            raise


BY_ROW_NUMBER = {
    "cross_entropy": lambda scores, rows: F.cross_entropy(scores @ scores.T, rows),
    "index": lambda scores, rows: scores[rows].sum(),
    "index_select": lambda scores, rows: scores.index_select(0, rows).sum(),
    "gather": lambda scores, rows: scores.gather(0, rows[:, None]).sum(),
    "scatter_add": lambda scores, rows: scores.scatter_add(0, rows[:, None], scores).sum(),
    "index_add": lambda scores, rows: scores.index_add(0, rows, scores).sum(),
    "index_put": lambda scores, rows: scores.index_put((rows,), scores).sum(),
    "take": lambda scores, rows: scores.take(rows).sum(),
    "embedding": lambda scores, rows: F.embedding(rows, scores).sum(),
    "embedding_bag": lambda scores, rows: F.embedding_bag(rows[:, None], scores).sum(),
}


@pytest.mark.parametrize("name", BY_ROW_NUMBER)
def test_fewer_rows_put_no_index_out_of_range(name):
    data = [[x, torch.arange(8)] for x, _ in batches(spoil=3)]
    with Kernels() as kernels:
        outcome = fit(Model(lambda model, batch: BY_ROW_NUMBER[name](model.net(batch[0]), batch[1])), data)
    assert outcome.only("nonfinite_input").samples == (2,) and not kernels.refusals


def test_fewer_rows_give_no_nan_to_a_kernel_that_asserts():
    def step(model, batch):
        x = batch[0].nan_to_num()
        scores = model.net((x - x.mean(0)) / x.std(0, correction=0)).sigmoid()  # NaN for one row
        return F.binary_cross_entropy(scores, scores.detach().round()) + (model.net(x) * batch[0]).mean()

    with Kernels() as kernels:
        outcome = fit(Model(step), [[x[1:3], y[1:3]] for x, y in batches(spoil=3)])
    assert outcome.only("nonfinite_input").samples == (1,) and not kernels.refusals


def test_memory_that_dropout_is_about_to_fill_is_no_probability():
    def step(model, batch):
        # Torch leaves this `p` out of the call, since it is the default.
        kept = torch.full_like(batch[0], 7.0).bernoulli_(0.5)
        return (model.net(batch[0] * kept) - batch[1]).square().mean()

    assert fit(Model(step), batches(spoil=3)).only("nonfinite_input").samples == (2,)


class Split(Model):
    """Its second half is on the second device, as `device_map` would put it."""

    def __init__(self):
        super().__init__(Split.loss, head=nn.Linear(1, 4))

    def on_fit_start(self):
        self.head.to("cuda:1")

    def loss(self, batch):
        kept = F.dropout(torch.ones(8, 4, device="cuda:1"), self.rate).sum(1, keepdim=True)
        self.empty_rows = (kept[:, 0] == 0).nonzero().flatten().tolist()
        return (self.head(self.net(batch[0]).to("cuda:1")) / kept).square().mean().to("cuda:0")  # origin


@pytest.mark.cuda(devices=2)
@pytest.mark.parametrize("sync", ["eager", "deferred"])
def test_model_on_two_devices(sync, monkeypatch):
    monkeypatch.setattr(Split, "rate", 0.01, raising=False)
    assert_untouched(Split, guard=GradGuard(sync=sync))
    monkeypatch.setattr(Split, "rate", 0.4)
    outcome = fit(Split(), batches(60), GradGuard(sync=sync))
    assert list(outcome.located("nonfinite_forward").samples) == outcome.model.empty_rows
    assert is_finite(outcome.model)


@pytest.mark.cuda(devices=2)
def test_skip_leaves_the_second_devices_random_state_as_the_step_did(monkeypatch):
    monkeypatch.setattr(Split, "rate", 0.4, raising=False)
    states = []
    for guard in (False, GradGuard("skip")):
        torch.manual_seed(0)
        fit(Split(), batches(30), guard)
        states.append(torch.cuda.get_rng_state(1))
    assert guard.findings and torch.equal(*states)


@pytest.mark.cuda(devices=2)
def test_data_parallel_is_stopped_in_time_and_says_why_it_has_no_line():
    model = nn.DataParallel(nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1), nn.Linear(4, 1)).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with LoopGuard("skip") as guard:
        for x, y in batches(30, spoil=25):
            guard.begin_step(x, y)
            optimizer.zero_grad()
            (model(x.cuda()) - y.cuda()).square().mean().backward()
            optimizer.step()
    (finding,) = guard.findings
    assert is_finite(model) and finding.origin is None and "`nn.DataParallel`" in " ".join(finding.notes)


FLOAT8 = pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)


@FLOAT8
def test_new_float8_memory_is_not_blamed(dtype):
    def step(model, batch):
        gains = torch.empty(4, dtype=dtype, device=DEVICE).copy_(torch.ones(4))
        return mse(model, [batch[0] * gains.float(), batch[1]])

    torch.use_deterministic_algorithms(True)  # which fills new memory with NaN
    try:
        assert fit(Model(step), batches(spoil=3)).only("nonfinite_input").samples == (2,)
    finally:
        torch.use_deterministic_algorithms(False)


@FLOAT8
def test_float8_in_the_batch_the_buffers_and_the_step(dtype):
    def step(model, batch):
        model.last.copy_(batch[0].float().mean(0).nan_to_num())
        return mse(model, [batch[0].T.contiguous().T.clone().float() * model.table.float(), batch[1]])

    def build():
        model = Model(step, table=nn.Parameter(torch.ones(4).to(dtype), requires_grad=False))
        model.register_buffer("last", torch.ones(4).to(dtype))
        return model

    assert_untouched(build, [[x.to(dtype), y] for x, y in batches()])
    assert fit(build(), [[x.to(dtype), y] for x, y in batches(spoil=3)]).only("nonfinite_input").samples == (2,)


def test_cast_that_overflows_float8_is_located():
    def step(model, batch):
        narrow = batch[0].to(torch.float8_e5m2)  # origin
        return mse(model, [narrow.float(), batch[1]])

    assert fit(Model(step), batches(spoil=3, value=1e6)).located("nonfinite_forward").samples == (2,)
