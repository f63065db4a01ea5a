"""The advice on what to change, for each way in which an op can produce NaN or infinity."""

from __future__ import annotations

import math

import torch

from lightning_gradguard.trace.provenance import Cause

_BY_TOPIC = {
    "log": "keep the input above zero, as in `x.clamp_min({eps}).log()`; if it is a probability, start from the logits "
    "with `log_softmax`, `logsigmoid` or `binary_cross_entropy_with_logits`",
    "log_domain": "a logarithm needs a positive input: find out why this one is negative, or use `x.clamp_min({eps})`",
    "log1p": "keep the input above -1, as in `x.clamp_min(-1 + {eps})`, or start from the logits: "
    "`log1p(-sigmoid(z))` is `logsigmoid(-z)`",
    "log1p_domain": "`log1p` needs an input above -1: check the range of the data, or use `x.clamp_min(0)` for counts",
    "sqrt": "keep the input away from zero, as in `(x + {eps}).sqrt()`; for a length or a distance, "
    "`torch.linalg.vector_norm` has a finite slope at zero",
    "sqrt_domain": "a root needs an input of zero or more, and rounding can push a difference just below: "
    "use `x.clamp_min({eps}).sqrt()`",
    "pow": "keep the base away from zero, as in `x.clamp_min({eps}) ** p`, or use an exponent of 1 or more",
    "pow_domain": "a fractional power needs a base of zero or more: use `x.clamp_min({eps}) ** p`",
    "division": "keep the divisor away from zero, as in `a / b.clamp_min({eps})`, or `clamp_min(1)` for a count; "
    "`F.normalize(x, eps={eps})` does this for unit vectors",
    "division_signed": "keep the divisor away from zero on both sides, as in "
    "`a / torch.where(b.abs() < {eps}, {eps}, b)`",
    "division_tiny": "keep the divisor away from zero, as in `a / b.clamp_min({eps})`",
    "division_number": "give the Python number a floor, as in `max(value, {eps})`: a tensor divides by zero silently",
    "exp": "stay in log space (`logsumexp`, `softplus`, `log_softmax`), subtract the maximum first, or clamp the input",
    "softmax": "leave at least one position unmasked in every row, such as a token's own; or mask with "
    "`torch.finfo(dtype).min`; `F.scaled_dot_product_attention`, and `nn.MultiheadAttention` with "
    "`need_weights=False`, give zeros for such rows",
    "acos": "clamp the input to just inside the range, as in `x.clamp(-1 + {eps}, 1 - {eps})`",
    "acosh": "keep the input above 1, as in `x.clamp_min(1 + {eps})`",
    "acosh_domain": "keep the input above 1, as in `x.clamp_min(1 + {eps})`",
    "logit": "pass `eps`, as in `torch.logit(x, eps={eps})`",
    "gamma": "keep the input above zero, as in `x.clamp_min({eps})`",
    "xlogy": "keep the second input above zero, as in `torch.xlogy(x, y.clamp_min({eps}))`",
    "empty": "a mean of nothing is 0/0: use `x.sum() / max(x.numel(), 1)` (for a loss, with `reduction='none'`), "
    "or leave the term out when it is empty",
    "ignored": "a mean over no targets is 0/0: make sure that each batch has one, or use `reduction='sum'` and divide "
    "by the count of targets, clamped to at least 1",
    "variance": "the unbiased variance of one value is 0/0: pass `correction=0`, or drop groups of one "
    "(`drop_last=True` for a last short batch)",
    "variance_empty": "the variance of nothing is 0/0: leave the term out when it has fewer than two values",
    "atan2": "the angle of a zero vector has no slope: add `{eps}` to one input, or leave such entries out first",
    "spectrum": "the vectors have no derivative where values repeat: add distinct small numbers to the diagonal, "
    "or use `eigvalsh` or `svdvals` if only the values are needed",
}
_LINALG = (
    "the matrix is singular or nearly so: add a ridge that is not lost beside its entries, as in "
    "`a + 1e-4 * a.abs().max().clamp_min(1) * torch.eye(n)`; for an inverse or a solution, use `torch.linalg.pinv`"
)
_HALF_RANGE = (
    "fp16 ends at 65504: train in bf16, which has the range of fp32, or run this op in fp32 "
    "(`torch.autocast(..., enabled=False)` and `.float()`), or scale its inputs down first"
)
_OVERFLOW = (
    "the values grew past the range of their type: normalise the inputs, or look for divergence "
    "(a lower learning rate, a warm-up, gradient clipping)"
)
_MASK_ARITHMETIC = (
    "0 * inf and inf - inf are NaN, in backward too: write the infinity last, with `masked_fill` or `torch.where`; "
    "if it is there already, `masked_fill` it with 0 before the arithmetic; or mask with `torch.finfo(dtype).min`"
)
_MASK_LEAK = (
    "a masked position was used: check that no target or selected entry points at one, and leave them out of sums"
)
_CUSTOM = "rewrite this function's `backward` so that no intermediate value overflows, or let autograd derive it"
_NORM = "a length or spread of exactly zero has no finite slope here: add a small constant inside the root"
_WRITTEN = (
    "this value comes from Python or NumPy: check how it is computed, or replace it before any arithmetic, as in "
    "`torch.where(x.isfinite(), x, 0)`"
)
_UNFILLED = "this memory is used before all of it is written: fill every element, or start from `torch.zeros`"
_OTHER = "check this op's inputs against its domain, and clamp them or compute it in a wider type"
_EPSILON = {torch.float16: "1e-3", torch.bfloat16: "1e-2", torch.float64: "1e-12"}
_ROUNDING = "; in {name}, 1 - 1e-6 rounds to 1, so convert with `.float()` before such a clamp"
_NEAR_ONE = ("log", "log1p", "acos", "logit", "pow")
# On a GPU, autocast widens the input of these ops, so it may still be in half precision where it is clamped.
_WIDENED = ("log1p", "acos")
_UNDER_AUTOCAST = "; under autocast, convert with `.float()` before the clamp"


