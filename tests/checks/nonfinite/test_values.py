"""A NaN or an infinity is traced to its op, its line and its rows."""

import collections
import dataclasses
import math
import os
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_gradguard import GradGuard, GradGuardError
from tests.harness import (
    ASSERTS,
    DEVICE,
    Model,
    adam,
    batches,
    fit,
    has_related,
    is_finite,
    mse,
    normed,
    one_each,
    state_of,
)

INF = math.inf


def through(op):
    """A model whose output is exactly 0 in row 2 of batch 3, and goes through ``op``."""

    def step(model, batch):
        return op(model.net(batch[0])).mean()

    return fit(Model(step, net=nn.Linear(4, 3, bias=False)), batches(spoil=3, value=0.0))


def zero_rows(z):
    return (z == 0).all(1, keepdim=True)


FORWARD = {
    "log": (lambda z: z.abs().log(), "clamp_min"),  # origin
    "div": (lambda z: z / z.abs().sum(1, keepdim=True), "divisor"),  # origin
    "reciprocal": (lambda z: 1 / z, "divisor"),  # origin
    "rsqrt": (lambda z: z.square().rsqrt(), "away from zero"),  # origin
    "sqrt": (lambda z: (z.square() + 1 - 2 * zero_rows(z)).sqrt(), "zero or more"),  # origin
    "pow": (lambda z: (z.square() + 1 - 2 * zero_rows(z)) ** 1.5, "fractional power"),  # origin
    "exp": (lambda z: (z + 100 * zero_rows(z)).exp(), "log space"),  # origin
    "acos": (lambda z: (z.tanh() / 2 + 1.001 * zero_rows(z)).acos(), "inside the range"),  # origin
    "softmax": (lambda z: z.masked_fill(zero_rows(z), -INF).softmax(1) * z, "unmasked"),  # origin
    "mul": (lambda z: z * torch.where(zero_rows(z), -INF, 1.0), "masked_fill"),  # origin
}
BACKWARD = {
    "sqrt": (lambda z: z.square().sum(1).sqrt(), "vector_norm"),  # origin
    "pow": (lambda z: z.square() ** 0.5, "exponent"),  # origin
    "acos": (lambda z: z.cos().acos(), "inside the range"),  # origin
    "log": (lambda z: torch.where(z != 0, z.square().log(), 0), "clamp_min"),  # origin
}


@pytest.mark.parametrize("name", FORWARD)
def test_forward_op_is_named_with_its_row_and_its_own_advice(name):
    op, advice = FORWARD[name]
    finding = through(op).located("nonfinite_forward")
    assert (finding.origin.op, finding.batch_idx, finding.samples) == (name, 3, (2,))
    assert advice in finding.help
    assert finding.certainty == "reproduced"


@pytest.mark.parametrize("name", BACKWARD)
def test_failing_derivative_is_named_by_its_forward_op(name):
    op, advice = BACKWARD[name]
    outcome = through(op)
    finding = outcome.located("nonfinite_backward", "error")
    assert (finding.origin.op, finding.batch_idx, finding.samples) == (name, 3, (2,))
    assert advice in finding.help
    assert isinstance(outcome.error, GradGuardError) and outcome.error.finding is finding
    assert is_finite(outcome.model)


@pytest.mark.parametrize(
    ("op", "advice"),
    [
        (lambda z: z.sum() + z[~zero_rows(z).any().expand(8)].mean(), "mean of nothing"),  # origin
        (lambda z: z[: 8 - 7 * zero_rows(z).sum()].std(0), "one value"),  # origin
        (lambda z: torch.linalg.inv_ex(z[:3])[0], "singular"),  # origin
        (lambda z: (z.half() + 300 * zero_rows(z)).square().float(), "bf16"),  # origin
    ],
)
@pytest.mark.filterwarnings("ignore:std.*degrees of freedom")
def test_advice_for_reductions_linalg_and_half(op, advice):
    assert advice in through(op).located("nonfinite_forward").help


def test_label_gives_count_and_row():
    label = through(BACKWARD["pow"][0]).located("nonfinite_backward").origin.label
    assert label == "its input was exactly 0 in 3 of 24 values, batch row 2; the derivative is infinite there"


