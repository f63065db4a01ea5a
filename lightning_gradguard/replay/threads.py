"""What the program's other threads may be writing to while a step is replayed."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from types import FrameType

from torch import nn

from lightning_gradguard.support.nested import namespace_of
from lightning_gradguard.support.ownership import Ownership
from lightning_gradguard.trace.source import codes_in


def shared_with_other_threads(ownership: Ownership) -> set[object]:
    """The ids of the objects that the user's functions on other threads hold in variables, or name as attributes.

    Their writes cannot be told from a replay's, so taking back the one would erase the other.
    """
    shared: set[object] = set()
    for frame in _other_frames():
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


def _attributes(value: object) -> list[tuple[str, object]]:
    return list(dict.items(namespace_of(value)))


def _other_frames() -> Iterator[FrameType]:
    frame: FrameType | None
    for thread, frame in sys._current_frames().items():
        while frame is not None and thread != threading.get_ident():
            yield frame
            frame = frame.f_back
