"""What a replay needs from the training framework."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_gradguard.finding import Finding
from lightning_gradguard.monitor.module_index import ModuleIndex
from lightning_gradguard.support.patches import Patches
from lightning_gradguard.trace.replacements import Replacements


class Moment(NamedTuple):
    """A position in the run."""

    epoch: int
    batch_idx: int
    global_step: int

    def stamp(self, finding: Finding) -> Finding:
        return dataclasses.replace(finding, epoch=self.epoch, batch_idx=self.batch_idx, global_step=self.global_step)


class Actions(Protocol):
    """The sandbox's harmless stand-ins for scaling a loss and updating weights."""

    convert: Callable[[Any], Any]  # gives a tensor the type that this replay runs in; any other value stays as it is

    def scale(self, loss: Tensor) -> Tensor: ...

    def unscale(self, optimizer: Optimizer) -> None: ...

    def step(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any: ...

    def note_loss(self, loss: Tensor) -> None: ...


class Replayable(Protocol):
    """A program whose steps can be run again."""

    module_index: ModuleIndex
    device: torch.device
    automatic: bool
    sharded: bool  # no rank holds all of the gradients
    replays_together: bool  # no rank can run the model by itself
    has_gradient_hooks: bool  # the user's code runs between backward and the update
    ddp: DistributedDataParallel | None
    replacements: Replacements

    @property
    def may_hold_another_threads(self) -> bool:
        """Whether some optimizers may belong to another thread. Reading a `.grad` that it writes can crash torch."""

    @property
    def compiled(self) -> bool:
        """Whether the step itself is compiled, and with it whatever it calls."""

    @property
    def unreplayable(self) -> str | None:
        """The reason why the program's steps cannot be run again, or None if they can."""

    @property
    def scaler(self) -> GradScaler | None:
        """The framework's own `GradScaler`, if it has one that is enabled."""

    @property
    def optimizers(self) -> list[Optimizer]: ...

    def moment(self) -> Moment: ...

    def stateful(self) -> dict[str, object]:
        """Return the objects through which a step reaches its state, by name."""

    def stands_in_for(self, stream: object) -> bool:
        """Return whether a replay gets this iterator's items from a recording, and so leaves the iterator alone."""

    def framework_attributes(self) -> set[str]:
        """Return the names of the module's attributes that are the framework's own bookkeeping."""

    def isolate(self, patches: Patches, actions: Actions, moment: Moment, *, hooks: bool) -> None:
        """Mute logging and checkpoints, set the counters to ``moment``, and send backward and step to ``actions``."""

    def replay_step(self, arguments: tuple[Any, ...], actions: Actions, *, hooks: bool, plain: bool) -> None:
        """Run one training step, inside `isolate`; if ``plain``, outside the precision plugin's context."""

    def replay_between_batches(self, arguments: tuple[Any, ...], moment: Moment) -> None:
        """Run the user's hooks that follow one batch and precede the next, inside `isolate`."""
