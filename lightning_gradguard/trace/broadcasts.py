"""Finding a column that is broadcast against a row, where all that becomes of the pairs is their sum."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_gradguard.source.stack import Stack
from lightning_gradguard.support.nested import arrays_in
from lightning_gradguard.support.tensors import IdentityMap, notation, tensors_in
from lightning_gradguard.trace.observer import FunctionCall, Observer

_CASTS = ("to", "float", "double", "half", "bfloat16", "long", "type", "type_as", "cpu", "cuda")
_COPIES = (*_CASTS, "clone", "detach", "contiguous")
_MOVES = ("permute", "transpose", "movedim", "t", "T", "mT")
RESHAPING = (*_COPIES, *_MOVES, "view", "reshape", "flatten", "squeeze", "unsqueeze", "getitem")

_LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
_PAIRING = ("sub", "rsub", "add", "mul", "eq", "ne", *_LOSSES)
# Kernels and rankings go through `exp`, `sigmoid` or `softplus`, and so are left out.
_HINGES = ("relu", "clamp", "where", "minimum", "maximum")
_POINTWISE = (*_PAIRING, *_COPIES, *_HINGES, "abs", "square", "pow", "sqrt", "neg", "div")
_SUMS = ("mean", "sum", "nanmean", "norm", "linalg_norm")


@dataclass(eq=False)
class Pairs:
    """One op that has paired every value of one tensor with those of all the other rows."""

    op: str
    stack: Stack
    operands: str
    result: str
    was_asked_for: bool  # the step has itself added the dimension of size 1
    has_field: bool  # one side is a field of the batch, and the other is not
    is_squared: bool = False  # at once, which teaches nothing but the mean and so is never meant
    is_summed: bool = False
    is_used: bool = False  # as pairs are: by a mask, a minimum, a diagonal


class Broadcasts(Observer):
    """Marks the result of an op on two tensors that differ only by dimensions of size 1, and follows the mark."""

    def __init__(self, batch: object) -> None:
        self._found: list[Pairs] = []
        self._marks: IdentityMap[tuple[Pairs, ...]] = IdentityMap()
        self._fresh: IdentityMap[Pairs] = IdentityMap()
        self._widened: IdentityMap[bool] = IdentityMap()
        self._fields: IdentityMap[bool] = IdentityMap()
        for _, field in arrays_in(batch):
            self._fields.set(field, True)

    def accidents(self) -> list[Pairs]:
        return [p for p in self._found if p.is_summed and not p.is_used and (p.is_squared or not p.was_asked_for)]

    def after_function(self, call: FunctionCall) -> None:
        name, inputs, result = call.name.strip("_"), list(tensors_in((call.args, call.kwargs))), call.result
        if not inputs or next(tensors_in(result), None) is None or any(tensor.is_nested for tensor in inputs):
            return
        name = {"min": "minimum", "max": "maximum"}.get(name, name) if len(inputs) == 2 else name
        marked = [tensor for tensor in inputs if self._marks.get(tensor)]
        marks = tuple(dict.fromkeys(pairs for tensor in marked for pairs in self._marks.get(tensor) or ()))
        others = (tensor for tensor in inputs if not self._marks.get(tensor))
        is_masked = bool(marked) and any(tensor.numel() >= marked[0].numel() for tensor in others)
        for pairs in marks if is_masked or name not in (*_POINTWISE, *_SUMS) else ():
            pairs.is_used = True
        if not isinstance(result, Tensor):
            return
        if name in _PAIRING and len(inputs) == 2 and not marks and (new := self._pair(name, *inputs)) is not None:
            marks = (new,)
            self._fresh.set(result, new)
        is_square = name == "square" or (name == "pow" and len(inputs) == 1 and call.args[1:] == (2,))
        if is_square and (fresh := self._fresh.get(inputs[0])) is not None:
            fresh.is_squared = fresh.op in ("sub", "rsub")
        if name in _SUMS or (name in _LOSSES and not result.ndim):
            for pairs in marks:
                pairs.is_summed |= result.requires_grad or pairs.has_field
        elif marks and name in _POINTWISE:
            self._marks.set(result, marks)
        if name in RESHAPING and self._fields.get(inputs[0]):
            self._fields.set(result, True)
        adds_one = name in RESHAPING and (result.shape.count(1) > inputs[0].shape.count(1) or name in ("t", "T", "mT"))
        keeps_one = name in (*_POINTWISE, *RESHAPING) and 1 in result.shape and any(map(self._widened.get, inputs))
        if adds_one or keeps_one or name == "unsqueeze":
            self._widened.set(result, True)

    def _pair(self, name: str, first: Tensor, second: Tensor) -> Pairs | None:
        sizes = [[size for size in tensor.shape if size != 1] for tensor in (first, second)]
        # Two sets of the model's own scores are compared in a ranking.
        if first.shape == second.shape or sizes[0] != sizes[1] or (first.requires_grad and second.requires_grad):
            return None
        if (shape := torch.broadcast_shapes(first.shape, second.shape)).numel() <= first.numel():
            return None
        pairs = Pairs(
            name,
            Stack.here(modules=True),
            f"{notation(first)} and {notation(second)}",
            f"[{','.join(map(str, shape))}]",
            was_asked_for=any(map(self._widened.get, (first, second))),
            has_field=bool(self._fields.get(first)) != bool(self._fields.get(second)),
            is_squared=name == "mse_loss",
        )
        self._found.append(pairs)
        return pairs
