"""Replicas that come apart by accident are named, and those that are meant to differ raise no alarm."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.distributed.launch import launch, result_of
from tests.distributed.test_ddp import ddp
from tests.harness import Model, batches, line_of, mse, reports


def deep():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))


def ending_together(rank, program):
    """A rank that cannot reach the store to claim a finding reports it too."""
    result = program(rank)
    dist.barrier()
    return result


def the_drift(program):
    results, printed = launch(ending_together, program)
    assert [result.error for result in results] == [None, None], printed
    assert {finding.kind for result in results for finding in result.alarms} == {"replica_drift"}, printed
    assert len(reports()) == 1 and printed.count("[replica_drift]") == 1
    return next(finding for result in results for finding in result.alarms)


def thawing_the_backbone(rank):
    class FineTuned(Model):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                for parameter in self.net[0].parameters():
                    parameter.requires_grad = True  # origin

    net = deep()
    net[0].requires_grad_(False)
    return result_of(ddp(FineTuned(net=net), batches(12, seed=rank), max_epochs=3))


def test_parameters_thawed_after_wrapping():
    finding = the_drift(thawing_the_backbone)
    assert set(finding.parameters) == {"net.0.weight", "net.0.bias"} and "# origin" in line_of(finding.origin)


def scheduling_on_its_own_loss(rank):
    class Scheduled(Model):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.plateau.step(outputs["loss"].item())

    def optimizers(model):
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        model.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.7, patience=2)
        return optimizer

    return result_of(ddp(Scheduled(optimizers=optimizers, net=deep()), batches(45, seed=rank)))


def test_schedules_that_differ_by_rank():
    finding = the_drift(scheduling_on_its_own_loss)
    assert finding.origin is None and "learning rates differ" in finding.notes[0]


def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor.detach())
        tensor.detach().div_(2)


def local_steps(rank, guard):
    def step(model, batch):
        optimizer = model.optimizers()
        optimizer.zero_grad()
        mse(model, batch).backward()
        optimizer.step()
        if model.index % 7 == 6:
            average(model.parameters())

    return ddp(Model(step, manual=True, net=deep()), batches(45, seed=rank), guard)


def a_head_of_its_own(rank, guard):
    def step(model, batch):
        return (model.net(batch[0]) + model.head(batch[0]) - batch[1]).square().mean()

    model = Model(step, head=nn.Linear(4, 1))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["head.weight", "head.bias"])
    return ddp(model, batches(45, seed=rank), guard)


def both_ways(rank, program):
    """Unguarded, then guarded."""
    results = []
    for guard in (False, None):
        torch.manual_seed(0)
        results.append(result_of(program(rank, guard)))
    return results


def assert_healthy(program, ranks=2):
    results, printed = launch(both_ways, program, ranks=ranks)
    for plain, guarded in results:
        assert (plain.error, guarded.error, guarded.alarms) == (None, None, []), printed
        assert guarded.state == plain.state
    return [guarded for _, guarded in results]


@pytest.mark.parametrize("program", [local_steps, a_head_of_its_own])
def test_replicas_that_are_meant_to_differ(program):
    first, second = assert_healthy(program)
    assert first.state["net.2.bias" if program is local_steps else "head.bias"] not in second.state.values()


def thawing_as_advised(rank, guard):
    class FineTuned(Model):
        def on_train_start(self):
            self.net[0].requires_grad_(False)

        def on_train_epoch_start(self):
            self.net[0].requires_grad_(self.current_epoch > 0)

    return ddp(FineTuned(net=deep()), batches(12, seed=rank), guard, {"find_unused_parameters": True}, max_epochs=3)


def test_advice_on_thawing_keeps_the_replicas_equal():
    first, second = assert_healthy(thawing_as_advised)
    assert first.state == second.state and not first.findings
