"""The findings of `nonfinite_state`: a weight, buffer, optimizer state or learning rate that is not finite."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Sequence

import torch
from torch.optim import Optimizer

from lightning_gradguard.checks.nonfinite.advice import advice_for
from lightning_gradguard.checks.nonfinite.value_findings import evidence_for, label_for, op_name
from lightning_gradguard.finding import Certainty, Finding, Span, with_notes
from lightning_gradguard.finding.advice import Advice
from lightning_gradguard.gate.update import Update
from lightning_gradguard.monitor.weights import Poison
from lightning_gradguard.replay.step import Step
from lightning_gradguard.source.stack import Locator, Stack
from lightning_gradguard.source.text import nodes_in, text_of
from lightning_gradguard.support import words
from lightning_gradguard.support.nested import nonfinite_fields
from lightning_gradguard.support.tensors import is_nonfinite
from lightning_gradguard.trace.provenance import Cause

_RESUME = "resume from an earlier checkpoint"
_OUTLIER = "look for an outlier in this batch, such as a fill value, and clip gradients"
_TOO_LARGE = Advice(f"{_OUTLIER} (`clip_grad_norm_`)", f"{_OUTLIER} (`gradient_clip_val`)")


def _finding(poisons: Sequence[Poison], when: str, help: str, certainty: Certainty = "observed") -> Finding:
    first = poisons[0]
    subject = words.names([poison.label for poison in poisons], most=3)
    return Finding(
        "nonfinite_state",
        "error",
        f"{first.values.word} in {first.role} {subject} {when}",
        help,
        certainty,
        optimizer=first.optimizer,
        parameters=tuple(dict.fromkeys(poison.name for poison in poisons)),
        evidence={poison.label: poison.values.as_json() for poison in poisons[:4]},
    )


def from_the_start(poisons: Sequence[Poison]) -> Finding:
    return _finding(
        poisons,
        "before the first update",
        "check the checkpoint that was loaded, and that every tensor made by `torch.empty`, on the meta device or by "
        "resizing an embedding is initialised",
    )


def foreseen(names: Sequence[str], update: Update, origin: Span | None) -> Finding:
    """Make the finding for finite gradients that are sure to overflow in the optimizer."""
    norm = "" if update.stats is None else f", at a norm of {update.stats.norm:.3g}"
    return Finding(
        "nonfinite_state",
        "error",
        f"the gradient is so large that `{type(update.optimizer).__name__}` would overflow{norm}",
        _TOO_LARGE,
        "observed",
        origin=origin,
        optimizer=update.index,
        parameters=tuple(names),
        notes=("the loss and all gradients of that step were finite",),
    )


def after_update(
    poisons: Sequence[Poison], optimizer: Optimizer, index: int, norm: float, origin: Span | None, certain: bool
) -> Finding:
    half = any(poison.tensor.dtype is torch.float16 for poison in poisons)
    epsilons = [group["eps"] for group in optimizer.param_groups if isinstance(group.get("eps"), int | float)]
    if any(epsilon < (3e-8 if half else 1e-37) for epsilon in epsilons) and any(p.values.nan for p in poisons):
        help = f"`eps={min(epsilons):g}` is zero{' in fp16' if half else ''}, so an entry with no gradient gets 0/0: "
        help += "use `eps=1e-4` or more" if half else "use `eps=1e-8`"
        help += ", or train in mixed precision or bf16" if min(epsilons) >= 1e-37 else ""
    elif norm * norm > torch.finfo(torch.float16 if half else torch.float32).max:
        size = f"the gradient norm was {norm:.3g}, too large to square"
        help = Advice(f"{size}: {_TOO_LARGE}; {_RESUME}", f"{size}: {_TOO_LARGE.lightning}; {_RESUME}")
    else:
        help = f"check the learning rate, weight decay and any division in the optimizer's update, and {_RESUME}"
    when = f"after `{type(optimizer).__name__}` stepped"
    finding = _finding(poisons, when, help, "observed" if certain else "unlocated")
    notes = ["the loss and all gradients of that step were finite"]
    if not certain:
        notes.append("it was found one step later, so code that ran between the two steps may have written it instead")
    return dataclasses.replace(finding, origin=origin, optimizer=index, notes=tuple(notes))


def since(poisons: Sequence[Poison], clean_step: int | None) -> Finding:
    help = f"look for code that writes to it outside the optimizer, such as an average or a reset, and {_RESUME}"
    finding = _finding(poisons, "from a write that was not seen", help, "unlocated")
    return with_last_clean(finding, clean_step)


def with_last_clean(finding: Finding, clean_step: int | None) -> Finding:
    known = () if clean_step is None else (f"it was last known to be finite at global step {clean_step}",)
    return with_notes(finding, *known)


def outside_step(poisons: Sequence[Poison], step: Step) -> Finding:
    help = (
        f"{_RESUME}; the guard can stop an update only inside the `step` of an optimizer that it knows, so test "
        "the gradients with `isfinite` before any other"
    )
    finding = _finding(poisons, "after an update that the guard could not intercept", help)
    return dataclasses.replace(finding, notes=troubles_of(step))


def troubles_of(step: Step) -> tuple[str, ...]:
    bad_loss, fields = (
        step.has_bad_loss or any(map(is_nonfinite, step.unread_losses)),
        list(nonfinite_fields(step.batch)),
    )
    notes = {
        "the loss of this batch was not finite": bad_loss,
        f"the batch holds non-finite values in {words.names(fields)}": fields,
    }
    return tuple(note for note, holds in notes.items() if holds)


def written_by(poisons: Sequence[Poison], writer: Stack, name: str, locator: Locator, cause: Cause | None) -> Finding:
    """Build the finding on state that the step wrote. ``cause`` is the value's origin, if a replay reproduced it."""
    finding = _finding(poisons, "from a side effect of the step", "")
    return with_writer(finding, poisons[0].values.word, writer, name, locator, cause)


