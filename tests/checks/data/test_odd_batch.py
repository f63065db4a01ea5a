"""Exceptions on a batch that is unlike those before it, or that cannot be loaded."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset

from benchmarks.loopback import placement
from lightning_gradguard import GradGuard, LoopGuard
from tests.distributed.launch import launch, result_of
from tests.harness import DEVICE, Model, batches, fit, loader, mse, normed, skipped

KIND = "odd_batch"


class Records(Dataset):
    def __init__(self, count=48, unreadable=(), wide=()):
        self.count, self.unreadable, self.wide = count, unreadable, wide

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index in self.unreadable:
            raise OSError("the file is truncated")
        return torch.arange(4.0 + (index in self.wide)).add(index).sin(), torch.zeros(1)


class Validated(Model):
    def validation_step(self, batch, batch_idx):
        self.net(batch[0].squeeze())[:, 0]


def indices(finding):
    return [record["index"] for record in finding.records]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("fault", "error"), [("unreadable", OSError), ("wide", RuntimeError)])
def test_record_behind_a_loaders_error_is_named(fault, error, workers):
    part = Subset(Records(**{fault: [29]}), range(3, 48))
    outcome = fit(Model(), DataLoader(part, 8, shuffle=True, num_workers=workers))
    assert type(outcome.error) is error and ".dataset.dataset[29]" in outcome.error.__notes__[0]
    assert indices(outcome.only(KIND, "error")) == [29]


def test_record_is_named_without_a_second_load():
    outcome = fit(Model(), DataLoader(Records(unreadable=[29]), 8), GradGuard(replay=False))
    assert (indices(outcome.only(KIND)), outcome.only(KIND).batch_idx) == ([29], 3)


@pytest.mark.parametrize("index", [3, 29], ids=["in the sanity check", "later"])
def test_validations_record_is_named(index):
    outcome = fit(Validated(), validation=DataLoader(Records(unreadable=[index]), 8))
    assert indices(outcome.only(KIND)) == [index] and "val_dataloaders" in outcome.error.__notes__[0]


def test_dataset_that_can_read_nothing_blames_no_record():
    outcome = fit(Model(), DataLoader(Records(unreadable=range(48)), 8))
    assert type(outcome.error) is OSError and not outcome.alarms


def test_last_batch_of_one():
    finding = fit(Model(net=normed()), DataLoader(Records(49), 8)).only(KIND)
    assert "1 record, where those before had 8" in finding.summary and "drop_last" in finding.help


def test_validations_last_batch_of_one():
    assert indices(fit(Validated(), validation=DataLoader(Records(25), 8)).only(KIND)) == [24]


@pytest.mark.parametrize(("change", "words"), [(torch.Tensor.double, "float64"), (lambda x: x[:, :3], "[3]")])
def test_other_dtype_or_shape(change, words):
    data = batches()
    data[4][0] = change(data[4][0])
    finding = fit(Model(), data).only(KIND)
    assert words in finding.summary and (finding.batch_idx, finding.certainty) == (4, "reproduced")


@pytest.mark.parametrize("count", [48, 43], ids=["ordinary", "short"])
def test_unrelated_error_gets_no_claim(count):
    def step(model, batch):
        assert model.index < 5, "3 things went wrong"
        return mse(model, batch)

    outcome = fit(Model(step), DataLoader(Records(count), 8))
    assert type(outcome.error) is AssertionError and not outcome.alarms


@pytest.mark.parametrize(("size", "workers"), [(8, 0), (8, 1), (1, 0)])
def test_skip_passes_over_an_unreadable_record_and_lists_it(size, workers):
    data = DataLoader(Records(unreadable=[13, 29]), size, num_workers=workers)
    outcome = fit(Model(), data, GradGuard("skip"), max_epochs=2)
    assert outcome.error is None and outcome.trainer.global_step == 2 * 48 // size and outcome.only(KIND, "warning")
    assert [entry["records"][0]["index"] for entry in skipped()] == [13, 29] * 2


def test_skip_gives_up_when_too_much_is_unreadable():
    outcome = fit(Model(), DataLoader(Records(unreadable=range(5, 48, 2)), 2), GradGuard("skip"))
    assert type(outcome.error) is OSError and len(skipped()) == 10


def one_unreadable(rank):
    return result_of(
        fit(Model(), DataLoader(Records(unreadable=[29]), 4), GradGuard("skip"), strategy="ddp", **placement())
    )


@pytest.mark.slow
def test_ranks_stay_in_step():
    (first, second), printed = launch(one_unreadable)
    assert (first.error, first.steps, first.state) == (second.error, 6, second.state) and not first.error, printed


@pytest.mark.parametrize("action", ["raise", "skip"])
def test_plain_loop(action):
    net, data = nn.Linear(4, 1).to(DEVICE), DataLoader(Records(unreadable=[29]), 8)
    optimizer, steps = torch.optim.SGD(net.parameters(), lr=0.1), 0
    try:
        with LoopGuard(action) as guard:
            for x, _ in data:
                guard.begin_step(x)
                optimizer.zero_grad()
                net(x.to(DEVICE)).square().mean().backward()
                optimizer.step()
                steps += 1
    except OSError as error:
        assert "data.dataset[29]" in error.__notes__[0]
    assert steps == (6 if action == "skip" else 3) and [indices(each) for each in guard.findings] == [[29]]


def test_mask_with_nothing_in_it():
    data = [[x, torch.ones(8, 4, dtype=torch.bool)] for x, _ in batches()]
    data[4][1][5] = False

    def step(model, batch):
        return model.net(batch[0]).mean() * sum(x[mask].max() for x, mask in zip(*batch, strict=True))

    assert fit(Model(step), data).only(KIND).samples == (5,)


def test_label_that_is_none():
    data = [{"x": torch.ones(4), "y": None if index == 13 else 1.0} for index in range(16)]
    outcome = fit(Model(lambda model, batch: model.net(batch["x"]).mean()), DataLoader(data, 8))
    assert indices(outcome.only(KIND)) == [13]


def test_field_that_is_missing():
    data = [{"x": x, "y": y} for x, y in batches()]
    del data[4]["y"]
    outcome = fit(Model(lambda model, batch: mse(model, (batch["x"], batch["y"]))), loader(data))
    assert "`batch['y']` is missing" in outcome.only(KIND).summary


@pytest.mark.cpu(reason="on a GPU its kernel fails, and nothing can be replayed")
def test_sequence_that_is_longer_than_the_table_of_positions():
    data = [torch.ones(8, 30 if index == 4 else 5 + index % 2) for index in range(6)]

    def step(model, batch):
        positions = torch.arange(batch.shape[1], device=DEVICE)
        return model.net(nn.functional.embedding(positions, torch.ones(16, 4, device=DEVICE))).mean()

    assert "[30]" in fit(Model(step), data).only(KIND).summary
