"""Deadlocks in calls that the user's code does not show: metrics, DDP's buffers, subgroups, and a GPU's queue."""

import time

import pytest
import torch
import torch.distributed as dist
from torchmetrics import MeanMetric

from lightning_gradguard import GradGuard
from lightning_gradguard.support.distributed_private import flight_record
from tests.checks.ranks.test_desync import SLOW, the_desync
from tests.distributed.launch import launch, result_of
from tests.distributed.test_ddp import ddp
from tests.harness import SIMULATION, Model, batches, line_of, mse, normed

recorded = pytest.mark.skipif(not flight_record("gloo", entries=False), reason="this torch keeps no record for gloo")


def is_located(finding, rank=0):
    return finding.rank == rank and finding.origin is not None and "# origin" in line_of(finding.origin)


def gathering_at_the_end(rank):
    class Counting(Model):
        def on_train_end(self):
            if self.trainer.is_global_zero:
                self.all_gather(torch.ones(()))  # origin

        def on_fit_end(self):
            self.trainer.strategy.barrier()

    return result_of(ddp(Counting(), batches(seed=rank)))


def test_collective_after_the_last_step():
    assert is_located(the_desync(gathering_at_the_end))


def evaluating_through_the_wrapper(rank):
    class Scoring(Model):
        def forward(self, x):
            return self.net(x)

        @torch.no_grad()
        def on_train_epoch_end(self):
            if self.trainer.is_global_zero:
                scores = self.trainer.model(torch.ones(2, 4, device=self.device))  # origin
                scores.sum().item()
            self.trainer.strategy.barrier()

    return result_of(ddp(Scoring(net=normed()), batches(seed=rank)))


@recorded
def test_forward_pass_that_broadcasts_buffers():
    finding = the_desync(evaluating_through_the_wrapper)
    assert is_located(finding) and finding.summary == "rank 0 has entered `broadcast`, and rank 1 has not"


class Computing(Model):
    def training_step(self, batch, batch_idx):
        self.error.update(loss := mse(self, batch))
        return loss

    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            self.error.compute()  # origin


class Logging(Model):
    def training_step(self, batch, batch_idx):
        self.error.update(loss := mse(self, batch))
        if self.trainer.is_global_zero:
            self.log("error", self.error, on_step=False, on_epoch=True)  # origin
        return loss


def with_metric(rank, cls):
    return result_of(ddp(cls(error=MeanMetric()), batches(seed=rank), max_epochs=2))


@pytest.mark.parametrize("cls", [Computing, Logging])
def test_metric_that_one_rank_syncs(cls):
    finding = the_desync(with_metric, cls)
    assert is_located(finding) and finding.summary == "rank 0 syncs the metric `error`, and rank 1 does not"


def alone_in_a_subgroup(rank):
    class Pairing(Model):
        def on_fit_start(self):
            self.pair = dist.new_group([0, 1], backend="gloo")

        def on_train_epoch_end(self):
            if self.global_rank == 1:
                dist.all_reduce(torch.ones(2), group=self.pair)  # origin
            dist.barrier()

    return result_of(ddp(Pairing(), batches(seed=rank)))


def test_collective_on_a_subgroup():
    assert is_located(the_desync(alone_in_a_subgroup), rank=1)


class Queueing(Model):
    """Its collectives behave as NCCL's do from the first step on. It notes its weights before each."""

    def on_train_batch_start(self, batch, batch_idx):
        SIMULATION.simulated_queue_collectives()
        self.before = self.net.weight.detach().clone()


def with_weights_kept(outcome):
    return result_of(outcome, lambda outcome: torch.equal(outcome.model.net.weight.cpu(), outcome.model.before.cpu()))


def blocked_in_a_read(rank, sync):
    def step(model, batch):
        if model.trainer.is_global_zero and model.index == 6:
            dist.broadcast(total := torch.ones(3, device=model.device), 1)  # origin
            total.tolist()
        return mse(model, batch)

    return with_weights_kept(ddp(Queueing(step), batches(9, seed=rank), GradGuard(sync=sync)))


@pytest.mark.simulated
@pytest.mark.parametrize("sync", ["eager", "deferred"])
def test_watchdog_votes_for_a_rank_that_waits_for_its_device(sync):
    results, printed = launch(blocked_in_a_read, sync)
    assert [(result.error, result.state) for result in results] == [("GradGuardError", True)] * 2, printed
    assert all(is_located(result.alarms[-1]) for result in results)


def failing_alone(rank):
    def step(model, batch):
        loss = mse(model, batch)
        return loss.detach() if (rank, model.index) == (1, 4) else loss

    return with_weights_kept(ddp(Queueing(step), batches(9, seed=rank)))


@pytest.mark.simulated
def test_peer_that_an_abort_frees_applies_no_unreduced_gradient():
    (peer, failed), printed = launch(failing_alone)
    assert (peer.error, peer.state, peer.steps) == ("GradGuardError", True, 4), printed
    assert [finding.kind for finding in peer.alarms] == [finding.kind for finding in failed.alarms] == ["graph_cut"]


def slow_while_the_peer_reads(rank):
    def step(model, batch):
        time.sleep(SLOW * ((rank, model.index) == (1, 3)))
        dist.all_reduce(total := torch.ones(3, device=model.device))
        return mse(model, batch) * total.tolist()[0]

    return result_of(ddp(Queueing(step), batches(seed=rank)))


@pytest.mark.simulated
def test_waiting_for_the_device_is_no_deadlock():
    results, printed = launch(slow_while_the_peer_reads)
    assert [(result.error, result.findings, result.steps) for result in results] == [(None, [], 6)] * 2, printed
