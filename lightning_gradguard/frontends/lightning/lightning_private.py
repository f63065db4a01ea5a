"""Every private name of Lightning that the package uses, under the rules of `torch_private`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from lightning_gradguard.replay.replayable import Moment
from lightning_gradguard.support.patches import Patches
from lightning_gradguard.support.private import MissingName, attribute

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# The precision plugin's method that runs `on_before_optimizer_step` and then clips.
BEFORE_STEP = "_after_closure"
# ModelCheckpoint's method behind `save_last="link"`.
LINK_CHECKPOINT = "_link_checkpoint"
# EarlyStopping's method that sets `trainer.should_stop`.
EARLY_STOPPING_CHECK = "_run_early_stopping_check"
_MANUAL_STEPS = "fit_loop.epoch_loop.manual_optimization.optim_step_progress.total"


def is_compiled(module: object) -> bool:
    return getattr(module, "_compiler_ctx", None) is not None


def set_clock(trainer: object, patches: Patches, moment: Moment) -> None:
    """Make `global_step` and `current_epoch` read as given, until the patches are undone."""
    automatic = attribute(trainer, "fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total")
    patches.set(automatic, "completed", moment.global_step)
    steps = attribute(trainer, _MANUAL_STEPS)
    before = steps.completed
    steps.completed = moment.global_step
    patches.on_undo(lambda: setattr(steps, "completed", before))
    patches.set(attribute(trainer, "fit_loop.epoch_progress.current"), "completed", moment.epoch)


def count_manual_step(trainer: object) -> None:
    attribute(trainer, _MANUAL_STEPS).completed += 1


def logs_this_batch(trainer: Trainer) -> bool:
    """Return whether Lightning will write its own metrics at the end of the running batch."""
    try:
        due = attribute(trainer, "_logger_connector.should_update_logs")
        return bool(due) and not attribute(trainer, "fit_loop._should_accumulate")()
    except MissingName:
        interval = getattr(trainer, "log_every_n_steps", 0)
        return bool(interval) and trainer.global_step % interval == 0


def logged_step(trainer: Trainer) -> int:
    try:
        return int(attribute(trainer, "fit_loop.epoch_loop._batches_that_stepped"))
    except MissingName:
        return int(trainer.global_step)


class Fetching(NamedTuple):
    """The position of a loop in its loaders."""

    combined: Any  # its `CombinedLoader`
    iterators: list[object]
    ahead: int | None  # how many batches each has given beyond the running one; None if they may differ
    only: int | None  # the number of the running loader, where they take turns


def fetching(loop: object) -> Fetching | None:
    if (fetcher := getattr(loop, "_data_fetcher", None)) is None:  # on every step, so `attribute` is for failing
        fetcher = attribute(loop, "_data_fetcher")
    waiting = getattr(fetcher, "batches", None)
    if waiting is None:  # the step takes the iterator, and fetches for itself
        return None
    combined = fetcher.combined_loader
    if (cursor := getattr(combined, "_iterator", None)) is None:
        cursor = attribute(combined, "_iterator")
    only, ahead = getattr(cursor, "_iterator_idx", None), len(waiting)
    # With no length it fetches ahead, and loaders that run out then part from the others.
    is_uneven = fetcher.length is None and len(combined.flattened) > 1
    is_unsure = is_uneven and (not ahead or only is not None or attribute(combined, "_mode") == "max_size")
    return Fetching(combined, cursor.iterators, None if is_unsure else ahead, only)


def logged_metrics(trainer: Trainer) -> list[Any]:
    """Return the objects in which the running loop gathers what is logged."""
    return list((attribute(trainer, "_results") or {}).values())


def synced_logs(trainer: Trainer) -> dict[str, str]:
    """Return the names that a fit has logged with `sync_dist` or as metrics, each with the name of its hook."""
    results = (attribute(trainer, f"fit_loop{loop}._results") for loop in (".epoch_loop", ".epoch_loop.val_loop"))
    logged = (each for collection in results for each in collection.values())
    return {each.meta.name: each.meta.fx for each in logged if each.meta.sync.should or not each.is_tensor}


def end_of_batch(trainer: Trainer) -> tuple[object, str]:
    """Return the owner and name of the method that passes a batch's logged values to callbacks and loggers."""
    return attribute(trainer, "_logger_connector"), "on_batch_end"


def logged_by_name(trainer: Trainer) -> dict[str, Any]:
    """Return the running sum, or the metric, behind each name that the running loop has logged."""
    named = {}
    for logged in logged_metrics(trainer):
        meta = logged.meta
        suffix = (
            f"/dataloader_idx_{meta.dataloader_idx}"
            if meta.add_dataloader_idx and meta.dataloader_idx is not None
            else ""
        )
        named[meta.name + suffix] = getattr(logged, "value", None)
    return named


def validation_arguments(trainer: Trainer, batch_idx: int, loader_idx: int) -> tuple[int, ...]:
    """Return the arguments that `validation_step` takes after the batch."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    given = attribute(loop, "_build_kwargs")(None, batch_idx, loader_idx if loop.num_dataloaders > 1 else None)
    return tuple(attribute(loop, "_build_step_args_from_hook_kwargs")(given, "validation_step"))[1:]


def transfer(trainer: Trainer, batch: Any, loader_idx: int) -> Any:
    """Return a batch as a step gets it: converted, passed through the user's hooks, and on the device."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = attribute(trainer.lightning_module, "_on_before_batch_transfer")(batch, dataloader_idx=loader_idx)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=loader_idx)
