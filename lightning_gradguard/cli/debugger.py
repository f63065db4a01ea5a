"""`replay --pdb`: run the failing step once to find the op, and again to stop on it."""

from __future__ import annotations

import contextlib
import inspect
import pdb
import sys
from typing import TextIO

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.nonfinite.value_findings import op_name
from lightning_gradguard.finding import Finding, Span
from lightning_gradguard.finding.text import printable
from lightning_gradguard.replay import containment
from lightning_gradguard.replay.deadline import Deadline
from lightning_gradguard.replay.stage import stop
from lightning_gradguard.support.tensors import Summary, floats_of, is_nonfinite
from lightning_gradguard.trace.observer import Observer, OpCall

_PATIENCE = 7 * 86400.0  # seconds; the sandbox's clock runs on while the prompt is open


class _Search(Observer):
    """An observer that picks the op to blame among those of one source line, which may run many times.

    A backward op counts as its forward op.
    """

    def __init__(self, context: Context, span: Span) -> None:
        self._context, self._span = context, span
        self._merit: tuple[bool, ...] = ()
        self.index: int | None = None

    def after_op(self, call: OpCall) -> None:
        source, stack = call.op.source
        frame, wanted = stack.user_frame(self._context.module_index.ownership), self._span
        if frame is None or (frame.code.co_filename, frame.position[0]) != (wanted.file, wanted.line):
            return
        span = self._context.locator.span(stack, "")
        spoiled = any(map(is_nonfinite, call.outputs))
        merit = (span is not None and span.module == wanted.module, spoiled, op_name(source.name) == wanted.op)
        if merit > self._merit:
            self._merit, self.index = merit, source.index

    def op_failed(self, call: OpCall, error: Exception) -> None:
        self.after_op(call)


class _Breakpoint(Observer):
    """An observer that opens the debugger before one op."""

    def __init__(self, context: Context, index: int, terminal: TextIO) -> None:
        self._owns, self._index, self._terminal = context.module_index.ownership.owns_file, index, terminal
        self.reached = False

    def before_op(self, call: OpCall) -> None:
        if call.op.index != self._index:
            return
        frame = next(entry.frame for entry in inspect.stack(0) if self._owns(entry.filename))
        with containment.lifted(), contextlib.redirect_stdout(self._terminal):  # the sandbox mutes it
            print(printable(f"stopped before `{op_name(call.op.name)}`; `continue` or `quit` ends the replay"))
            for tensor in call.inputs:
                if (values := floats_of(tensor)) is not None:
                    print(f"  input {Summary.of(values)}")
            debugger = pdb.Pdb(nosigint=True)
            debugger.reset()
            debugger.interaction(frame, None)
        self.reached = True
        stop()


def stop_at(context: Context, finding: Finding) -> bool:
    """Open pdb in the user's frame, just before the op to blame. Return False if the finding leads to no op."""
    spans = [span for span in (finding.origin, *finding.related) if span and span.line and span.role != "library"]
    steps = [step for step in context.step_buffer.steps if step.moment.batch_idx == finding.batch_idx]
    if not spans or not steps:
        return False
    context.replayer.sandbox.deadline, search = Deadline(_PATIENCE), _Search(context, spans[0])
    with context.replayer.ending_run(True), context.replayer.open(steps[-1]) as stage:
        stage.observe(search)
        stage.run(hooks=True)
    if search.index is None:
        return False
    pause = _Breakpoint(context, search.index, sys.stdout)
    with context.replayer.ending_run(True), context.replayer.open(steps[-1]) as stage:
        stage.observe(pause)
        stage.run(hooks=True)
    return pause.reached
