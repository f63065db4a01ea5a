"""Following a live step, where a replay would be a needless risk or has failed to help."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from lightning_gradguard.engine.run import Run
from lightning_gradguard.replay.snapshot import Step
from lightning_gradguard.support import torch_private
from lightning_gradguard.support.nested import arrays_in
from lightning_gradguard.trace.cuts import Cuts
from lightning_gradguard.trace.places import Places
from lightning_gradguard.trace.provenance import Provenance
from lightning_gradguard.trace.rows import Rows
from lightning_gradguard.trace.spoilage import Harm, Spoilage
from lightning_gradguard.trace.tracer import FunctionCall, Tracer

_FAST_PATHS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_TRACED_STEPS = 50


class Live:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.tracer: Tracer | None = None
        self.cuts: Cuts | None = None
        self.harms: list[tuple[Step, Harm]] = []
        self._spoilage: Spoilage | None = None
        self._steps_to_trace = 0
        self._has_traced = False
        self._following = False

    @property
    def is_tracing(self) -> bool:
        return bool(self._steps_to_trace or self.harms)

    @property
    def traces_ops(self) -> bool:
        return self._spoilage is not None

    def leaves_no_mark(self) -> bool:
        """A function mode forces a second compilation, and changes attention's output by ending its fast path."""
        modules = [module for _, module in self._run.module_index.modules]
        fast = any(isinstance(module, _FAST_PATHS) and not module.training for module in modules)
        return not (fast or self._run.host.compiled or torch_private.anything_compiled())

    def trace_values(self) -> None:
        """A fault has escaped its replay. Follow the next steps op by op, once, in the hope that it comes again."""
        if not self._has_traced and self.leaves_no_mark() and not self._run.host.sharded:
            self._has_traced, self._steps_to_trace = True, _TRACED_STEPS

    def begin(self, arguments: tuple[Any, ...], suspects: Sequence[Tensor]) -> None:
        run, batch = self._run, arguments[0] if arguments else None
        self.harms = [(step, harm) for step, harm in self.harms if step in run.window.steps]
        if self._steps_to_trace:
            self._steps_to_trace -= 1
            self.tracer = Tracer()
            rows = Rows(batch)
            provenance = Provenance(Places(run.module_index, batch), rows)
            self._spoilage = Spoilage(self.tracer, provenance, run.host.optimizers, self._found, at_loss=True)
            self.tracer.observers += [rows, provenance, self._spoilage]
        elif suspects and self.leaves_no_mark():
            self.tracer = Tracer()
            fields = [array for _, array in arrays_in(batch) if isinstance(array, Tensor)]
            state = [tensor for _, tensor in run.window.recorder.survey().tensors.values()]
            self.cuts = Cuts(self.tracer, suspects, [*fields, *state])
            self.tracer.observers.append(self.cuts)

    def end(self) -> None:
        self.tracer = self.cuts = self._spoilage = None

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        if self.tracer is None or self._following:
            yield
            return
        self._following = True
        try:
            with self.tracer.following(ops=self._spoilage is not None, functions=self.cuts is not None):
                yield
        finally:
            self._following = False

    def note_output(self, output: Any) -> None:
        """In automatic optimization, backward comes after the part that is followed."""
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if self.tracer is not None and self._run.host.automatic and isinstance(loss, Tensor):
            self.tracer.announce("before_function", FunctionCall("backward", (loss,), {}))
            self.tracer.announce("on_loss", loss)

    def note_loss(self, loss: Tensor) -> None:
        if self.tracer is not None and not self._run.host.automatic:
            self.tracer.announce("on_loss", loss)

    def note_backward(self) -> None:
        if self._spoilage is not None and self.tracer is not None and self.tracer.failure is None:
            self._spoilage.inspect_gradients()

    def note_update(self, optimizer: Any) -> None:
        if self.tracer is not None:
            self.tracer.announce("on_optimizer_step", optimizer)

    def _found(self) -> None:
        step, harm = self._run.window.latest, self._spoilage.harm if self._spoilage else None
        if step is not None and harm is not None and all(step is not other for other, _ in self.harms):
            self.harms.append((step, harm))
            if self._run.host.scaler is None or harm.reached == "the loss":
                self._steps_to_trace = 0
