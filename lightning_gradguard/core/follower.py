"""Following a live step with observers, which is how a suspicion is tested without running anything twice."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from lightning_gradguard.core.adapter import Adapter
from lightning_gradguard.replay.reachable import reachable
from lightning_gradguard.support import torch_private
from lightning_gradguard.trace.observer import FunctionCall
from lightning_gradguard.trace.tracer import Tracer

_FAST_PATHS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


class Follower:
    """A check asks for the tracer in its `begin_step`, and adds its observers. They are dropped after the batch."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self.tracer: Tracer | None = None
        self.batch: object = None  # the live one
        self.through_backward = False
        self._ops = self._functions = self._following = False

    @property
    def has_followed(self) -> bool:
        """Whether the observers have seen all of this batch so far."""
        return self.tracer is not None and self.tracer.failure is None

    def leaves_no_mark(self) -> bool:
        """A mode forces a second compilation, and changes attention's output by ending its fast path."""
        modules = [module for _, module in self._adapter.module_index.modules]
        fast = any(isinstance(module, _FAST_PATHS) and not module.training for module in modules)
        if fast or self._adapter.compiled or torch_private.anything_compiled():
            return False
        return not reachable(self._adapter.stateful(), self._adapter.module_index.ownership).has_compiled

    def request(self, *, ops: bool = False, through_backward: bool = False) -> Tracer | None:
        """Follow this batch op by op, or else call by call. None if that could change it."""
        if self.tracer is None and self.leaves_no_mark():
            tracer = Tracer()
            with tracer.following(ops=ops, functions=not ops):  # if a mode cannot be had, fail here and not in the step
                self.tracer = tracer
        if self.tracer is not None:
            self._ops, self._functions = self._ops or ops, self._functions or not ops
            self.through_backward |= ops or through_backward
        return self.tracer

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        if self.tracer is None or self._following:
            yield
            return
        self._following = True
        try:
            with self.tracer.following(ops=self._ops, functions=self._functions):
                yield
        finally:
            self._following = False

    def announce(self, event: str, *args: object) -> None:
        if self.tracer is not None:
            self.tracer.announce(event, *args)

    def note_output(self, output: object) -> None:
        """In automatic optimization, the framework divides the loss out of sight before its backward."""
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if self._adapter.automatic and isinstance(loss, Tensor):
            self.announce("before_function", FunctionCall("backward", (loss,), {}))
            self.announce("on_loss", loss)

    def end_batch(self) -> None:
        self.tracer = self.batch = None
        self.through_backward = self._ops = self._functions = False
