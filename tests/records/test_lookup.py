"""A blamed row leads to its record in the dataset, or to none."""

import itertools
import random
from pathlib import Path

import lightning as L
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data as torch_data
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset, default_collate

from lightning_gradguard import GradGuard
from tests.harness import SEEDED, Model, assert_untouched, fit, skipped, state_of, twice

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")


def squared(read=lambda batch: batch, cls=Model):
    return cls(lambda model, batch: model.net(read(batch)).square().mean())


def table(count=40, bad=(23,)):
    values = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
    values[list(bad), 2] = torch.nan
    return values


def look_up(outcome, record):
    return eval(record["dataset"], {"train_dataloader": outcome.trainer.train_dataloader})[record["index"]]


class Noisy(Dataset):
    """Random transforms, from the global generators and from its own."""

    def __init__(self, values):
        self.values, self.generator, self.calls = values, torch.Generator().manual_seed(0), 0

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        self.calls += 1
        return self.values[index] + torch.rand(4) + random.random() + torch.rand(4, generator=self.generator)


class Endless(torch_data.Sampler):
    """With no length, Lightning fetches a batch ahead."""

    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(torch.randperm(self.count).tolist())


class Reusing(torch_data.BatchSampler):
    def __iter__(self):
        batch = []
        for indices in super().__iter__():
            batch[:] = indices
            yield batch


class Flipping(Model):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch.flip(0) * 2


class Rolling(Model):
    def on_train_batch_start(self, batch, batch_idx):
        batch.copy_(batch.roll(1, 0))


def mixed(items):
    batch = torch.stack(items)
    return (batch + batch.flip(0)) / 2


WRAPPERS = {
    "subset": lambda data: Subset(data, torch.randperm(len(data))),
    "split": lambda data: ConcatDataset(torch_data.random_split(data, [0.3, 0.7])),
    "concatenated": lambda data: ConcatDataset([table(7, ()), data]),
}
SAMPLERS = {
    "in order": lambda data: {},
    "shuffled": lambda data: {"shuffle": True},
    "weighted": lambda data: {"sampler": torch_data.WeightedRandomSampler(torch.ones(len(data)), 4 * len(data))},
    "distributed": lambda data: {"sampler": torch_data.DistributedSampler(data, 1, 0)},
    "with no length": lambda data: {"sampler": Endless(len(data))},
}
COLLATES = {
    "default": default_collate,
    "stacked": torch.stack,
    "reversed": lambda items: torch.stack(items[::-1]),
    "sorted": lambda items: torch.stack(sorted(items, key=lambda item: float(item[0]))),
    "shuffled": lambda items: torch.stack(random.sample(items, len(items))),
    "dropping": lambda items: torch.stack([item for item in items if item[0] < 1.5] or items),
    "refilling": lambda items: torch.stack([item if item[0] < 1 else items[-1] for item in items]),
    "mixing": mixed,
}


@settings(SEEDED, max_examples=32)
@given(
    st.lists(st.sampled_from(list(WRAPPERS)), max_size=2),
    st.sampled_from(list(SAMPLERS)),
    st.sampled_from([*COLLATES, "default", "default"]),
    st.sampled_from([Model, Model, Model, Flipping, Rolling]),
    st.booleans(),
    st.sampled_from([0, 0, 0, 2]),
    st.booleans(),
    st.sampled_from([2, 4, 7]),
    st.sampled_from([1, 3]),
)
def test_index_is_the_bad_record_or_none(wrappers, sampler, collate, cls, noisy, workers, persists, size, window):
    L.seed_everything(size + window, verbose=False)
    data = Noisy(table()) if noisy else table()
    for name in wrappers:
        data = WRAPPERS[name](data)
    options = {"num_workers": workers, "persistent_workers": persists and workers > 0, **SAMPLERS[sampler](data)}
    loader = DataLoader(data, size, collate_fn=COLLATES[collate], **options)
    folder = f"run{len(list(Path().iterdir()))}"
    guard = GradGuard("skip", report_dir=folder, max_skip_share=1)
    outcome = fit(squared(cls=cls), loader, guard, max_epochs=2, accumulate_grad_batches=window)
    assert outcome.error is None and {f.kind for f in outcome.alarms} <= {"nonfinite_input"}, outcome.describe()
    records = [record for entry in (skipped(folder) if outcome.alarms else ()) for record in entry["records"]]
    assert all(look_up(outcome, record).isnan().any() for record in records if record["index"] is not None)
    if cls is Model and collate in ("default", "stacked", "reversed") and sampler != "weighted":
        assert [record["index"] for record in records] == [23, 23]


