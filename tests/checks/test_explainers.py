"""Errors whose cause lies somewhere else than their message says."""

import copy
import traceback

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset

from lightning_gradguard import GradGuard
from tests.harness import ASSERTS, Model, batches, fit, fp16, has_related, mse

REFUSALS = {
    "cross entropy": (lambda out, y: F.cross_entropy(out, y), 3),
    "negative": (lambda out, y: F.cross_entropy(out, y), -1),
    "smoothed": (lambda out, y: F.cross_entropy(out, y, label_smoothing=0.1), 7),
    "segmentation": (lambda out, y: F.cross_entropy(out[..., None, None], y[:, None, None]), 255),
    "selected": (lambda out, y: F.cross_entropy(out[y != 1], y[y != 1]), 3),
    "shifted": (lambda out, y: F.cross_entropy(out, (y + 1) - 1 + (y > 2) * 10), 3),
    "embedding": (lambda out, y: F.embedding(y, out.T).sum(), 3),
    "bag": (lambda out, y: F.embedding_bag(y[:, None], out.T).sum(), 3),
    "one hot": (lambda out, y: (F.one_hot(y, 3) * out).sum(), 3),
    "gather": (lambda out, y: out.gather(1, y[:, None]).sum(), 3),
    "scatter": (lambda out, y: (torch.zeros(8, 3).scatter_(1, y[:, None], 1) * out).sum(), 3),
    "index": (lambda out, y: out[torch.arange(8), y].sum(), 3),
    "binary": (lambda out, y: F.binary_cross_entropy(out[:, 0].sigmoid(), y.float() / 2), 255),
    "support": (lambda out, y: -torch.distributions.Categorical(logits=out).log_prob(y).sum(), 3),
}


def labelled(value):
    labels = torch.arange(64) % 3
    labels[29] = value
    return DataLoader(TensorDataset(torch.randn(64, 4), labels), 8)


@pytest.mark.cpu(reason=ASSERTS)
@pytest.mark.parametrize("name", REFUSALS)
def test_value_out_of_range_gets_its_record_as_a_note(name):
    loss, value = REFUSALS[name]
    model = Model(lambda model, batch: loss(model.net(batch[0]), batch[1]), net=nn.Linear(4, 3))
    outcome = fit(model, labelled(value), GradGuard("skip"))
    finding = outcome.only("invalid_input")
    assert (finding.evidence["field"], finding.samples, finding.records[0]["index"]) == ("batch[1]", (5,), 29)
    assert type(outcome.error) in (IndexError, RuntimeError, ValueError)
    ending = "".join(traceback.format_exception_only(outcome.error)).rpartition("record:  ")[2]
    assert ending.startswith("`train_dataloader.dataset[29]`") and " ".join(ending.split()).endswith(finding.help)


@pytest.mark.cpu(reason=ASSERTS)
@pytest.mark.parametrize(
    "loss",
    [
        lambda out, y: F.embedding(torch.arange(len(y)), out.T).sum(),
        lambda out, y: F.binary_cross_entropy(out[:, 0] + 5, y.float() / 2),
        lambda out, y: out[99].sum(),
    ],
)
def test_index_that_is_not_the_datas_is_not_blamed_on_it(loss):
    outcome = fit(Model(lambda model, batch: loss(model.net(batch[0]), batch[1]), net=nn.Linear(4, 3)), labelled(0))
    assert outcome.error is not None and not outcome.alarms


@pytest.mark.cpu(reason=ASSERTS)
def test_token_has_its_position():
    ids = torch.randint(20, (16, 6))
    ids[11, 4] = 20
    records = [{"input_ids": row, "attention_mask": torch.ones(6, dtype=torch.int64)} for row in ids]
    model = Model(lambda m, b: m.net(b["input_ids"] * b["attention_mask"]).mean(), net=nn.Embedding(20, 2))
    finding = fit(model, DataLoader(records, 8)).only("invalid_input")
    assert finding.evidence["field"] == "batch['input_ids']" and "from 0 to 19" in finding.summary
    assert finding.records == (finding.records[0] | {"index": 11, "position": "column 4", "fields": {}},)


