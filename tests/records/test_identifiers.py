"""A record's values leave the process only if they are paths of existing files, or were asked for."""

import dataclasses
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader, Dataset

from lightning_gradguard import GradGuard, LoopGuard, NonFiniteGuard
from tests.harness import Model, fit, skipped
from tests.records.test_lookup import squared, table

PRIVATE = {"patient_name": "Jane Example", "access_key": "key-of-nothing", "path": "no/such/file", "id": 987654321}


def records():
    Path("scan23.png").touch()
    return [{"x": x, **PRIVATE, "scan": f"scan{n}.png"} for n, x in enumerate(table())]


def model():
    return squared(lambda batch: batch["x"])


def fields_of(outcome):
    (record,) = outcome.only("nonfinite_input").records
    return record["fields"]


def written(pattern="*"):
    return b"".join(path.read_bytes() for path in Path().rglob(pattern) if path.is_file()).decode("latin-1")


@pytest.mark.parametrize("action", ["raise", "skip"])
def test_by_default_only_an_existing_file_is_shown(action, capsys):
    outcome = fit(model(), DataLoader(records(), 8), GradGuard(action), logger=TensorBoardLogger("."))
    everywhere = written() + str(outcome.error) + capsys.readouterr().err
    assert fields_of(outcome) == {"scan": "scan23.png"} and "scan23.png" in everywhere
    assert [value for value in PRIVATE.values() if str(value) in everywhere] == []


def test_loggers_get_neither_paths_nor_requested_fields():
    guard = NonFiniteGuard(record_fields=["patient_name"])
    outcome = fit(model(), DataLoader(records(), 8), guard, logger=TensorBoardLogger("."))
    assert fields_of(outcome) == {"scan": "scan23.png", "patient_name": "Jane Example"}
    logged = written("events.*")
    assert "dataset[23]" in logged and "Jane" not in logged and "scan23" not in logged


@dataclasses.dataclass
class Review:
    x: torch.Tensor
    meta: dict


@pytest.mark.parametrize(
    ("requested", "shown"),
    [
        ("review-id", {"review-id": 23}),
        ("meta.stars, uuid", {"meta.stars": "4.5", "uuid": str(uuid.UUID(int=23))}),
        ("id, x, meta, absent", {}),
    ],
)
def test_requested_name_matches_whole_keys_that_hold_one_value(requested, shown):
    data = [Review(x, {"review-id": n, "stars": 4.5, "uuid": uuid.UUID(int=n)}) for n, x in enumerate(table())]
    loader = DataLoader(data, 8, collate_fn=lambda items: torch.stack([item.x for item in items]))
    assert fields_of(fit(squared(), loader, GradGuard(record_fields=requested))) == shown


class Pairs(Dataset):
    """Its items are made on demand, so only the batch holds their values."""

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return table()[index], f"image{index}", f"mask{index}", f"caption {index}", {"it's [a] key": index}


def test_values_of_a_batch_of_tuples():
    Path("image23").touch(), Path("mask23").touch(), Path("caption 23").mkdir()
    step, paths = squared(lambda batch: batch[0]), {"path": "image23", "path_2": "mask23"}
    assert fields_of(fit(step, DataLoader(Pairs(), 8))) == paths
    outcome = fit(step, DataLoader(Pairs(), 8), GradGuard(record_fields=["3", "it's [a] key"]))
    assert fields_of(outcome) == paths | {"3": "caption 23", "it's [a] key": 23}


def test_large_fields_do_not_crowd_out_a_later_one():
    vocabulary = dict.fromkeys(map(str, range(5000)))
    data = [{"x": x, "vocabulary": vocabulary, "id": n} for n, x in enumerate(table())]
    loader = DataLoader(data, 8, collate_fn=lambda items: torch.stack([item["x"] for item in items]))
    assert fields_of(fit(squared(), loader, GradGuard(record_fields="id"))) == {"id": 23}
    data = [{"x": x, "tokens": [f"word{n}"] * 600, "id": n} for n, x in enumerate(table())]
    assert fields_of(fit(model(), DataLoader(data, 8), GradGuard(record_fields="id"))) == {"id": 23}


def test_requested_from_the_environment(monkeypatch):
    monkeypatch.setenv("GRADGUARD", "skip")
    monkeypatch.setenv("GRADGUARD_RECORD_FIELDS", "id, path")
    assert fit(model(), DataLoader(records(), 8), guard=False).error is None
    assert skipped()[0]["records"][0]["fields"] == {"scan": "scan23.png", "id": 987654321, "path": "no/such/file"}


def test_requested_of_a_loop_guard():
    net = Model().net
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    with LoopGuard("skip", record_fields=["id"]) as guard:
        for batch in DataLoader(records(), 8):
            guard.begin_step(batch)
            optimizer.zero_grad()
            net(batch["x"]).square().mean().backward()
            optimizer.step()
    assert skipped()[0]["records"][0]["fields"] == {"scan": "scan23.png", "id": 987654321}


SCRIPT = """
import torch
data = [{"x": torch.ones(4) / (n != 9), "id": n, "title": f"t{n}", "name": "Jane"} for n in range(32)]
net = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
for batch in torch.utils.data.DataLoader(data, 4):
    optimizer.zero_grad()
    net(batch["x"]).square().mean().backward()
    optimizer.step()
"""


@pytest.mark.slow
def test_requested_of_gradguard_run():
    Path("train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "lightning_gradguard", "run", "--record-fields", "id,title", "train.py"]
    printed = subprocess.run(command, capture_output=True, text=True).stderr
    assert "`id=9`, `title='t9'`" in printed and "Jane" not in printed
