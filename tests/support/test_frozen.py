"""Batches of any type are kept without running their code, and copied faithfully for a replay."""

import collections
import dataclasses
import gc
import threading
import time
import weakref

import numpy as np
import pytest
import scipy.sparse
import torch

from lightning_gradguard import GradGuard
from lightning_gradguard.support.frozen import Frozen
from tests.harness import Model, Runs, assert_untouched, batches, fit


class AsGiven(Model):
    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return batch


def reading(read):
    return AsGiven(lambda model, batch: model.net(read(batch).to(model.device)).square().mean())


class Slotted:
    __slots__ = ("unset", "x")

    def __init__(self, x):
        self.x = x


class Pair(tuple):
    @property
    def x(self):
        return self[0]


class Attributes(dict):
    def __init__(self, **fields):
        super().__init__(fields)
        self.__dict__ = self


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    x: torch.Tensor


class Graph:
    def __init__(self, x):
        self.store = {"x": x, "parent": weakref.ref(self), "itself": self}


class Image(torch.Tensor):
    pass


def jagged(x):
    return torch.nested.nested_tensor([x[:3], x[3:]], layout=torch.jagged)


TYPES = {
    "size": (lambda x: {"x": x, "size": x.shape}, lambda batch: batch["x"] / batch["size"].numel()),
    "tuple subclass": (lambda x: Pair((x, 1)), lambda batch: batch.x),
    "slots": (Slotted, lambda batch: batch.x),
    "frozen dataclass": (Record, lambda batch: batch.x),
    "deque": (lambda x: collections.deque([x], 3), lambda batch: batch[0] * batch.maxlen),
    "default dict": (lambda x: collections.defaultdict(int, x=x), lambda batch: batch["x"] + batch["absent"]),
    "ordered dict": (lambda x: collections.OrderedDict(x=x), lambda batch: next(reversed(batch.values()))),
    "user dict": (lambda x: collections.UserDict(x=x), lambda batch: batch["x"]),
    "attribute dict": (lambda x: Attributes(x=x), lambda batch: batch.x),
    "cycles": (Graph, lambda batch: batch.store["parent"]().store["itself"].store["x"]),
    "tensor subclass": (
        lambda x: x.as_subclass(Image),
        lambda batch: batch.as_subclass(torch.Tensor) * (type(batch) is Image),
    ),
    "popped": (lambda x: {"x": x}, lambda batch: batch.pop("x")),
    "jagged": (jagged, lambda batch: batch.values()),
    "big-endian": (lambda x: x.numpy().astype(">f4"), lambda batch: torch.from_numpy(batch.astype("f4"))),
    "csr": (lambda x: scipy.sparse.csr_matrix(x.numpy()), lambda batch: torch.from_numpy(batch.toarray())),
}


@pytest.mark.parametrize("name", TYPES)
def test_nan_is_found_in_a_batch_of_any_type(name):
    wrap, read = TYPES[name]
    outcome = fit(reading(read), [wrap(x) for x, _ in batches(spoil=4)], GradGuard("skip"))
    (finding,) = outcome.alarms
    assert outcome.error is None and finding.batch_idx == 4, outcome.describe()
    if name in ("big-endian", "csr"):  # the step converts it outside torch, so the conversion is all that a trace sees
        assert finding.origin.op == "tensor" and not finding.samples[1:]
    else:
        assert (finding.kind, finding.samples) == ("nonfinite_input", () if name == "jagged" else (2,))


@pytest.mark.filterwarnings("ignore:Sparse")
def test_rows_are_never_cut_from_the_parts_of_a_sparse_matrix():
    corrupt = Runs()

    def read(batch):
        if len(batch["values"]) != batch["rows"][-1]:
            corrupt.note()
            raise ValueError
        return torch.sparse_csr_tensor(batch["rows"], batch["columns"], batch["values"], (8, 4)).to_dense()

    matrices = [scipy.sparse.csr_matrix(x.numpy()) for x, _ in batches(spoil=4)]
    data = [{"rows": m.indptr, "columns": m.indices, "values": m.data} for m in matrices]
    data = [{name: torch.from_numpy(part) for name, part in batch.items()} for batch in data]
    assert fit(reading(read), data).only("nonfinite_input").samples == () and not corrupt.count


@pytest.mark.filterwarnings("ignore:.*(nested|quantize)")
def test_odd_company_in_a_batch_leaves_the_diagnosis_whole():
    cycle, deep = [], 0
    cycle.append(cycle)
    for _ in range(5000):
        deep = [deep]
    tensors = [torch.empty(2, device="meta"), torch.eye(3).to_sparse(), torch.nested.nested_tensor([torch.ones(2)])]
    data = [{"x": x, "odd": (cycle, deep, iter([1]), threading.Lock(), *tensors)} for x, _ in batches(spoil=3)]
    assert fit(reading(lambda batch: batch["x"]), data).only("nonfinite_input").evidence["field"] == "batch['x']"


def test_experiment_that_fails_keeps_the_line():
    def step(model, batch):
        if len(batch[0]) < 8 or batch[0].dtype is torch.float64:
            raise MemoryError
        return (model.net(batch[0]) * (model.index != 3)).square().sqrt().sum()  # origin

    assert fit(Model(step)).located("nonfinite_backward").origin.op == "sqrt"


class Spy(dict):
    """Any use of it but the step's own draws a random number."""

    def _draw(self, *args):
        torch.rand(1)
        raise AssertionError("the batch's own code ran")

    items = keys = values = copy = __iter__ = __copy__ = __deepcopy__ = __reduce_ex__ = __setitem__ = __eq__ = _draw


def test_healthy_steps_call_nothing_of_the_batch():
    def build():
        return AsGiven(
            lambda m, b: m.net(b["x"].to(m.device)).square().mean(), held=Spy(x=1), spare=torch.nn.Linear(1, 1)
        )

    assert_untouched(build, lambda: [Spy(x=x) for x, _ in batches(12)])


@pytest.mark.parametrize("holds_tensor", [True, False])
@pytest.mark.parametrize("spoil", [None, 3])
def test_batch_is_finalized_once_and_on_time(spoil, holds_tensor):
    alive, most = set(), []

    class Pooled(Slotted):
        __slots__ = ("number",)

        def __del__(self):
            alive.remove(self.number)

    class Pool(list):
        def __getitem__(self, index):
            x = super().__getitem__(index)[0]
            lease = Pooled(x if holds_tensor else None)
            alive.add(index)
            most.append(len(alive))
            lease.number = index
            return Pair((x, Slotted(lease)))

    def most_alive(guard):
        most.clear()
        assert (
            fit(reading(lambda batch: batch.x), Pool(batches(8, spoil)), guard, accumulate_grad_batches=4).error is None
        )
        gc.collect()
        return max(most), len(alive)

    assert most_alive(GradGuard("skip")) == most_alive(False)


@pytest.mark.parametrize(
    "extra",
    [
        lambda: [Slotted(vocabulary) for vocabulary in [{str(n): n for n in range(50_000)}] * 32],
        lambda: np.zeros((1000, 100)).tolist(),
        lambda: [{"id": [n]} for n in range(100_000)],
    ],
)
def test_what_hangs_off_a_batch_costs_a_bounded_time(extra):
    batch = {"extra": extra(), "x": torch.ones(8, 4)}
    start = time.process_time()
    *_, frozen = [Frozen(batch, torch.clone) for _ in range(10)]
    assert time.process_time() - start < 10 * 0.03
    twin = frozen.thaw()
    assert len(twin["extra"]) == len(batch["extra"]) and twin["x"] is not batch["x"] and twin["x"].equal(batch["x"])
