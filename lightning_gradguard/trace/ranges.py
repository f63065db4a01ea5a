"""The ranges that ops accept for class labels, indices and targets, and the values that lie outside them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_gradguard.trace.observer import FunctionCall, OpCall

_ALONG_DIM = ("gather", "index_select", "index_add", "index_copy", "index_fill", "index_reduce", "scatter")


class Violation(NamedTuple):
    """The elements of an operand that lie outside the range that an op accepts."""

    operand: Tensor
    mask: Tensor
    role: str  # such as "a class"
    expected: str  # such as "from 0 to 2"


def violation_in_op(call: OpCall) -> Violation | None:
    return next((violation for violation in _limits(call) if violation.mask.any()), None)


def violation_in_function(call: FunctionCall) -> Violation | None:
    """Return the out-of-range classes in a call of `one_hot`, which checks its input before any op runs."""
    if call.name != "one_hot" or not call.args:
        return None
    classes = call.args[1] if len(call.args) > 1 else call.kwargs.get("num_classes", -1)
    violation = _below(call.args[0], classes if classes > 0 else int(call.args[0].max()) + 1, "a class")
    return violation if violation.mask.any() else None


def violation_of_support(error: BaseException) -> Violation | None:
    """Return the values that a `torch.distributions` class rejected, read from the frame that raised ``error``."""
    entry = error.__traceback__
    while entry is not None and entry.tb_next is not None:
        entry = entry.tb_next
    seen = {} if entry is None else entry.tb_frame.f_locals
    distribution, value = seen.get("self"), seen.get("value")
    if not isinstance(distribution, torch.distributions.Distribution) or "support" not in str(error):
        return None
    if not isinstance(value, Tensor) or distribution.support is None or distribution.support.event_dim:
        return None
    mask = (~distribution.support.check(value)).sum_to_size(value.shape).bool()
    return Violation(value, mask, f"a value of `{type(distribution).__name__}`", f"in `{distribution.support}`")


def _below(operand: Tensor, size: int, role: str, *, lowest: int = 0, but: Any = None) -> Violation:
    """Return the elements of ``operand`` that are outside ``range(lowest, size)`` and are not equal to ``but``."""
    mask = (operand < lowest) | (operand >= size)
    also = "" if but is None else f", or `ignore_index` ({but})"
    return Violation(operand, mask if but is None else mask & (operand != but), role, f"from 0 to {size - 1}{also}")


def _limits(call: OpCall) -> Iterator[Violation]:
    name, get = call.op.name.strip("_"), call.argument
    if name.startswith("nll_loss") or name == "multi_margin_loss":
        yield _below(get("target"), get("self").shape[min(1, get("self").ndim - 1)], "a class", but=get("ignore_index"))
    elif name.startswith("embedding") and get("indices") is not None:
        yield _below(get("indices"), len(call.args[0]), "an index of the embedding")
    elif name == "binary_cross_entropy":
        yield Violation(get("target"), (get("target") < 0) | (get("target") > 1), "a target", "from 0 to 1")
    elif name.startswith(_ALONG_DIM) and isinstance(get("index"), Tensor) and get("self").ndim:
        yield _below(get("index"), get("self").shape[get("dim")], "an index")
    elif name == "take":
        yield _below(get("index"), get("self").numel(), "an index", lowest=-get("self").numel())
    elif name in ("index", "index_put", "index_put_impl", "unsafe_index"):
        dim = 0
        for index in get("indices"):
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask and dim < get("self").ndim:
                yield _below(index, get("self").shape[dim], "an index", lowest=-get("self").shape[dim])
            dim += index.ndim if is_mask else 1
