"""Cancelling an optimizer's `step` from inside its closure."""

from __future__ import annotations

from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard.monitor.digests import Digest, digests_of


class Veto(BaseException):
    """Raised from an optimizer's closure, and caught around its `step`. No `except Exception` between may stop it.

    If the run is to stop, its cause is the `GradGuardError`.
    """


class WithheldGradients:
    """Takes the gradients away while a `Veto` passes through an optimizer's code, which may catch it and go on."""

    def __init__(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        self._name, self._parameters = type(optimizer).__name__, parameters
        self._gradients = [parameter.grad for parameter in parameters]
        self._digests: dict[int, Digest] | None = None
        for parameter in parameters:
            parameter.grad = None

    def note_weights(self) -> None:
        self._digests = digests_of(dict(enumerate(self._parameters)))

    def give_back(self, *, was_caught: bool) -> None:
        """Raises if the optimizer has moved the weights even so."""
        for parameter, gradient in zip(self._parameters, self._gradients, strict=True):
            parameter.grad = gradient
        if was_caught and self._digests not in (None, digests_of(dict(enumerate(self._parameters)))):
            raise RuntimeError(
                f"`{self._name}.step` caught the exception that cancels it, and moved the weights with no gradients"
            )
