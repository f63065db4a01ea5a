"""Overwritten tensors and freed graphs."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_gradguard import GradGuard, GradGuardError
from tests.harness import Model, assert_untouched, batches, fit, has_related, mse, one_each


def conflict(outcome):
    finding = outcome.located("inplace_conflict", "error")
    assert has_related(finding), outcome.describe()
    assert type(outcome.error) is RuntimeError and "modified by an inplace operation" in str(outcome.error)
    assert "error[inplace_conflict]" in outcome.error.__notes__[0]
    return finding


@pytest.mark.parametrize(
    ("write", "advice"),
    [
        (lambda gate: gate.mul_(2), "out-of-place `mul`"),  # origin
        (lambda gate: gate[:, 0].zero_(), "clone"),  # origin
        (lambda gate: gate.detach().T.add_(1), "share its memory"),  # origin
        (lambda gate: gate.__setitem__(0, 0), "clone"),  # origin
        (lambda gate: torch.add(gate.detach(), 1, out=gate.detach()), "clone"),  # origin
        (lambda gate: torch._foreach_mul_([gate.new_ones(2), gate.detach()], 2), "clone"),  # origin
        (lambda gate: F.relu(gate, inplace=True), "out-of-place `relu`"),  # origin
        (lambda gate: torch.no_grad()(gate.clamp_)(0, 1), "out-of-place `clamp`"),  # origin
    ],
)
def test_write_by_any_route(write, advice):
    def step(model, batch):
        twin = model.net(batch[0]) + 1
        gate = model.net(batch[0]).sigmoid()  # related
        twin.mul_(2)
        gate.data.add_(0)
        if model.index == 4:
            write(gate)
        return (gate + twin).mean()

    finding = conflict(fit(Model(step, net=nn.Linear(4, 3))))
    assert finding.batch_idx == 4 and advice in finding.help


def test_augmented_assignment_gets_a_diff():
    def step(model, batch):
        gate = model.net(batch[0]).sigmoid()  # related
        gate *= batch[1] + 1  # origin
        return gate.mean()

    assert conflict(fit(Model(step))).replacement == "        gate = gate * (batch[1] + 1)  # origin"


def test_of_two_overwritten_operands_only_the_saved_one_counts():
    def step(model, batch):
        hidden, weight = model.net(batch[0]), batch[1].clone()
        product = hidden * weight  # related
        hidden.add_(1)
        weight.add_(1)  # origin
        return product.mean()

    conflict(fit(Model(step)))


def test_boolean_mask_is_named_as_a_batch_field():
    def step(model, batch):
        hidden = model.net(batch["x"]).masked_fill(batch["pad"], 0)  # related
        batch["pad"].logical_not_()  # origin
        return hidden.mean()

    data = [{"x": x, "pad": y > 0} for x, y in batches()]
    assert "batch['pad']" in conflict(fit(Model(step), data)).summary


def test_custom_function():
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            square = x * x
            ctx.save_for_backward(x)
            return square * x

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 3 * ctx.saved_tensors[0] ** 2

    def step(model, batch):
        hidden = model.net(batch[0])
        cube = Cube.apply(hidden)  # related
        hidden += 1  # origin
        return (cube + hidden).mean()

    conflict(fit(Model(step)))


def test_inside_a_reentrant_checkpoint():
    def block(hidden):
        gate = hidden.tanh()  # related
        return gate.add_(1)  # origin

    conflict(fit(Model(lambda m, b: checkpoint(block, m.net(b[0]), use_reentrant=True).mean())))


def test_in_autograd_grad_beside_torch_func():
    def step(model, batch):
        torch.func.grad(lambda x: x.sin().sum())(batch[0])
        gate = model.net(batch[0]).exp()  # related
        gate.sub_(1)  # origin
        return torch.autograd.grad(gate.sum(), model.net.weight, create_graph=True)[0].sum()

    conflict(fit(Model(step)))


def test_write_in_the_modules_hook_names_the_parameter():
    class Clamping(Model):
        def on_before_backward(self, loss):
            with torch.no_grad():
                self.gain.clamp_(0, 2)  # origin

    model = Clamping(lambda m, b: (m.net(b[0]) * m.gain).mean(), gain=nn.Parameter(torch.ones(1)))  # related
    finding = conflict(fit(model))
    assert finding.parameters == ("gain",) and "on_train_batch_end" in finding.help


def test_saved_by_a_hook_before_the_step():
    class Preparing(Model):
        def on_train_batch_start(self, batch, batch_idx):
            self.gate = self.gain.sigmoid()  # related

    def step(model, batch):
        model.gate.mul_(2)  # origin
        return mse(model, batch) * model.gate

    conflict(fit(Preparing(step, gain=nn.Parameter(torch.ones(())))))


def test_error_that_the_step_catches_is_its_own_business():
    def step(model, batch):
        try:
            model.manual_backward(model.net(batch[0]).sigmoid().mul_(2).sum())
        except RuntimeError:
            model.manual_backward(mse(model, batch))
        model.optimizers().step()

    assert_untouched(lambda: Model(step, manual=True))


def through_data(model, batch):
    gate = model.net(batch[0]).sigmoid()  # related
    gate.data.mul_(2)  # origin
    return gate.mean()


def rebinding(model, batch):
    scaled = model.net(batch[0]) * model.gain  # related
    model.gain.data = model.gain.data * 2  # origin
    return scaled.mean()


def fused_step(model, batch):
    first, second = model.optimizers()
    score = model.net(model.other(batch[0]))  # related
    model.manual_backward(score.mean(), retain_graph=True)
    first.step()  # origin
    model.manual_backward(-score.mean())
    second.step()


def fused_each(model):
    return [torch.optim.Adam(net.parameters(), fused=True) for net in (model.net, model.other)]


@pytest.mark.parametrize(
    "build",
    [
        lambda: Model(through_data),
        lambda: Model(rebinding, gain=nn.Parameter(torch.ones(1))),
        lambda: Model(fused_step, fused_each, manual=True, other=nn.Linear(4, 4)),
    ],
)
def test_audit_finds_the_conflicts_that_torch_cannot_see(build):
    fit(build()).assert_silent()
    outcome = fit(build(), guard=GradGuard(audit=True))
    assert has_related(outcome.located("inplace_conflict", "warning")) and outcome.error is None


def test_audit_leaves_harmless_data_writes_alone():
    def step(model, batch):
        model.gain.data.mul_(0.99)
        wide = model.net(batch[0])
        left = wide[:, :1].square() * model.gain
        wide.data[:, 1:].zero_()
        model.gain.data.clamp_(-5, 5)
        return model.norm(left).sum() + model.norm(left * 2).square().mean()

    def build():
        return Model(step, net=nn.Linear(4, 3), gain=nn.Parameter(torch.ones(1)), norm=nn.BatchNorm1d(1))

    assert_untouched(build, guard=GradGuard(audit=True))


def freed(outcome):
    finding = outcome.located("graph_freed", "error")
    assert "second time" in str(outcome.error) and not isinstance(outcome.error, GradGuardError)
    return finding


def test_two_losses_on_one_trunk_may_retain_the_graph():
    def step(model, batch):
        hidden = model.net(batch[0]).tanh()  # related
        model.manual_backward(hidden.mean())  # origin
        model.manual_backward(hidden.square().mean())

    finding = freed(fit(Model(step, manual=True)))
    assert has_related(finding) and "add the losses" in finding.help


def test_second_backward_after_a_step_must_not_retain_the_graph():
    def step(model, batch):
        loss = mse(model, batch)
        for _ in range(2):
            model.manual_backward(loss)  # origin
            model.optimizers().step()

    assert "repeat the forward pass" in freed(fit(Model(step, manual=True))).help


def test_plain_backward_in_automatic_optimization():
    def step(model, batch):
        loss = mse(model, batch)
        loss.backward()  # origin
        return loss

    freed(fit(Model(step)))


def test_running_total_carried_across_batches():
    def step(model, batch):
        model.total = model.total + mse(model, batch)  # origin
        return model.total

    finding = freed(fit(Model(step, total=0.0)))
    assert finding.batch_idx == 1 and "detach `total`" in finding.help


@pytest.mark.cpu(reason="the constructor's tensor stays behind when the model is moved")
def test_tensor_computed_in_the_constructor():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.log_gain = nn.Parameter(torch.zeros(1))
            self.gain = self.log_gain.exp()  # origin

    assert "scaled.gain" in freed(fit(Model(lambda m, b: mse(m, b) * m.scaled.gain.sum(), scaled=Scaled()))).help


def test_tensor_cached_by_a_callback_is_named_but_no_line_is_guessed():
    class Caching(L.Callback):
        def on_train_epoch_start(self, trainer, model):
            model.cached = model.net.bias.exp()

    finding = fit(Model(lambda m, b: mse(m, b) * m.cached.sum()), callbacks=[Caching()]).only("graph_freed")
    assert (finding.origin, finding.certainty) == (None, "unlocated") and "`cached`" in finding.help


def test_replay_does_not_disturb_a_graph_that_is_still_needed():
    def step(model, batch):
        first, second = model.optimizers()
        later = model.other(model.norm(batch[0].nan_to_num())).square().mean()
        model.zero_grad()
        model.manual_backward(model.net(batch[0].nan_to_num()).mean() + batch[0].sum())
        first.step()
        model.manual_backward(later)
        second.step()

    model = Model(step, one_each("net", "other"), manual=True, other=nn.Linear(4, 1))
    model.norm = nn.BatchNorm1d(4, affine=False)
    outcome = fit(model, batches(spoil=3))
    outcome.only("nonfinite_input", "warning")
    assert outcome.error is None
