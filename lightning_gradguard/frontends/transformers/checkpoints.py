"""Scanning the weights before a Trainer saves them, and keeping the last good checkpoint from its rotation."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_gradguard.frontends.loop.fit import LoopFit
from lightning_gradguard.frontends.loop.saves import Save, Saves
from lightning_gradguard.support.patches import Patches

# The Trainer's private methods. The last may remove all checkpoints but the best.
SAVE, OUTPUT_DIR, FINISH = "_save_checkpoint", "_get_output_dir", "_finalize_training"
_POISONED_FOLDER = "poisoned"  # where no resume looks, and where the rotation finds no sound checkpoint to remove


def save_checkpoint(fit: LoopFit, trainer: Any, save: Callable[[], None]) -> None:
    """Run the Trainer's ``save``: into a folder of its own if the weights are poisoned."""
    session, step = fit.session, trainer.state.global_step
    state, folders = session.before_checkpoint(), []
    is_poisoned = session.on_any_shard(state.values == "poisoned")

    def output_dir(original: Callable[..., str], *args: object, **kwargs: object) -> str:
        folders.append(original(*args, **kwargs))
        return os.path.join(folders[-1], _POISONED_FOLDER) if is_poisoned else folders[-1]

    with keeping_last_good(fit) as patches:
        patches.wrap(trainer, OUTPUT_DIR, output_dir)
        save()
    for path in (os.path.join(folder, f"checkpoint-{step}") for folder in folders[:1]):
        if is_poisoned and trainer.args.should_save:
            fit.saves.warn(path, os.path.join(folders[0], _POISONED_FOLDER, f"checkpoint-{step}"))
        elif not is_poisoned and os.path.isdir(path):
            fit.saves.after_save(Save(path, state), step)


def keeping_last_good(fit: LoopFit | None) -> Patches:
    """Keep this thread from removing the last good checkpoint, until the patches that are returned are undone."""
    patches = Patches()
    if fit is not None:
        patches.set_for_thread(shutil, "rmtree", partial(_remove_unless_needed, fit.saves, shutil.rmtree))
    return patches


def _remove_unless_needed(saves: Saves, remove: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
    if saves.may_remove(os.path.abspath(os.fsdecode(path))):
        remove(path, *args, **kwargs)
