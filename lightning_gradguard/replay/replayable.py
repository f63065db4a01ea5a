"""What the engine needs from the training framework."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lightning_gradguard.monitor.module_index import ModuleIndex
from lightning_gradguard.support.patches import Patches


class Moment(NamedTuple):
    epoch: int
    batch_idx: int
    global_step: int


class Actions(Protocol):
    """The sandbox's harmless stand-ins for scaling a loss and updating weights."""

    def scale(self, loss: Tensor) -> Tensor: ...

    def unscale(self, optimizer: Any) -> None: ...

    def step(self, optimizer: Any, closure: Callable[[], Any] | None = None) -> Any: ...

    def note_loss(self, loss: Tensor) -> None: ...


class Replayable(Protocol):
    module_index: ModuleIndex
    device: torch.device
    automatic: bool
    compiled: bool  # the step itself, and so whatever it calls
    unreplayable: str | None  # why its steps cannot be run again, if they cannot
    sharded: bool
    clips_by_value: bool
    precision: str
    scaler: Any  # the precision plugin's GradScaler, if it has one that is enabled
    ddp: Any  # the DistributedDataParallel wrapper, if there is one

    @property
    def optimizers(self) -> list[Any]: ...

    def moment(self) -> Moment: ...

    def stateful(self) -> dict[str, object]:
        """The objects through which a step reaches its state, by name."""

    def has_hooks(self, *names: str) -> bool:
        """Whether the user's module or callbacks implement any of these hooks."""

    def hold_schedulers(self, patches: Patches) -> None:
        """Keep per-step schedulers from advancing, until the patches come off."""

    def isolate(self, patches: Patches, actions: Actions, moment: Moment, *, hooks: bool) -> None:
        """Mute logging and checkpoints, turn the clock to ``moment``, and send backward and step to ``actions``."""

    def replay_step(self, arguments: tuple[Any, ...], actions: Actions, *, hooks: bool, plain: bool) -> None:
        """Run one training step, inside `isolate`; if ``plain``, outside the precision plugin's context."""

    def replay_between_batches(self, arguments: tuple[Any, ...], moment: Moment) -> None:
        """Run the user's hooks that follow one batch and precede the next, inside `isolate`."""