def test_harmless_nan_in_the_same_tensor_is_not_blamed():
    def step(model, batch):
        x, y = batch
        known = y.isfinite()
        size = model.net(x).detach().abs() + 0 * y
        logged = size.log()  # origin
        return (model.net(x)[known] * logged[known]).mean()

    data = batches(spoil=3, value=0.0)
    for _, y in data:
        y[5] = math.nan
    assert fit(Model(step, net=nn.Linear(4, 1, bias=False)), data).located("nonfinite_forward").batch_idx == 3


def test_earlier_nan_that_is_dropped_is_not_blamed():
    def step(model, batch):
        x = batch[0]
        junk = (-x.abs() - 1).sqrt()
        real = x / x.abs().sum(1, keepdim=True)  # origin
        return model.net(torch.cat([junk, real], 1)[:, 4:]).mean()

    fit(Model(step), batches(spoil=3, value=0.0)).located("nonfinite_forward")


def test_target_on_a_masked_class_blames_the_loss_and_shows_the_mask():
    def step(model, batch):
        logits = model.net(batch[0]).masked_fill(torch.tensor([False, False, True]).to(DEVICE), -INF)  # related
        target = torch.full((8,), 2 if model.index == 3 else 0, device=DEVICE)
        each = F.cross_entropy(logits, target, reduction="none")  # origin
        return each.mean()

    assert has_related(fit(Model(step, net=nn.Linear(4, 3))).located("nonfinite_forward"))


@pytest.mark.parametrize("source", ["batch", "buffer", "log"])
def test_additive_mask_is_not_blamed_wherever_it_comes_from(source):
    def step(model, batch):
        x, keep, mask = batch
        mask = {"batch": mask, "buffer": model.masks[model.index], "log": keep.log()}[source]
        weights = (model.net(x) + mask).softmax(1)  # origin
        return weights[:, 0].mean()

    keep = torch.ones(6, 8, 3)
    keep[:, :, 2] = keep[3, 4] = 0
    model = Model(step, net=nn.Linear(4, 3))
    model.register_buffer("masks", keep.log())
    data = [(x, each, each.log()) for (x, _), each in zip(batches(), keep, strict=True)]
    assert fit(model, data).located("nonfinite_forward").samples == (4,)


def test_nan_that_travels_through_a_python_number_keeps_its_cause():
    def step(model, batch):
        weight = (batch[0] / batch[0].abs()).mean().item()  # origin
        return mse(model, batch) * weight

    fit(Model(step), batches(spoil=3, value=0.0)).located("nonfinite_forward")


Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    x: torch.Tensor


class Plain:
    def __init__(self, x):
        self.inner = {"x": x}


@pytest.mark.parametrize(
    ("pack", "unpack", "field"),
    [
        (lambda x: x, lambda b: b, "batch"),
        (lambda x: Pair(x, 1), lambda b: b.x, "batch.x"),
        (lambda x: {"a": [("name", x)]}, lambda b: b.pop("a")[0][1], "batch['a'][0][1]"),
        (lambda x: collections.UserDict(x=x), lambda b: b.pop("x"), "batch['x']"),
        (Slotted, lambda b: b.x, "batch.x"),
        (Plain, lambda b: b.inner["x"], "batch.inner['x']"),
        (lambda x: {"x": x.cpu().numpy()}, lambda b: torch.from_numpy(b["x"]).to(DEVICE), "batch['x']"),
    ],
)
def test_bad_input_is_found_in_any_nesting(pack, unpack, field):
    class Nested(Model):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return batch

    data = [pack(x.to(DEVICE)) for x, _ in batches(spoil=3)]
    finding = fit(Nested(lambda model, batch: model.net(unpack(batch)).mean()), data).only("nonfinite_input")
    assert (finding.evidence["field"], finding.samples, finding.batch_idx, finding.origin) == (field, (2,), 3, None)


def test_samples_of_a_list_batch_are_its_items():
    data = [([torch.randn(3 + i, 4) for i in range(3)], [{"y": torch.randn(2)} for _ in range(3)]) for _ in range(4)]
    data[2][1][1]["y"][0] = math.nan

    def step(model, batch):
        return sum((model.net(x).mean() - target["y"]).square().sum() for x, target in zip(*batch, strict=True))

    assert fit(Model(step), data).only("nonfinite_input").samples == (1,)


def test_rows_whose_nan_is_masked_are_not_listed():
    def step(model, batch):
        x, valid = batch
        return model.net(x[valid]).mean()

    data = [[x, torch.arange(8) < 6] for x, _ in batches(spoil=3)]
    for x, _ in data:
        x[6:] = math.nan
    assert fit(Model(step), data).only("nonfinite_input").samples == (2,)


