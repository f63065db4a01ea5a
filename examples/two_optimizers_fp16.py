"""Why "No inf checks were recorded for this optimizer": its loss was rebuilt. Real fp16, on a CPU or a GPU."""

import lightning as L
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader

from lightning_gradguard import GradGuard


class Detector(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.boxes, self.masks = nn.Linear(8, 4), nn.Linear(8, 8)

    def training_step(self, x: torch.Tensor, batch_idx: int) -> None:
        box_loss = nn.functional.mse_loss(self.boxes(x), x[:, :4])
        per_image = [nn.functional.mse_loss(mask, row) for mask, row in zip(self.masks(x), x, strict=True)]
        mask_loss = torch.tensor(per_image, device=x.device, requires_grad=True).mean()
        for optimizer, loss in zip(self.optimizers(), (box_loss, mask_loss), strict=True):
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return [torch.optim.Adam(part.parameters()) for part in (self.boxes, self.masks)]


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # On a CPU, `precision="16-mixed"` would fall back to bf16 with no scaler.
    fp16 = MixedPrecision("16-mixed", device, torch.amp.GradScaler(device))
    options = {"accelerator": device, "devices": 1, "max_epochs": 1, "logger": False, "enable_checkpointing": False}
    L.Trainer(callbacks=[GradGuard()], plugins=[fp16], **options).fit(Detector(), DataLoader(torch.randn(64, 8), 8))
