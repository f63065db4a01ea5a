"""One record of a data set is corrupt. The configs beside this file stop at it, or skip it on every rank.

python examples/corrupt_sample.py fit --config examples/stop.yaml
python examples/corrupt_sample.py fit --config examples/skip_ddp.yaml
"""

import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Forecaster(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Linear(16, 1))

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        readings, rainfall = batch
        return nn.functional.mse_loss(self.net(readings), rainfall)

    def train_dataloader(self) -> DataLoader:
        readings = torch.randn(256, 6, generator=torch.Generator().manual_seed(0))
        rainfall = readings.sum(1, keepdim=True)
        readings[100, 3] = torch.nan  # a station was offline
        return DataLoader(TensorDataset(readings, rainfall), batch_size=16)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


if __name__ == "__main__":
    LightningCLI(Forecaster, seed_everything_default=0)
