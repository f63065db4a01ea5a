"""What is trained, and at which size."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.harness import networks

Batch = tuple[Tensor, Tensor]

_CLASSES = 10
_FEATURES = 64
_NOISE = 32
_TOKENS_PER_WIDTH = 8  # the vocabulary grows with the model


class Classifier(pl.LightningModule):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.fused: bool | None = None

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        inputs, labels = batch
        return F.cross_entropy(self.network(inputs).flatten(0, -2), labels.flatten())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-4, fused=self.fused)


class GAN(pl.LightningModule):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.generator = networks.mlp(_NOISE, width, depth, _FEATURES)
        self.critic = networks.mlp(_FEATURES, width, depth, 1)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        real, noise = batch
        generator_optimizer, critic_optimizer = self.optimizers()

        def generator_loss() -> Tensor:
            return F.softplus(-self.critic(self.generator(noise))).mean()

        def critic_loss() -> Tensor:
            return F.softplus(-self.critic(real)).mean() + F.softplus(self.critic(self.generator(noise))).mean()

        return self._update(generator_optimizer, generator_loss) + self._update(critic_optimizer, critic_loss)

    def _update(self, optimizer: torch.optim.Optimizer, compute_loss: Callable[[], Tensor]) -> Tensor:
        self.toggle_optimizer(optimizer)
        optimizer.zero_grad()
        self.manual_backward(loss := compute_loss())
        optimizer.step()
        self.untoggle_optimizer(optimizer)
        return loss.detach()

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return [torch.optim.Adam(part.parameters(), 1e-4, (0.5, 0.999)) for part in (self.generator, self.critic)]


@dataclass(frozen=True)
class Shape:
    width: int
    depth: int
    batch: int
    extent: int = 0  # an image's side, or a sequence's length


@dataclass(frozen=True)
class Workload:
    build: Callable[[Shape], pl.LightningModule]
    draw_batch: Callable[[Shape], Batch]
    shapes: dict[str, Shape]  # for "toy", and for full size on "cpu" and on "cuda"
    # Rounds of single steps and of blocks at full size. Cheap steps can afford more, and their noise needs it.
    steps: int = 56
    blocks: int = 1
    compiled: bool = False
    precision: str | None = None  # in place of the command's


def _labels(shape: Shape) -> Tensor:
    return torch.randint(_CLASSES, (shape.batch,))


def _tokens(shape: Shape) -> Tensor:
    return torch.randint(_TOKENS_PER_WIDTH * shape.width, (shape.batch, shape.extent))


def _fused(workload: Workload) -> Workload:
    def build(shape: Shape) -> pl.LightningModule:
        module = workload.build(shape)
        module.fused = True
        return module

    return replace(workload, build=build)


_TRANSFORMER = Workload(
    lambda shape: Classifier(networks.GPT(_TOKENS_PER_WIDTH * shape.width, shape.extent, shape.width, shape.depth)),
    lambda shape: (_tokens(shape), _tokens(shape)),
    {"toy": Shape(32, 1, 2, 8), "cpu": Shape(96, 4, 8, 96), "cuda": Shape(768, 12, 16, 1024)},
)

WORKLOADS = {
    "mlp": Workload(
        lambda shape: Classifier(networks.mlp(_FEATURES, shape.width, shape.depth, _CLASSES)),
        lambda shape: (torch.randn(shape.batch, _FEATURES), _labels(shape)),
        {"toy": Shape(16, 2, 8), "cpu": Shape(64, 2, 32), "cuda": Shape(64, 2, 32)},
        steps=700,
        blocks=14,
    ),
    "resnet": Workload(
        lambda shape: Classifier(networks.resnet(shape.width, shape.depth, _CLASSES)),
        lambda shape: (torch.randn(shape.batch, 3, shape.extent, shape.extent), _labels(shape)),
        {"toy": Shape(4, 1, 2, 8), "cpu": Shape(16, 3, 12, 32), "cuda": Shape(64, 3, 512, 64)},
    ),
    "transformer": _TRANSFORMER,
    "transformer-fused": _fused(_TRANSFORMER),
    "transformer-compiled": replace(_TRANSFORMER, compiled=True),
    "gan": Workload(
        lambda shape: GAN(shape.width, shape.depth),
        lambda shape: (torch.randn(shape.batch, _FEATURES), torch.randn(shape.batch, _NOISE)),
        {"toy": Shape(16, 1, 8), "cpu": Shape(64, 2, 32), "cuda": Shape(4096, 4, 4096)},
        steps=112,
        blocks=2,
        precision="16-mixed",
    ),
}
