"""Whether an exception was raised because of a NaN, and not merely while one existed."""

from __future__ import annotations

import dis
from types import CodeType

from torch import Tensor

from lightning_gradguard.source.stack import Frame, Stack
from lightning_gradguard.support.tensors import IdentityMap, can_be_nonfinite, is_nonfinite, storage_of
from lightning_gradguard.trace.observer import Observer, OpCall
from lightning_gradguard.trace.provenance import Cause, Provenance

_TESTS_FOR_SHAPE = ("size", "shape", "dimension", "dtype", "device", "scalar type", "memory")
_READS = ("_local_scalar_dense", "is_nonzero", "equal", "allclose")


class ErrorCauseTracker(Observer):
    """Follows non-finite values into booleans and integers, where checks and indices get them from."""

    def __init__(self, provenance: Provenance) -> None:
        self._provenance = provenance
        self._derived: IdentityMap[Cause] = IdentityMap()
        self._last_read: dict[CodeType, tuple[Frame, Cause | None]] = {}
        self._failed: tuple[Exception, Cause] | None = None
        self._attached: set[Cause] = set()  # of those that were looked at in a tensor with a graph
        self.tested: Cause | None = None  # the last of these that Python was told of

    def cause_of(self, error: BaseException) -> Cause | None:
        """The non-finite value that an op refused, or that the `raise` or `assert` had just looked at."""
        if self._failed is not None and self._failed[0] is error:
            return self._failed[1]
        raiser = Stack.of_error(error).frames[0]
        frame, cause = self._last_read.get(raiser.code, (raiser, None))
        explicit = dis.opname[raiser.code.co_code[raiser.offset]] == "RAISE_VARARGS"
        return cause if explicit or frame.position[0] == raiser.position[0] else None

    def after_op(self, call: OpCall) -> None:
        if call.signature.is_view:
            return
        if call.op.name in _READS:
            cause = self._behind(call.inputs)
            self.tested = cause if cause in self._attached else self.tested
            self._last_read.update({frame.code: (frame, cause) for frame in call.op.stack.frames})
        elif (discrete := [t for t in call.outputs if not can_be_nonfinite(t)]) and (
            cause := self._behind(call.inputs)
        ):
            for tensor in discrete:
                self._derived.set(storage_of(tensor), cause)

    def op_failed(self, call: OpCall, error: Exception) -> None:
        message = str(error).lower()
        if "out of bounds" in message or "out of range" in message:
            suspects = [tensor for tensor in call.inputs if not can_be_nonfinite(tensor)]  # the indices
        else:
            suspects = [] if any(word in message for word in _TESTS_FOR_SHAPE) else call.inputs
        if (cause := self._behind(suspects)) is not None:
            self._failed = error, cause

    def _behind(self, tensors: list[Tensor]) -> Cause | None:
        causes = (
            self._provenance.cause_of(tensor) if is_nonfinite(tensor) else self._derived.get(storage_of(tensor))
            for tensor in tensors
        )
        found = next((cause for cause in causes if cause is not None and not cause.is_mask), None)
        if found is not None and any(tensor.requires_grad for tensor in tensors):
            self._attached.add(found)
        return found