def test_device_side_assert_lists_the_batchs_records_and_replays_nothing():
    calls = []

    def step(model, batch):
        calls.append(model.index)
        if model.index == 3:
            raise RuntimeError("CUDA error: device-side assert triggered")
        return model.net(batch[0]).mean()

    outcome = fit(Model(step), labelled(0))
    finding = outcome.only("invalid_input")
    assert [record["index"] for record in finding.records] == list(range(24, 32)) and calls == [0, 1, 2, 3]
    assert (finding.batch_idx, finding.certainty) == (3, "unlocated") and "27, 28" in outcome.error.__notes__[0]


@pytest.mark.parametrize(
    ("constant", "options"),
    [
        (lambda loss: torch.tensor(1e9), dict),
        (lambda loss: torch.zeros_like(loss), dict),
        (lambda loss: loss.detach().nan_to_num(), dict),
        (lambda loss: torch.tensor(0.0, requires_grad=True), lambda: fp16(init_scale=4.0)),
    ],
)
@pytest.mark.cpu(reason="a scaler on a GPU refuses the CPU constant that replaces the loss")
def test_loss_that_is_swapped_once_it_is_nan_blames_the_nan(constant, options):
    def step(model, batch):
        loss = mse(model, batch)
        return loss if loss.isfinite() else constant(loss)

    outcome = fit(Model(step), batches(spoil=3), **options())
    assert outcome.only("nonfinite_input").samples == (2,) and outcome.error.__notes__


def test_real_cut_is_not_blamed_on_a_nan_that_is_only_logged():
    def step(model, batch):
        model.logged = (batch[1].sum() * torch.nan).item()
        return mse(model, batch).detach()  # origin

    assert fit(Model(step)).located("graph_cut")


def writes_to_weight(model, batch):
    model.net.weight -= 0.1  # origin
    return mse(model, batch)


def writes_to_slice(model, batch):
    model.net.weight[0] = 0  # origin
    return mse(model, batch)


def writes_to_input(model, batch):
    x = batch[0].clone().requires_grad_()  # related
    x.mul_(2)  # origin
    return model.net(x).mean()


def writes_to_chunk(model, batch):
    first, _ = model.net(batch[0]).chunk(2)
    first.relu_()  # origin
    return first.mean()


@pytest.mark.parametrize("step", [writes_to_weight, writes_to_slice, writes_to_input, writes_to_chunk])
def test_write_that_autograd_refuses(step):
    finding = fit(Model(step)).located("inplace_conflict")
    is_weight = step in (writes_to_weight, writes_to_slice)
    assert finding.parameters == ("net.weight",) * is_weight and ("no_grad" in finding.help) == is_weight
    assert has_related(finding) == (step is writes_to_input)


def encoded_once():
    encoder = nn.Linear(7, 4)
    features = encoder(torch.randn(32, 7))  # origin
    scaled = features / 2
    return TensorDataset(scaled, torch.randn(32, 1))


class Encoded(Dataset):
    def __init__(self):
        self.encoder, self.items = nn.Linear(7, 4), []
        for row in torch.randn(8, 7):
            self.items.append(self.encoder(row).tanh())  # origin

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.items[index], torch.zeros(1)


@pytest.mark.cpu(reason="moving the batch to a GPU hides where its graph was made")
@pytest.mark.parametrize("make", [encoded_once, Encoded])
def test_batch_that_arrives_with_a_graph(make):
    (finding,) = fit(Model(), DataLoader(make(), 8), max_epochs=2).alarms
    assert finding.kind == "graph_freed" and finding.evidence["field"] == "batch[0]"
    spans = [finding.origin] if finding.origin else finding.related
    assert any("# origin" in span.source[span.line - span.source_start] for span in spans)


def assigned(trainer, model):
    model.net.load_state_dict(nn.Linear(4, 1).to(model.device).state_dict(), assign=True)  # origin


def copied(trainer, model):
    model.net = copy.deepcopy(model.net)  # origin


def new_weight(trainer, model):
    model.net.weight = nn.Parameter(model.net.weight.detach().clone())  # origin


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_start"])
@pytest.mark.parametrize("replace", [assigned, copied, new_weight])
def test_optimizer_left_holding_replaced_parameters(replace, hook):
    outcome = fit(Model(), batches(14), callbacks=[LambdaCallback(**{hook: replace})])
    assert outcome.located("unoptimized_parameters" if replace is new_weight else "optimizer_without_gradients")