@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-mixed", "bf16-true", "16-true"])
def test_precisions(precision):
    def step(model, batch):
        return model.net(batch[0]).abs().sqrt().mean()  # origin

    model = Model(step, net=nn.Linear(4, 1, bias=False))
    outcome = fit(model, batches(spoil=3, value=0.0), precision=precision)
    assert outcome.located("nonfinite_backward").samples == (2,)
    assert is_finite(model)


@pytest.mark.parametrize("manual", [False, True])
def test_the_bad_micro_batch_is_named_when_only_its_gradient_is_bad(manual):
    def step(model, batch):
        loss = model.net(batch[0]).square().sqrt().mean()  # origin
        if not manual:
            return loss
        model.manual_backward(loss)
        if model.index % 4 == 3:
            model.optimizers().step()
            model.optimizers().zero_grad()
        return None

    model = Model(step, manual=manual, net=nn.Linear(4, 1, bias=False))
    outcome = fit(model, batches(8, spoil=5, value=0.0), accumulate_grad_batches=1 if manual else 4)
    assert outcome.located("nonfinite_backward").batch_idx == 5


@pytest.mark.parametrize("reentrant", [False, True])
def test_derivative_inside_a_checkpoint(reentrant):
    def block(hidden):
        length = hidden.square().sum(1).sqrt()  # origin
        return length * 2

    def step(model, batch):
        return checkpoint(block, model.net(batch[0]), use_reentrant=reentrant).mean()

    outcome = fit(Model(step, net=nn.Linear(4, 3, bias=False)), batches(spoil=3, value=0.0))
    assert outcome.located("nonfinite_backward").origin.op == "sqrt"


def test_derivative_of_a_write_to_a_view():
    def step(model, batch):
        z = model.net(batch[0]).square()
        z[:, :2].sqrt_()  # origin
        return z.mean()

    fit(Model(step, net=nn.Linear(4, 3, bias=False)), batches(spoil=3, value=0.0)).located("nonfinite_backward")


def test_complex_gradients():
    def step(model, batch):
        spectrum = torch.fft.fft(batch[0]) * model.gain.conj()
        unit = spectrum / spectrum.abs()  # origin
        return unit.real.mean()

    model = Model(step, gain=nn.Parameter(torch.ones(4, dtype=torch.cfloat)))
    assert "gain" in fit(model, batches(spoil=3, value=0.0)).located("nonfinite_forward").parameters


@pytest.mark.parametrize("whole", [False, True])
def test_compiled_code_is_replayed_eagerly(whole):
    class Length(nn.Module):
        def forward(self, z):
            return z.square().sum(1).sqrt()  # origin

    torch.compiler.reset()
    net = nn.Sequential(nn.Linear(4, 3, bias=False), Length())
    model = Model(lambda m, b: m.net(b[0]).mean(), net=net if whole else torch.compile(net, backend="aot_eager"))
    outcome = fit(torch.compile(model, backend="aot_eager") if whole else model, batches(spoil=1, value=0.0))
    torch.compiler.reset()
    finding = outcome.located("nonfinite_backward")
    assert (finding.origin.module, finding.parameters) == ("net.1", ("net.0.weight",))


@pytest.mark.parametrize("raw", [False, True])
def test_closure_in_manual_optimization(raw):
    def step(model, batch):
        optimizer = model.optimizers(use_pl_optimizer=not raw)

        def closure():
            optimizer.zero_grad()
            loss = mse(model, batch)
            (loss.backward if raw else lambda: model.manual_backward(loss))()
            return loss

        optimizer.step(closure=closure)

    outcome = fit(Model(step, manual=True), batches(spoil=3))
    assert outcome.only("nonfinite_input", "error").samples == (2,)
    assert is_finite(outcome.model)


def test_second_optimizer_is_named_and_the_first_update_stands():
    def step(model, batch):
        for optimizer, net in zip(model.optimizers(), (model.net, model.other), strict=True):
            with optimizer.toggle_model():
                z = net(batch[0])
                loss = z.abs().sqrt().mean() if net is model.other else z.mean()  # origin
                optimizer.zero_grad()
                model.manual_backward(loss)
                optimizer.step()

    model = Model(step, one_each("net", "other"), manual=True, other=nn.Linear(4, 1, bias=False))
    finding = fit(model, batches(spoil=3, value=0.0)).located("nonfinite_backward")
    assert (finding.optimizer, finding.parameters) == (1, ("other.weight",))
    assert "optimizer 0 in this batch stands" in finding.weights


