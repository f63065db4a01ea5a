"""The advice on cut graphs, idle optimizers and parameters that no optimizer holds."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Bernoulli, Categorical, Normal
from torch.utils.checkpoint import checkpoint
from torchmetrics.functional.classification import binary_accuracy

from lightning_gradguard import GradGuard
from tests.checks.cures import advised, assert_trains
from tests.harness import Model, batches, fit, fp16, mse, one_each

pytestmark = pytest.mark.filterwarnings(
    "ignore:Converting a tensor with requires_grad=True", "ignore:None of the inputs", "ignore:To copy construct"
)
CUT, IDLE = "graph_cut", "optimizer_without_gradients"


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.x = x
        return x @ (weight if torch.is_tensor(weight) else weight.weight).T

    @staticmethod
    def backward(ctx, gradient):
        return None, gradient.T @ ctx.x


def on_output(function):
    return lambda net, x: function(net(x))


def with_gradients_off(mode):
    def forward(net, x):
        with mode():
            z = net(x)
        return z.clone()

    return forward


def reinforce(distribution):
    sample = distribution.sample()
    return distribution.log_prob(sample) * (sample + 1)


def plain(net, x):
    return net(x)


def targets(z):
    return (torch.arange(z.numel(), device=z.device) % 2).view_as(z)


def soft_dice(z):
    return 1 - 2 * (z.sigmoid() * targets(z)).sum() / (z.sigmoid() + targets(z)).sum()


# What cuts the output, words of the advice, and each way of following it.
OUTPUTS = {
    "item": (lambda z: torch.ones(()) * z.mean().item(), "give the loss the tensor", lambda z: z.mean()),
    "math": (lambda z: torch.full((), math.exp(z.mean())), "`torch` has what `math` has", lambda z: z.mean().exp()),
    "list": (lambda z: torch.tensor([r.sum() for r in z]), "torch.stack", lambda z: torch.stack([r.sum() for r in z])),
    "copy": (torch.tensor, "use the tensor as it is", lambda z: z),
    "numpy": (lambda z: torch.from_numpy(np.tanh(z.detach().cpu().numpy())), "in torch ops", torch.tanh),
    "detach": (lambda z: z.detach() * 2, "detach only what is logged", lambda z: z * 2),
    "data": (lambda z: z.data * 2, "remove it", lambda z: z * 2),
    "argmax": (
        lambda z: F.one_hot(z.argmax(1), 3).float()[:, 0],
        "gumbel_softmax",
        lambda z: z.softmax(1)[:, 0],
        lambda z: F.gumbel_softmax(z, hard=True)[:, 0] + 1,
    ),
    "normal": (
        lambda z: Normal(z, 1).sample(),
        "`rsample()` of a continuous",
        lambda z: Normal(z, 1).rsample(),
    ),
    "categorical": (
        lambda z: Categorical(logits=z).sample().float(),
        "log_prob(sample) * cost",
        lambda z: reinforce(Categorical(logits=z)),
    ),
    "multinomial": (
        lambda z: z.softmax(1).multinomial(1).float(),
        "for a discrete one",
        lambda z: reinforce(Categorical(z.softmax(1))),
    ),
    "bernoulli": (lambda z: Bernoulli(logits=z).sample(), "log_prob", lambda z: reinforce(Bernoulli(logits=z))),
    "threshold": (
        lambda z: (z > 0).float(),
        "x + (hard - x).detach()",
        torch.sigmoid,
        lambda z: z + ((z > 0).float() - z).detach(),
    ),
    "metric": (
        lambda z: 1 - binary_accuracy(z.sigmoid(), targets(z)),
        "a differentiable stand-in",
        lambda z: F.binary_cross_entropy_with_logits(z, targets(z).float()),
        soft_dice,
    ),
}
FORWARDS = {name: (on_output(cut), words, *map(on_output, cures)) for name, (cut, words, *cures) in OUTPUTS.items()} | {
    "no_grad": (with_gradients_off(torch.no_grad), "outside `torch.no_grad()`", plain),
    "inference_mode": (with_gradients_off(torch.inference_mode), "`torch.inference_mode()`", plain),
    "checkpoint": (
        lambda net, x: checkpoint(net, x, use_reentrant=True),
        "use_reentrant=False",
        lambda net, x: checkpoint(net, x, use_reentrant=False),
    ),
    "custom function": (
        lambda net, x: Product.apply(x, net),
        "pass the parameters to `apply`",
        lambda net, x: Product.apply(x, net.weight),
    ),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_cut_that_raises(name):
    def build(forward):
        return Model(lambda m, b: forward(m.net, b[0]).square().mean(), net=nn.Linear(4, 3, bias=False))

    broken, words, *cures = FORWARDS[name]
    assert advised(fit(build(broken)), CUT, words).origin.line
    for cure in cures:
        assert_trains(build(cure))


def with_branch(forward):
    return Model(lambda m, b: mse(m, b) + forward(m.branch, b[0]).square().mean(), branch=nn.Linear(4, 3))


@pytest.mark.parametrize("wrap", [lambda z: nn.Parameter(z), lambda z: torch.autograd.Variable(z, requires_grad=True)])
def test_wrapped_output(wrap):
    advised(fit(with_branch(on_output(wrap))), CUT, "use the computed tensor as it is")
    assert_trains(with_branch(plain), batches(12))


def test_branch_that_should_not_train():
    model = with_branch(with_gradients_off(torch.no_grad))
    advised(fit(model, batches(12)), CUT, "freeze it with `requires_grad_(False)`")
    model.branch.requires_grad_(False)
    assert_trains(model, batches(12))


def test_forward_pass_before_the_toggle():
    def build(toggles_first):
        def step(model, batch):
            critic, generator = model.optimizers()
            model.toggle_optimizer(critic)
            fake = model.other(batch[0])
            model.manual_backward(model.net(fake.detach()).square().mean())
            critic.step()
            model.untoggle_optimizer(critic)
            model.toggle_optimizer(generator)
            model.manual_backward(model.net(model.other(batch[0]) if toggles_first else fake).mean())
            generator.step()
            model.untoggle_optimizer(generator)
            model.zero_grad()

        return Model(step, one_each("net", "other"), manual=True, other=nn.Linear(4, 4))

    advised(fit(build(False)), CUT, "toggle their optimizer first")
    assert_trains(build(True), batches(12))


def test_cut_with_no_replay_to_find_it():
    def build(cut):
        return Model(lambda m, b: cut(mse(m, b)))

    advised(fit(build(torch.Tensor.detach), guard=GradGuard(replay=False)), CUT, "look between", "`.detach()`")
    assert_trains(build(lambda loss: loss), guard=GradGuard(replay=False))


def test_everything_is_frozen():
    model = Model().requires_grad_(False)
    advised(fit(model), CUT, "`requires_grad_(True)`")
    assert_trains(model.requires_grad_(True))


def test_only_frozen_modules_feed_the_loss():
    model = Model(spare=nn.Linear(1, 1))
    model.net.requires_grad_(False)
    advised(fit(model), CUT, "are not frozen")
    assert_trains(model.requires_grad_(True), moving=["net.weight"])


def manual(model, batch):
    model.optimizers().zero_grad()
    model.manual_backward(mse(model, batch))
    model.optimizers().step()


def test_gradients_turned_off_by_a_hook():
    class Leaking(Model):
        def on_train_batch_start(self, *_):
            torch.set_grad_enabled(False)

    class Scoped(Model):
        def on_train_batch_start(self, *_):
            with torch.set_grad_enabled(False):
                self.net.weight.clamp_(-9, 9)

    with torch.enable_grad():
        advised(fit(Leaking(manual, manual=True)), CUT, "use it as a `with` block")
    assert_trains(Scoped(manual, manual=True))


@pytest.mark.parametrize("options", [dict, fp16])
def test_batch_with_nothing_to_learn_from(options):
    def build(instead):
        return Model(lambda m, b: instead(m.net(b[0])) if m.index == 2 else mse(m, b))

    advised(fit(build(lambda z: torch.tensor(0.0, device=z.device)), **options()), CUT, "0 * output.sum()", "None")
    assert_trains(build(lambda output: 0 * output.sum()), **options())
    assert_trains(build(lambda output: None), **options())


def scripted(script, **parts):
    """Two optimizers. Each word is a call, and the number of its optimizer; with `?`, on odd batches only."""

    def step(model, batch):
        for word in script.split():
            name, number = word.rstrip("?")[:-1], int(word.rstrip("?")[-1])
            optimizer, net = model.optimizers()[number], (model.net, model.other)[number]
            if word.endswith("?") and not model.index % 2:
                continue
            if name == "back":
                model.manual_backward((net(batch[0]) - batch[1]).square().mean())
            elif name == "both":
                model.manual_backward(mse(model, batch) + model.other(batch[0]).square().mean())
            elif name.endswith("toggle"):
                getattr(model, f"{name}_optimizer")(optimizer)
            else:
                getattr(optimizer, name)()

    return Model(step, one_each("net", "other"), manual=True, other=nn.Linear(4, 1), **parts)


SOUND = "back0 step0 zero_grad0 back1 step1 zero_grad1"
SCRIPTS = {
    "toggled": (
        "toggle0 both0 step1 untoggle0",
        "toggle this optimizer",
        "toggle0 both0 step0 zero_grad0 untoggle0 toggle1 both1 step1 zero_grad1 untoggle1",
    ),
    "cleared": (
        "back0 step0 zero_grad0 back1 zero_grad1 step1",
        "before backward or after the step",
        SOUND,
        "back0 step0 zero_grad0 zero_grad1 back1 step1",
    ),
    "no backward": (
        "step0 zero_grad0",
        "call `self.manual_backward(loss)` first",
        SOUND,
        "both0? step0? step1? zero_grad0 zero_grad1",
    ),
    "unreached": (
        "back0 step0 zero_grad0 back1? step1 zero_grad1",
        "backpropagate this optimizer's loss",
        SOUND,
        "back0 step0 zero_grad0 back1? step1? zero_grad1",
    ),
}


@pytest.mark.parametrize("reason", SCRIPTS)
def test_idle_optimizer(reason):
    broken, words, *cures = SCRIPTS[reason]
    assert advised(fit(scripted(broken), **fp16()), IDLE, words).evidence["reason"] == reason
    for cure in cures:
        assert_trains(scripted(cure), **fp16())


def test_bad_step_dropped_by_clearing_its_gradients():
    class Dropping(Model):
        def on_after_backward(self):
            if not self.net.weight.grad.isfinite().all():
                self.zero_grad()

    last = fit(Dropping(), batches(4, spoil=2), **fp16()).alarms[-1]
    assert last.kind == IDLE and 'use `action="skip"`' in last.help
    model = Model()
    before = model.net.weight.detach().clone()
    outcome = fit(model, batches(4, spoil=2), GradGuard("skip"), **fp16())
    assert outcome.error is None and [finding.kind for finding in outcome.alarms] == ["nonfinite_input"]
    assert model.net.weight.isfinite().all() and not model.net.weight.equal(before)


@pytest.mark.parametrize(
    "is_bad",
    [lambda loss: not loss.isfinite(), lambda loss: torch.isnan(loss), lambda loss: math.isnan(loss.item())],
    ids=["isfinite", "isnan", "item"],
)
@pytest.mark.parametrize("manual", [False, True])
def test_every_loss_is_dropped_for_being_nan(is_bad, manual):
    def step(model, batch):
        model.zero_grad()
        if is_bad(loss := mse(model, batch)):
            loss = torch.tensor(0.0, requires_grad=True, device=loss.device)
        if not manual:
            return loss
        model.manual_backward(loss)
        return model.optimizers().step()

    data = batches(18, spoil=range(3, 15))
    advised(fit(Model(step, manual=manual), data), IDLE, "let the bad loss through", 'action="skip"', at="loss")
    outcome = fit(Model(), data, GradGuard("skip", max_consecutive_skips=12, max_skip_share=1))
    assert outcome.error is None and outcome.only("nonfinite_input").records[0]["index"] == 3


def test_nan_that_is_only_logged_is_not_why_an_optimizer_is_idle():
    def step(model, batch):
        model.logged = (model.other(batch[0]).sum() * torch.nan).item()
        return torch.tensor(0.0, requires_grad=True, device=batch[0].device)

    outcome = fit(Model(step, one_each("net"), other=nn.Linear(4, 1)), batches(12))
    assert [finding.evidence["reason"] for finding in outcome.alarms if finding.kind == IDLE] == ["unreached"]


def test_frozen_optimizer():
    model = scripted("both0 step0 step1 zero_grad0 zero_grad1")
    model.other.requires_grad_(False)
    advised(fit(model, batches(12)), IDLE, "`requires_grad_(True)`")
    assert_trains(model.requires_grad_(True), batches(12))


def test_stale_optimizer():
    model = Model(optimizers=lambda m: torch.optim.SGD(copy.deepcopy(m.net).parameters(), lr=0.01))
    advised(fit(model, **fp16()), IDLE, "the parameters that the forward pass uses")
    assert_trains(Model(), **fp16())


def test_parameters_in_no_optimizer():
    def build(holder):
        gain = nn.Parameter(torch.ones(()))
        return Model(
            lambda m, b: mse(m, b) * m.gain, lambda m: torch.optim.SGD(holder(m).parameters(), 0.01), gain=gain
        )

    advised(fit(model := build(lambda m: m.net)), "unoptimized_parameters", "add them", "`requires_grad_(False)`")
    assert_trains(build(lambda m: m), batches(12))
    model.gain.requires_grad_(False)
    assert_trains(model, batches(12))
