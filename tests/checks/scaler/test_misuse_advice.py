"""The advice on a loss scaler. Each program is the list of calls that its step makes."""

import pytest
import torch
from torch import nn

from tests.checks.cures import advised, assert_trains
from tests.harness import DEVICE, Model, batches, fit, fp16, line_of, mse, one_each, sgd

KIND = "scaler_misuse"


def fused(model):
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, fused=True)


class Scripted(Model):
    """``script`` names its methods. `name@13` runs on batches 1 and 3 only; `a>b` calls `b` if `a` raises."""

    def __init__(self, script, optimizers=sgd, own=True, hook="", **parts):
        super().__init__(Scripted.run, optimizers, manual=True, **parts)
        self.script, self.hook, self.own = script, hook, torch.amp.GradScaler(DEVICE, 1024.0) if own else None

    def run(self, batch):
        self.batch = batch
        self.play(self.script)

    def play(self, script):
        for call in script.split():
            names, _, when = call.partition("@")
            name, _, handler = names.partition(">")
            if not when or str(self.index) in when:
                try:
                    getattr(self, name)()
                except LookupError:
                    self.play(handler)

    def on_before_optimizer_step(self, optimizer):
        self.play(self.hook)

    @property
    def scaler(self):
        return self.own or self.trainer.precision_plugin.scaler

    @property
    def raw(self):
        return self.trainer.optimizers[0]

    def loss(self):
        with torch.autocast(DEVICE, torch.float16):
            return mse(self, self.batch)

    def back(self):
        self.scaler.scale(self.loss()).backward() if self.own else self.manual_backward(self.loss())

    def plain_back(self):
        self.loss().backward()  # plain_back

    def unscale(self):
        self.scaler.unscale_(self.raw)  # unscale

    def again(self):
        self.scaler.unscale_(self.raw)  # again

    def unscale_wrapper(self):
        self.scaler.unscale_(self.optimizers())  # unscale_wrapper

    def clip(self):
        nn.utils.clip_grad_norm_(self.parameters(), 1.0)  # clip

    def take(self):
        self.scaler.step(self.raw) if self.own else self.optimizers().step()  # take

    def retake(self):
        self.scaler.step(self.raw) if self.own else self.optimizers().step()  # retake

    def take_wrapper(self):
        self.scaler.step(self.optimizers())

    def take_raw(self):
        self.raw.step()  # take_raw

    def update(self):
        self.scaler.update()  # update

    def zero(self):
        self.zero_grad()

    def wipe(self):
        self.zero_grad(set_to_none=False)

    def fail(self):
        raise LookupError


class Refusing(torch.optim.SGD):
    def __init__(self, model):
        super().__init__(model.parameters(), lr=0.01)
        self.index = lambda: model.index

    def step(self, closure=None):
        if self.index() == 1:
            raise LookupError
        return super().step(closure)


def own(script, optimizers=sgd):
    return lambda: (Scripted(script, optimizers), {})


def lightnings(script, optimizers=sgd, hook=""):
    return lambda: (Scripted(script, optimizers, own=False, hook=hook), fp16())


SOUND = own("back unscale clip take update zero")
IN_HOOK = lightnings("back take zero", hook="clip")
FUSED_IN_HOOK = lightnings("back take zero", fused, hook="unscale clip")
SKIPPED, MISSING = "also where the step is skipped", "call `scaler.update()` after this step"
EARLY, REMOVE = "only after the last backward", "remove this `unscale_`, and read or clip"
CAUGHT = "after catching one"

