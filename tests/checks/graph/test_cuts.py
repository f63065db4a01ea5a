"""Cut graphs, loud and silent; deliberate stop-gradients; and parameters that an optimizer misses."""

import copy
import itertools
import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_gradguard import GradGuard, LoopGuard
from tests.harness import Model, Runs, assert_untouched, batches, fit, mse, one_each

pytestmark = pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad=True")


class Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def inside_no_grad(z):
    with torch.no_grad():
        return Identity.forward(None, z)  # origin


def inside_inference_mode(z):
    with torch.inference_mode():
        doubled = z * 2  # origin
    return doubled.clone()


def through_numpy(z):
    values = z.detach().cpu().numpy()  # origin
    return torch.from_numpy(np.tanh(values)).to(z.device)


def into_buffer(z):
    table = z.new_zeros(8, 3)
    table[:, 0] = z[:, 0].data  # origin
    return table


def after_custom_function(z):
    same = Identity.apply(z)
    return same.detach()  # origin


def masked_then_number(z):
    positive = z > 0
    return torch.ones(()) * (z * positive).sum().item()  # origin


CUTS = {
    "argmax": lambda z: z.argmax(1).float(),  # origin
    "comparison": lambda z: (z > 0).float(),  # origin
    "cast": lambda z: (z * 9).long().float(),  # origin
    "item": lambda z: torch.ones(()) * z.mean().item(),  # origin
    "float": lambda z: torch.tensor(float(z.mean())),  # origin
    "math": lambda z: torch.full((), math.exp(z.mean())),  # origin
    "tolist": lambda z: torch.tensor(z.tolist()),  # origin
    "data": lambda z: z.data * 2,  # origin
    "detach": lambda z: z.detach() * 2,  # origin
    "constructor": lambda z: torch.tensor([row.sum() for row in z]),  # origin
    "legacy constructor": lambda z: torch.FloatTensor([row.sum() for row in z]),  # origin
    "sample": lambda z: torch.distributions.Normal(z, 1).sample(),  # origin
    "no_grad": inside_no_grad,
    "inference_mode": inside_inference_mode,
    "numpy": through_numpy,
    "assignment": into_buffer,
    "after custom function": after_custom_function,
    "masked number": masked_then_number,
}
REWRAPS = {
    "parameter": lambda z: nn.Parameter(z * 2),  # origin
    "variable": lambda z: torch.autograd.Variable(z * 2, requires_grad=True),  # origin
}


def decoys(model, z):
    model.log("top", z.argmax(1).float().mean())
    model.log("mean", z.mean().item())
    model.seen = z.detach().cpu().numpy().max()


@pytest.mark.parametrize("name", CUTS)
def test_loud_cut(name):
    def step(model, batch):
        z = model.net(batch[0])
        decoys(model, z)
        loss = CUTS[name](z).mean()
        decoys(model, z * 2)
        return loss

    outcome = fit(Model(step, net=nn.Linear(4, 3)))
    assert outcome.located("graph_cut", "error").parameters == ("net.weight", "net.bias")
    assert "does not require grad" in str(outcome.error) and "graph_cut" in outcome.error.__notes__[0]


def with_branch(cut):
    def step(model, batch):
        z = model.branch(batch[0])
        decoys(model, z)
        return mse(model, batch) + cut(z).mean()

    return Model(step, branch=nn.Linear(4, 3))


@pytest.mark.parametrize("name", CUTS | REWRAPS)
def test_silent_cut(name):
    outcome = fit(with_branch((CUTS | REWRAPS)[name]), batches(12))
    finding = outcome.located("graph_cut", "warning")
    assert (finding.parameters, finding.batch_idx, outcome.error) == (("branch.weight", "branch.bias"), 9, None)


@pytest.mark.parametrize("steps", [2, 4])
def test_silent_cut_in_a_short_run(steps):
    fit(with_branch(CUTS["item"]), batches(steps)).located("graph_cut", "warning")