def test_message_and_error_name_the_record_its_path_and_column(capsys):
    records = [
        {"x": x, "path": f"scans/{n}.png", "id": 100 + n, "label_id": 7, "text": "secret"}
        for n, x in enumerate(table())
    ]
    Path("scans").mkdir(), Path("scans/23.png").touch()
    guard = GradGuard(record_fields="id")
    outcome = fit(squared(lambda batch: batch["x"]), DataLoader(records, 8, shuffle=True), guard)
    finding = outcome.only("nonfinite_input")
    fields, (row,) = {"path": "scans/23.png", "id": 123}, finding.samples
    way = "train_dataloader.dataset"
    assert finding.records == ({"row": row, "index": 23, "dataset": way, "fields": fields, "position": "column 2"},)
    line = f"`{way}[23]`, `path='scans/23.png'`, `id=123`, row {row} of the batch, column 2"
    assert str(outcome.error).splitlines()[-2:] == [f"  record: {line}", f"  help: {finding.help}"]
    printed = capsys.readouterr().err
    assert line in printed and "secret" not in printed and str(finding).partition("\nexplain")[0] in printed


class Files(Dataset):
    def __init__(self, names):
        self.samples, self.values = [(name, 0) for name in names], table()
        self.ids = [f"not looked up {n}" for n in range(40)]

    def __len__(self):
        return 40

    def __getitem__(self, index):
        _, label = self.samples[index]
        return self.values[index] + label


class Permuted(Files):
    def __getitem__(self, index):
        index = 39 - index
        return self.values[index] + self.samples[index][1]


class Named(Files):
    def __getitem__(self, index):
        return self.values[index] + len(self.ids[index])


@pytest.mark.parametrize(
    ("cls", "exists", "fields"),
    [
        (Files, True, {"path": "23.png"}),
        (Files, False, {}),
        (Permuted, True, {}),
        (Named, True, {"id": "not looked up 23"}),
    ],
)
def test_dataset_gives_only_what_its_getitem_looks_up_and_no_text(cls, exists, fields):
    names = [f"{n}.png" for n in range(40)]
    for name in names if exists else ():
        Path(name).touch()
    (record,) = fit(squared(), DataLoader(cls(names), 8), GradGuard(record_fields="id")).only("nonfinite_input").records
    assert record["fields"] == fields


def test_long_identifier_is_cut_and_stays_text(capsys):
    records = [{"x": x, "name": "a" * 500 + "\x1b[2J\n"} for x in table()]
    guard = GradGuard(record_fields="name")
    (record,) = fit(squared(lambda batch: batch["x"]), DataLoader(records, 8), guard).only("nonfinite_input").records
    assert len(record["fields"]["name"]) == 120 and "\x1b" not in capsys.readouterr().err


@pytest.mark.parametrize("mode", ["min_size", "max_size_cycle", "max_size"])
def test_combined_loaders_each_have_their_own_rows(mode):
    def step(model, batch):
        parts = [batch["real"], batch["other"][0], batch["other"][1]]
        return sum(model.net(part).square().mean() for part in parts if part is not None)

    other = [DataLoader(table(12, ()), 3), DataLoader(table(20, [17]), 5, shuffle=True)]
    outcome = fit(
        Model(step), CombinedLoader({"real": DataLoader(table(80, ()), 8), "other": other}, mode), GradGuard("skip")
    )
    records = [record for entry in skipped() for record in entry["records"]]
    assert {(r["dataset"], r["index"]) for r in records} == {("train_dataloader['other'][1].dataset", 17)}
    assert look_up(outcome, records[0]).isnan().any() and (len(records) > 1) == (mode == "max_size_cycle")


@pytest.mark.parametrize("both", [False, True])
def test_op_that_fails_on_one_of_combined_loaders(both):
    def step(model, batch):
        return (model.net(batch[0]) + (batch[1] + batch[0] * 0 if both else batch[1]).log()).mean()  # origin

    positive = torch.rand(40, 4) + 0.1
    positive[13, 0] = -1
    loaders = CombinedLoader([DataLoader(table(40, ()), 8, shuffle=True), DataLoader(positive, 8)])
    finding = fit(Model(step), loaders).located("nonfinite_forward")
    assert [(r["dataset"], r["index"]) for r in finding.records] == [("train_dataloader[1].dataset", 13)] * (not both)


