"""FSDP1 and FSDP2, where only the owner of a shard can see its NaN."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from benchmarks.loopback import placement
from lightning_gradguard import GradGuard, GradientMonitor
from lightning_gradguard.support import distributed_private
from tests.distributed.launch import launch, result_of
from tests.harness import DEVICE, Model, adam, batches, column, fit, line_of, reports

NEEDS_CPU_STREAMS = pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"), reason="this torch cannot run FSDP2 on a CPU"
)
VERSIONS = [1, pytest.param(2, marks=NEEDS_CPU_STREAMS)]


class FSDPOnCPU(FSDPStrategy):
    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)


class Sharded(Model):
    def configure_model(self):
        for part in (self.net[0], self.net[2], self.net):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


def step(model, batch):
    return model.net(batch[0]).square().sum(1).sqrt().mean()  # origin


def shards(outcome):
    values = [getattr(p, "_local_tensor", p).detach().cpu() for p in outcome.model.parameters()]
    return {index: value.tolist() for index, value in enumerate(values)}


def train(version, data, guard, **options):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 6, bias=False), nn.Tanh(), nn.Linear(6, 3, bias=False))
    if version == 2:
        model, strategy = Sharded(step, adam, net=net), ModelParallelStrategy(2, 1)
    else:
        model, strategy = Model(step, adam, net=net), FSDPOnCPU() if DEVICE == "cpu" else FSDPStrategy()
    options |= {**placement(), "strategy": strategy, "use_distributed_sampler": False}
    return result_of(fit(model, data, guard, **options), shards)


class Split(Model):
    def configure_model(self):
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)


def tensor_parallel(rank):
    def step(model, batch):
        floor = -1e6 * ((rank, model.index) == (1, 3))
        hidden = (model.net[0](batch[0]).square() + 1 + floor).sqrt()  # origin
        return model.net[2](hidden).square().mean()

    net = nn.Sequential(nn.Linear(4, 6), nn.Identity(), nn.Linear(6, 2))
    options = {**placement(), "strategy": ModelParallelStrategy(1, 2), "use_distributed_sampler": False}
    result = result_of(fit(Split(step, net=net), batches(), **options), shards)
    return result, distributed_private.collectives_begun(
        distributed_private.backends_of(torch.distributed.group.WORLD)[0]
    )


@NEEDS_CPU_STREAMS
def test_functional_collectives_are_neither_run_nor_blamed():
    results, printed = launch(tensor_parallel, timeout=60)
    for result, _ in results:
        (finding,) = result.alarms
        assert (result.error, finding.rank, finding.origin.op) == ("GradGuardError", 1, "sqrt"), printed
    assert results[0][1] == results[1][1]


def faulty(rank, version, value):
    return train(version, batches(spoil=3 if rank else None, value=value, seed=rank), None)


@pytest.mark.parametrize(("value", "kind"), [(0.0, "nonfinite_backward"), (torch.nan, "nonfinite_input")])
@NEEDS_CPU_STREAMS
@pytest.mark.unsimulated(reason="FSDP cannot resize its storages")
def test_fsdp2_names_the_line_and_the_rank(value, kind):
    results, printed = launch(faulty, 2, value)
    for result in results:
        (finding,) = result.alarms
        assert (finding.kind, finding.rank, finding.batch_idx, finding.samples) == (kind, 1, 3, (2,)), printed
        assert kind == "nonfinite_input" or "# origin" in line_of(finding.origin)
        assert result.error == "GradGuardError"
    assert len(reports()) == 1


@pytest.mark.unsimulated(reason="FSDP cannot resize its storages")
def test_fsdp1_names_the_parameters():
    results, printed = launch(faulty, 1, torch.nan)
    for result in results:
        (finding,) = result.alarms
        assert (result.error, finding.rank, finding.origin) == ("GradGuardError", 1, None)
        assert set(finding.parameters) == {"net.0.weight", "net.2.weight"}
    assert printed.count("FSDP1 cannot be replayed: faults") == 1


def skipping(rank, version):
    data = batches(14, spoil=3 if rank else None, value=0.0, seed=rank)
    return train(version, data, GradGuard("skip")), train(version, data[:3] + data[4:], False)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.unsimulated(reason="FSDP cannot resize its storages")
def test_skip_on_every_shard(version):
    for skipped, never_seen in launch(skipping, version)[0]:
        assert skipped.error is None and [f.kind for f in skipped.alarms] == ["nonfinite_backward"], skipped
        assert skipped.state == never_seen.state


def saving(rank):
    def poison(trainer, model, *_):
        if rank == 1 and trainer.global_step == 12:
            model.net[0].weight.to_local().data.fill_(torch.nan)

    callbacks = [LambdaCallback(on_train_batch_end=poison), ModelCheckpoint("saved", save_last=True)]
    return train(2, batches(seed=rank), GradGuard("warn"), callbacks=callbacks, enable_checkpointing=True, max_epochs=2)


@NEEDS_CPU_STREAMS
@pytest.mark.unsimulated(reason="FSDP cannot resize its storages")
def test_all_shards_are_set_aside_when_one_is_poisoned():
    results, printed = launch(saving)
    assert [result.error for result in results] == [None, None], printed
    names = ["epoch=0-step=6.ckpt", "epoch=1-step=12.ckpt.poisoned", "last.ckpt", "last.ckpt.poisoned"]
    assert {path.name: len(list(path.glob("*.distcp"))) for path in Path("saved").iterdir()} == dict.fromkeys(names, 2)


def logging_norms(rank, version):
    logger = CSVLogger(".", name="logs", version=0)
    train(version, batches(seed=0), GradientMonitor(log_depth=2), logger=logger, log_every_n_steps=1)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.unsimulated(reason="FSDP cannot resize its storages")
def test_logged_norms_cover_all_shards(version):
    launch(logging_norms, version)
    torch.manual_seed(0)
    model = Model(net=nn.Sequential(nn.Linear(4, 6, bias=False), nn.Tanh(), nn.Linear(6, 3, bias=False)))
    step(model, batches(seed=0)[0]).backward()
    first, last = (model.net[index].weight.grad.norm() for index in (0, 2))
    assert column("gradguard/grad_norm/net.0")[0] == pytest.approx(float(first), rel=1e-5)
    assert column("gradguard/grad_norm")[0] == pytest.approx(float(first.hypot(last)), rel=1e-5)
