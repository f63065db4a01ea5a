"""The interface of an optimizer that keeps gradients, master weights and state in partitions of its own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_gradguard.support.patches import Patches


class PartitionedOptimizer(Optimizer):
    """A front end's stand-in for a training engine. Its groups hold the model's parameters, which have no `.grad`.

    Its `step` takes the engine's update, so the session wraps and cancels it like that of any other optimizer.
    """

    name: str  # of the engine, for messages
    module: nn.Module  # the user's own
    replicas: int  # how many ranks are meant to train on data of their own
    copies: int  # how many ranks hold the same part of each gradient
    skips_nonfinite: bool  # the engine drops an update whose gradients are not finite, with no help
    must_skip = False  # the running update counts as dropped by the engine, and so has to be
    loss: Tensor | None = None  # of the running backward pass, before the engine has scaled it

    @property
    def loss_scale(self) -> float | None:
        """The factor that the gradients carry, or None if the engine scales no loss."""
        raise NotImplementedError

    @property
    def unreplayable(self) -> str | None:
        """The reason why no step can be run again just now, or None if one can."""
        raise NotImplementedError

    def install(self, patches: Patches) -> None:
        """Route the engine's updates through `step`, until the patches are undone."""
        raise NotImplementedError

    def drives(self, optimizer: object) -> bool:
        """Return whether an optimizer is one that the engine steps, or a wrapper of one."""
        raise NotImplementedError

    def gradient_of(self, parameter: Tensor) -> Tensor | None:
        """Return this rank's part of a parameter's gradient, before any clipping."""
        raise NotImplementedError

    def whole_weights(self, room: int) -> contextlib.AbstractContextManager[object]:
        """Give the model its whole weights for a block, if they fit in ``room`` bytes. Every rank must call this."""
        raise NotImplementedError

    def isolate(self, patches: Patches, step: Callable[[Optimizer], object]) -> None:
        """Take the engine out of a replay, so that the model runs by itself and an update only calls ``step``."""
        raise NotImplementedError


def partitioned_among(optimizers: Iterable[Optimizer]) -> Iterator[PartitionedOptimizer]:
    return (optimizer for optimizer in optimizers if isinstance(optimizer, PartitionedOptimizer))
