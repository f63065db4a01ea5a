"""Of three in-place ops, one overwrites a tensor that backward needs. The guard's note names it."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_gradguard import GradGuard


class Gated(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.value, self.gate = nn.Linear(8, 8), nn.Linear(8, 8)

    def training_step(self, x: torch.Tensor, batch_idx: int) -> torch.Tensor:
        value = self.value(x)
        value += x
        gate = self.gate(x).sigmoid()
        gate += 0.1
        loss = (value * gate - x).square().mean()
        loss *= 0.5
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    trainer = L.Trainer(callbacks=[GradGuard()], max_epochs=1, devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(Gated(), DataLoader(torch.randn(64, 8), batch_size=8))
