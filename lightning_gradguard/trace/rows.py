"""Tracking the batch row that each element belongs to, while that is certain, and the batch fields behind a value."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lightning_gradguard.monitor.layout import BatchLayout, Numbers
from lightning_gradguard.support.nested import arrays_in
from lightning_gradguard.support.tensors import IdentityMap, storage_of, values_of
from lightning_gradguard.trace.observer import Observer, Op, OpCall

# Ops whose result keeps the dimensions of this argument, but for those that they are told to work along.
_KEEPS_ALL = {
    **dict.fromkeys(("_to_copy", "clone", "cumsum", "cumprod", "_softmax", "_log_softmax", "_safe_softmax"), "self"),
    **dict.fromkeys(("sum", "mean", "amax", "amin", "max", "min", "var", "std", "prod", "logsumexp"), "self"),
    **dict.fromkeys(("linalg_vector_norm", "gather", "masked_fill", "gelu", "_fft_r2c"), "self"),
    **dict.fromkeys(("mse_loss", "smooth_l1_loss", "binary_cross_entropy"), "self"),
    **dict.fromkeys(("native_layer_norm", "native_dropout", "mkldnn_rnn_layer", "_cudnn_rnn"), "input"),
    **dict.fromkeys(("cat", "stack"), "tensors"),
    "embedding": "indices",
}
# And those that keep its leading dimension.
_KEEPS_FIRST = {
    **dict.fromkeys(("mm", "bmm", "mv", "constant_pad_nd", "nll_loss_forward"), "self"),
    **dict.fromkeys(("max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d"), "self"),
    **dict.fromkeys(("convolution", "native_group_norm", "native_batch_norm", "cudnn_batch_norm"), "input"),
    **dict.fromkeys(("_linalg_eigh", "_linalg_svd", "linalg_inv_ex"), "A"),
    "addmm": "mat1",
    "baddbmm": "batch1",
}


class _Pattern(NamedTuple):
    """The batch rows of a storage: from ``start``, blocks of ``length`` elements cycle through ``rows``."""

    start: int
    length: int
    rows: Numbers


class _Along(NamedTuple):
    """The batch row at each position along one dimension of a tensor. If ``dim`` is None, it is all in one row."""

    dim: int | None
    rows: Numbers


class Rows(Observer):
    """Follows batch rows and batch fields from op to op. Both are stored per storage, so views need no tracking."""

    def __init__(self, batch: Any, layout: BatchLayout) -> None:
        self._patterns: IdentityMap[_Pattern] = IdentityMap()
        self._fields: IdentityMap[frozenset[str]] = IdentityMap()
        self._fields_by_op: dict[Op, frozenset[str]] = {}
        for path, field in arrays_in(batch):
            if isinstance(field, Tensor) and values_of(field) is field:
                is_shared = bool(others := self.fields_of([field]))
                self._fields.set(storage_of(field), others | {path})
                if (axis := layout.axes.get(path)) is not None and not is_shared:
                    self._mark(field, _Along(axis.dim, axis.rows))

    def of(self, tensor: Tensor, mask: Tensor) -> tuple[int, ...]:
        """Return the batch rows in which ``mask`` is set, or () if the rows of ``tensor`` are unknown."""
        if mask.shape != tensor.shape or (along := self._along(tensor)) is None:
            return ()
        lines = mask.reshape(1, -1) if along.dim is None else mask.movedim(along.dim, 0).reshape(len(along.rows), -1)
        return tuple(np.unique(along.rows[lines.any(1).cpu().numpy()]).tolist())

    def fields_of(self, tensors: Iterable[Tensor]) -> frozenset[str]:
        """Return the paths of the batch fields that these tensors were computed from."""
        return frozenset().union(*(self._fields.get(storage_of(tensor)) or () for tensor in tensors))

    def fields_behind(self, op: Op) -> frozenset[str]:
        return self._fields_by_op.get(op, frozenset())

    def after_op(self, call: OpCall) -> None:
        if call.signature.is_view or call.op.node is not None or not (outputs := call.outputs):
            return
        if fields := self.fields_of(call.inputs):
            self._fields_by_op[call.op] = fields
            for output in outputs:
                self._fields.set(storage_of(output), fields)
            if not call.written and values_of(outputs[0]) is outputs[0]:
                self._pass_on(call, outputs[0])

    def _pass_on(self, call: OpCall, output: Tensor) -> None:
        """Record the batch rows of an op's output, if its inputs agree on them."""
        name = call.op.name
        given = call.inputs if call.signature.pointwise else call.argument((_KEEPS_ALL | _KEEPS_FIRST).get(name, ""))
        sources = [] if given is None else given if isinstance(given, list) else [given]
        found = [_in_result(call, s, along, output) for s in sources if (along := self._along(s)) is not None]
        if not found or (first := found[0]) is None:
            return
        if all(other and other.dim == first.dim and np.array_equal(other.rows, first.rows) for other in found):
            self._mark(output, first)

    def _mark(self, tensor: Tensor, along: _Along) -> None:
        start, dim = int(tensor.storage_offset()), along.dim
        if dim is None or len(along.rows) == 1:
            self._patterns.set(storage_of(tensor), _Pattern(start, 1, along.rows))
        elif tensor.numel() and tensor.stride(dim):
            self._patterns.set(storage_of(tensor), _Pattern(start, tensor.stride(dim), along.rows))

    def _along(self, tensor: Tensor) -> _Along | None:
        """Return how the batch rows lie in a tensor, from its strides and its storage's pattern, or None."""
        pattern = self._patterns.get(storage_of(tensor))
        if pattern is None or not tensor.numel() or (offset := int(tensor.storage_offset()) - pattern.start) < 0:
            return None
        _, length, rows = pattern
        steps = [
            (dim, size, stride)
            for dim, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True))
            if size > 1 and stride % (length * len(rows))
        ]
        # All but the widest of the dimensions that move through a period must stay within one block.
        reach = offset % length + sum((size - 1) * stride for _, size, stride in steps)
        if reach < length:
            return _Along(None, rows[[offset // length % len(rows)]])
        dim, size, stride = max(steps, key=lambda step: step[2])
        starts = offset + stride * np.arange(size)
        inner = reach - offset % length - (size - 1) * stride
        return _Along(dim, rows[starts // length % len(rows)]) if (starts % length + inner < length).all() else None


def _in_result(call: OpCall, source: Tensor, along: _Along, output: Tensor) -> _Along | None:
    """Return where the batch rows of one input lie in the op's result, or None if the op mixes rows."""
    dim, name = along.dim, call.op.name
    if dim is None:
        return along
    if call.signature.pointwise:
        dim += output.ndim - source.ndim
    elif name in _KEEPS_FIRST and dim:
        return None
    elif "dim" in call.signature.arguments:
        given, ndim = call.argument("dim"), source.ndim + (name == "stack")
        dims = [each % ndim for each in (given if isinstance(given, list) else [] if given is None else [given])]
        if name == "stack":
            dim += dims[0] <= dim
        elif not dims or dim in dims:
            return None
        elif output.ndim < source.ndim:
            dim -= sum(each < dim for each in dims)
    return _Along(dim, along.rows) if output.shape[dim : dim + 1] == (len(along.rows),) else None
