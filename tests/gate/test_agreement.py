"""Under DDP a healthy step needs no exchange, in either mode of reading, and trouble is still agreed on."""

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_gradguard import GradGuard
from tests.distributed.launch import launch, result_of
from tests.distributed.test_ddp import ddp, the_one
from tests.harness import Model, adam, batches, mse, normed

BAD = 9


def exchanging_batches(rank, sync):
    guard, model, exchanged = GradGuard(sync=sync), Model(optimizers=adam, net=normed()), set()

    def listen(*_):
        peers = guard._fit.session.peers
        total = peers.total
        peers.total = lambda *args: exchanged.add(model.index) or total(*args)

    listener = LambdaCallback(on_train_epoch_start=listen)
    return result_of(ddp(model, batches(16, seed=rank), guard, callbacks=[listener])), exchanged


@pytest.mark.parametrize("sync", ["eager", "deferred"])
def test_only_the_inspected_steps_exchange(sync):
    for result, exchanged in launch(exchanging_batches, sync)[0]:
        assert exchanged == {0, 1, 2} and result.error is None and not result.findings


def bad_record(rank, action, sync):
    torch.manual_seed(0)
    data = batches(14, spoil=BAD if rank else None, seed=rank)
    return result_of(ddp(Model(optimizers=adam, net=normed()), data, GradGuard(action, sync=sync)))


def test_a_deferred_skip_is_exact_on_every_rank():
    eager, late = (launch(bad_record, "skip", sync)[0] for sync in ("eager", "deferred"))
    assert [result.state for result in late] == [result.state for result in eager]
    assert [[(f.kind, f.rank, f.batch_idx) for f in r.alarms] for r in late] == [[("nonfinite_input", 1, BAD)]] * 2


def test_a_deferred_fault_stops_every_rank_with_one_finding():
    assert the_one(*launch(bad_record, "raise", "deferred"), "nonfinite_input", 1).batch_idx == BAD


def bad_loss_with_sound_gradients(rank):
    def step(model, batch):
        return mse(model, batch) + torch.tensor(float(rank == 0 or model.index != BAD)).log()  # origin

    return result_of(ddp(Model(step), batches(14, seed=rank), GradGuard("skip")))


def test_trouble_that_stays_on_one_rank_is_reported_there_and_the_replicas_stay_equal():
    first, second = launch(bad_loss_with_sound_gradients)[0]
    assert first.state == second.state and first.error is second.error is None
    assert [(f.kind, f.severity, f.rank, f.batch_idx) for f in second.alarms] == [
        ("nonfinite_forward", "warning", 1, BAD)
    ]


def unreduced(rank):
    def step(model, batch):
        if model.index == 0:
            model.late.requires_grad_()
        return mse(model, batch) + (model.late.sum() * (torch.nan if rank and model.index == BAD else rank + 1))

    model = Model(step, late=nn.Parameter(torch.zeros(2), requires_grad=False))
    return result_of(ddp(model, batches(14, seed=rank), GradGuard(ignore="replica_drift")))


def test_ranks_whose_gradients_differ_go_on_exchanging():
    assert [result.error for result in launch(unreduced)[0]] == ["GradGuardError"] * 2
