"""Rules for the inputs at which an op or its derivative is not finite, such as the log of 0."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_gradguard.support.tensors import Summary, values_of
from lightning_gradguard.trace.rows import Rows


@dataclass(frozen=True)
class Hazard:
    """A condition on an op's inputs that can make its result or derivative non-finite, and that held when it ran."""

    topic: str  # the key of its advice
    condition: str  # such as "its input was exactly 0"
    count: int = 0
    total: int = 0
    rows: tuple[int, ...] = ()
    operand: Summary | None = None


# The topic, the condition in words, the operand, and where the condition holds. No mask means the op as a whole.
_Test = tuple[str, str, Tensor | None, Tensor | None]
_Rule = Callable[[Sequence[Any]], Iterator[_Test]]


def _at_most(topic: str, edge: float) -> _Rule:
    def rule(args: Sequence[Any]) -> Iterator[_Test]:
        x = args[0]
        if not x.is_complex():
            yield f"{topic}_domain", f"its input was {f'below {edge:g}' if edge else 'negative'}", x, x < edge
        yield topic, f"its input was exactly {edge:g}", x, x == edge

    return rule


def _unit_range(args: Sequence[Any]) -> Iterator[_Test]:
    yield "acos", "its input was outside [-1, 1]", args[0], args[0].abs() > 1
    yield "acos", "its input was exactly 1 or -1", args[0], args[0].abs() == 1


def _logit(args: Sequence[Any]) -> Iterator[_Test]:
    yield "logit", "its input was not strictly between 0 and 1", args[0], (args[0] <= 0) | (args[0] >= 1)


def _power(args: Sequence[Any]) -> Iterator[_Test]:
    base, exponent = args[:2]
    if not isinstance(base, Tensor) or base.is_complex() or isinstance(exponent, complex):
        return
    if isinstance(exponent, Tensor):
        yield "pow_domain", "its base was negative", base, base < 0
        yield "pow", "its base was exactly 0", base, base == 0
        return
    if exponent % 1:
        yield "pow_domain", "its input was negative", base, base < 0
    if exponent < 1:
        yield "pow", "its input was exactly 0", base, base == 0


def _divisor(position: int) -> _Rule:
    def rule(args: Sequence[Any]) -> Iterator[_Test]:
        divisor = args[position]
        if isinstance(divisor, Tensor):
            yield "division", "its divisor was exactly 0", divisor, divisor == 0
            if divisor.is_floating_point():
                tiny = torch.finfo(divisor.dtype).max ** -0.5  # the derivative divides by its square
                yield "division_tiny", f"its divisor was within {tiny:.1g} of 0", divisor, divisor.abs() < tiny
        elif divisor == 0:
            yield "division_number", "its divisor was the Python number 0", None, None

    return rule


def _exponential(args: Sequence[Any]) -> Iterator[_Test]:
    if args[0].is_floating_point():
        limit = math.log(torch.finfo(args[0].dtype).max)
        yield "exp", f"its input was above {limit:.4g}", args[0], args[0] > limit


def _softmax(args: Sequence[Any]) -> Iterator[_Test]:
    scores, dim = args[:2]
    masked = (scores == -math.inf).all(dim, keepdim=True).expand_as(scores)
    yield "softmax", "some rows of its input were all -inf", scores, masked


def _mean(args: Sequence[Any]) -> Iterator[_Test]:
    if not args[0].numel():
        yield "empty", "its input was empty", args[0], None


def _likelihood(args: Sequence[Any]) -> Iterator[_Test]:
    scores, target, _, _, ignored = args[:5]
    if not target.numel():
        yield "empty", "its input was empty", scores, None
    elif (target == ignored).all():
        yield "ignored", f"every target was ignore_index ({ignored})", target, None