def with_writer(
    finding: Finding, word: str, writer: Stack, name: str, locator: Locator, cause: Cause | None
) -> Finding:
    """Return the finding with the statement that stored the value. If that computed it too, underline the op."""
    origin = locator.span(writer, f"`{op_name(name)}` writes {word} here", op=op_name(name))
    finding = dataclasses.replace(
        finding,
        help=_help_with_write(name, cause),
        certainty="observed" if cause is None else "reproduced",
        origin=origin,
        related=(*locator.library(writer), *finding.related),
    )
    if cause is None:
        return with_notes(finding, "no other line of the step or its hooks writes to it")
    if cause.op is None:
        return with_notes(finding, f"the value came from {cause.place}") if cause.place else finding
    source, stack = cause.op.source
    made = locator.related(stack, label_for(cause), "made", op=op_name(source.name))
    if origin is not None and made and _share_statement(origin, made[0]):
        stored = (dataclasses.replace(origin, role="written"),) if origin.line != made[0].line else ()
        origin, made = dataclasses.replace(made[0], role="origin"), stored
    inputs = {key: value for key, value in evidence_for(cause).items() if key in ("input", "input 1")}
    related = (*made, *finding.related)
    return dataclasses.replace(finding, origin=origin, related=related, evidence=finding.evidence | inputs)


def _help_with_write(name: str, cause: Cause | None) -> str:
    if "batch_norm" in name:
        return "its input is too large, or not finite: mask fill values and normalise the data before this layer"
    if cause is not None and cause.op is not None and cause.how != "received":
        return advice_for(cause, op_name(cause.op.source[0].name))
    if cause is not None and cause.place is not None and cause.place.role == "batch field":
        return "repair these records in the dataset, or select the finite entries before they are stored"
    return "make the value finite before it is stored: put a floor under any divisor, and leave out empty groups"


def _share_statement(first: Span, second: Span) -> bool:
    if first.file is None or first.file != second.file or first.line is None or second.line is None:
        return False
    top, bottom = sorted((first.line, second.line))
    return top == bottom or any(
        isinstance(node, ast.Expr | ast.Assign | ast.AugAssign | ast.AnnAssign)
        and node.lineno <= top
        and bottom <= (node.end_lineno or 0)
        for node in nodes_in(text_of(first.file))
    )


def learning_rate(index: int, rates: Sequence[float]) -> Finding:
    return Finding(
        "nonfinite_state",
        "error",
        f"the learning rate of optimizer {index} is not finite",
        "check the schedule at this step: a warm-up of length zero, or a step past the end of a decay, gives 0/0 or "
        "a root of a negative number",
        "observed",
        optimizer=index,
        evidence={"learning rates": ", ".join(map(str, rates))},
    )