# The broken program, the call to blame, words of the advice, and the programs that follow it.
CASES = {
    "update skipped with the step": (
        own("back unscale clip take@023 update@023 zero"),
        "unscale",
        SKIPPED,
        [own("back unscale clip take@023 update zero")],
    ),
    "update skipped, zeroed in place": (
        own("wipe back unscale clip take@013 update@013"),
        "unscale",
        SKIPPED,
        [own("wipe back unscale clip take@013 update")],
    ),
    "update skipped, no error": (
        own("back unscale@1 take@023 update@023 zero"),
        "unscale",
        SKIPPED,
        [own("back unscale@1 take@023 update zero")],
    ),
    "update skipped, Lightning's scaler": (
        lightnings("back unscale clip take@023 zero", fused),
        "unscale",
        SKIPPED,
        [lightnings("back unscale clip take@023 update@1 zero", fused)],
    ),
    "update skipped, gradients kept": (
        own("back unscale take@023 update@023 zero@023"),
        "unscale",
        "call `scaler.update()` and `zero_grad`",
        [own("back unscale take@023 update zero")],
    ),
    "no update, next unscale": (own("back unscale clip take zero"), "take", MISSING, [SOUND]),
    "no update, next step": (own("back take zero"), "take", MISSING, [own("back take update zero")]),
    "no update, fused": (own("back take zero", fused), "take", MISSING, [own("back take update zero", fused)]),
    "no update between two rounds": (
        own("back take zero back retake update zero"),
        "take",
        MISSING,
        [own("back take update zero back retake update zero")],
    ),
    "every micro-batch": (
        own("back unscale clip take@13 update@13 zero@13"),
        "unscale",
        EARLY,
        [own("back unscale@13 clip@13 take@13 update@13 zero@13")],
    ),
    "micro-batches after zeroing in place": (
        own("back unscale clip take@013 update@013 wipe@013"),
        "unscale",
        EARLY,
        [own("back unscale@013 clip@013 take@013 update@013 wipe@013")],
    ),
    "micro-batches of one step": (
        own("back unscale back again take update zero"),
        "unscale",
        EARLY,
        [own("back back again take update zero")],
    ),
    "first micro-batch, no error": (
        own("back unscale back take update zero"),
        "unscale",
        EARLY,
        [own("back back unscale take update zero")],
    ),
    "every micro-batch, Lightning's scaler": (
        lightnings("back unscale clip take@13 zero@13"),
        "unscale",
        REMOVE,
        [lightnings("back take@13 zero@13", hook="clip")],
    ),
    "twice": (own("back unscale clip again take update zero"), "again", "the first one serves", [SOUND]),
    "twice, Lightning's scaler": (lightnings("back unscale clip take zero"), "unscale", REMOVE, [IN_HOOK]),
    "twice, in the hook": (lightnings("back take zero", hook="unscale clip"), "unscale", REMOVE, [IN_HOOK]),
    "wrapper, Lightning's scaler": (lightnings("back unscale_wrapper take zero"), "unscale_wrapper", REMOVE, [IN_HOOK]),
    "wrapper, fused": (
        lightnings("back unscale_wrapper clip take zero", fused),
        "unscale_wrapper",
        "if the optimizer is fused, call `unscale_` there first",
        [FUSED_IN_HOOK],
    ),
    "wrapper": (
        own("back unscale_wrapper clip take update zero"),
        "unscale_wrapper",
        "the same object",
        [SOUND, own("back unscale_wrapper clip take_wrapper update zero")],
    ),
    "unscale after the step": (
        own("back take unscale update zero"),
        "unscale",
        "has unscaled the gradients already",
        [own("back take update zero")],
    ),
    "two steps": (
        own("back take retake update zero"),
        "retake",
        "remove this step",
        [own("back take update zero"), own("back take update zero back retake update zero")],
    ),
    "two steps, Lightning's scaler": (
        lightnings("back take retake zero"),
        "retake",
        "a new backward before each step",
        [lightnings("back take zero back retake zero")],
    ),
    "hook's exception swallowed": (
        lightnings("back take zero", Refusing),
        "take",
        CAUGHT,
        [lightnings("back take>update zero", Refusing)],
    ),
    "optimizer's exception swallowed": (
        own("back unscale take update@023 zero", Refusing),
        "take",
        CAUGHT,
        [own("back unscale take>update update@023 zero", Refusing)],
    ),
    "exception swallowed, no error": (
        own("back take update@023 zero", Refusing),
        "take",
        CAUGHT,
        [own("back take>update update@023 zero", Refusing)],
    ),
    "exception swallowed before the step": (
        own("back unscale fail@1 take@023 update@023 zero"),
        "unscale",
        "or an `except`",
        [own("back unscale fail>update@1 take@023 update@023 zero")],
    ),
    "plain backward": (
        own("back plain_back take update zero"),
        "plain_back",
        "`scaler.scale(loss).backward()`",
        [own("back back take update zero")],
    ),
    "plain backward, Lightning's scaler": (
        lightnings("plain_back take zero"),
        "plain_back",
        "`self.manual_backward(loss)`",
        [lightnings("back take zero")],
    ),
    "raw step": (own("back take_raw zero"), "take_raw", "`scaler.step(optimizer)` and `scaler.update()`", [SOUND]),
    "raw step, Lightning's scaler": (lightnings("back take_raw zero"), "take_raw", "`self.optimizers()`", [IN_HOOK]),
    "clip": (own("back clip take update zero"), "clip", "`scaler.unscale_(optimizer)` first", [SOUND]),
    "clip, Lightning's scaler": (lightnings("back clip take zero"), "clip", "on_before_optimizer_step", [IN_HOOK]),
    "clip, fused": (lightnings("back clip take zero", fused), "clip", "there first", [FUSED_IN_HOOK]),
    "update with no step": (
        own("back take@13 update zero@13"),
        "update",
        "only after `scaler.step`",
        [own("back take@13 update@13 zero@13")],
    ),
    "update after Lightning's": (lightnings("back take update zero"), "update", "remove this call", [IN_HOOK]),
}


