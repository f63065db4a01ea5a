"""Batches of any shape survive the trip to disk, and the way back runs no code."""

import dataclasses
import enum
import json
import math
import sys
from collections import OrderedDict, UserDict, deque
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar, NamedTuple

import numpy as np
import pytest
import safetensors.torch
import torch

from lightning_gradguard.repro.decode import Decoder, StandIn
from lightning_gradguard.repro.encode import Parcel
from lightning_gradguard.serialization.reading import UnreadableFile
from lightning_gradguard.support.ownership import Ownership


class Pair(NamedTuple):
    left: object
    right: object


@dataclasses.dataclass(frozen=True, slots=True)
class Outline:
    corners: object


class Split(enum.Enum):
    TRAIN = "train"


class Encoding(UserDict):
    pass


class Noisy:
    calls: ClassVar[list[str]] = []

    def __init__(self):
        self.calls.append("init")
        self.value = 1

    def __setstate__(self, state):
        self.calls.append("setstate")


class Finalized:
    def __del__(self):
        pass


def decoder(tensors=None):
    return Decoder(tensors or {}, Ownership(Outline), torch.device("cpu"))


def round_trip(value, edit=lambda text: text):
    parcel = Parcel("test")
    text = json.dumps(parcel.add(value, "batch"), allow_nan=False)
    safetensors.torch.save_file(parcel.copies(), "tensors")
    return decoder(safetensors.torch.load_file("tensors")).decode(json.loads(edit(text)))


@pytest.mark.parametrize(
    "value",
    [
        {"a": [1, 2.5, None, "x"], (1, 2): {3}, 4: (math.inf, b"\x00", 2j, Path("a/b"), range(3), slice(None, 2))},
        Pair(Outline([Split.TRAIN]), OrderedDict(z=1, a=2)),
        SimpleNamespace(size=torch.Size([2, 3]), dtype=torch.bfloat16, recent=deque([1], maxlen=2)),
        Encoding(ids=[1, 2]),
        [np.float32(1.5), np.array(["ab", "c"]), np.array([[1], "x"], object), np.zeros((0, 2)), np.eye(2).T[::-1]],
    ],
    ids=lambda value: type(value).__name__,
)
def test_containers_keep_their_types(value):
    again = round_trip(value)
    assert (type(again), repr(again)) == (type(value), repr(value))


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor([math.nan, -math.inf], dtype=torch.bfloat16),
        torch.arange(6).view(2, 3).T,
        torch.ones(1).expand(3, 2),
        torch.tensor(True),
        torch.empty(0, 3),
        torch.tensor([1 + 2j], dtype=torch.complex128).conj(),
        torch.eye(3).to_sparse(),
        torch.ones(2, requires_grad=True),
    ],
)
def test_tensors_keep_their_values(tensor):
    again = round_trip(tensor)
    torch.testing.assert_close(again, tensor, rtol=0, atol=0, equal_nan=True)
    assert again.requires_grad == tensor.requires_grad


def test_a_tensor_that_appears_twice_stays_one():
    again = round_trip(dict.fromkeys(("ids", "labels"), torch.ones(2)))
    assert again["ids"] is again["labels"]


def test_a_packed_sequence_survives():
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(3), torch.ones(2)])
    again = round_trip(packed)
    assert type(again) is type(packed)
    assert torch.equal(again.batch_sizes, packed.batch_sizes)


def test_what_cannot_be_stored_is_named():
    parcel, loop = Parcel("test"), []
    loop.append(loop)
    parcel.add({"call": lambda: 0, "loop": loop}, "batch")
    assert parcel.unstorable == ["batch['call']", "batch['loop'][0]"]


def test_a_class_from_the_main_script_is_found_under_its_imported_name():
    assert round_trip(Outline(1), lambda text: text.replace(__name__, "__main__")) == Outline(1)


def test_missing_classes_get_stand_ins():
    pair = round_trip(Pair(Outline(1), Encoding(ids=2)), lambda text: text.replace('"class": "', '"class": "Gone'))
    assert (pair.left.corners, pair[1]["ids"], pair.right.ids) == (1, 2, 2)


def test_no_constructor_runs():
    stored = Noisy()
    Noisy.calls.clear()
    again = round_trip(stored)
    assert (type(again), again.value, Noisy.calls) == (Noisy, 1, [])


@pytest.mark.parametrize(
    ("module", "name"), [("named_by_file", "Thing"), ("argparse", "ArgumentParser"), (__name__, "Finalized")]
)
def test_the_file_can_neither_import_nor_pick_any_class(tmp_path, monkeypatch, module, name):
    (tmp_path / "named_by_file.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    value = decoder().decode({"type": "object", "module": module, "class": name, "attributes": {"a": 1}})
    assert type(value) is StandIn
    assert "named_by_file" not in sys.modules


def test_an_unknown_node_is_an_unreadable_file():
    with pytest.raises(UnreadableFile, match="damaged"):
        decoder().decode({"type": "pickle", "value": ""})
