"""A poisoned checkpoint never replaces a good one.

This wraps the strategy, since Lightning tells no callback about a checkpoint of weights only.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import fsspec

from lightning_gradguard.distributed.communicator import ChannelLost, PeerFailed
from lightning_gradguard.engine import Engine
from lightning_gradguard.frontends.lightning import lightning_private
from lightning_gradguard.report.publisher import say
from lightning_gradguard.report.text import printable
from lightning_gradguard.support.patches import Patches

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_CHECKPOINT_OCCASION = 2**16  # no optimizer step has this number


class CheckpointShield:
    """It stays until the strategy is torn down, because `save_on_exception` saves after our `on_exception`."""

    def __init__(self, trainer: Trainer, engine: Engine) -> None:
        self._trainer, self._engine = trainer, engine
        self._patches = Patches()
        self._poisoned_paths: set[str] = set()
        self._last_was_poisoned = False

    def install(self) -> None:
        strategy = self._trainer.strategy
        self._patches.wrap(strategy, "save_checkpoint", self._save)
        self._patches.wrap(strategy, "remove_checkpoint", self._remove)
        self._patches.wrap(strategy, "teardown", self._teardown)
        for callback in self._trainer.checkpoint_callbacks:
            if hasattr(callback, lightning_private.LINK_CHECKPOINT):
                self._patches.wrap(callback, lightning_private.LINK_CHECKPOINT, self._link)

    def remove(self) -> None:
        self._patches.undo()

    def _teardown(self, original: Callable[[], None]) -> None:
        self.remove()
        original()

    def _save(self, original: Callable[..., None], checkpoint: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
        sound, responder = self._engine.scan_state(), self._engine.responder
        poisoned = self._on_any_shard(sound is False)
        self._last_was_poisoned, path = poisoned, os.fspath(filepath)
        if poisoned:
            if path not in self._poisoned_paths and self._on_any_shard(_exists(path)):
                stem, extension = os.path.splitext(path)
                filepath = path = f"{stem}.poisoned{extension}"
            if not self._poisoned_paths and self._trainer.is_global_zero:
                say(f"gradguard: {printable(path)} holds poisoned weights; earlier checkpoints are kept\n")
            self._poisoned_paths.add(path)
        original(checkpoint, filepath, *args, **kwargs)
        if not poisoned:
            self._poisoned_paths.discard(path)
        responder.checkpoints.pop(path, None)
        if sound and not poisoned:
            responder.checkpoints[path] = self._trainer.global_step

    def _on_any_shard(self, fact: bool) -> bool:
        """Shards are saved side by side, so their ranks must pick one path."""
        engine = self._engine
        try:
            return bool(engine.peers.total([fact], _CHECKPOINT_OCCASION)[0]) if engine.adapter.sharded else fact
        except (ChannelLost, PeerFailed):
            return fact

    def _remove(self, original: Callable[[Any], None], filepath: Any) -> None:
        if not self._last_was_poisoned or os.fspath(filepath) in self._poisoned_paths:
            self._poisoned_paths.discard(os.fspath(filepath))
            original(filepath)
            self._engine.responder.checkpoints.pop(os.fspath(filepath), None)

    def _link(self, original: Callable[..., None], trainer: Trainer, *args: Any) -> None:
        if self._last_was_poisoned:
            trainer.strategy.barrier()  # as the original does: ranks may differ on this
        else:
            original(trainer, *args)


def _exists(path: str) -> bool:
    filesystem, name = fsspec.core.url_to_fs(path)
    return bool(filesystem.exists(name))
