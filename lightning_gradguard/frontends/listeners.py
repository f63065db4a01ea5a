"""The hooks that must be in place before the first step, since loaders start and models are rebuilt before it."""

from __future__ import annotations

from collections.abc import Collection

from lightning_gradguard.monitor.draws import DrawLog
from lightning_gradguard.monitor.saved_state import SavedState
from lightning_gradguard.support.patches import Patches
from lightning_gradguard.trace.replacements import Replacements


class Listeners:
    """Passive recorders of loader indices and replaced model parts. ``failure`` is why one could not be installed."""

    def __init__(self) -> None:
        self.draws, self.replacements = DrawLog(), Replacements()
        self.training_at_setup: Collection[int] = ()  # modules, by id
        self.saved_state: SavedState | None = None
        self.failure: Exception | None = None
        self.announced = False  # the other ranks have been told that this one has the guard
        self._patches = Patches()

    def install(self) -> None:
        for listener in (self.draws, self.replacements):
            try:
                listener.install(self._patches)
            except Exception as error:
                self.failure = error

    def remove(self) -> None:
        self._patches.undo()
