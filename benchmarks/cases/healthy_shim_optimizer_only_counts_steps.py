"""The model is trained by an optimizer of its own, and Lightning steps a shim over a dummy weight to count the steps.

scvi-tools trains every Pyro model this way.
"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

EXPECT = {"kind": None}


class Plan(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.net = nn.Linear(4, 1)
        self.dummy = nn.Parameter(torch.zeros(1))
        self.inference = torch.optim.Adam(self.net.parameters())

    def training_step(self, batch, batch_idx):
        self.net(batch).square().mean().backward()
        self.inference.step()
        self.inference.zero_grad()
        self.optimizers().step()

    def configure_optimizers(self):
        return torch.optim.Adam([self.dummy])


def build(fixed):
    return Plan(), DataLoader(torch.randn(120, 4), batch_size=4), {"max_epochs": 1}
