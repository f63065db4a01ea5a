"""Putting an update whose statistics have been read before the checks: at once, or a step late."""

from __future__ import annotations

from lightning_gradguard.core.check import Check
from lightning_gradguard.core.control import UpdateControl
from lightning_gradguard.core.deferral import Deferral
from lightning_gradguard.core.dispatch import Checks
from lightning_gradguard.core.routine import Routine
from lightning_gradguard.core.supervisor import Supervisor
from lightning_gradguard.core.update import PendingUpdate
from lightning_gradguard.finding import GradGuardError
from lightning_gradguard.replay.step_buffer import StepBuffer


class Judge:
    """``deferral`` is None in a fit whose reads are all eager."""

    def __init__(
        self,
        checks: Checks,
        control: UpdateControl,
        routine: Routine,
        deferral: Deferral | None,
        kept: StepBuffer,
        supervisor: Supervisor,
    ) -> None:
        self._checks, self._control, self._routine, self._kept = checks, control, routine, kept
        self._attempt, self.deferral = supervisor.attempt, deferral

    def decide(self, update: PendingUpdate) -> None:
        """Sets ``update.vetoed``, or raises `GradGuardError`."""
        self._routine.before_judging(update)
        self._checks.notify(Check.review, update)
        self._control.decide(update, update.occasion)

    def read_pending(self) -> None:
        """Decide on the deferred update, if there is one."""
        if self.deferral is None or not self.deferral.is_waiting:
            return
        try:
            update = self._attempt("reading the gradients", self.deferral.read)
            if update is not None and not (update.was_applied and self._routine.passes(update)):
                self._decide_late(update)
        finally:
            self._kept.stop_holding()

    def read_pending_before(self, error: Exception, *, is_alone: bool) -> None:
        """An unread fault may be what the program has tripped over. Peers cannot be asked, since they have not."""
        if not is_alone:
            self.deferral = None
        try:
            self.read_pending()
        except GradGuardError as earlier:
            raise earlier from error

    def _decide_late(self, update: PendingUpdate) -> None:
        if not update.was_applied and self._kept.previous in update.steps:
            self._attempt("putting buffers back", self._kept.restore_buffers)  # a later forward pass has moved them
        with self._kept.as_of(update.steps):
            self.decide(update)
            if not (update.vetoed or update.overflowed):
                update.steps[-1].updates.append(update.index)
            self._checks.notify(Check.after_update, update)
        if not self._control.is_ending:
            self._control.end_batch()  # a skip does not reach into the running batch
        self._routine.limit = 0.0