def _spread(args: Sequence[Any]) -> Iterator[_Test]:
    dims = args[1] if len(args) > 1 and isinstance(args[1], list) and args[1] else range(args[0].ndim)
    count = math.prod(args[0].shape[dim] for dim in dims)
    if count == 0:
        yield "variance_empty", "its input was empty", args[0], None
    elif count == 1:
        yield "variance", "it had fewer than two values to compare", args[0], None


def _gamma(args: Sequence[Any]) -> Iterator[_Test]:
    yield "gamma", "its input was 0 or a negative integer", args[0], (args[0] <= 0) & (args[0] == args[0].round())


def _weighted_log(args: Sequence[Any]) -> Iterator[_Test]:
    if isinstance(args[1], Tensor):
        yield "xlogy", "its second input was 0 or negative", args[1], args[1] <= 0


def _both_zero(args: Sequence[Any]) -> Iterator[_Test]:
    yield "atan2", "both its inputs were exactly 0", args[0], (args[0] == 0) & (args[1] == 0)
    if args[0].is_floating_point():
        tiny = torch.finfo(args[0].dtype).max ** -0.5  # the derivative divides by the sum of their squares
        near = (args[0].abs() < tiny) & (args[1].abs() < tiny)
        yield "atan2", f"both its inputs were within {tiny:.1g} of 0", args[0], near


def _spectrum(decompose: Callable[[Tensor], Tensor], noun: str) -> _Rule:
    def rule(args: Sequence[Any]) -> Iterator[_Test]:
        matrices = args[0]
        if matrices.isfinite().all():
            repeated = (decompose(matrices).diff() == 0).any(-1)
            yield (
                "spectrum",
                f"some of its matrices had repeated {noun}",
                matrices,
                repeated[..., None, None].expand_as(matrices),
            )

    return rule


_RULES: dict[str, _Rule] = {
    **dict.fromkeys(("log", "log2", "log10"), _at_most("log", 0)),
    **dict.fromkeys(("sqrt", "rsqrt"), _at_most("sqrt", 0)),
    **dict.fromkeys(("acos", "asin", "atanh", "erfinv"), _unit_range),
    **dict.fromkeys(("div", "remainder", "fmod", "floor_divide"), _divisor(1)),
    **dict.fromkeys(("exp", "expm1", "sinh", "cosh"), _exponential),
    **dict.fromkeys(("_softmax", "_log_softmax", "logsumexp"), _softmax),
    **dict.fromkeys(("mean", "median", "mse_loss", "smooth_l1_loss", "huber_loss"), _mean),
    **dict.fromkeys(("binary_cross_entropy", "binary_cross_entropy_with_logits"), _mean),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), _likelihood),
    **dict.fromkeys(("var", "std", "var_mean", "std_mean"), _spread),
    **dict.fromkeys(("lgamma", "digamma"), _gamma),
    "xlogy": _weighted_log,
    "log1p": _at_most("log1p", -1),
    "acosh": _at_most("acosh", 1),
    "logit": _logit,
    "pow": _power,
    "reciprocal": _divisor(0),
    "addcdiv": _divisor(2),
    "atan2": _both_zero,
    "_linalg_eigh": _spectrum(torch.linalg.eigvalsh, "eigenvalues"),
    "_linalg_svd": _spectrum(torch.linalg.svdvals, "singular values"),
}


def hazard_of(name: str, args: Sequence[Any], rows: Rows) -> Hazard | None:
    """Return the first `Hazard` that holds for an op's arguments, or None. Call it before the op overwrites them."""
    rule = _RULES.get(name.removesuffix("_"))
    if rule is None or any(isinstance(arg, Tensor) and values_of(arg) is not arg for arg in args):
        return None
    for topic, condition, operand, mask in rule(args):
        if operand is None or mask is None:
            return Hazard(topic, condition, operand=None if operand is None else Summary.of(operand))
        if count := int(mask.sum()):
            return Hazard(topic, condition, count, mask.numel(), rows.of(operand, mask), Summary.of(operand))
    return None