def test_the_ignore_entry_that_it_shows_silences_it():
    finding = fit(with_branch(CUTS["detach"]), batches(12)).located("graph_cut")
    entries = re.findall(r'"(graph_cut:[^"]+)"', finding.notes[-1])
    assert entries == ["graph_cut:branch.*"]
    fit(with_branch(CUTS["detach"]), batches(12), GradGuard(ignore=entries)).assert_silent()


def test_cut_that_begins_late_is_found_once_it_has_lasted():
    def step(model, batch):
        z = model.branch(batch[0])
        return mse(model, batch) + (z if model.index < 15 else z.detach()).mean()  # origin

    assert fit(Model(step, branch=nn.Linear(4, 3)), batches(30)).located("graph_cut").batch_idx == 24
    fit(Model(step, branch=nn.Linear(4, 3)), batches(20)).assert_silent()


def test_generators_cut_is_blamed_and_not_the_critics_detach():
    def step(model, batch):
        critic, generator = model.optimizers()
        fake = model.other(batch[0])
        critic.zero_grad()
        model.manual_backward(model.net(fake.detach()).mean())
        critic.step()
        generator.zero_grad()
        model.manual_backward(-model.net((fake > 0).float()).mean())  # origin
        generator.step()

    model = Model(step, one_each("net", "other"), manual=True, other=nn.Linear(4, 4))
    assert fit(model, batches(12)).located("graph_cut").optimizer == 1


def test_constant_loss_for_an_empty_batch():
    def step(model, batch):
        return mse(model, batch) if model.index != 2 else torch.tensor(0.0)  # origin

    assert "return None" in fit(Model(step)).located("graph_cut").help


def test_everything_frozen():
    finding = fit(Model().requires_grad_(False)).only("graph_cut")
    assert finding.origin is None and "requires_grad=False" in finding.notes[0]


def ema_teacher(model, batch):
    with torch.no_grad():
        for slow, fast in zip(model.branch.parameters(), model.net.parameters(), strict=True):
            slow.lerp_(fast, 0.01)
        target = model.branch(batch[0])
    return (model.net(batch[0]) - target).square().mean()


def pseudo_labels(model, batch):
    return F.cross_entropy(model.net(batch[0]), model.branch(batch[0]).argmax(1))


def straight_through(model, batch):
    z = model.branch(batch[0])
    return mse(model, batch) + (z + ((z > 0).float() - z).detach()).mean()


def only_logged(model, batch):
    model.log("probe", model.branch(batch[0]).mean().item())
    return mse(model, batch) * model.weight


def warm_up(model, batch):
    z = model.branch(batch[0])
    return mse(model, batch) + (z.detach() if model.global_step < 500 else z).mean()


def left_out(model, batch):
    z = model.branch(batch[0])
    return mse(model, batch) + (z.mean() if model.current_epoch else torch.zeros_like(z).mean())


@pytest.mark.parametrize("step", [ema_teacher, pseudo_labels, straight_through, only_logged, warm_up, left_out])
def test_deliberate_stop_gradients_are_not_faults(step):
    assert_untouched(lambda: Model(step, net=nn.Linear(4, 3), branch=nn.Linear(4, 3), weight=0.5), batches(14))


@pytest.mark.parametrize("mode", ["copy", "eval"])
def test_teacher_that_is_never_updated(mode):
    def step(model, batch):
        with torch.no_grad():
            target = model.branch(batch[0])
        return (model.net(batch[0]) - target - batch[1]).square().mean()

    def build():
        net = nn.Linear(4, 3)
        return Model(step, net=net, branch=copy.deepcopy(net) if mode == "copy" else nn.Linear(4, 3).eval())

    assert_untouched(build, batches(14))


def test_logged_head_costs_no_replay():
    runs = Runs()

    def step(model, batch):
        runs.note()
        model.log("probe", model.branch(batch[0]).mean().item())
        return mse(model, batch) * 0.5

    fit(Model(step, branch=nn.Linear(4, 3)), batches(14)).assert_silent()
    assert runs.count == 14


def wrapped_again(z):
    values = z.detach().cpu().numpy()  # origin
    return torch.Tensor(values / (1 + np.abs(values))).to(z.device)


