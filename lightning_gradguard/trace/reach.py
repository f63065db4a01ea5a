"""Finding which output elements of one op depend on which of its non-finite inputs.

No table of ops could stay complete, so the op is run again with the other non-finite inputs replaced by finite values.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from lightning_gradguard.support.tensors import floats_of, values_of
from lightning_gradguard.trace.observer import OpCall

# Tagged as pointwise, but each output element reads only one of the inputs.
_SELECTING = ("where", "masked_fill", "masked_fill_")


class Reach:
    """Works out which of an op's output elements each label of its inputs makes non-finite.

    ``sources`` maps each label to the elements that carry it, keyed by the id of the input.
    """

    def __init__(self, call: OpCall, before: dict[int, Tensor], sources: dict[int, dict[int, Tensor]]) -> None:
        self._call, self._before, self._sources = call, before, sources
        self._dense = all(values_of(tensor) is tensor for tensor in (*call.inputs, *call.outputs))
        self._pointwise = self._dense and call.signature.pointwise and call.op.name not in _SELECTING
        self._runs: dict[frozenset[int], list[Tensor] | None] = {}

    def of_labels(self, output: Tensor, labels: Collection[int]) -> Tensor | None:
        """Return a mask of the output elements that these labels alone make non-finite, or None if unknown."""
        if self._pointwise:
            reached = torch.zeros_like(output, dtype=torch.bool)
            for label in labels:
                for elements in self._sources[label].values():
                    reached |= elements
            return reached
        rerun = self._rerun(output, labels)
        return None if rerun is None else ~rerun.isfinite()

    def of_op_itself(self, output: Tensor) -> Tensor | None:
        """Return a mask of the output elements that would be non-finite even with finite inputs, or None if unknown."""
        if self._pointwise:
            reached = self.of_labels(output, self._sources)
            return None if reached is None else ~reached
        all_nonfinite = any(elements.all() for inputs in self._sources.values() for elements in inputs.values())
        if "linalg" in self._call.op.name or (all_nonfinite and self._call.op.name not in _SELECTING):
            return None  # stand-in values would decide the outcome, and may well make a singular matrix
        rerun = self._rerun(output, ())
        if rerun is None or (values := floats_of(output)) is None:
            return None
        return (rerun.isnan() & values.isnan()) | (rerun.isinf() & (rerun == values))

    def _rerun(self, output: Tensor, keep: Collection[int]) -> Tensor | None:
        key = frozenset(keep)
        if key not in self._runs:
            self._runs[key] = self._run(key) if self._dense and not self._call.signature.random else None
        outputs = self._runs[key]
        position = next(index for index, tensor in enumerate(self._call.outputs) if tensor is output)
        return floats_of(outputs[position]) if outputs is not None and outputs[position].shape == output.shape else None

    def _run(self, keep: frozenset[int]) -> list[Tensor] | None:
        """Run the op again, with finite values in place of the elements whose label is not in ``keep``."""
        call = self._call
        stand_ins = {id(t): self._before.get(id(t), t).clone() for t in (*call.written, *call.statistics)}
        for tensor in call.inputs:
            for label in self._sources.keys() - keep:
                if (elements := self._sources[label].get(id(tensor))) is not None:
                    stand_ins[id(tensor)] = _filled(stand_ins.get(id(tensor), tensor), elements, 1 / math.pi)

        def swap(value: Any) -> Any:
            return [swap(item) for item in value] if isinstance(value, list) else stand_ins.get(id(value), value)

        kwargs = {name: swap(value) for name, value in call.kwargs.items()}
        twin = OpCall(call.op, call.function, call.signature, tuple(map(swap, call.args)), kwargs)
        try:
            twin.result = call.function(*twin.args, **twin.kwargs)
        except RuntimeError:
            return None
        return twin.outputs if len(twin.outputs) == len(call.outputs) else None


def _filled(tensor: Tensor, elements: Tensor, value: float) -> Tensor:
    wide = tensor.float() if tensor.is_floating_point() and tensor.dtype.itemsize == 1 else tensor  # float8 has few ops
    return wide.masked_fill(elements, value).to(tensor.dtype)