def test_two_backwards_before_two_steps_give_one_alarm():
    def step(model, batch):
        model.zero_grad()
        model.manual_backward(model.net(batch[1].expand(8, 4)).mean())
        model.manual_backward(model.other(batch[0]).mean())
        for optimizer in model.optimizers():
            optimizer.step()

    model = Model(step, one_each("net", "other"), manual=True, other=nn.Linear(4, 1))
    assert fit(model, batches(spoil=3)).only("nonfinite_input", "error").optimizer == 1


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("optimizer", [adam, lambda m: torch.optim.LBFGS(m.parameters(), max_iter=3)])
def test_raise_leaves_everything_as_before_the_failing_step(optimizer, accumulate):
    def run(data):
        torch.manual_seed(0)
        return fit(Model(optimizers=optimizer, net=normed()), data, accumulate_grad_batches=accumulate)

    stopped, shorter = run(batches(spoil=4 + accumulate - 1)), run(batches(4))
    assert isinstance(stopped.error, GradGuardError)
    assert state_of(stopped) == state_of(shorter)
    assert stopped.trainer.global_step == shorter.trainer.global_step


def test_lbfgs_trial_point_is_taken_back():
    def step(model, batch):
        return (model.net.bias + 0.05).sqrt().sum()  # origin

    model = Model(step, lambda m: torch.optim.LBFGS([m.net.bias]))
    nn.init.zeros_(model.net.bias)
    model.net.weight.requires_grad_(False)
    fit(model).located("nonfinite_forward", "error")
    assert model.net.bias.item() == 0


def test_warn_reports_once_and_changes_nothing():
    def run(guard):
        torch.manual_seed(0)
        return fit(Model(net=normed()), batches(8, spoil=3), guard)

    warned = run(GradGuard("warn"))
    assert warned.error is None and "only reports" in warned.only("nonfinite_input").weights
    assert state_of(warned) == state_of(run(False))


@pytest.mark.parametrize(
    "consume",
    [
        lambda p: torch.distributions.Categorical(probs=p, validate_args=True).entropy(),
        lambda p: torch.linalg.cholesky(p.T @ p + torch.eye(3, device=DEVICE)),
        pytest.param(
            lambda p: torch.linalg.svd(p)[1], marks=pytest.mark.cpu(reason="cuSOLVER returns NaN where LAPACK raises")
        ),
        pytest.param(lambda p: F.binary_cross_entropy(p, torch.ones_like(p)), marks=pytest.mark.cpu(reason=ASSERTS)),
        pytest.param(lambda p: p.gather(1, torch.multinomial(p, 1)), marks=pytest.mark.cpu(reason=ASSERTS)),
        lambda p: p * int(p.sum()),
        pytest.param(lambda p: p.gather(1, (p * 2).long()), marks=pytest.mark.cpu(reason=ASSERTS)),
    ],
)
def test_exception_caused_by_a_nan_stays_the_users_and_gets_a_note(consume):
    def step(model, batch):
        size = model.net(batch[0]).abs()
        return consume(size / size.sum(1, keepdim=True)).mean()  # origin

    outcome = fit(Model(step, net=nn.Linear(4, 3, bias=False)), batches(spoil=3, value=0.0))
    assert outcome.located("nonfinite_forward").origin.op == "div"
    assert not isinstance(outcome.error, GradGuardError)
    assert "its divisor was exactly 0" in outcome.error.__notes__[0]


@pytest.mark.parametrize("mistake", [lambda y: y @ y, lambda y: y.cpu()[torch.tensor([99])], lambda y: 1 / 0])
def test_unrelated_exception_beside_a_nan_gets_no_note(mistake):
    def step(model, batch):
        if batch[0].isnan().any():
            return mistake(batch[0])
        return mse(model, batch)

    outcome = fit(Model(step), batches(spoil=3))
    assert outcome.error is not None and not hasattr(outcome.error, "__notes__")
    assert not outcome.alarms