@pytest.mark.parametrize("workers", [0, 2])
def test_after_resuming_in_the_middle_of_an_epoch(workers):
    saver = ModelCheckpoint(".", "run", every_n_train_steps=2)
    fit(squared(), DataLoader(table(bad=()), 4), callbacks=[saver], max_steps=2, enable_checkpointing=True)
    loader = DataLoader(table(), 4, shuffle=True, num_workers=workers)
    outcome = fit(squared(), loader, ckpt_path="run.ckpt", max_epochs=3)
    assert [record["index"] for record in outcome.only("nonfinite_input").records] == [23]


def test_loader_that_was_started_or_is_peeked_at_elsewhere():
    def optimizers(model):
        assert model.trainer.estimated_stepping_batches == 10
        return torch.optim.SGD(model.parameters(), lr=0.01)

    loader = DataLoader(table(), 4, shuffle=True, num_workers=1, persistent_workers=True)
    next(iter(loader))
    peek = LambdaCallback(on_train_batch_end=lambda *_: next(iter(DataLoader(table(), 4, shuffle=True))))
    model = Model(lambda model, batch: model.net(batch).mean(), optimizers)
    assert fit(model, loader, callbacks=[peek]).only("nonfinite_input").records[0]["index"] == 23


class ByLists(Dataset):
    def __init__(self, sorts):
        self.values, self.sorts = table(), sorts

    def __len__(self):
        return 40

    def __getitem__(self, indices):
        return self.values[sorted(indices) if self.sorts else indices]


def batches_of(cls=torch_data.BatchSampler):
    return cls(torch_data.RandomSampler(range(40)), 8, False)


class Stream(torch_data.IterableDataset):
    def __iter__(self):
        return iter(table())


class Ahead(DataLoader):
    def __iter__(self):
        return iter(list(super().__iter__()))


@pytest.mark.parametrize(
    ("make", "index"),
    [
        (lambda: DataLoader(ByLists(False), None, sampler=batches_of()), 23),
        (lambda: DataLoader(ByLists(True), None, sampler=batches_of()), 23),
        (lambda: DataLoader(table(), batch_sampler=batches_of(Reusing)), 23),
        (lambda: DataLoader(table().view(5, 8, 4), None), 2),
        (lambda: DataLoader(Stream(), 8), None),
        (lambda: Ahead(table(), 8, shuffle=True), None),
        (lambda: DataLoader(table(), 8, num_workers=2, in_order=False), None),
    ],
)
def test_other_ways_of_loading(make, index):
    assert [record["index"] for record in fit(squared(), make()).only("nonfinite_input").records] == [index]


def test_nothing_is_loaded_again_for_a_spike_or_with_no_replay():
    data = Noisy(table(400, ()))
    data.values[300, 1] = 1e6
    outcome = fit(squared(), DataLoader(data, 8, collate_fn=torch.stack), GradGuard(), limit_train_batches=38)
    finding = outcome.only("gradient_spike")
    assert data.calls == 38 * 8 and finding.records[0]["index"] is None
    assert finding.evidence["drawn"]["indices"] == {"train_dataloader.dataset": list(range(296, 304))}
    finding = fit(squared(), DataLoader(data, 8), limit_train_batches=38).only("gradient_spike")
    assert (finding.records[0]["index"], finding.records[0]["position"]) == (300, "column 1")
    data = Noisy(table())
    assert fit(squared(), DataLoader(data, 8, collate_fn=torch.stack), GradGuard(replay=False)).alarms
    assert data.calls == 24


@pytest.mark.parametrize("workers", [0, 2])
def test_nothing_that_is_drawn_changes(workers):
    def loader(bad):
        return lambda: DataLoader(Noisy(table(bad=bad)), 4, shuffle=True, collate_fn=torch.stack, num_workers=workers)

    assert_untouched(squared, loader(()), max_epochs=2)
    L.seed_everything(0, verbose=False)
    blind = fit(squared(), loader([23])(), GradGuard("skip", replay=False), max_epochs=3)
    _, looking = twice(squared, loader([23]), GradGuard("skip"), max_epochs=3)
    assert looking.alarms[0].records[0]["index"] == 23 and state_of(looking) == state_of(blind)


