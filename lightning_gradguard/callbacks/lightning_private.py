"""Every private name of Lightning that the package uses. The tests exercise each one."""

from __future__ import annotations

from typing import Any

from lightning_gradguard.replay.host import Moment
from lightning_gradguard.support.patches import Patches

# The precision plugin's method that runs `on_before_optimizer_step` and then clips.
BEFORE_STEP = "_after_closure"
# ModelCheckpoint's method behind `save_last="link"`.
LINK_CHECKPOINT = "_link_checkpoint"


def wrapped_optimizers(trainer: Any) -> list[Any]:
    return list(trainer.strategy._lightning_optimizers)


def is_compiled(module: Any) -> bool:
    return module._compiler_ctx is not None


def batch_index(trainer: Any) -> int:
    return max(int(trainer.fit_loop.epoch_loop.batch_idx), 0)


def set_clock(trainer: Any, patches: Patches, moment: Moment) -> None:
    """Make `global_step` and `current_epoch` read as given, until the patches come off."""
    loop = trainer.fit_loop.epoch_loop
    patches.set(loop.automatic_optimization.optim_progress.optimizer.step.total, "completed", moment.global_step)
    steps = loop.manual_optimization.optim_step_progress.total
    before = steps.completed
    steps.completed = moment.global_step
    patches.on_undo(lambda: setattr(steps, "completed", before))
    patches.set(trainer.fit_loop.epoch_progress.current, "completed", moment.epoch)


def count_manual_step(trainer: Any) -> None:
    trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total.completed += 1


def replace_loggers(trainer: Any, patches: Patches, loggers: list[Any]) -> None:
    patches.set(trainer, "_loggers", loggers)


def logs_this_batch(trainer: Any) -> bool:
    """Whether Lightning will write its own metrics at the end of the running batch."""
    return bool(trainer._logger_connector.should_update_logs) and not trainer.fit_loop._should_accumulate()


def logged_step(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)
