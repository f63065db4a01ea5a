"""What the program's other threads may be doing while a step is replayed."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from types import CodeType, FrameType

from torch import nn

from lightning_gradguard.source.text import codes_in
from lightning_gradguard.support.nested import namespace_of
from lightning_gradguard.support.ownership import Ownership
from lightning_gradguard.support.thread_frames import innermost_frames

_PATIENCE = 0.25  # seconds, in which a prefetching thread usually fills its queue


def busy_threads(ownership: Ownership, waiting_in: CodeType | None = None) -> list[str]:
    """Return the names of the other threads that are running the user's code, after a moment for them to go idle.

    A thread is idle while it waits with no timeout, or in the function ``waiting_in``.
    """
    end, names = time.monotonic() + _PATIENCE, {thread.ident: thread.name for thread in threading.enumerate()}
    while True:
        busy = [
            names.get(thread, str(thread))
            for thread, frames in _other_stacks()
            if any(ownership.owns_file(frame.f_code.co_filename) for frame in frames)
            if frames[0].f_code is not waiting_in and not _is_at_rest(frames[0])
        ]
        if not busy or time.monotonic() > end:
            return busy
        time.sleep(_PATIENCE / 25)


def shared_with_other_threads(ownership: Ownership) -> set[object]:
    """Return the ids of the objects that the user's functions on other threads hold in variables or use as attributes.

    Those threads' writes cannot be told from a replay's, so undoing the replay's would erase theirs too.
    """
    shared: set[object] = set()
    for frame in (frame for _, frames in _other_stacks() for frame in frames):
        code = frame.f_code
        if ownership.owns_file(code.co_filename) and code.co_name != "<module>":
            names = {name for inner in codes_in(code) for name in inner.co_names}
            level = [*frame.f_locals.values(), *(frame.f_globals.get(name) for name in names)]
            level += [item for value in level for name, item in _attributes(value) if name in names]
            for value in level:
                shared.add(id(value))
                if ownership.owns_type(type(value)) and not issubclass(type(value), nn.Module):
                    shared.update([id(namespace_of(value)), *(id(item) for _, item in _attributes(value))])
    return shared


def _is_at_rest(frame: FrameType) -> bool:
    if frame.f_code.co_filename != threading.__file__:
        return False
    arguments = frame.f_locals
    is_joining_us = arguments.get("self") is threading.current_thread()
    return is_joining_us or arguments.get("timeout", 0) in (None, -1)


def _attributes(value: object) -> list[tuple[str, object]]:
    return list(dict.items(namespace_of(value)))


def _other_stacks() -> Iterator[tuple[int, list[FrameType]]]:
    others = innermost_frames()
    del others[threading.get_ident()]  # at once, since it leads back to this function's frame
    for thread, innermost in others.items():
        frames = [innermost]
        while (outer := frames[-1].f_back) is not None:
            frames.append(outer)
        yield thread, frames
