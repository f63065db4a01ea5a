"""Scanning the weights before a Trainer saves them, and keeping the last good checkpoint from its rotation."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_gradguard.frontends.loop.fit import LoopFit
from lightning_gradguard.frontends.loop.saves import Save
from lightning_gradguard.support.patches import Patches

SAVE, OUTPUT_DIR = "_save_checkpoint", "_get_output_dir"  # the Trainer's private methods
_POISONED_FOLDER = "poisoned"  # where no resume looks, and where the rotation finds no sound checkpoint to remove


def save_checkpoint(fit: LoopFit, trainer: Any, save: Callable[[], None]) -> None:
    """Run the Trainer's ``save``: into a folder of its own if the weights are poisoned."""
    session, step = fit.session, trainer.state.global_step
    state, folders = session.before_checkpoint(), []
    is_poisoned = session.on_any_shard(state.values == "poisoned")

    def output_dir(original: Callable[..., str], *args: object, **kwargs: object) -> str:
        folders.append(original(*args, **kwargs))
        return os.path.join(folders[-1], _POISONED_FOLDER) if is_poisoned else folders[-1]

    with Patches() as patches:
        patches.wrap(trainer, OUTPUT_DIR, output_dir)
        patches.set_for_thread(shutil, "rmtree", partial(_remove_unless_needed, fit, shutil.rmtree))
        save()
    for path in (os.path.join(folder, f"checkpoint-{step}") for folder in folders[:1]):
        if is_poisoned and trainer.args.should_save:
            fit.saves.warn(path, os.path.join(folders[0], _POISONED_FOLDER, f"checkpoint-{step}"))
        elif not is_poisoned and os.path.isdir(path):
            fit.saves.after_save(Save(path, state), step)


def _remove_unless_needed(
    fit: LoopFit, remove: Callable[..., None], path: Any, *args: object, **kwargs: object
) -> None:
    known = os.path.abspath(path)
    if fit.session.attempt("keeping the last good checkpoint", fit.saves.last_good.may_remove, known) is not False:
        remove(path, *args, **kwargs)
        fit.session.note_checkpoint(known)
