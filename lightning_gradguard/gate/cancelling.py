"""The ways in which an optimizer's `step` is kept from running, one for each way in which the guard meets it."""

from __future__ import annotations

from functools import partial

from lightning_gradguard.finding import GradGuardError
from lightning_gradguard.gate.update import Update
from lightning_gradguard.monitor.digests import Digest, digests_of
from lightning_gradguard.monitor.module_index import is_from_torch
from lightning_gradguard.support import torch_private
from lightning_gradguard.support.patches import do_nothing


class Veto(BaseException):
    """Raised inside an optimizer's `step` or closure, and caught around it. No `except Exception` between may stop it.

    If the run is to stop, its cause is the `GradGuardError`.
    """


class WrappedUpdate(Update):
    """A call of `step` that the guard has wrapped. It is cancelled by a `Veto`, which the wrapper catches."""

    veto: Veto | None = None  # once it has been raised
    was_caught = False  # by the optimizer itself

    def interrupt(self, stop: GradGuardError | None) -> None:
        """Leave the step, now that it has been cancelled or the run is to ``stop``."""
        self.veto = Veto()
        raise self.veto from stop

    def _keep_from_running(self) -> None:
        torch_private.count_as_stepped(self.optimizer)
        if is_from_torch(self.optimizer):  # which catches nothing
            return
        if self.is_partly_applied:
            self._zero_gradients()  # it may look for gradients to know which of its moves to undo
        else:
            withhold_gradients(self)
            self.until_over.on_undo(partial(self._verify, self._digests()))

    def _digests(self) -> dict[int, Digest]:
        return digests_of(dict(enumerate(self.parameters)))

    def _verify(self, before: dict[int, Digest]) -> None:
        if self.was_caught and before != self._digests():
            name = type(self.optimizer).__name__
            raise RuntimeError(f"`{name}.step` caught the exception that cancels it, and moved the weights even so")


class ScaledUpdate(WrappedUpdate):
    """A step that a scaler takes. The scaler must go through with it, to keep its record, so `step` does nothing."""

    def interrupt(self, stop: GradGuardError | None) -> None:
        if stop is not None:
            super().interrupt(stop)

    def _keep_from_running(self) -> None:
        torch_private.count_as_stepped(self.optimizer)
        for owner in {id(each): each for each in (self.optimizer, self.handle)}.values():
            self.until_over.set(owner, "step", do_nothing)


class HookedUpdate(Update):
    """A step that only the optimizer's own hooks have seen. A hook cannot leave it, so the gradients are taken away.

    That stops only torch's own optimizers: most others count a step or move the weights all the same.
    """

    is_in_review = False  # so a step that ends now is a replay's
    loss: object = None  # what its closure has last returned

    def _keep_from_running(self) -> None:
        withhold_gradients(self)


def withhold_gradients(update: Update) -> None:
    """Set an update's gradients to None until it is over."""
    for parameter in update.parameters:
        update.until_over.on_undo(partial(setattr, parameter, "grad", parameter.grad))
        parameter.grad = None