def assert_right_size(model, data=None, **options):
    """A gradient that is wrong by the scale moves the weights too, but by far too much or too little."""
    before = model.net.weight.detach().clone()
    assert_trains(model, data, **options)
    assert 2e-3 < (model.net.weight - before).norm() < 1


@pytest.mark.parametrize("name", CASES)
def test_call_is_blamed_and_the_advice_cures_it(name):
    broken, call, words, cures = CASES[name]
    model, options = broken()
    finding = advised(fit(model, batches(4), **options), KIND, words)
    assert line_of(finding.origin).endswith(f"# {call}\n")
    for cure in cures:
        model, options = cure()
        assert_right_size(model, **options)


def test_unscale_after_every_automatic_backward():
    class Clipping(Model):
        def on_after_backward(self):
            self.trainer.precision_plugin.scaler.unscale_(self.trainer.optimizers[0])

    class InHook(Model):
        def on_before_optimizer_step(self, optimizer):
            nn.utils.clip_grad_norm_(self.parameters(), 1.0)

    finding = advised(fit(Clipping(), accumulate_grad_batches=2, **fp16()), KIND, REMOVE, at="unscale_")
    assert "still accumulate" in finding.summary
    assert_right_size(InHook(), accumulate_grad_batches=2, **fp16())


@pytest.mark.parametrize("script", ["back unscale clip take zero", "back take zero", "back unscale take@023 zero"])
def test_update_in_a_hook_after_the_batch_is_no_fault(script):
    class Late(Scripted):
        def on_train_batch_end(self, *_):
            self.update()

    assert_right_size(Late(script))


def test_two_optimizers_share_one_update():
    def build(updates):
        def step(model, batch):
            model.zero_grad()
            model.scaler.scale(mse(model, batch) + model.other(batch[0]).square().mean()).backward()
            for optimizer in model.trainer.optimizers:
                model.scaler.step(optimizer)
            if updates:
                model.scaler.update()

        parts = {"other": nn.Linear(4, 1), "scaler": torch.amp.GradScaler(DEVICE, 64.0, growth_interval=1)}
        return Model(step, one_each("net", "other"), manual=True, **parts)

    advised(fit(build(False)), KIND, "after the last of them", at="scaler.step")
    assert_right_size(build(True))


def test_scale_that_changes_between_two_steps():
    def step(model, batch):
        model.zero_grad()
        optimizers = model.optimizers()
        for number, net in enumerate((model.net, model.other)):
            model.manual_backward((net(batch[0]) - batch[1]).square().mean())
            if model.at_once:
                optimizers[number].step()
        for optimizer in () if model.at_once else optimizers if isinstance(optimizers, list) else [optimizers]:
            optimizer.step()

    def groups(model):
        return torch.optim.SGD([{"params": net.parameters()} for net in (model.net, model.other)], lr=0.01)

    def build(optimizers, at_once=False):
        return Model(step, optimizers, manual=True, other=nn.Linear(4, 1), at_once=at_once)

    each = one_each("net", "other")
    advised(fit(build(each), **fp16(growth_interval=3)), KIND, "its own step", "several groups")
    assert_right_size(build(each, at_once=True), **fp16(growth_interval=3))
    assert_right_size(build(groups), **fp16(growth_interval=3))


def test_half_weights():
    model = Model(net=nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 1))).half()
    advised(fit(model, **fp16()), KIND, "`p.data = p.data.float()`")
    model.zero_grad()
    for p in model.net[1].parameters():
        p.data = p.data.float()
    assert_trains(model, **fp16())


def test_collapse_is_cured_by_the_advice_on_its_cause():
    def build(eps):
        return Model(lambda m, b: mse(m, b) + (m.net(b[0]).float() * 0 + eps).sqrt().mean())

    advised(fit(build(0), batches(20), **fp16()), "scale_collapse", "`(x + 1e-6).sqrt()`")
    assert_right_size(build(1e-6), **fp16())
