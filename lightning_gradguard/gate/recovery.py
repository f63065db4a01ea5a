"""Undoing the side effects of a cancelled update's steps, and dropping the rest of their batch."""

from __future__ import annotations

from collections.abc import Sequence

from torch.optim import Optimizer

from lightning_gradguard.gate.host import Host
from lightning_gradguard.gate.numbers import Numbers
from lightning_gradguard.gate.roles import Restorer, Undoing
from lightning_gradguard.gate.update import Update
from lightning_gradguard.replay.step import Step
from lightning_gradguard.replay.step_buffer import StepBuffer
from lightning_gradguard.report.supervisor import Supervisor
from lightning_gradguard.support.patches import Patches

_BUFFERS = "putting buffers back"


class Recovery:
    """Restores the model's buffers after a cancelled update, and has each `Restorer` restore its own kind of state."""

    def __init__(
        self, host: Host, step_buffer: StepBuffer, restorers: Sequence[Restorer], supervisor: Supervisor
    ) -> None:
        self._host, self.step_buffer, self._restorers, self._supervisor = host, step_buffer, restorers, supervisor
        self.savers = [restorer for restorer in restorers if restorer.saves]
        # The steps that the running batch has given up, and the optimizer that they fed.
        self.dropped: tuple[Sequence[Step], Optimizer | None] | None = None
        self.is_ending = False  # the fit is ending, with no further update
        self._until_batch_end = Patches()

    def undo(self, update: Update, total: Numbers, action: str) -> list[str]:
        """Undo an update's steps, and return phrases that say how. "apply" means that a scaler drops the update."""
        self._supervisor.attempt(_BUFFERS, self.step_buffer.restore_buffers, update.steps, update.optimizer)
        spoiled = bool(total.gradients or total.overflow or total.masked or total.too_large)
        return self._restore(Undoing(update.steps, action == "skip", spoiled))

    def undo_failed(self, step: Step, *, is_skip: bool) -> list[str]:
        """Undo a step that has raised. Its buffers were already restored when it raised."""
        return self._restore(Undoing([step], is_skip))

    def drop_batch(self, steps: Sequence[Step], optimizer: Optimizer | None, *, holds_schedulers: bool) -> None:
        """Cancel every further update of the running batch."""
        self.dropped = steps, optimizer
        if holds_schedulers:
            self._supervisor.attempt("holding the schedulers", self._host.hold_schedulers, self._until_batch_end)

    def end_fit(self) -> None:
        """End the fit with no exception, and with no further update."""
        self.dropped, self.is_ending = self.dropped or ([], None), True
        self._host.end_fit()

    def end_step(self) -> None:
        """Restore the buffers again, since a manual step goes on after a skip and its forward passes change them."""
        if self.dropped is not None and not self._host.automatic:
            self._supervisor.attempt(_BUFFERS, self.step_buffer.restore_buffers, *self.dropped)

    def end_batch(self) -> None:
        """Allow updates again, and release the schedulers."""
        self.dropped = None
        self._until_batch_end.undo()

    def _restore(self, undoing: Undoing) -> list[str]:
        phrases: list[str] = []
        for restorer in self._restorers:
            try:
                phrases += restorer.restore(undoing) or ()
            except Exception as error:
                self._supervisor.note_part(restorer, error)
        return phrases
