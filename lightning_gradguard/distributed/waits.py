"""What a rank is waiting for, read from its thread's frames; and which two waits can never both end."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Collection
from types import FrameType
from typing import NamedTuple

import torch.distributed as dist

from lightning_gradguard.support.tensors import size_of, tensors_in
from lightning_gradguard.trace.stack import Frame, Stack

BACKWARD, EXCHANGE, LEFT = "backward", "the guard's exchange", "the end of the fit"

_C10D = os.path.join("torch", "distributed", "distributed_c10d.py")
_AUTOGRAD = os.path.join("torch", "autograd", "")
_OWN_TRACER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "trace", "")
_COLLECTIVES = ("all_", "barrier", "broadcast", "gather", "reduce", "scatter")
_SLOWEST_NETWORK = 1e6  # bytes a second


class Wait(NamedTuple):
    """One rank's. ``begun`` counts its collectives on the default group, which pair up with the peers' by number."""

    rank: int
    what: str  # a collective's name, or one of the three above
    begun: int

    @property
    def is_collective(self) -> bool:
        return self.what not in (BACKWARD, EXCHANGE, LEFT)


def conflict(one: Wait, other: Wait) -> bool:
    """Whether these cannot both be stages of one sequence of collectives, however slow a rank or the network is."""
    if one.what == other.what:
        return False
    if one.is_collective and other.is_collective:
        return one.begun == other.begun
    for mine, theirs in ((one, other), (other, one)):
        if mine.what == LEFT:
            return theirs.what == EXCHANGE or theirs.begun > mine.begun
    for mine, theirs in ((one, other), (other, one)):
        if mine.what == EXCHANGE:
            return theirs.begun > mine.begun
    backward, collective = (one, other) if one.what == BACKWARD else (other, one)
    return backward.begun >= collective.begun  # else the backward may only be slow, and reduce nothing


def blocking_call(thread: int, stalled: float) -> str | None:
    """A collective on the default group that has had time to move its data, or `BACKWARD`; else None."""
    frame = _innermost_frame(thread)
    while frame is not None and frame.f_code.co_filename.startswith(_OWN_TRACER):  # of a step that is being followed
        frame = frame.f_back
    if frame is None:
        return None
    file, name = frame.f_code.co_filename, frame.f_code.co_name
    if _AUTOGRAD in file and "backward" in name:
        # NCCL's reductions do not hold up the host, so there a backward that waits is waiting for something else.
        return None if "nccl" in str(dist.get_backend_config()) else BACKWARD
    # A function that sends objects is made of several collectives, and may itself be waiting for a device.
    if not (file.endswith(_C10D) and name.startswith(_COLLECTIVES)) or "object" in name:
        return None
    arguments = dict(frame.f_locals)
    if arguments.get("group") not in (None, dist.group.WORLD):
        return None
    size = sum(map(size_of, tensors_in(list(arguments.values()))))
    return name if stalled >= size / _SLOWEST_NETWORK else None


def failed_call(stack: Stack) -> str:
    """What a rank was waiting for, from the stack of the error that ended its wait."""
    code = stack.frames[0].code
    return (
        code.co_name if code.co_filename.endswith(_C10D) else BACKWARD if _AUTOGRAD in code.co_filename else "forward"
    )


def _innermost_frame(thread: int) -> FrameType | None:
    # Python 3.11 can deadlock if it collects garbage inside this call (CPython issue 106883).
    if pause := sys.version_info < (3, 12) and gc.isenabled():
        gc.disable()
    try:
        return sys._current_frames().get(thread)
    finally:
        if pause:
            gc.enable()


def stack_of(thread: int, outer: Collection[Frame] = ()) -> Stack:
    """Another thread's frames, without the ``outer`` ones."""
    frames = []
    frame = _innermost_frame(thread)
    while frame is not None:
        frames.append(Frame(frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return Stack(tuple(frame for frame in frames if frame not in outer))
