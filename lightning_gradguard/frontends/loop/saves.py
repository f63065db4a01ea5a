"""Treating a plain loop's `torch.save` of its model as a checkpoint."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_gradguard.finding.text import printable
from lightning_gradguard.monitor.weights import WeightsState
from lightning_gradguard.report.last_good import POISONED_SUFFIX, LastGood
from lightning_gradguard.report.publisher import say
from lightning_gradguard.session import Session
from lightning_gradguard.support import nested
from lightning_gradguard.support.tensors import values_of

_KEEPING = "keeping the last good checkpoint"


class Save(NamedTuple):
    """A checkpoint that is about to be written."""

    path: str
    state: WeightsState


class Saves:
    """Scans the weights before they are saved, and keeps a poisoned or ruined state from replacing a good one."""

    def __init__(self, session: Session) -> None:
        self._session, self._steps = session, session.reporter.checkpoints.steps
        self._has_warned = self._is_closed = False
        self.last_good = LastGood(session.reporter.checkpoints, session.first_sign)
        session.reporter.checkpoints.sees_removals = False
        session.reporter.checkpoints.secure = partial(session.attempt, _KEEPING, self.last_good.secure)

    def before_save(self, saved: object, file: Any) -> Save | None:
        """Return where to write what the program saves, or None if that is no checkpoint of this model's."""
        path = os.fspath(file) if isinstance(file, str | os.PathLike) else None
        if not isinstance(path, str) or self._session.host.sharded or not self._holds_weights(saved):
            return None
        state = self._session.before_checkpoint()
        if state.values != "poisoned":
            self._session.attempt(_KEEPING, self.last_good.before_save, os.path.abspath(path))
        elif os.path.isfile(path):  # a new name harms no checkpoint, and the program may go on to rename that file
            self.warn(path, path + POISONED_SUFFIX)
            return Save(path + POISONED_SUFFIX, state)
        return Save(path, state)

    def after_save(self, save: Save, global_step: int) -> None:
        self._session.note_checkpoint(os.path.abspath(save.path), global_step, save.state)
        self._session.attempt(_KEEPING, self.last_good.after_save)

    def may_remove(self, path: str) -> bool:
        """Return whether a file or folder may go. If not, it is removed later, once it is no longer needed."""
        if path not in self._steps or self._is_closed:
            return True
        if self._session.attempt(_KEEPING, self.last_good.may_remove, path) is False:
            return False
        del self._steps[path]
        return True

    def warn(self, asked: str, written: str) -> None:
        """Say, once, that a checkpoint is written elsewhere."""
        if not self._has_warned:
            self._has_warned = True
            say(f"gradguard: the weights are poisoned, so {printable(asked)} is written as {printable(written)}\n")

    def close(self) -> None:
        self._is_closed = True
        self._session.attempt(_KEEPING, self.last_good.close)

    def _holds_weights(self, saved: object) -> bool:
        """Return whether a value holds all the trainable weights of one of the fit's models, and not only a few."""
        present, root = set(_addresses_in(saved)), self._session.host.module_index.module
        models = [list(model.parameters()) for model in root.children()] + [list(root.parameters(recurse=False))]
        trained = ({_address(weight) for weight in model if weight.requires_grad} for model in models)
        return any(weights and 0 not in weights and weights <= present for weights in trained)


def _addresses_in(saved: object) -> Iterator[int]:
    for _, part in nested.walk(saved, ""):
        if issubclass(type(part), nn.Module):
            yield from map(_address, nn.Module.parameters(part))
        elif issubclass(type(part), Tensor):
            yield _address(part)


def _address(tensor: Tensor) -> int:
    return tensor.data_ptr() if values_of(tensor) is tensor else 0
