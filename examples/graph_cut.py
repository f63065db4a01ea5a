"""A loss term is added as a Python number. The loss falls, nothing is raised, and one head never learns."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_gradguard import GradGuard


class TwoHeads(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.total, self.largest = nn.Linear(8, 1), nn.Linear(8, 1)

    def training_step(self, x: torch.Tensor, batch_idx: int) -> torch.Tensor:
        total_loss = nn.functional.mse_loss(self.total(x), x.sum(1, keepdim=True))
        self.log("total", total_loss.item())
        largest_loss = nn.functional.mse_loss(self.largest(x), x.amax(1, keepdim=True)).item()
        self.log("largest", largest_loss)
        return total_loss + 0.5 * largest_loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    trainer = L.Trainer(callbacks=[GradGuard()], max_epochs=1, devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(TwoHeads(), DataLoader(torch.randn(160, 8), batch_size=8))
