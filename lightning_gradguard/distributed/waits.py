"""Reading what a rank is waiting for, and telling which two waits can never both end."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist

from lightning_gradguard.distributed.flight_recorder import Unfinished
from lightning_gradguard.source.stack import Frame, Stack
from lightning_gradguard.support import distributed_private
from lightning_gradguard.support.ownership import in_package, is_metric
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

    If its thread ``is_blocked`` in the call, ``group`` is that call's. ``begun`` counts its collectives on each group,
    which pair up with the peers' by number, and ``unfinished`` holds the signatures of those on record, by their keys.
    """

    rank: int
    what: str  # a collective's name, or one of the two above
    group: str
    begun: dict[str, int]
    is_blocked: bool
    unfinished: dict[str, str]

    @classmethod
    def now(cls, rank: int, what: str, group: Any = None, unfinished: Sequence[Unfinished] = ()) -> Wait:
        """Describe this rank's wait, in a call on ``group``. With no group, the thread is not known to be blocked."""
        signatures = {each.key: each.signature for each in unfinished}
        name = "" if group is None else group.group_name
        return cls(rank, what, name, distributed_private.collectives_by_group(), group is not None, signatures)

    @property
    def is_collective(self) -> bool:
        return self.what not in (BACKWARD, LEFT)


def are_mismatched(one: Wait, other: Wait) -> bool:
    """Return whether two ranks have begun different collectives under one number, which then can never finish."""
    return any(other.unfinished.get(key, signature) != signature for key, signature in one.unfinished.items())


def block_each_other(one: Wait, other: Wait) -> bool:
    """Return whether two threads' calls cannot belong to one sequence of collectives, however slow a rank is."""
    if not (one.is_blocked and other.is_blocked):
        return False
    if one.group != other.group:  # each has yet to begin what the other waits for
        return all(b.begun.get(a.group, math.inf) < a.begun[a.group] for a, b in ((one, other), (other, one)))
    if one.what == other.what:
        return False
    if one.is_collective and other.is_collective:
        return one.begun[one.group] == other.begun[one.group]
    backward, collective = (one, other) if one.what == BACKWARD else (other, one)
    return backward.begun[one.group] >= collective.begun[one.group]


def is_communicating(thread: int) -> bool:
    """Return whether the thread is inside a torch function that may wait for another rank."""
    frame = _running_frame(thread)
    return frame is not None and any(folder in frame.f_code.co_filename for folder in (_DISTRIBUTED, _DDP, _AUTOGRAD))


def blocking_call(thread: int, stalled: float) -> tuple[str, Any] | None:
    """Return the name and group of the collective that blocks the thread, or of `BACKWARD`; or None.

    A collective counts only if ``stalled`` seconds were enough to move its data.
    """
    if (frame := _running_frame(thread)) is None:
        return None
    file, name = frame.f_code.co_filename, frame.f_code.co_name
    if _AUTOGRAD in file and "backward" in name:
        # NCCL's reductions do not hold up the host, so there a backward that waits is waiting for something else.
        return None if "nccl" in str(dist.get_backend_config()) else (BACKWARD, dist.group.WORLD)
    # A function that sends objects is made of several collectives, and may itself be waiting for a device.
    if not (file.endswith(_C10D) and name.startswith(_COLLECTIVES)) or "object" in name:
        return None
    arguments = dict(frame.f_locals)
    if not isinstance(group := arguments.get("group") or dist.group.WORLD, dist.ProcessGroup):
        return None
    size = sum(map(size_of, tensors_in(list(arguments.values()))))
    return (name, group) if stalled >= size / _SLOWEST_NETWORK else None


def name_of(collective: Unfinished) -> str:
    """Return what to call an unfinished collective. On a GPU, DDP begins its own on a thread with no Python frames."""
    return collective.operation if collective.lines and _AUTOGRAD not in collective.lines[0][0] else BACKWARD


def metric_in(thread: int) -> Any:
    """Return the outermost torchmetrics `Metric` whose method the thread is running, or None."""
    metric, frame = None, innermost_frames().get(thread)
    while frame is not None:
        if in_package(frame.f_code.co_filename, "torchmetrics") and is_metric(owner := frame.f_locals.get("self")):
            metric = owner
        frame = frame.f_back
    return metric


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
