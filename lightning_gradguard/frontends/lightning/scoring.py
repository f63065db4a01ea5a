"""Choosing the validation batches and the hooks that the checks follow, since a program may score its model there."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from lightning_gradguard.frontends.lightning.adapter import LightningAdapter
from lightning_gradguard.session.evaluations import Evaluations
from lightning_gradguard.source.stack import boundary
from lightning_gradguard.support.patches import Patches

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_HOOKS = ("on_train_epoch_end", "on_validation_epoch_start", "on_validation_epoch_end", "on_validation_end")


def _is_due(count: int) -> bool:
    """Return whether to follow the nth validation or epoch. Programs often score every fifth or tenth."""
    return count <= 2 or count in (5, 10)


class Scoring:
    """Follows the first batch of a few validations, and the user's own hooks at the end of a few epochs."""

    def __init__(self, trainer: Trainer, adapter: LightningAdapter, evaluations: Evaluations) -> None:
        self._trainer, self._evaluations = trainer, evaluations
        self._own_hooks = adapter.own_hooks(*_HOOKS)
        self._validations = self._epochs = 0
        self._in_validation, self.in_hooks = Patches(), Patches()
        self.is_waiting = bool(self._own_hooks)  # for the last batch of an epoch

    def before_validation_batch(self, batch: object, batch_idx: int, loader_idx: int) -> None:
        self._validations += not (batch_idx or loader_idx)

        @boundary
        def step(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self._in_validation.undo()
            with self._evaluations.followed(batch, is_declared=True):
                return original(*args, **kwargs)

        if not batch_idx and _is_due(self._validations):
            self._in_validation.wrap(self._trainer.strategy, "validation_step", step)

    def after_epochs_last_batch(self) -> None:
        """Follow hooks until the next epoch's first batch. The profiler wraps each, so no patch is on the model."""
        self._epochs += 1
        self.in_hooks.undo()
        if _is_due(self._epochs):
            self.in_hooks.wrap(self._trainer.profiler, "profile", self._profile)  # type: ignore[attr-defined]

    def close(self) -> None:
        self._in_validation.undo()
        self.in_hooks.undo()

    @contextlib.contextmanager
    def _profile(self, original: Callable[..., Any], action_name: str, *args: Any, **kwargs: Any) -> Iterator[Any]:
        if action_name.endswith(".on_train_batch_start"):
            self.in_hooks.undo()
        is_own = any(cls in action_name and action_name.endswith(hook) for cls, hook in self._own_hooks)
        following = self._evaluations.followed(None, is_declared=False) if is_own else contextlib.nullcontext()
        with original(action_name, *args, **kwargs) as profiled, following:
            yield profiled
