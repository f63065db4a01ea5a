"""Choosing, among the instrumented loops that are running, the one whose body is the training step.

Until a loop has been chosen, each of its first iterations gets a snapshot, since the very first step may fail. The
choice falls on the innermost iteration that built the graph of a backward pass.
"""

from __future__ import annotations

import contextlib
import itertools
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FrameType, TracebackType
from typing import Any

import torch
from torch import Tensor

from lightning_gradguard.frontends.loop.block import Block, loop_body
from lightning_gradguard.frontends.loop.call import Call
from lightning_gradguard.frontends.loop.fit import snapshot_before
from lightning_gradguard.frontends.loop.marking import IDLE, Marker
from lightning_gradguard.frontends.loop.passes import READING
from lightning_gradguard.frontends.loop.supervision import supervised
from lightning_gradguard.frontends.loop.tracker import MOST_UPDATES, Tracker
from lightning_gradguard.replay.step import Step
from lightning_gradguard.support import torch_private
from lightning_gradguard.support.torch_private import transparent
from lightning_gradguard.trace.graph import nodes_of

_SNAPSHOTS = 64  # of one loop that has not been chosen
_SNAPSHOT_SECONDS = 1.0  # likewise
_MOST_PARTS = 64  # steps that a wider one takes in
_MOST_NODES = 2000  # of a graph, to tell where it was built


@dataclass(eq=False)
class _Loop:
    """What is known of one instrumented loop."""

    marker: Marker
    line: int
    block: Block | None = None
    is_step: bool = False
    holds_steps: bool = False  # it runs over epochs, folds or whole fits
    snapshots: int = 0
    seconds: float = 0.0
    run: tuple[object, int] = (None, 0)  # the iteration around its last one and its frame's id
    index: int = 0  # of its last iteration in that run

    @property
    def wants_snapshot(self) -> bool:
        return not self.holds_steps and self.snapshots < _SNAPSHOTS and self.seconds < _SNAPSHOT_SECONDS


