"""Detecting the first non-finite value in a step that reaches a loss, or a gradient that an optimizer will use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.trace.observer import Observer
from lightning_gradguard.trace.provenance import Cause, Provenance
from lightning_gradguard.trace.tracer import Tracer

Reached = Literal[
    "the loss", "a gradient", "a gradient after backward", "a check that raised", "a test that gave up the loss"
]


@dataclass(frozen=True)
class Harm:
    """The cause of a non-finite value, and what the value reached."""

    cause: Cause
    reached: Reached


class NonFiniteDetector(Observer):
    """Sets ``harm`` when a loss or gradient is non-finite, and calls ``found`` so that a replay can stop there."""

    def __init__(
        self,
        tracer: Tracer,
        provenance: Provenance,
        optimizers: Sequence[Optimizer],
        found: Callable[[], None],
        *,
        at_loss: bool,
        model_parameters: Sequence[Tensor] = (),
    ) -> None:
        self._model_parameters = model_parameters
        self._tracer, self._provenance, self._optimizers = tracer, provenance, optimizers
        self._found, self._at_loss = found, at_loss
        self._backward_ended = -1
        self.loss_causes: list[Cause] = []
        self.reported_loss_was_finite = True
        self.harm: Harm | None = None

    def on_loss(self, loss: Tensor) -> None:
        if (cause := self._provenance.cause_of(loss)) is not None:
            self.reported_loss_was_finite = False
            self.loss_causes.append(cause)
            if self._at_loss:
                self._conclude(Harm(cause, "the loss"))

    def before_backward(self, roots: Sequence[Tensor], *, accumulates: bool, retains: bool) -> None:
        # A plain `loss.backward()` sends no `on_loss`. A checkpoint's inner roots are not losses.
        losses = [root for root in roots if accumulates and isinstance(root, Tensor) and root.numel() == 1]
        if (cause := self._provenance.cause_of(*losses)) is not None:
            self.loss_causes.append(cause)

    def after_backward(self) -> None:
        self._backward_ended = len(self._tracer.ops)

    def on_optimizer_step(self, optimizer: Optimizer) -> None:
        if any(optimizer is target for target in self._optimizers):
            self.inspect_gradients()

    def inspect_gradients(self) -> None:
        """Look for a non-finite gradient, and record its cause in ``harm``."""
        parameters = [*self._model_parameters, *(p for optimizer in self._optimizers for p in parameters_of(optimizer))]
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        # Under FSDP, this rank's own NaN may have left for another rank's shard.
        cause = self._provenance.cause_of(*gradients)
        if cause is None or cause.how == "received" or (cause.op is None and cause.place is None):
            cause = self._provenance.sent or cause
        if cause is None or self.harm is not None:
            return
        if self.loss_causes:
            self._conclude(Harm(cause if cause in self.loss_causes else self.loss_causes[-1], "the loss"))
        late = cause.op is not None and cause.op.node is None and 0 <= self._backward_ended <= cause.op.index
        self._conclude(Harm(cause, "a gradient after backward" if late else "a gradient"))

    def _conclude(self, harm: Harm) -> None:
        self.harm = self.harm or harm
        self._found()
