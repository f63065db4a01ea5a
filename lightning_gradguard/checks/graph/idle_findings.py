"""The findings of `optimizer_without_gradients`: an optimizer steps, and none of its parameters has a gradient."""

from __future__ import annotations

import dataclasses
from typing import Literal

from torch.optim import Optimizer

from lightning_gradguard.finding import Finding, Span
from lightning_gradguard.finding.advice import Advice
from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.source.stack import Locator, Stack
from lightning_gradguard.trace.gradients import Handling

Reason = Literal["stale", "frozen", "toggled", "cleared", "dropped", "no backward", "unreached"]

_REASONS: dict[Reason, tuple[str, str]] = {
    "stale": (
        "its parameters are no longer the module's: they were replaced, or copied, after it was built",
        "build the optimizer from the parameters that the forward pass uses, after any layer is swapped",
    ),
    "frozen": (
        "all of its parameters have `requires_grad=False`",
        "unfreeze them with `requires_grad_(True)`; an adapter that was loaded for inference comes frozen",
    ),
    "toggled": (
        "its parameters were frozen during the forward pass",
        Advice(
            "call `requires_grad_(True)` on this optimizer's parameters before its forward pass",
            "toggle this optimizer, not another, before its forward pass, and untoggle each one after its step",
        ),
    ),
    "cleared": (
        "backward gave it gradients, and they were set to None before the step",
        'call `zero_grad` before backward or after the step; to drop a bad step, use `action="skip"`',
    ),
    "dropped": (
        "its loss is not finite, and the step looks at it and goes on without it",
        'let the bad loss through to backward, and the guard names its line and record; `action="skip"` then drops it',
    ),
    "no backward": (
        "no backward had run before the step",
        Advice(
            "call `loss.backward()` first, and step only on the batches that do",
            "call `self.manual_backward(loss)` first, and step only on the batches that do",
        ),
    ),
    "unreached": (
        "no loss that was backpropagated depends on its parameters",
        "backpropagate this optimizer's loss before its step, or step it only when its part of the model has run",
    ),
}


def without_cut(locator: Locator, optimizer: Optimizer, index: int, site: Stack, handling: Handling | None) -> Finding:
    parameters = parameters_of(optimizer)
    names, origin = locator.module_index.names_of(parameters), None
    reason: Reason
    if not names:
        reason, origin = "stale", locator.span(locator.removal_of(parameters), "this replaces its parameters")
    elif handling is not None and handling.cleared is not None:
        reason, origin = "cleared", locator.span(handling.cleared, "this sets its gradients to None")
    elif handling is not None and handling.frozen is not None:
        reason, origin = "toggled", locator.span(handling.frozen, "this freezes its parameters")
    elif not any(parameter.requires_grad for parameter in parameters):
        reason = "frozen"
    elif handling is not None and handling.read_bad_loss is not None:
        reason, origin = "dropped", locator.span(handling.read_bad_loss, "this finds a NaN or an infinity")
    elif handling is not None and not handling.backwards:
        reason = "no backward"
    else:
        reason = "unreached"
    step = locator.related(site, "this step finds no gradients", "step")
    if reason == "no backward" and step:
        origin, step = dataclasses.replace(step[0], role="origin"), ()
    why, help = _REASONS[reason]
    return Finding(
        "optimizer_without_gradients",
        "error",
        _summary(index),
        help,
        "observed" if origin is None or reason == "stale" else "reproduced",
        origin=origin,
        related=step,
        optimizer=index,
        parameters=tuple(names),
        evidence={"reason": reason},
        notes=(why,),
    )


def because_of_cut(index: int, cut: Finding, step: tuple[Span, ...]) -> Finding:
    return dataclasses.replace(
        cut,
        kind="optimizer_without_gradients",
        summary=f"{_summary(index)}, because its loss is cut from the graph",
        related=(*cut.related, *step),
        optimizer=index,
    )


def _summary(index: int) -> str:
    return f"optimizer {index} steps with no gradient at all"