def overflowed_half(cause: Cause) -> bool:
    """Return whether fp16's narrow range is to blame, and not an input outside the op's domain."""
    benign = cause.hazard is None or cause.hazard.topic in ("exp", "division_tiny")
    return cause.values.dtype is torch.float16 and cause.mask is None and benign and _is_overflow(cause)


def _is_overflow(cause: Cause) -> bool:
    """Return whether an op overflowed. NaN counts if the operands are huge: sums of overflowed terms give it too."""
    huge = _largest_operand(cause) > math.sqrt(torch.finfo(cause.values.dtype).max) / 4
    return cause.how == "computed" and (huge or not cause.values.nan)


def _largest_operand(cause: Cause) -> float:
    return max((max(abs(o.lowest or 0), abs(o.highest or 0)) for o in cause.operands), default=0)


def advice_for(cause: Cause, op_name: str) -> str:
    hazard = cause.hazard
    if cause.how == "allocated":
        return _UNFILLED
    if cause.op is not None and cause.op.custom_node:
        return _CUSTOM
    if overflowed_half(cause):
        return _HALF_RANGE
    if hazard is not None:
        dtype = cause.values.dtype if hazard.operand is None else hazard.operand.dtype
        # A floor would wipe out every negative divisor.
        signed = hazard.topic.startswith("division") and hazard.operand is not None and (hazard.operand.lowest or 0) < 0
        # The slope of `atan2` divides by the square of the epsilon, and 1e6 is beyond fp16.
        epsilon = "1e-2" if hazard.topic == "atan2" and dtype is torch.float16 else _EPSILON.get(dtype, "1e-6")
        advice = _BY_TOPIC["division_signed" if signed else hazard.topic].replace("{eps}", epsilon)
        if hazard.topic in _WIDENED and dtype is torch.float32:
            advice += _UNDER_AUTOCAST
        if hazard.topic in _NEAR_ONE and dtype in (torch.float16, torch.bfloat16):
            advice += _ROUNDING.format(name="fp16" if dtype is torch.float16 else "bf16")
        return advice
    if cause.mask is not None:
        return _MASK_LEAK if cause.is_mask else _MASK_ARITHMETIC
    if cause.how == "written":
        return _WRITTEN
    if ("norm" in op_name.split("_")[-1:] and "linalg" in op_name) or op_name in ("std", "cdist", "hypot", "angle"):
        return _OVERFLOW if not cause.values.nan else _NORM
    if "linalg" in op_name or op_name in ("cholesky", "inverse", "logdet", "triangular_solve"):
        return _LINALG
    # An infinity from operands of at most 1 is a pole of the op, and not growth.
    if _is_overflow(cause) and _largest_operand(cause) > 1:
        return _OVERFLOW
    return _MASK_ARITHMETIC if op_name.startswith("mul") else _OTHER
