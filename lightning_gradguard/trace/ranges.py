"""The ranges that ops accept for labels, indices and probabilities, and the values that lie outside them."""

from __future__ import annotations

import contextlib
import itertools
import math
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


class OutOfRange(IndexError, RuntimeError):
    """Raised in a replay in the place of a kernel that would refuse its values. Kernels raise either base class."""


def require_in_range(call: OpCall) -> None:
    """Raise `OutOfRange` if the op would fail an assertion, after which a GPU runs nothing more in this process."""
    violation = None
    with contextlib.suppress(IndexError, RuntimeError, TypeError):  # a wrong shape, which the op refuses on the host
        violation = next((v for v in itertools.chain(_limits(call), _value_limits(call)) if v.mask.any()), None)
    if violation is not None:
        fault = "a value is refused" if violation.operand.is_floating_point() else "an index is out of range"
        raise OutOfRange(f"{fault}: {violation.role} must be {violation.expected}")


def is_same_failure(again: BaseException | None, error: BaseException) -> bool:
    """Return whether a replay's exception is of the type that the live step raised."""
    return type(again) is type(error) or (isinstance(again, OutOfRange) and type(error) in OutOfRange.__bases__)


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
    return Violation(
        operand, mask if but is None else mask & (operand != but), role, f"from {lowest} to {size - 1}{also}"
    )


def _limits(call: OpCall) -> Iterator[Violation]:
    """Yield the limits on an op's labels and indices, which come from the data."""
    name, get = call.op.name.strip("_"), call.argument
    if "backward" in name:  # its forward pass has taken the same indices
        return
    if name.startswith("nll_loss") or name == "multi_margin_loss":
        yield _below(get("target"), get("self").shape[min(1, get("self").ndim - 1)], "a class", but=get("ignore_index"))
    elif name.startswith("embedding") and get("indices") is not None:
        yield _below(get("indices"), len(call.args[0]), "an index of the embedding")
    elif name == "multilabel_margin_loss_forward":
        yield _below(get("target"), get("self").shape[-1], "a class", lowest=-1)
    elif name.startswith("max_unpool"):
        yield _below(get("indices"), math.prod(get("output_size")), "an index")
    elif name == "binary_cross_entropy":
        yield Violation(get("target"), (get("target") < 0) | (get("target") > 1), "a target", "from 0 to 1")
    elif name.startswith(_ALONG_DIM) and isinstance(get("index"), Tensor) and get("self").ndim:
        size = get("self").shape[get("dim")]
        yield _below(get("index"), size, "an index", lowest=-size if name == "index_fill" else 0)
    elif name in ("take", "put"):
        yield _below(get("index"), get("self").numel(), "an index", lowest=-get("self").numel())
    elif name in ("index", "index_put", "index_put_impl", "unsafe_index"):
        dim = 0
        for index in get("indices"):
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask and dim < get("self").ndim:
                yield _below(index, get("self").shape[dim], "an index", lowest=-get("self").shape[dim])
            dim += index.ndim if is_mask else 1


def _value_limits(call: OpCall) -> Iterator[Violation]:
    """Yield the limits on values that a model computes, for which no record is to blame."""
    name, first = call.op.name.strip("_"), call.args[0] if call.args else None
    if not isinstance(first, Tensor):
        return
    if name == "binary_cross_entropy" or (name == "bernoulli" and isinstance(call.argument("p"), Tensor | None)):
        values = first if name != "bernoulli" or call.argument("p") is None else call.argument("p")
        yield Violation(values, ~((values >= 0) & (values <= 1)), "a probability", "from 0 to 1")
    elif name == "multinomial":
        is_bad = ~(first.isfinite() & (first >= 0)) | (first.sum(-1, keepdim=True) == 0)
        yield Violation(first, is_bad, "a weight", "finite, not negative, and above 0 in some class")
    elif name == "poisson" or (name == "repeat_interleave" and len(call.args) == 1):
        yield Violation(first, ~(first >= 0), "a rate or a count", "0 or more")
    elif name == "assert_async":
        yield Violation(first, first == 0, "an assertion", "true")
