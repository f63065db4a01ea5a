"""The advice on overwritten tensors and freed graphs."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_gradguard import GradGuard
from tests.checks.cures import advised, assert_trains
from tests.harness import Model, fit, mse, one_each

CONFLICT, FREED = "inplace_conflict", "graph_freed"


def augmented(gate):
    gate *= 2
    return gate


def assigned(gate):
    gate[0] = 0
    return gate


def through_a_slice(gate):
    return gate[:, :2].mul_(2)


def into(gate, out):
    with torch.no_grad():
        torch.add(gate, 1, out=out)
    return gate


def first_row(gate):
    return (torch.arange(8, device=gate.device) == 0)[:, None]


# What overwrites the output of a sigmoid, words of the advice, and each way of following it.
WRITES = {
    "augmented": (augmented, "write the result to a new tensor", lambda gate: gate * 2),
    "method": (lambda gate: gate.mul_(2), "out-of-place `mul`", lambda gate: gate.mul(2), lambda g: g.clone().mul_(2)),
    "function": (lambda gate: F.leaky_relu(gate, inplace=True), "out-of-place `leaky_relu`", F.leaky_relu),
    "list": (
        lambda gate: torch._foreach_mul_([gate], 2)[0],
        "out-of-place `mul`",
        lambda gate: gate.mul(2),
    ),
    "no out-of-place form": (
        lambda gate: gate + gate.uniform_(),
        "`.clone()` the tensor first, and change the clone",
        lambda gate: gate + gate.clone().uniform_(),
    ),
    "slice": (through_a_slice, "`.clone()` the tensor before changing it", lambda gate: through_a_slice(gate.clone())),
    "alias": (lambda gate: gate * gate.detach().add_(1), "share its memory", lambda g: g * g.detach().clone().add_(1)),
    "row": (assigned, "`.clone()` the tensor before", lambda gate: assigned(gate.clone())),
    "assignment": (
        lambda gate: gate.index_put_((first_row(gate)[:, 0],), gate.new_zeros(())),
        "`torch.where` or `torch.stack`",
        lambda gate: gate.clone().index_put_((first_row(gate)[:, 0],), gate.new_zeros(())),
        lambda gate: torch.where(first_row(gate), 0, gate),
        lambda gate: torch.stack([gate[0] * 0, *gate[1:]]),
    ),
    "out": (lambda gate: into(gate, gate), "drop `out=`", lambda gate: into(gate, None)),
}


@pytest.mark.parametrize("name", WRITES)
def test_write_to_an_activation(name):
    def build(write):
        return Model(lambda m, b: write(m.net(b[0]).sigmoid()).mean(), net=nn.Linear(4, 3))

    broken, words, *cures = WRITES[name]
    advised(fit(build(broken)), CONFLICT, words)
    for cure in cures:
        assert_trains(build(cure))


def test_write_that_was_not_located():
    def build(write):
        return Model(lambda m, b: write(m.net(b[0]).sigmoid(), 2).mean())

    advised(fit(build(torch.Tensor.mul_), guard=GradGuard(replay=False)), CONFLICT, "look for in-place ops")
    assert_trains(build(torch.mul), guard=GradGuard(replay=False))


def test_module_that_works_in_place():
    def build(inplace):
        return Model(net=nn.Sequential(nn.Linear(4, 1), nn.Sigmoid(), nn.Dropout(0.1, inplace=inplace)))

    advised(fit(build(True)), CONFLICT, "build `net.2` with `inplace=False`")
    assert_trains(build(False))


def test_max_norm():
    def build(read):
        def step(model, batch):
            direct = model.net(batch[0]) @ read(model.table.weight)[:1]
            return (direct + model.table(torch.arange(8, device=model.device))).square().mean()

        return Model(step, table=nn.Embedding(8, 3, max_norm=1.0))

    advised(fit(build(lambda weight: weight)), CONFLICT, "`weight.clone()`")
    assert_trains(build(torch.clone))


class Gained(Model):
    """Clamps its gain at the named point."""

    def __init__(self, when, read=lambda gain: gain):
        super().__init__(Gained.run, gain=nn.Parameter(torch.ones(1)))
        self.when, self.read = when, read

    def run(self, batch):
        loss = (self.net(batch[0]) * self.read(self.gain)).square().mean()
        self.clamp("step")
        return loss

    @torch.no_grad()
    def clamp(self, now):
        if now == self.when:
            self.gain.clamp_(0, 2)

    def on_before_backward(self, loss):
        self.clamp("before backward")

    def on_after_backward(self):
        self.clamp("after backward")

    def on_train_batch_end(self, *_):
        self.clamp("batch end")


def test_write_in_a_hook():
    advised(fit(Gained("before backward")), CONFLICT, "move the write to `on_train_batch_end`")
    assert_trains(Gained("batch end"))


def test_write_to_a_parameter():
    advised(fit(Gained("step")), CONFLICT, "make this write after backward", "a `.clone()` of it")
    assert_trains(Gained("after backward"))
    assert_trains(Gained("step", torch.clone))


def players(script):
    """A critic and a generator. Each word is a part of their step."""

    def step(model, batch):
        critic, generator = model.optimizers()
        model.zero_grad()
        fake = model.other(batch[0]).tanh()
        for word in script.split():
            if word == "score":
                score = model.net(fake)
            elif word == "criticise":
                model.manual_backward(model.net(fake.detach()).square().mean())
            elif word == "criticise_attached":
                model.manual_backward(model.net(fake).square().mean())
            elif word == "generate":
                model.manual_backward(-score.mean())
            else:
                {"critic": critic, "generator": generator}[word].step()

    return Model(step, one_each("net", "other"), manual=True, other=nn.Linear(4, 4))


def test_step_between_forward_and_backward():
    advised(fit(players("score criticise critic generate generator")), CONFLICT, "before this step", "repeat the")
    assert_trains(players("score criticise generate critic generator"))
    assert_trains(players("score criticise critic score generate generator"))


def test_tensor_that_both_players_share():
    advised(fit(players("criticise_attached critic score generate generator")), FREED, "`.detach()` the shared tensor")
    assert_trains(players("criticise critic score generate generator"))


def recurrent(carry, retain):
    def step(model, batch):
        model.zero_grad()
        state = model.cell(batch[0], model.state)
        model.state = carry(state)
        model.manual_backward((model.net(state) - batch[1]).square().mean(), retain_graph=retain)
        model.optimizers().step()

    return Model(step, manual=True, cell=nn.GRUCell(4, 4), state=None)


@pytest.mark.parametrize(
    ("retain", "kind", "words"),
    [(True, CONFLICT, "`state = state.detach()`), and remove `retain_graph=True`"), (False, FREED, "detach `state`")],
)
def test_state_carried_to_the_next_batch(retain, kind, words):
    advised(fit(recurrent(lambda state: state, retain)), kind, words)
    assert_trains(recurrent(torch.Tensor.detach, False))


def test_freed_graph_that_was_not_located():
    outcome = fit(recurrent(lambda state: state, False), guard=GradGuard(replay=False))
    advised(outcome, FREED, "kept from one backward to the next")
    assert_trains(recurrent(torch.Tensor.detach, False), guard=GradGuard(replay=False))


class Caching(Model):
    def __init__(self, when, retain=False):
        super().__init__(Caching.run, manual=True, root=nn.Parameter(torch.ones(())))
        self.when, self.retain = when, retain

    def compute(self):
        self.gain = self.root.square().detach() if self.when == "detached" else self.root.square()

    def on_train_start(self):
        self.compute()

    def run(self, batch):
        if self.when == "every step":
            self.compute()
        self.zero_grad()
        self.manual_backward(mse(self, batch) * self.gain, retain_graph=self.retain)
        self.optimizers().step()


@pytest.mark.parametrize(
    ("retain", "kind", "words"), [(True, CONFLICT, "compute `gain` anew"), (False, FREED, "compute `gain` inside")]
)
def test_tensor_computed_once(retain, kind, words):
    advised(fit(Caching("once", retain)), kind, words, "detach it")
    assert_trains(Caching("every step"))
    assert_trains(Caching("detached"), moving=["net.weight"])


def test_two_losses_on_one_trunk():
    def build(backward):
        def step(model, batch):
            model.zero_grad()
            hidden = model.net(batch[0]).tanh()
            backward(model.manual_backward, hidden.mean(), hidden.square().mean())
            model.optimizers().step()

        return Model(step, manual=True)

    advised(fit(build(lambda back, a, b: (back(a), back(b)))), FREED, "add the losses", "the first `retain_graph=True`")
    assert_trains(build(lambda back, a, b: back(a + b)))
    assert_trains(build(lambda back, a, b: (back(a, retain_graph=True), back(b))))


def test_second_backward_after_a_step():
    def build(repeats):
        def step(model, batch):
            loss = mse(model, batch)
            for _ in range(2):
                model.zero_grad()
                model.manual_backward(mse(model, batch) if repeats else loss)
                model.optimizers().step()

        return Model(step, manual=True)

    advised(fit(build(False)), FREED, "repeat the forward pass")
    assert_trains(build(True))
