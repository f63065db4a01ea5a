"""The findings of `inplace_conflict`: a tensor that backward needs was overwritten."""

from __future__ import annotations

import dataclasses

from torch import Tensor, nn

from lightning_gradguard.checks.nonfinite.value_findings import op_name
from lightning_gradguard.finding import Finding, Span
from lightning_gradguard.source import syntax
from lightning_gradguard.source.stack import Locator
from lightning_gradguard.trace.writes import Complaint, Conflict

_DETACH_STATE = "detach what is carried from batch to batch (`state = state.detach()`), and remove `retain_graph=True`"


def finding_for(conflict: Conflict, complaint: Complaint | None, locator: Locator, *, earlier_batch: bool) -> Finding:
    """Build the finding on an overwritten tensor. ``complaint`` is None if backward silently used the wrong values."""
    write, saver = conflict.write, op_name(conflict.saver.source[0].name)
    if conflict.saved_at is not conflict.saver.source[1] or conflict.saver.stack.function_call() is not None:
        saver = "this custom function"
    else:
        saver = f"`{saver}`"
    what = "its output" if conflict.is_output else "its input" if conflict.place is None else str(conflict.place)
    writer = op_name(write.name)
    origin = locator.span(write.stack, f"`{writer}` overwrites it", op=writer)
    tensor = conflict.tensor if conflict.place is None else f"{conflict.place}, {conflict.tensor}"
    if complaint is not None and complaint.version is not None:
        tensor += f", saved at version {complaint.saved_version}, now at version {complaint.version}"
    notes = [f"the gradient of {saver} is computed from {what}, whose earlier values are lost"]
    if write.through_alias and conflict.place is None:
        notes.append("the write goes through a view or a detached alias, which shares the saved tensor's memory")
    if earlier_batch:
        notes.append("backward has run into the graph of an earlier batch, through a tensor that was carried over")
    if origin is None:
        notes.append(f"the write is `{writer}`, which a library calls itself")
    if complaint is None:
        notes.append("torch cannot see this write, so it raises nothing and the gradient is wrong")
    replacement = syntax.out_of_place(origin) if origin and conflict.place is None and not write.through_alias else None
    saved = locator.related(conflict.saved_at, f"{saver} saves {what} for backward", "saved", op=conflict.saver.name)
    return Finding(
        "inplace_conflict",
        "warning" if complaint is None else "error",
        f"{conflict.place or 'a tensor'} was changed in place after autograd saved it",
        _DETACH_STATE if earlier_batch else _help(conflict, origin, replacement),
        "reproduced",
        origin=origin,
        related=(*saved, *locator.library(write.stack)),
        parameters=(conflict.place.name,) if conflict.place and conflict.place.role in ("parameter", "buffer") else (),
        evidence={"tensor": tensor},
        notes=tuple(notes),
        replacement=replacement,
    )


def _help(conflict: Conflict, origin: Span | None, replacement: str | None) -> str:
    write, role = conflict.write, conflict.place.role if conflict.place else None
    if write.route in ("optimizer", "fused optimizer"):
        return "run every backward that needs these weights before this step, or repeat the forward pass after it"
    if write.name == "embedding_renorm_":
        return "`max_norm` rescales the table on every lookup: use `weight.clone()` where the table is read directly"
    if write.stack.depth_of(lambda code: code.co_name in ("on_before_backward", "on_before_zero_grad")) is not None:
        return "this hook runs between forward and backward: move the write to `on_train_batch_end`"
    if role in ("parameter", "buffer", "attribute"):
        return "make this write after backward, or give the op that saves the tensor a `.clone()` of it"
    if replacement is not None:
        return "write the result to a new tensor"
    if any(getattr(module, "inplace", False) is True for _, module in write.stack.modules[:1]) and origin is not None:
        return f"build `{origin.module}` with `inplace=False`"
    if write.through_alias or role == "batch field" or write.route == "data":
        return "`.clone()` the tensor before changing it; `.detach()`, `.data` and slices share its memory"
    if write.name in ("index_put_", "copy_", "fill_"):
        return "`.clone()` the tensor before assigning into it, or build it with `torch.where` or `torch.stack`"
    if write.name.endswith("_"):
        name = write.name.removeprefix("_foreach_").strip("_")
        if not (hasattr(Tensor, name) or hasattr(nn.functional, name)):  # such as `zero_` and `uniform_`
            return "`.clone()` the tensor first, and change the clone"
        return f"use the out-of-place `{name}`, or `.clone()` the tensor first"
    return "drop `out=`, so that the result goes to a new tensor"


def unlocated(complaint: Complaint, why: str) -> Finding:
    shape = {} if complaint.shape is None else {"shape": str(list(complaint.shape))}
    return Finding(
        "inplace_conflict",
        "error",
        "a tensor was changed in place after autograd saved it, and the write could not be located",
        "look for in-place ops and optimizer steps between the forward pass that used this tensor and backward",
        "unlocated",
        evidence=shape,
        notes=(why,),
    )


def in_carried_graph(complaint: Complaint, name: str, made: tuple[Span, ...]) -> Finding:
    finding = unlocated(complaint, f"`{name}` keeps a graph from before this step, and that graph saved the tensor")
    help = f"compute `{name}` anew in every step, or detach it, and remove `retain_graph=True`"
    return dataclasses.replace(finding, help=help, related=made)
