"""Reading the current frame of every thread."""

from __future__ import annotations

import gc
import sys
from types import FrameType


def innermost_frames() -> dict[int, FrameType]:
    """Return the frame that each thread is running, by the thread's id."""
    # Python 3.11 can deadlock if it collects garbage inside this call (CPython issue 106883).
    if pause := sys.version_info < (3, 12) and gc.isenabled():
        gc.disable()
    try:
        return sys._current_frames()
    finally:
        if pause:
            gc.enable()