def through_a_report(z):
    report = {"size": len(z)}
    report["term"] = z.mean().item()  # origin
    return torch.ones(()) * (0.4 * report["term"])


def scored(z):
    return z.shape[0], z.square().mean().item()  # origin


def through_a_pair(z):
    _, score = scored(z)
    return weighted(torch.ones(()), weight=1 + score)


def weighted(term, weight):
    return term * weight


def through_a_list(z):
    scores = []
    for row in z:
        scores.append(float(row.sum()))  # origin
    return torch.ones(()) * (sum(score for score in scores) / len(scores))


class Meter:
    def note(self, z):
        self.last = z.abs().mean().item()  # origin

    def penalty(self):
        return torch.ones(()) * math.sqrt(self.last)


def through_an_attribute(z):
    (meter := Meter()).note(z)
    return meter.penalty()


@pytest.mark.parametrize("cut", [wrapped_again, through_a_report, through_a_pair, through_a_list, through_an_attribute])
def test_value_that_leaves_torch_and_comes_back_is_suspected_on_live_steps(cut):
    finding = fit(with_branch(cut), batches(12), GradGuard(replay=False)).located("graph_cut", "warning")
    assert (finding.certainty, finding.batch_idx) == ("suspected", 9)


def beside_it_in_a_report(z):
    report = {"mean": z.mean().item(), "weight": np.random.rand()}
    return torch.ones(()) * report["weight"]


def beside_it_in_a_pair(z):
    size, _ = scored(z)
    return weighted(torch.ones(()), 1 / size)


def only_its_size(z):
    values = z.detach().cpu().numpy()
    return torch.from_numpy(np.ones(values.shape)).float() / len(values)


def under_the_same_name(z):
    weight = z.mean().item()
    print(weight)
    weight = np.random.rand()
    return torch.ones(()) * weight


@pytest.mark.parametrize("other", [beside_it_in_a_report, beside_it_in_a_pair, only_its_size, under_the_same_name])
def test_other_value_that_comes_into_the_loss_is_no_cut(other):
    assert_untouched(lambda: with_branch(other), batches(12))


def test_step_that_draws_on_an_iterator_is_not_replayed_on_suspicion():
    def step(model, batch):
        model.log("probe", model.branch(batch[0]).mean().item())
        return mse(model, batch) * (1 / next(model.stream))

    assert_untouched(lambda: Model(step, branch=nn.Linear(4, 3), stream=itertools.count(1)), batches(14))


def only_net(model):
    return torch.optim.SGD(model.net.parameters(), lr=0.01)


def test_parameters_in_no_optimizer():
    model = Model(lambda m, b: mse(m, b) * m.gain, only_net, gain=nn.Parameter(torch.ones(())), spare=nn.Linear(1, 1))
    assert fit(model).only("unoptimized_parameters", "warning").parameters == ("gain",)


def test_parameters_that_are_updated_by_hand_are_no_fault():
    class ByHand(Model):
        def on_train_batch_end(self, *_):
            self.gain.data -= 0.01 * self.gain.grad

    assert_untouched(lambda: ByHand(lambda m, b: mse(m, b) * m.gain, only_net, gain=nn.Parameter(torch.ones(()))))


@pytest.mark.filterwarnings("ignore")
def test_one_library_line_that_cuts_many_blocks_is_one_finding():
    transformers = pytest.importorskip("transformers")
    sizes = {
        "vocab_size": 9,
        "hidden_size": 4,
        "num_hidden_layers": 6,
        "num_attention_heads": 1,
        "intermediate_size": 4,
    }
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))
    model.bert.embeddings.requires_grad_(False)
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": True})
    model.disable_input_require_grads()
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments("out", per_device_train_batch_size=2, num_train_epochs=1, **quiet)
    data, guard = [{"input_ids": torch.randint(9, (3,)), "labels": n % 2} for n in range(30)], LoopGuard()
    transformers.Trainer(model, arguments, train_dataset=data, callbacks=[guard]).train()
    assert [finding.kind for finding in guard.findings] == ["graph_cut"]