def test_no_listener_outlives_the_fit():
    before = dict(vars(torch_data.dataloader._BaseDataLoaderIter))
    for bad in ((), [3]):
        fit(squared(), DataLoader(table(bad=bad), 8))
        assert dict(vars(torch_data.dataloader._BaseDataLoaderIter)) == before
        assert not nn.modules.module._global_parameter_registration_hooks


def time_major(items):
    return [pad_sequence([x for x, _ in items]), torch.stack([y for _, y in items])]


@pytest.mark.parametrize(("size", "length"), [(4, 12), (4, 4), (16, 12)])
@pytest.mark.parametrize("value", [torch.nan, -1.0])
def test_time_major_batch(size, length, value):
    def step(model, batch):
        return (model.net(batch[0].log()).mean(0) - batch[1]).square().mean()

    records = [(torch.rand(length - n % 2, 4) + 0.1, torch.rand(1)) for n in range(32)]
    records[18][0][3, 1] = value
    collate = lambda items: [part + (part == 0) for part in time_major(items)]  # noqa: E731
    (finding,) = fit(Model(step), DataLoader(records, size, collate_fn=collate)).alarms
    assert finding.samples == (2,) and finding.records[0]["index"] == 18
    assert "finite without row 2" in finding.evidence["triage"]
    assert finding.records[0]["position"] == (None if value == -1 else "time step 3, column 1")


def test_time_major_stream_has_no_row_beyond_its_size():
    class Sequences(torch_data.IterableDataset):
        def __iter__(self):
            values = torch.rand(6, 12, 4)
            values[5, 9] = torch.nan
            return iter(values)

    assert fit(squared(), DataLoader(Sequences(), 4, collate_fn=pad_sequence)).only("nonfinite_input").samples in (
        (),
        (1,),
    )


@pytest.mark.parametrize(
    ("shape", "where", "position"),
    [
        ((3, 8, 4), (1,), "channel 1"),
        ((3, 8, 4), (1, 5, 2), "channel 1, pixel row 5, pixel column 2"),
        ((9, 4), (slice(None), 2), "at [:, 2] of [9, 4]"),
        ((4,), (slice(None),), "all 4 values"),
    ],
)
def test_position_inside_the_row(shape, where, position):
    values = torch.rand(16, *shape)
    values[(11, *where)] = torch.inf
    assert fit(squared(), DataLoader(values, 8)).only("nonfinite_input").records[0]["position"] == position


@pytest.mark.parametrize("sizes", [itertools.repeat(5), itertools.cycle([5, 6, 7])])
def test_records_that_are_items_of_lists(sizes):
    def step(model, batch):
        return sum(model.net(image).sum() + target["boxes"].sum() for image, target in zip(*batch, strict=True))

    records = [
        (torch.rand(next(sizes), 4), {"boxes": torch.rand(2, 4), "image_id": torch.tensor(500 + n)}) for n in range(16)
    ]
    records[9][1]["boxes"][1, 3] = torch.nan
    loader = DataLoader(records, 4, shuffle=True, collate_fn=lambda items: tuple(zip(*items, strict=True)))
    (record,) = fit(Model(step), loader, GradGuard(record_fields="image_id")).only("nonfinite_input").records
    assert (record["index"], record["fields"], record["position"]) == (9, {"image_id": 509}, "at [1, 3] of [2, 4]")


@pytest.mark.parametrize(
    "move",
    [
        lambda x: x.transpose(0, 1).contiguous(),
        lambda x: x.flatten(0, 1),
        lambda x: x.permute(2, 1, 0).reshape(-1),
        lambda x: torch.stack([row.sum(0) for row in x]),
        lambda x: torch.stack([x, x]),
        lambda x: x.transpose(0, 1).sum(0),
        lambda x: x.flip(0),
        lambda x: x[1:] - x[:-1].abs(),
        lambda x: x[2:],
    ],
)
def test_rows_through_views_are_right_or_absent(move):
    def step(model, batch):
        moved = move(batch[0])
        return model.net(batch[0]).mean() * (moved + 50).log().sum()

    values = torch.rand(8, 6, 4)
    values[5, 2, 1] = -100
    (finding,) = fit(Model(step), DataLoader(TensorDataset(values), 8)).alarms
    assert finding.samples in ((), (5,))
