"""A digit classifier whose learning rate warms up too far, trained with and without `rewind=True`.

It writes both loss curves to rewind.png.
"""

import lightning as L
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_gradguard import GradGuard

STEPS, WARM_UP, PEAK_RATE = 1200, 600, 1.2


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
        self.losses: list[float] = []

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(self.net(images), labels)

    def on_train_batch_end(self, outputs: dict[str, torch.Tensor], batch: object, batch_idx: int) -> None:
        self.losses.append(outputs["loss"].item())

    def configure_optimizers(self) -> tuple[list[torch.optim.Optimizer], list[dict[str, object]]]:
        optimizer = torch.optim.SGD(self.parameters(), lr=PEAK_RATE, momentum=0.9)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / WARM_UP, (STEPS - step) / (STEPS - WARM_UP))
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def train(guard: GradGuard) -> tuple[list[float], float]:
    """Return the loss of each step, and the accuracy on digits that were held out."""
    L.seed_everything(0, verbose=False)
    digits = load_digits()
    order = torch.randperm(len(digits.data))
    images, labels = torch.tensor(digits.data, dtype=torch.float32)[order] / 16, torch.tensor(digits.target)[order]
    model = Classifier()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(accelerator="cpu", max_steps=STEPS, callbacks=[guard], **quiet)
    trainer.fit(model, DataLoader(TensorDataset(images[300:], labels[300:]), batch_size=64, shuffle=True))
    return model.losses, (model.net(images[:300]).argmax(1) == labels[:300]).float().mean().item()


def main() -> None:
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    rewinding = GradGuard(rewind=True)
    for name, guard, color in (("without", GradGuard("warn"), "tab:red"), ("rewind=True", rewinding, "tab:blue")):
        losses, accuracy = train(guard)
        print(f"{name}: held-out accuracy {accuracy:.3f}")
        axes.plot(losses, color=color, linewidth=0.8, label=f"{name}: {accuracy:.0%} right on held-out digits")
    steps = [finding.global_step for finding in rewinding.findings if finding.kind == "rewind"]
    axes.vlines(steps, 0, 1, "gray", "dotted", transform=axes.get_xaxis_transform(), label="a rewind")
    axes.set(xlabel="step", ylabel="training loss", yscale="log", ylim=(1e-4, 3e3))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right", frameon=False)
    figure.savefig("rewind.png", dpi=110)


if __name__ == "__main__":
    main()
