"""Train with ZeRO stage 3 on two ranks, until one of them gets a batch with no labelled row.

torchrun --nproc-per-node 2 examples/deepspeed_engine.py  # needs deepspeed; with no GPU, set DS_ACCELERATOR=cpu
"""

import deepspeed
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from lightning_gradguard import LoopGuard

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # so that CPUs need no compiler
deepspeed.init_distributed("nccl" if torch.cuda.is_available() else "gloo")

torch.manual_seed(0)
features, is_labelled = torch.randn(256, 8), torch.ones(256)
is_labelled[81:88:2] = 0  # the eleventh batch of rank 1
data = TensorDataset(features, features.sum(1), is_labelled)
loader = DataLoader(data, batch_size=4, sampler=DistributedSampler(data, shuffle=False))

model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 3, "reduce_bucket_size": 10_000}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)

with LoopGuard(action="skip") as guard:
    for batch in loader:
        guard.begin_step(batch)
        x, y, mask = (part.to(engine.device) for part in batch)
        errors = (engine(x)[:, 0] - y).square() * mask
        engine.backward(errors.sum() / mask.sum())
        engine.step()
torch.distributed.destroy_process_group()
