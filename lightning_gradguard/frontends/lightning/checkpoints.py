"""Saving a checkpoint with non-finite weights under a name that is never auto-resumed, and keeping the good ones.

This wraps the strategy, since Lightning tells no callback about a checkpoint of weights only.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from lightning_gradguard.finding.text import printable
from lightning_gradguard.frontends.lightning import lightning_private
from lightning_gradguard.frontends.lightning.checkpoint_ranking import SoundRanking
from lightning_gradguard.report.last_good import POISONED_SUFFIX, LastGood
from lightning_gradguard.report.publisher import say
from lightning_gradguard.session import Session
from lightning_gradguard.support.ownership import is_a
from lightning_gradguard.support.patches import Patches

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_R = TypeVar("_R")


class CheckpointShield:
    """Scans the weights before each save, renames a checkpoint whose state is not finite, and keeps a good one.

    It stays until the strategy is torn down, because `save_on_exception` saves after the guard's `on_exception`.
    """

    def __init__(self, trainer: Trainer, session: Session) -> None:
        self._trainer, self._session = trainer, session
        self._patches = Patches()
        self._set_aside: set[str] = set()  # the paths that were asked for, where the last save went elsewhere
        self._last_good = LastGood(session.reporter.checkpoints, session.first_sign)
        self._newest: dict[str, bool] = {}  # the files of the last step that was saved, and which hold weights only
        self._newest_step = -1
        self._rankings: list[SoundRanking] = []
        self._last_was_poisoned = self._any_was_poisoned = False

    def install(self) -> None:
        strategy = self._trainer.strategy
        if self._trainer.is_global_zero:  # which alone removes files
            self._session.reporter.checkpoints.secure = partial(self._attempt, self._last_good.secure)
        self._session.reporter.on_rewind.append(self._save_over_undone)
        self._patches.wrap(strategy, "save_checkpoint", self._save)
        self._patches.wrap(strategy, "remove_checkpoint", self._remove)
        self._patches.wrap(strategy, "teardown", self._teardown)
        for callback in self._trainer.checkpoint_callbacks:
            if is_a(callback, "ModelCheckpoint"):
                self._rankings.append(SoundRanking(callback))
            if hasattr(callback, lightning_private.LINK_CHECKPOINT):
                self._patches.wrap(callback, lightning_private.LINK_CHECKPOINT, self._link)

    def remove(self) -> None:
        self._patches.undo()

    def _attempt(self, method: Callable[..., _R], *args: object) -> _R | None:
        is_mine = self._trainer.is_global_zero
        return self._session.supervisor.attempt("keeping the last good checkpoint", method, *args) if is_mine else None

    def _teardown(self, original: Callable[[], None]) -> None:
        self.remove()
        self._attempt(self._last_good.close)
        # Not sooner: ranks may differ on what is poisoned, and a ranking decides which collectives its callback calls.
        for ranking in self._rankings if self._any_was_poisoned else ():
            self._session.supervisor.attempt("naming the best sound checkpoint", ranking.put_back)
        original()

    def _save(self, original: Callable[..., None], checkpoint: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
        state, path = self._session.before_checkpoint(), os.fspath(filepath)
        self._last_was_poisoned = self._session.on_any_shard(state.values == "poisoned")
        if self._last_was_poisoned:
            if not self._any_was_poisoned and self._trainer.is_global_zero:
                say(
                    f"gradguard: the weights are poisoned, so {printable(path)} is written as "
                    f"{printable(_aside(path))}; while that lasts, so is every checkpoint, and earlier ones are kept\n"
                )
            self._any_was_poisoned = True
            self._set_aside.add(path)
            original(checkpoint, _aside(path), *args, **kwargs)
            return
        weights_only = "optimizer_states" not in checkpoint  # a sharding strategy takes the key out
        self._attempt(self._last_good.before_save, path)
        self._session.on_any_shard(False)  # no rank may write its shard before the folder has been moved
        original(checkpoint, filepath, *args, **kwargs)
        self._note_written(path)
        self._session.note_checkpoint(path, self._trainer.global_step, state)
        self._attempt(self._last_good.after_save)
        if self._newest_step != self._trainer.global_step:
            self._newest, self._newest_step = {}, self._trainer.global_step
        self._newest[path] = weights_only

    def _save_over_undone(self, global_step: int) -> None:
        """Write the newest checkpoints again if a rewind has undone them, or a restarted job would take them up."""
        for path, weights_only in list(self._newest.items()) if self._newest_step > global_step else ():
            self._trainer.save_checkpoint(path, weights_only=weights_only)

    def _note_written(self, path: str) -> None:
        self._set_aside.discard(path)
        for ranking in self._rankings:
            ranking.note_written(path)

    def _remove(self, original: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any) -> None:
        path = os.fspath(filepath)
        self._newest.pop(path, None)
        if path in self._set_aside:
            self._set_aside.remove(path)
            original(_aside(path), *args, **kwargs)
        elif not self._last_was_poisoned:
            if self._attempt(self._last_good.may_remove, path) is not False:
                original(filepath, *args, **kwargs)
                self._session.note_checkpoint(path)
            for ranking in self._rankings:
                ranking.note_removed(path)

    def _link(self, original: Callable[..., None], trainer: Trainer, filepath: str, linkpath: str) -> None:
        if os.fspath(filepath) in self._set_aside:
            trainer.strategy.barrier()  # as the original does: ranks may differ on this
        else:
            original(trainer, filepath, linkpath)
            self._note_written(os.fspath(linkpath))


def _aside(path: str) -> str:
    """Return the path under which a checkpoint with non-finite state is written, be it a file or a folder of shards."""
    path = path.rstrip("/" + os.sep)
    name = os.path.basename(path)
    # Under SLURM, Lightning takes any name with `hpc_ckpt_7` in it to mean that it must resume from `hpc_ckpt_7.ckpt`.
    return (
        path.removesuffix(name) + name.replace("hpc_ckpt_", "hpc_ckpt-").removesuffix(POISONED_SUFFIX) + POISONED_SUFFIX
    )
