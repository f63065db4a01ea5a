"""Deciding whether an exception was raised because of a NaN, and not merely while one existed."""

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
    """Follows non-finite values into the boolean and integer tensors that assertions and indexing depend on."""

    def __init__(self, provenance: Provenance) -> None:
        self._provenance = provenance
        self._derived: IdentityMap[Cause] = IdentityMap()
        self._last_read: dict[CodeType, tuple[Frame, Cause | None]] = {}
        self._failed: tuple[Exception, Cause] | None = None
        self._attached: set[Cause] = set()  # the causes seen in a tensor that requires grad
        self.tested: Cause | None = None  # the last of those causes that Python code read, as by `item()`

    def cause_of(self, error: BaseException) -> Cause | None:
        """Return the cause of the non-finite value that led to an error, or None.

        That is a value that the failing op rejected, or that the `raise` or `assert` had just read.
        """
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
            cause = self._cause_behind(call.inputs)
            self.tested = cause if cause in self._attached else self.tested
            self._last_read.update({frame.code: (frame, cause) for frame in call.op.stack.frames})
        elif (discrete := [t for t in call.outputs if not can_be_nonfinite(t)]) and (
            cause := self._cause_behind(call.inputs)
        ):
            for tensor in discrete:
                self._derived.set(storage_of(tensor), cause)

    def op_failed(self, call: OpCall, error: Exception) -> None:
        message = str(error).lower()
        if "out of bounds" in message or "out of range" in message:
            suspects = [tensor for tensor in call.inputs if not can_be_nonfinite(tensor)]  # the indices
        else:
            suspects = [] if any(word in message for word in _TESTS_FOR_SHAPE) else call.inputs
        if (cause := self._cause_behind(suspects)) is not None:
            self._failed = error, cause

    def _cause_behind(self, tensors: list[Tensor]) -> Cause | None:
        """Return the first cause, other than a mask, of a non-finite value that these tensors hold or derive from."""
        causes = (
            self._provenance.cause_of(tensor) if is_nonfinite(tensor) else self._derived.get(storage_of(tensor))
            for tensor in tensors
        )
        found = next((cause for cause in causes if cause is not None and not cause.is_mask), None)
        if found is not None and any(tensor.requires_grad for tensor in tensors):
            self._attached.add(found)
        return found
