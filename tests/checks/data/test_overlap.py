"""Records that serve twice: for training and validation, or on two ranks."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

from benchmarks.loopback import placement
from lightning_gradguard import LoopGuard
from tests.distributed.launch import launch, result_of
from tests.harness import DEVICE, Model, batches, fit, mse

KIND = "validation_overlap"


class Validated(Model):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        pass


def table(count=160):
    return TensorDataset(torch.randn(count, 4), torch.randn(count, 1))


class Augmented(Dataset):
    def __init__(self, is_made_up=False):
        self.rows, self.is_made_up = table(), is_made_up

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        x, y = self.rows[index]
        return x + torch.randn(4), torch.randn(1) if self.is_made_up else y


def train(training, *held_out, model=None, collate=None, **options):
    validation = [DataLoader(each, 12, collate_fn=collate) for each in held_out]
    training = DataLoader(training, 8, shuffle=True, collate_fn=collate)
    return fit(model or Validated(), training, validation=validation, max_epochs=2, **options)


def copied(dataset, rows):
    return TensorDataset(*dataset[list(rows)])


def test_ranges_that_overlap_in_an_augmented_dataset():
    whole = Augmented()
    finding = train(Subset(whole, range(130)), Subset(whole, range(110, 160))).only(KIND, "warning")
    assert finding.evidence["sample"].startswith("20 of 50 records")


def test_copies_are_found_by_content():
    whole = table()
    assert "20 of 50" in train(copied(whole, range(130)), copied(whole, range(110, 160))).only(KIND).evidence["sample"]


def test_sentences_are_found_whatever_their_padding():
    def collate(rows):
        return [pad_sequence(rows, batch_first=True), torch.tensor(list(map(len, rows)))]

    texts = [torch.randint(1, 99, (int(length),)) for length in torch.randint(5, 30, (100,))]
    model = Validated(lambda model, batch: model.net(batch[0]).square().mean(), net=nn.Embedding(99, 2))
    found = train(texts[:80], texts[60:], model=model, collate=collate).only(KIND).evidence["sample"]
    assert 15 <= int(found.split()[0]) <= 20  # a batch's longest has no padding, and is missed


def test_look_alikes_are_left_alone():
    whole, made_up = table(), Augmented(is_made_up=True)
    training, held_out = Subset(whole, range(120)), Subset(whole, range(120, 160))
    train(training, held_out).assert_silent()
    train(training, held_out, training).assert_silent()  # for the gap between the two
    train(training, Subset(whole, range(118, 160))).assert_silent()
    train(training, training, overfit_batches=3).assert_silent()
    train(made_up, made_up).assert_silent()
    prototypes = table(6)
    train(*(copied(prototypes, torch.randint(6, (160,))) for _ in range(2))).assert_silent()
    counters = Validated(lambda model, batch: model.net(torch.randn(8, 4, device=model.device)).square().mean())
    train(range(100), range(50), model=counters).assert_silent()


@pytest.mark.parametrize("start", [100, 120])
def test_plain_loop(start):
    whole, net = table(), nn.Linear(4, 1).to(DEVICE)
    training, held_out = DataLoader(copied(whole, range(120)), 8), DataLoader(copied(whole, range(start, 160)), 8)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    with LoopGuard() as guard:
        for _ in range(2):
            for x, y in training:
                guard.begin_step(x, y)
                optimizer.zero_grad()
                (net(x.to(DEVICE)) - y.to(DEVICE)).square().mean().backward()
                optimizer.step()
            for x, _ in held_out:
                net(x.to(DEVICE))
    assert [each.kind for each in guard.findings] == [KIND] * (start < 120)


def on_one_data_set(rank, takes_its_share):
    def step(model, batch):
        return mse(model, [field[rank::2] for field in batch] if takes_its_share else batch)

    options = {"strategy": "ddp", "use_distributed_sampler": False, **placement()}
    return result_of(fit(Model(step), batches(24), **options))


@pytest.mark.slow
@pytest.mark.parametrize("takes_its_share", [False, True])
def test_ranks_that_get_the_same_batches(takes_its_share):
    results, printed = launch(on_one_data_set, takes_its_share)
    assert [each.kind for result in results for each in result.alarms] == ["duplicate_data"] * (not takes_its_share)
    assert all(result.error is None for result in results), printed


@pytest.mark.parametrize("is_new_each_epoch", [False, True])
def test_loop_whose_steps_serve_both_phases(is_new_each_epoch):
    data, net = torch.randn(160, 4, device=DEVICE), torch.nn.Linear(4, 1, device=DEVICE)
    optimizer, parts = (
        torch.optim.SGD(net.parameters(), lr=0.01),
        (Subset(data, range(96)), Subset(data, range(96, 160))),
    )
    with LoopGuard() as guard:
        for _ in range(3):
            for trains, part in zip((True, False), parts, strict=True):
                for x in DataLoader(Subset(data, part.indices) if is_new_each_epoch else part, batch_size=32):
                    guard.begin_step(x)
                    loss = net(x).square().mean()
                    if trains:
                        optimizer.zero_grad()
                        loss.backward()
                        optimizer.step()
    assert guard.findings == []