@pytest.mark.parametrize("stream", ["torch", "numpy", "python", "own torch", "own numpy", "own python"])
def test_random_faults_recur(stream):
    def step(model, batch):
        draw = {
            "torch": lambda: torch.rand(()).item(),
            "numpy": np.random.rand,
            "python": random.random,
            "own torch": lambda: torch.rand((), generator=model.helper.torch).item(),
            "own numpy": model.helper.numpy.random,
            "own python": model.helper.python.random,
        }[stream]()
        return mse(model, batch) / float(draw > 0.08 or model.index < 5)  # origin

    class Helper:
        def __init__(self):
            self.torch, self.numpy, self.python = torch.Generator(), np.random.default_rng(0), random.Random(0)

    np.random.seed(0), random.seed(0)
    fit(Model(step, helper=Helper()), batches(80)).located("nonfinite_forward")


def test_large_batch_that_the_step_overwrites_is_copied():
    def step(model, batch):
        return model.net(batch.log_()[:8]).mean()  # origin

    data = [torch.rand(2**17, 4) + 1 for _ in range(5)]
    data[4][1] = 0
    assert fit(Model(step), data).located("nonfinite_forward").samples == (1,)


def test_fault_that_does_not_recur_is_not_pinned_on_a_line():
    flaky = iter([1.0] * 3 + [math.nan] + [1.0] * 20)
    outcome = fit(Model(lambda model, batch: mse(model, batch) * next(flaky)))
    finding = outcome.only("nonfinite_forward", "error")
    assert (finding.certainty, finding.origin) == ("unlocated", None)
    assert "did not recur" in finding.notes[0] and finding.parameters == ("net.weight", "net.bias")


def test_fault_that_keeps_escaping_its_replay_is_traced_live():
    def step(model, batch):
        first_time = not os.path.exists(name := f"seen{model.index}")
        open(name, "w").close()
        return mse(model, batch) / float(not (first_time and model.index % 3 == 2))  # origin

    outcome = fit(Model(step), batches(12), GradGuard("skip"))
    assert [finding.certainty for finding in outcome.alarms] == ["unlocated", "observed"]
    assert outcome.alarms[1].origin.op == "div" and is_finite(outcome.model)


def test_hook_that_repairs_gradients_is_no_alarm():
    class Repairing(Model):
        def on_before_optimizer_step(self, optimizer):
            self.net.weight.grad.nan_to_num_()

    model = Repairing(lambda m, b: m.net(b[0]).abs().sqrt().mean(), net=nn.Linear(4, 1, bias=False))
    outcome = fit(model, batches(spoil=3, value=0.0))
    outcome.assert_silent()
    assert [finding.severity for finding in outcome.guard.findings] == ["info"]


def test_hook_that_spoils_gradients_is_named():
    class Normalising(Model):
        def on_before_optimizer_step(self, optimizer):
            self.net.weight.grad /= self.net.weight.grad.norm()  # origin

    data = batches()
    data[4][0].zero_()
    outcome = fit(Normalising(), data)
    assert "after backward" in outcome.located("nonfinite_backward", "error").summary
    assert is_finite(outcome.model)


def test_infinite_gradient_hidden_by_value_clipping_is_a_warning():
    def step(model, batch):
        root = (model.net.bias - model.net.bias.detach() + (model.index != 3)).sqrt()  # origin
        return root.sum() + mse(model, batch)

    outcome = fit(Model(step), gradient_clip_val=1.0, gradient_clip_algorithm="value")
    outcome.located("nonfinite_backward", "warning")
    assert outcome.error is None and is_finite(outcome.model)


def test_triage_tells_data_from_precision():
    def step(model, batch):
        return (model.net(batch[0] * 300).square()).float().mean() * 1e-9  # origin

    data = [[x / 100, y] for x, y in batches(spoil=3, value=500.0)]
    finding = fit(Model(step), data, precision="16-true").located("nonfinite_forward")
    assert finding.evidence["triage"] == "finite without row 2; finite in fp32"


def test_triage_says_when_any_rows_fail():
    finding = fit(Model(lambda m, b: mse(m, b) / (m.index - 3))).located("nonfinite_forward")  # origin
    assert finding.evidence["triage"].startswith("each half of the batch fails")
    assert finding.evidence["triage"].endswith("fails in fp64 too")


def test_history_ends_with_the_fault_and_is_bounded():
    history = fit(Model(), batches(230, spoil=229)).only("nonfinite_input").evidence["history"]
    assert history["global_step"] == list(range(30, 230))
    assert history["event"] == [None] * 199 + ["fault"]
    assert all(map(math.isfinite, history["loss"][:-1] + history["norm"][:-1]))
