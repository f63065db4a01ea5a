"""A small classifier and a small regressor that learn, for the silent faults to be planted in."""

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from tests.harness import assert_untouched, fit


def mlp(outputs=4, *middle):
    return nn.Sequential(nn.Linear(8, 32), *middle, nn.ReLU(), nn.Linear(32, outputs))


def records(count, seed=1):
    """Features, a class and a number that both follow from them."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 8, generator=generator)
    return x, x[:, :4].argmax(1), x[:, :1] - 2 * x[:, 1:2] + 0.1 * torch.randn(count, 1, generator=generator)


def loader_of(*fields):
    return DataLoader(TensorDataset(*fields), batch_size=16)


def data(batches, seed=1):
    return loader_of(*records(16 * batches, seed))


class Classifier(L.LightningModule):
    rate = 0.01

    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.rate)


class Regressor(Classifier):
    def __init__(self):
        super().__init__()
        self.net = mlp(1)

    def loss(self, batch):
        return F.mse_loss(self(batch[0]), batch[2])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.rate, momentum=0.9)


class Manual(Classifier):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False


def each_step(optimizer, schedule):
    return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def train(model, batches=40, epochs=3, **options):
    return fit(model, data(batches), max_epochs=epochs, **options)


def assert_healthy(build, batches=40, epochs=3, **options):
    """No alarm, and the weights and random state of an unguarded run."""
    return assert_untouched(build, data(batches), max_epochs=epochs, **options)
