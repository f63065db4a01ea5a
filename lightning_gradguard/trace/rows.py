"""Which batch row an element belongs to, for as long as that is certain."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from lightning_gradguard.support.nested import arrays_in, batch_size
from lightning_gradguard.support.tensors import IdentityMap, storage_of, values_of
from lightning_gradguard.trace.observer import Observer, OpCall

# Ops whose result keeps the leading dimension of this argument, unless they are told to work along it.
_ROW_ARGUMENT = {
    **dict.fromkeys(("mm", "bmm", "mv", "_to_copy", "clone", "cumsum", "cumprod", "_softmax", "_log_softmax"), "self"),
    **dict.fromkeys(("sum", "mean", "amax", "amin", "max", "min", "var", "std", "prod", "logsumexp"), "self"),
    **dict.fromkeys(("linalg_vector_norm", "constant_pad_nd", "gather", "masked_fill", "_safe_softmax"), "self"),
    **dict.fromkeys(("max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d", "gelu", "_fft_r2c"), "self"),
    **dict.fromkeys(("mse_loss", "smooth_l1_loss", "binary_cross_entropy", "nll_loss_forward"), "self"),
    **dict.fromkeys(("convolution", "native_layer_norm", "native_group_norm", "native_dropout"), "input"),
    **dict.fromkeys(("native_batch_norm", "cudnn_batch_norm"), "input"),
    **dict.fromkeys(("_linalg_eigh", "_linalg_svd", "linalg_inv_ex"), "A"),
    "addmm": "mat1",
    "baddbmm": "batch1",
    "embedding": "indices",
    "cat": "tensors",
    "stack": "tensors",
}


class Rows(Observer):
    """Marks storages whose memory is laid out row after row, so that every view of them needs no tracking."""

    def __init__(self, batch: Any) -> None:
        self.size = batch_size(batch)
        self._row_length: IdentityMap[tuple[int, int]] = IdentityMap()  # elements in a row, and where row 0 starts
        for _, field in arrays_in(batch):
            if isinstance(field, Tensor) and values_of(field) is field and field.shape[:1] == (self.size,):
                self._mark(field)

    def of(self, tensor: Tensor, mask: Tensor) -> tuple[int, ...]:
        """The rows in which ``mask`` is set, if ``tensor`` is known to lie along the batch."""
        if self.size is None or not self._aligned(tensor) or mask.shape != tensor.shape:
            return ()
        return rows_where(mask, self.size)

    def after_op(self, call: OpCall) -> None:
        if call.signature.is_view or call.op.node is not None or call.written or not call.outputs:
            return
        output = call.outputs[0]
        if storage_of(output) is None or output.is_nested or not output.ndim:
            return
        if call.signature.pointwise:
            sources = [tensor for tensor in call.inputs if tensor.ndim == output.ndim]
        else:
            source = call.argument(_ROW_ARGUMENT.get(call.op.name, ""))
            sources = [] if source is None else source if isinstance(source, list) else [source]
            if not sources or _works_along_rows(call, sources[0].ndim + (call.op.name == "stack")):
                return
        if any(self._aligned(source) and source.shape[0] == output.shape[0] for source in sources):
            self._mark(output)

    def _mark(self, tensor: Tensor) -> None:
        if self.size and tensor.numel() and tensor.stride(0) and tensor.stride(0) >= max(tensor.stride()):
            length = tensor.stride(0) * tensor.shape[0] // self.size
            self._row_length.set(storage_of(tensor), (length, int(tensor.storage_offset())))

    def _aligned(self, tensor: Tensor) -> bool:
        layout = self._row_length.get(storage_of(tensor))
        if layout is None or not self.size or not tensor.ndim or tensor.shape[0] % self.size:
            return False
        length, start = layout
        return (
            tensor.stride(0) * tensor.shape[0] == length * self.size and 0 <= tensor.storage_offset() - start < length
        )


def rows_where(mask: Tensor, size: int) -> tuple[int, ...]:
    return tuple(mask.reshape(size, -1).any(1).nonzero().flatten().tolist())


def _works_along_rows(call: OpCall, ndim: int) -> bool:
    if "dim" not in call.signature.arguments:
        return False
    dims = call.argument("dim")
    return dims in (None, []) or any(dim in (0, -ndim) for dim in (dims if isinstance(dims, list) else [dims]))
