"""A batch whose texts are all too short is skipped, by the one rank that drew it. From then on the ranks average gradients of
different steps, and at the end one waits for a partner that never comes.
"""

import os

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

EXPECT = {"kind": "rank_desync", "unguarded": "hang", "ranks": 2, "timeout": 30}


class DraftModel(L.LightningModule):
    def __init__(self, fixed):
        super().__init__()
        self.fixed, self.automatic_optimization = fixed, False
        self.net = nn.Sequential(nn.Embedding(20, 16), nn.Linear(16, 20))

    def training_step(self, batch, batch_idx):
        tokens, length = batch
        anchors = torch.arange(8, device=self.device) < length[:, None] - 4
        usable = anchors.any().float()
        if self.fixed:
            usable = self.trainer.strategy.reduce(usable, reduce_op=torch.distributed.ReduceOp.MIN)
        if not usable:  # <- origin
            return  # <- origin
        optimizer = self.optimizers()
        self.manual_backward(F.cross_entropy(self.net(tokens[:, :8])[anchors], tokens[:, 4:][anchors]))
        optimizer.step()
        optimizer.zero_grad()

    def on_train_epoch_end(self):
        self.trainer.strategy.barrier()  # as before saving a checkpoint

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def shard(data, batch_size):
    """Deal the records out in order: record i goes to rank i % world."""
    world, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
    return DataLoader(data, batch_size=batch_size, sampler=DistributedSampler(data, world, rank, shuffle=False))


def build(fixed):
    tokens, length = (torch.randint(20, (64, 1)) + torch.arange(12)) % 20, torch.randint(6, 13, (64,))
    length[[21, 23]] = 3
    return DraftModel(fixed), shard(TensorDataset(tokens, length), 2), {"max_epochs": 2}