class _Iteration:
    """The context manager around one iteration of an instrumented loop that is not inside a step."""

    @transparent
    def __init__(self, loops: MarkedLoops, loop: _Loop, frame: FrameType, number: int) -> None:
        self._loops, self.loop, self.frame_id, self.number = loops, loop, id(frame), number
        self.built, self.cancelled = loops.tracker.interception.built, loops.tracker.cancelled
        self.updates, self.first_node = loops.tracker.updates, 0
        self.call: Call | None = None
        self.snapshot: Step | None = None
        self.is_step = False
        self.parts: list[Call] = []  # the steps that have run inside it

    @transparent
    def __enter__(self) -> None:
        pass

    @transparent
    def __exit__(self, cls: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        is_skipped = self._loops.leave(self, error)
        if self.is_step and error is None:
            self._loops.tracker.raise_swallowed()
        return bool(is_skipped)


class _WholeLoop:
    """The context manager around a whole instrumented loop."""

    def __init__(self, loops: MarkedLoops) -> None:
        self._loops = loops

    @transparent
    def __enter__(self) -> None:
        pass

    @transparent
    def __exit__(self, cls: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self._loops.after_loop()


class MarkedLoops:
    """The `StepFinder` of `gradguard run`, which picks the training step among one thread's instrumented loops."""

    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker
        self._loops: dict[tuple[Marker, int], _Loop] = {}
        self._open: list[_Iteration] = []
        self._numbers = itertools.count()
        self.whole_loop, tracker.finder = _WholeLoop(self), self

    @transparent
    def iteration(self, marker: Marker, line: int, frame: FrameType) -> contextlib.AbstractContextManager[Any]:
        return self._enter(marker, line, frame) or IDLE

    def claim(self, roots: Sequence[Tensor]) -> bool:
        nodes = itertools.islice(nodes_of(roots), _MOST_NODES)
        numbers = [torch_private.node_number(node) for node in nodes if not hasattr(node, "variable")]
        # With no graph, any iteration that has built one will do.
        built_at = statistics.median_low(numbers) if numbers else torch_private.next_node_number() - 1
        running = list(self._running())
        chosen = next((each for each in running if each.first_node <= built_at), next(iter(running), None))
        if chosen is not None and chosen.parts:
            return self._widen_to(chosen)
        if chosen is None or not self._may_be_step(chosen) or chosen.updates != self.tracker.updates - (not roots):
            return False
        chosen.loop.is_step = True
        self._begin_late(chosen)
        return True

    def widen(self) -> bool:
        around = next((each for each in self._running() if each.parts), None)
        return around is not None and self._widen_to(around)

    def snapshots(self) -> list[Step]:
        return [each.snapshot for each in self._open if each.snapshot is not None]

    def reset(self) -> None:
        for loop in self._loops.values():
            loop.snapshots, loop.seconds = 0, 0.0
        for iteration in self._open:
            iteration.call = iteration.snapshot = None
            iteration.parts = []

    @supervised
    def after_loop(self) -> None:
        built = self._open[-1].built if self._open else 0
        if self.tracker.step is None and (fit := self.tracker.fit) is not None:
            fit.after_loop()
            if fit.passes.unread and not self._open:  # no step may follow, and the frames of the scores are still there
                fit.session.attempt(READING, fit.passes.finish)
        if self.tracker.step is None and built < self.tracker.interception.built:
            self.tracker.lifecycle.end_training(built)
        if not self._open and (fit := self.tracker.fit) is not None and not fit.adapter.optimizers:
            self.tracker.forget_steps()
            self.tracker.fits.end(fit, is_complete=True)  # no optimizer's death would free its model

    @supervised
    def leave(self, iteration: _Iteration, error: BaseException | None) -> bool:
        """End an iteration, and return whether its error is to be suppressed because the step was skipped."""
        tracker, loop, is_skipped = self.tracker, iteration.loop, False
        try:
            if not iteration.is_step and isinstance(error, Exception) and self._is_where_it_failed(iteration):
                self._begin_late(iteration)
            if iteration.is_step and tracker.step is iteration.call:
                is_skipped = bool(tracker.end_step(error))
            elif iteration.is_step and tracker.step is None and tracker.fit is not None:
                tracker.fit.stop_following()
        finally:
            self._open.remove(iteration)
        if iteration.is_step and (call := iteration.call) is not None and call.events:
            if call.is_too_long:
                loop.is_step, loop.holds_steps = False, True
            self._note_part(call)
        if tracker.cancelled != iteration.cancelled and (is_skipped or not error):
            for each in (iteration, *self._open):  # but for those that have built the optimizer, such as folds
                if each.built == tracker.interception.built and each.cancelled != tracker.cancelled:
                    each.loop.marker.stop(each.loop.line)
                each.cancelled = tracker.cancelled
        return is_skipped

    @supervised
    def _enter(self, marker: Marker, line: int, frame: FrameType) -> _Iteration | None:
        tracker, fit = self.tracker, self.tracker.fit
        if tracker.step is not None or (fit is not None and fit.session.updates.current is not None):
            return None
        loop = self._loops.get((marker, line)) or self._loops.setdefault((marker, line), _Loop(marker, line))
        run = self._open[-1].number if self._open else None, id(frame)
        loop.run, loop.index = run, loop.index + 1 if run == loop.run else 0
        iteration = _Iteration(self, loop, frame, next(self._numbers))
        iteration.first_node = torch_private.next_node_number()
        if loop.is_step:
            iteration.call, batch = self._read(loop, frame)
            fit = tracker.begin_step(iteration.call, batch, sees_errors=True)
            fit.follow(is_possible=not self._block_of(loop, frame).suspends)
            iteration.is_step = True
        elif loop.wants_snapshot and (torch.is_grad_enabled() or self._block_of(loop, frame).trains):
            self._take_snapshot(iteration, frame)
        self._open.append(iteration)
        return iteration

    def _take_snapshot(self, iteration: _Iteration, frame: FrameType) -> None:
        loop, start = iteration.loop, time.perf_counter()
        loop.snapshots += 1
        iteration.call, batch = self._read(loop, frame)
        iteration.snapshot = snapshot_before(self.tracker.adapter_for(iteration.call), batch)
        if self._block_of(loop, frame).calls_next:
            self.tracker.taping.shadow_next(frame.f_globals)
        loop.seconds += time.perf_counter() - start

    def _read(self, loop: _Loop, frame: FrameType) -> tuple[Call, object]:
        call = Call()
        batch = call.read_frame(self._block_of(loop, frame), frame, self.tracker.interception.origins)
        call.position, call.index = (*call.position, loop.run[0]), loop.index
        return call, batch

    @staticmethod
    def _block_of(loop: _Loop, frame: FrameType) -> Block:
        if loop.block is None:
            loop.block = loop_body(frame.f_code, loop.marker.text, loop.line)
        return loop.block

    def _running(self) -> Iterator[_Iteration]:
        """Return the open iterations, innermost first, except those of suspended generators."""
        frames = _frames()
        return (each for each in reversed(self._open) if each.frame_id in frames)

    def _may_be_step(self, iteration: _Iteration) -> bool:
        """Return whether an iteration can be a step. If it built an optimizer, a replay would train with another."""
        return not iteration.loop.holds_steps and iteration.built == self.tracker.interception.built

    def _is_where_it_failed(self, iteration: _Iteration) -> bool:
        """Return whether this iteration is the likeliest step for an error that came before any backward pass."""
        if self.tracker.step is not None or iteration.updates != self.tracker.updates:
            return False
        likely = [
            (each.call.block.trains, bool(each.call.origins), each.number, each)
            for each in self._running()
            if each.snapshot and each.call and each.call.block and not each.parts and self._may_be_step(each)
            if each.call.block.trains or torch_private.next_node_number() > each.first_node
        ]
        return bool(likely) and max(likely)[-1] is iteration

    def _begin_late(self, iteration: _Iteration) -> None:
        snapshot, iteration.snapshot = iteration.snapshot, None
        if snapshot is None or iteration.call is None:
            iteration.call, batch = self._read(iteration.loop, _frames()[iteration.frame_id])
            iteration.call.refusal = "this was the loop's first backward pass, so no snapshot of the step was kept"
        else:
            batch = snapshot.batch
        fit = self.tracker.begin_step(iteration.call, batch, sees_errors=True, snapshot=snapshot)
        fit.follow(is_possible=False)
        iteration.is_step = True

    def _note_part(self, call: Call) -> None:
        """Record a step in the iterations around it, and rule out those that can only be epochs."""
        is_fed = call.iterates_stream or any(call.origins.get(name) for name in call.fed_by)
        is_whole = is_fed or bool(call.updates and call.fed_by)
        for around in self._open:
            if not around.loop.holds_steps:
                around.parts.append(call)
                too_many = len(around.parts) > _MOST_PARTS or self.tracker.updates - around.updates > MOST_UPDATES
                if is_whole or too_many:
                    around.loop.holds_steps, around.parts, around.call, around.snapshot = True, [], None, None

    def _widen_to(self, iteration: _Iteration) -> bool:
        """Try to make this iteration the step, as its inner steps were micro-batches or one optimizer's turns."""
        fit, call, snapshot = self.tracker.fit, iteration.call, iteration.snapshot
        updates = [update for part in iteration.parts for update in part.updates]
        if fit is None or not self._may_be_step(iteration) or (updates and len(fit.adapter.optimizers) < 2):
            return False
        iteration.loop.is_step = True
        if call is None or snapshot is None:
            return False
        call.events, call.updates = sum(part.events for part in iteration.parts), updates
        self.tracker.widen_step(call, snapshot, len(iteration.parts))
        iteration.is_step, iteration.snapshot, iteration.parts = True, None, []
        return True


def _frames() -> dict[int, FrameType]:
    frames = {}
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        frames[id(frame)], frame = frame, frame.f_back
    return frames
