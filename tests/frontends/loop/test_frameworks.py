"""Fabric, Accelerate, transformers' Trainer and DDP, by both routes."""

import importlib

import pytest
import torch

from tests.frontends.loop.launch import run

routes = pytest.mark.parametrize("announced", [False, True], ids=["gradguard run", "LoopGuard"])

HEAD = """
import sys, torch
from kit import DEVICE, FIXED, adam, loader, network, report, table
from lightning_gradguard import LoopGuard
guard = LoopGuard(sys.argv[sys.argv.index("--action") + 1]) if "--action" in sys.argv else None
model, data = network(), loader(device="cpu")
optimizer, scaler = adam(model), torch.amp.GradScaler(DEVICE, init_scale=64.0) if "--scaler" in sys.argv else None
"""
FABRIC = f"""{HEAD}
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
fabric = Fabric(accelerator=DEVICE, devices=1, plugins=scaler and MixedPrecision("16-mixed", DEVICE, scaler))
(wrapped, optimizer), data = fabric.setup(model, optimizer), fabric.setup_dataloaders(data)
for index, (x, y) in enumerate(data):
    guard and guard.begin_step(x, y)
    fabric.backward((wrapped(x) - y.log()).square().mean())  # origin
    if index % 2:
        fabric.clip_gradients(wrapped, optimizer, max_norm=1.0, error_if_nonfinite=False)
        optimizer.step()
        optimizer.zero_grad()
report(model)
"""
ACCELERATE = f"""{HEAD}
from accelerate import Accelerator
accelerator = Accelerator(cpu=DEVICE == "cpu", gradient_accumulation_steps=2)
if scaler:  # it makes one itself only for a GPU
    accelerator.scaler, accelerator.native_amp, accelerator.state._mixed_precision = scaler, True, "fp16"
wrapped, optimizer, data = accelerator.prepare(model, optimizer, data)
for x, y in data:
    guard and guard.begin_step(x, y)
    with accelerator.accumulate(wrapped):
        accelerator.backward((wrapped(x) - y.log()).square().mean())  # origin
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(wrapped.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
report(model)
"""
TRANSFORMERS = f"""{HEAD}
from transformers import Trainer, TrainingArguments

class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = model

    def forward(self, x, labels):
        return {{"loss": (self.net(x) - labels.log()).square().mean()}}  # origin

arguments = TrainingArguments(
    "out", per_device_train_batch_size=4, gradient_accumulation_steps=2, num_train_epochs=2, use_cpu=DEVICE == "cpu",
    save_strategy="no", report_to=[], disable_tqdm=True,
)
arguments._n_gpu = min(arguments.n_gpu, 1)  # or it takes `nn.DataParallel` to all of them
records = [{{"x": x, "labels": y}} for x, y in zip(*table(device="cpu"))]
trainer = Trainer(Regression(), arguments, train_dataset=records, callbacks=[guard] if guard else [])
print("steps", trainer.train().global_step)
report(model)
"""
DDP = f"""{HEAD}
torch.distributed.init_process_group("gloo")
rank, wrapped = torch.distributed.get_rank(), torch.nn.parallel.DistributedDataParallel(model)

def run_epoch(net, batches, optimizer):
    for x, y in batches:
        x, y = x.to(DEVICE), y.to(DEVICE)
        guard and guard.begin_step(x, y)
        with torch.set_grad_enabled(optimizer is not None):
            loss = (net(x) - y.log()).square().mean()  # origin
        if optimizer is not None:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

batches = list(data)
for epoch in range(2):
    run_epoch(wrapped, batches[rank::2], optimizer)
    if rank == 0:  # it alone validates, and fits a probe
        run_epoch(model, batches[:3], None)
        probe = network()
        probe_optimizer = adam(probe)
        for x, y in batches[:3]:
            guard and guard.begin_step(x, y)
            probe_optimizer.zero_grad()
            probe(x.to(DEVICE)).square().mean().backward()
            probe_optimizer.step()
torch.manual_seed(0)
report(model)
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""
GROUPS = f"""{HEAD}
import os, torch.distributed as dist
rank, batches = int(os.environ["RANK"]), list(data)

def run_epoch(net, batches):
    for x, y in batches:
        x, y = x.to(DEVICE), y.to(DEVICE)
        guard and guard.begin_step(x, y)
        loss = (net(x) - y.log()).square().mean()  # origin
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

for stage in range(2):
    dist.init_process_group("gloo", init_method=f"file://{{os.getcwd()}}/store{{stage}}", rank=rank, world_size=2)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    run_epoch(wrapped, batches[4 * stage : 4 * stage + 4][rank::2] * 3)
    del wrapped  # first: as the group's last owner, DDP joins gloo's threads while it holds the GIL, and can hang
    dist.barrier()
    dist.destroy_process_group()
if rank == 0:
    run_epoch(model, batches[:4])
    report(model)
"""
FSDP = f"""{HEAD}
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
dist.init_process_group("gloo")
if "fsdp1" in sys.argv:
    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
else:
    mesh = init_device_mesh("cpu", (2,))
    for part in (model[0], model[3], model):
        fully_shard(part, mesh=mesh)
