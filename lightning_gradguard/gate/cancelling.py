"""The ways to keep an optimizer's `step` from running, one for each way in which the guard intercepts it."""

from __future__ import annotations

from functools import partial
from types import FrameType

from lightning_gradguard.finding import GradGuardError
from lightning_gradguard.gate.update import Update
from lightning_gradguard.monitor.digests import Digest, digests_of
from lightning_gradguard.monitor.module_index import is_from_torch
from lightning_gradguard.support import torch_private
from lightning_gradguard.support.patches import do_nothing


class Veto(BaseException):
    """The exception that cancels an update. It is raised inside an optimizer's `step` or closure, and caught outside.

    No `except Exception` in between may catch it. If the run is to stop, its cause is the `GradGuardError`.
    """


class WrappedUpdate(Update):
    """A call of `step` that the guard has wrapped. It is cancelled by a `Veto`, which the wrapper catches."""

    veto: Veto | None = None  # once it has been raised
    was_caught = False  # the optimizer itself has caught the veto

    def interrupt(self, stop: GradGuardError | None) -> None:
        """Leave the optimizer's `step` by raising a `Veto`. ``stop`` is the error that ends the run, if any."""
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
    """An update that a scaler takes. The scaler must run to keep its records, so cancelling makes `step` a no-op."""

    def interrupt(self, stop: GradGuardError | None) -> None:
        if stop is not None:
            super().interrupt(stop)

    def _keep_from_running(self) -> None:
        torch_private.count_as_stepped(self.optimizer)
        for owner in {id(each): each for each in (self.optimizer, self.handle)}.values():
            self.until_over.set(owner, "step", do_nothing)


class HookedUpdate(Update):
    """An update seen only by the optimizer's step hooks. A hook cannot abort it, so cancelling hides the gradients.

    That stops only torch's own optimizers: most others count a step or move the weights all the same.
    """

    caller: FrameType | None = None  # the frame in which torch runs the step
    is_in_review = False  # while True, a step that ends belongs to a replay
    loss: object = None  # what its closure has last returned

    def _keep_from_running(self) -> None:
        withhold_gradients(self)


def withhold_gradients(update: Update) -> None:
    """Set an update's gradients to None until it is over."""
    for parameter in update.parameters:
        update.until_over.on_undo(partial(setattr, parameter, "grad", parameter.grad))
        parameter.grad = None
