"""A policy is trained with a plain backward that DDP was never told about. Each rank learns from its own shard alone, and the
saved model, from rank 0, has seen half of the tasks.
"""

import os

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

EXPECT = {"kind": "replica_drift", "unguarded": "silent", "ranks": 2}


class GroupPolicy(L.LightningModule):
    def __init__(self, fixed):
        super().__init__()
        self.fixed, self.automatic_optimization = fixed, False
        self.policy = nn.Sequential(nn.Embedding(12, 16), nn.Tanh(), nn.Linear(16, 4))

    def training_step(self, batch, batch_idx):
        prompt, answer = batch
        choice = torch.distributions.Categorical(logits=self.policy(prompt))
        tries = choice.sample((8,))
        reward = (tries == answer).float()
        loss = -((reward - reward.mean(0)) * choice.log_prob(tries)).mean()
        optimizer = self.optimizers()
        if self.fixed:
            self.manual_backward(loss)
        else:
            loss.backward()  # <- origin
        optimizer.step()
        optimizer.zero_grad()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def shard(data, batch_size):
    """Deal the records out in order: record i goes to rank i % world."""
    world, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
    return DataLoader(data, batch_size=batch_size, sampler=DistributedSampler(data, world, rank, shuffle=False))


def build(fixed):
    prompt = torch.arange(480) % 12
    return GroupPolicy(fixed), shard(TensorDataset(prompt, prompt // 3), 6), {"max_epochs": 2}