optimizer = adam(model)
for x, y in list(data)[dist.get_rank() :: 2] * 3:
    guard and guard.begin_step(x, y)
    loss = (model(x) - y.log()).square().mean()  # origin
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
shards = [p.to_local() if hasattr(p, "to_local") else p for p in model.parameters()]
report(torch.nn.ParameterList(shard.detach() for shard in shards))
dist.barrier()
dist.destroy_process_group()
"""


def guarded(source, announced, action, *arguments, ranks=1):
    if announced:
        return run(source, "--action", action, *arguments, guard=None, ranks=ranks)
    return run(source, *arguments, guard=["--action", action], ranks=ranks)


def preload(*names):
    """Here, and not in each child."""
    for name in names:
        pytest.importorskip(name.partition(".")[0])
        importlib.import_module(name)


@routes
@pytest.mark.parametrize("scaler", [[], ["--scaler"]], ids=["fp32", "scaler"])
@pytest.mark.parametrize("framework", ["lightning.fabric", "accelerate"])
def test_fabric_and_accelerate(framework, scaler, announced):
    preload(framework)
    source = ACCELERATE if framework == "accelerate" else FABRIC
    plain, healthy = (
        run(source, "--fixed", *scaler, guard=None),
        guarded(source, announced, "raise", "--fixed", *scaler),
    )
    assert plain.weights and (healthy.weights, healthy.alarms) == (plain.weights, []), healthy.output
    broken = guarded(source, announced, "skip", *scaler)
    assert (broken.blamed, broken.value("finite")) == ({("nonfinite_forward", True)}, "True"), broken.output
    assert [record["index"] for record in broken.alarms[0]["records"]] == [45]


@routes
def test_transformers(announced):
    preload("accelerate", "transformers.trainer")
    plain, healthy = run(TRANSFORMERS, "--fixed", guard=None), guarded(TRANSFORMERS, announced, "raise", "--fixed")
    assert plain.weights and (healthy.weights, healthy.alarms) == (plain.weights, []), healthy.output
    skipped, stopped = (guarded(TRANSFORMERS, announced, action) for action in ("skip", "stop"))
    for result in (skipped, stopped):
        assert (result.blamed, result.value("finite")) == ({("nonfinite_forward", True)}, "True"), result.output
    assert (skipped.value("steps"), int(stopped.value("steps"))) == ("16", stopped.alarms[0]["global_step"] + 1)
    assert [record["index"] for record in skipped.alarms[0]["records"]] == [45]


@routes
@pytest.mark.parametrize("action", ["raise", "skip", "stop"])
def test_ranks_agree(action, announced):
    result = guarded(DDP, announced, action, ranks=2)
    assert result.blamed == {("nonfinite_forward", True)} and result.alarms[0]["rank"] == 1, result.output
    if action == "raise":
        assert result.codes == [1, 1] and result.output.count("GradGuardError: ") == 2
    else:
        assert result.codes == [0, 0] and len(set(result.weights)) == 1 and result.value("finite") == "True"


@routes
def test_training_outlives_its_process_groups(announced):
    plain = run(GROUPS, "--fixed", guard=None, ranks=2)
    healthy = guarded(GROUPS, announced, "raise", "--fixed", ranks=2)
    assert plain.weights and (healthy.weights, healthy.alarms) == (plain.weights, []), healthy.output
    broken = guarded(GROUPS, announced, "skip", ranks=2)
    assert (broken.blamed, broken.value("finite")) == ({("nonfinite_forward", True)}, "True"), broken.output
    assert broken.alarms[0]["rank"] == 1 and broken.codes == [0, 0]


@routes
@pytest.mark.cpu(reason="its mesh is of CPUs, since the simulation cannot run FSDP")
@pytest.mark.skipif(torch.__version__ < "2.7", reason="it cannot run FSDP2 on a CPU")
@pytest.mark.parametrize(("version", "has_line"), [("fsdp1", None), ("fsdp2", True)])
def test_sharded_models(version, has_line, announced):
    preload("torch.distributed.fsdp")
    plain = run(FSDP, "--fixed", version, guard=None, ranks=2)
    healthy = guarded(FSDP, announced, "raise", "--fixed", version, ranks=2)
    assert len(plain.weights) == 2, plain.output
    assert (sorted(healthy.weights), healthy.alarms) == (sorted(plain.weights), []), healthy.output
    broken = guarded(FSDP, announced, "skip", version, ranks=2)
    assert (broken.blamed, broken.alarms[0]["rank"]) == ({("nonfinite_forward", has_line)}, 1), broken.output
    assert broken.codes == [0, 0] and broken.output.count("finite True") == 2


@pytest.mark.parametrize("ending", ["dist.barrier()", "dist.destroy_process_group()", "pass"])
def test_one_rank_has_more_batches(ending):
    source = f"""{HEAD}
import torch.distributed as dist
dist.init_process_group("gloo")
wrapped = torch.nn.parallel.DistributedDataParallel(model)
for x, y in list(data)[: 6 - dist.get_rank()]:
    optimizer.zero_grad()
    (wrapped(x.to(DEVICE)) - y.to(DEVICE)).square().mean().backward()
    optimizer.step()
{ending}
"""
    result = run(source, "--fixed", guard=["--ignore", "duplicate_data"], ranks=2)
    assert {finding["kind"] for finding in result.alarms} == {"rank_desync"}, result.output
    assert result.codes[0] == 1
