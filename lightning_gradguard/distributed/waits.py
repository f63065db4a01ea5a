"""Reading from a thread's frames what a rank is waiting for, and telling which two waits can never both end."""

from __future__ import annotations

import os
from collections.abc import Collection
from types import FrameType
from typing import NamedTuple

import torch.distributed as dist

from lightning_gradguard.source.stack import Frame, Stack
from lightning_gradguard.support.tensors import size_of, tensors_in
from lightning_gradguard.support.thread_frames import innermost_frames

BACKWARD, LEFT = "backward", "the end of the fit"

_C10D = os.path.join("torch", "distributed", "distributed_c10d.py")
_DISTRIBUTED, _DDP = os.path.join("torch", "distributed", ""), os.path.join("torch", "nn", "parallel", "")
_AUTOGRAD = os.path.join("torch", "autograd", "")
_OWN_TRACER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "trace", "")
_COLLECTIVES = ("all_", "barrier", "broadcast", "gather", "reduce", "scatter")
_SLOWEST_NETWORK = 1e6  # bytes a second


class Wait(NamedTuple):
    """What one rank is waiting for.

    ``begun`` counts its collectives on the default group, which pair up with the peers' by number.
    """

    rank: int
    what: str  # a collective's name, or one of the two above
    begun: int

    @property
    def is_collective(self) -> bool:
        return self.what not in (BACKWARD, LEFT)


def conflict(one: Wait, other: Wait) -> bool:
    """Return whether two waits cannot belong to one sequence of collectives, however slow a rank or the network is."""
    if one.what == other.what:
        return False
    if one.is_collective and other.is_collective:
        return one.begun == other.begun
    backward, collective = (one, other) if one.what == BACKWARD else (other, one)
    return backward.begun >= collective.begun


def is_communicating(thread: int) -> bool:
    """Return whether the thread is inside a torch function that may wait for another rank."""
    frame = _running_frame(thread)
    return frame is not None and any(folder in frame.f_code.co_filename for folder in (_DISTRIBUTED, _DDP, _AUTOGRAD))


def blocking_call(thread: int, stalled: float) -> str | None:
    """Return the name of the collective that blocks the thread, or `BACKWARD`, or None.

    A collective counts only if it is on the default group, and ``stalled`` seconds were enough to move its data.
    """
    if (frame := _running_frame(thread)) is None:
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
    """Return the name of what a rank was waiting for, given the stack of the error that ended its wait."""
    code = stack.frames[0].code
    return (
        code.co_name if code.co_filename.endswith(_C10D) else BACKWARD if _AUTOGRAD in code.co_filename else "forward"
    )


def _running_frame(thread: int) -> FrameType | None:
    frame = innermost_frames().get(thread)
    while frame is not None and frame.f_code.co_filename.startswith(_OWN_TRACER):  # the step is being traced
        frame = frame.f_back
    return frame


def stack_of(thread: int, outer: Collection[Frame] = ()) -> Stack:
    """Return another thread's stack, without the ``outer`` frames."""
    frames = []
    frame = innermost_frames().get(thread)
    while frame is not None:
        frames.append(Frame(frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return Stack(tuple(frame for frame in frames if frame not in outer))
