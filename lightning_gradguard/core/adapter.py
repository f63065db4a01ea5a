"""All that the core needs from a training framework."""

from __future__ import annotations

from typing import Protocol

from lightning_gradguard.replay.replayable import Replayable
from lightning_gradguard.support.patches import Patches


class Adapter(Replayable, Protocol):
    """One for each front end: the optimizers, the position, the state, and how to run a step again."""

    clips_by_value: bool
    user_steps: bool  # the user's own code calls the optimizers
    edits_scaled_gradients: bool  # it can get between backward and the scaler
    edits_before_step: bool  # it runs between the first read of the gradients and the update

    def logs_this_batch(self) -> bool:
        """Whether metrics will be written at the end of the running batch."""

    def hold_schedulers(self, patches: Patches) -> None:
        """Keep per-step schedulers from advancing, until the patches come off."""
