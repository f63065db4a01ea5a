"""All that a session needs from a training framework."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

from lightning_gradguard.monitor.draws import Draw
from lightning_gradguard.monitor.parallelism import Parallelism
from lightning_gradguard.monitor.saved_state import SavedState
from lightning_gradguard.replay.replayable import Replayable
from lightning_gradguard.support.patches import Patches


class Host(Replayable, Protocol):
    """A front end's view of its framework: the optimizers, the position, the state, and how to run a step again."""

    is_lightning: bool  # advice is worded for a LightningModule
    parallelism: Parallelism
    clipping: str | None  # how the framework itself clips gradients: by "norm" or by "value"
    user_steps: bool  # the user's own code calls the optimizers
    edits_scaled_gradients: bool  # it can get between backward and the scaler
    edits_before_step: bool  # it runs between the first read of the gradients and the update

    may_defer: bool  # no code of the user's runs between the read of an update's gradients and its step
    handles_gradients: bool  # it clears them, or can
    training_at_setup: Collection[int]  # the ids of the modules that were in training mode before any hook ran
    validates: bool | None  # on records that are meant to be held out; None if that is not known beforehand
    saved_state: SavedState | None  # of the checkpoint that the framework has resumed from

    def draw_of(self, iterator: object, number: int) -> tuple[Draw, bool] | None:
        """Return the indices of one of a loader's batches, and whether it is for training; None for another loader."""

    def draws(self) -> Sequence[Draw]:
        """Return the dataset indices that each loader drew for the running batch."""

    def logged_metrics(self) -> list[Any]:
        """Return the metrics in which the framework gathers what the program logs."""

    def averagers(self) -> dict[str, Mapping[str, object]]:
        """Return the attributes or variables, by their owner, among which an average of the weights may be kept."""

    def planned_updates(self) -> int | None:
        """Return how many updates the fit is to take from where it began, or None if that is not known."""

    def synced_logs(self) -> dict[str, object]:
        """Return the names that the program has logged for syncing over the ranks, each with the hook that did."""

    def before_batch_is_logged(self, action: Callable[[], object]) -> None:
        """Run ``action`` once, after the last hook of the running batch."""

    def help_for_line(self) -> str | None:
        """Return advice on how to run the program so that its steps can be replayed, if there is such a way."""

    def end_fit(self) -> None:
        """End the fit after the running batch, as early stopping does."""

    def logs_this_batch(self) -> bool:
        """Return whether metrics will be written at the end of the running batch."""

    def hold_schedulers(self, patches: Patches) -> None:
        """Keep per-step schedulers from advancing, until the patches are undone."""
