"""After a device-side assert the guard names the batches that were in flight, and launches nothing more."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_gradguard import GradGuard, LoopGuard
from lightning_gradguard.session.errors import Errors
from tests.harness import SIMULATION, Model, adam, fit

pytestmark = [pytest.mark.simulated, pytest.mark.fails_a_kernel]


def labelled(bad=None, rows=120):
    labels = torch.arange(rows) % 3
    if bad is not None:
        labels[bad] = 7
    return DataLoader(TensorDataset(torch.randn(rows, 4), labels), 4)


def cross_entropy(model, batch):
    return F.cross_entropy(model.net(batch[0]), batch[1])


class Classifier(Model):
    def __init__(self):
        super().__init__(cross_entropy, adam, net=nn.Linear(4, 3))

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", cross_entropy(self, batch))


@pytest.fixture
def own_refusals(monkeypatch):
    """Counts the kernels that the guard launches on the dead device, from its first sight of the error on."""
    counts = []

    def counted(method):
        def call(*args, **kwargs):
            before = SIMULATION.simulated_refusals()
            try:
                return method(*args, **kwargs)
            finally:
                counts.append(SIMULATION.simulated_refusals() - before)

        return call

    for owner, name in ((Errors, "explain"), (GradGuard, "on_exception"), (LoopGuard, "__exit__")):
        monkeypatch.setattr(owner, name, counted(getattr(owner, name)))
    yield
    assert counts and not any(counts)


def named(guard):
    (finding,) = guard.findings
    assert finding.kind == "invalid_input"
    return {(record["dataset"].split("_")[0], record["index"]) for record in finding.records}


def records(loader, first, last):
    return {(loader, index) for index in range(4 * first, 4 * last + 4)}


@pytest.mark.parametrize("cublas_is_first", [False, True])
@pytest.mark.parametrize("at", [0, 5, 25])
def test_training_batch_is_named(at, cublas_is_first, own_refusals):
    if cublas_is_first:
        SIMULATION.simulated_let_cublas_be_first()
    outcome = fit(Classifier(), labelled(4 * at + 1))
    assert named(outcome.guard) == records("train", at, at) and outcome.guard.findings[0].batch_idx == at


def test_all_batches_of_an_accumulated_update_are_named(own_refusals):
    assert named(fit(Classifier(), labelled(33), accumulate_grad_batches=2).guard) == records("train", 8, 9)


def test_unread_batch_is_named_too_when_reads_are_deferred(own_refusals):
    """The error comes from the read of batch 9's numbers, after batch 10 has been launched. It could be either's."""
    assert named(fit(Classifier(), labelled(41), GradGuard(sync="deferred")).guard) == records("train", 9, 10)


@pytest.mark.parametrize("at", [5, 9])
def test_validation_batch_is_named(at, own_refusals):
    outcome = fit(Classifier(), labelled(), validation=labelled(4 * at, 40))
    assert named(outcome.guard) == records("val", at, at)
    assert f"validation batch {at}" in outcome.guard.findings[0].notes[0]


def train(guard, model, loader):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for x, y in loader:
        x, y = x.to("cuda"), y.to("cuda")
        guard.begin_step(x, y)
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


def test_plain_loop_names_the_records_of_a_batch_that_it_has_moved(own_refusals):
    with pytest.raises(RuntimeError, match="device-side assert"), LoopGuard() as guard:
        train(guard, nn.Linear(4, 3).cuda(), labelled(21))
    assert named(guard) == records("loader.dataset", 5, 5)


def test_plain_loops_evaluation_blames_no_training_record(own_refusals):
    model = nn.Linear(4, 3).cuda()
    with pytest.raises(RuntimeError, match="device-side assert"), LoopGuard() as guard:
        train(guard, model, labelled())
        F.cross_entropy(model(torch.ones(1, 4).cuda()), torch.tensor([7]).cuda()).item()
    assert not named(guard)
