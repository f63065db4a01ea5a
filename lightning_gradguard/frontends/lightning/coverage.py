"""Which configurations the guard covers only in part."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lightning_gradguard.support.ownership import is_a

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer


@dataclass(frozen=True)
class Coverage:
    """How much of the guard works under a Trainer's strategy."""

    notice: str | None = None  # said once, at start-up
    active: bool = True
    unreplayable: str | None = None


def coverage_of(trainer: Trainer, module: LightningModule) -> Coverage:
    strategy = trainer.strategy
    if strategy.root_device.type == "xla" or is_a(strategy, "XLAStrategy", "SingleDeviceXLAStrategy"):
        return Coverage("under XLA every read would force the graph to run, so no check runs", active=False)
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        why = "a step that takes `dataloader_iter` cannot be replayed"
        return Coverage(f"{why}: faults are still caught, but mostly without their line or rows", unreplayable=why)
    if is_a(strategy, "FSDPStrategy"):
        why = "a step under FSDP1 cannot be replayed"
        return Coverage(f"{why}: faults are caught and name parameters, but not lines or rows", unreplayable=why)
    return Coverage()
