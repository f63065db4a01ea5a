"""Discarding one thread's writes to files, while those of every other thread go through."""

from __future__ import annotations

import builtins
import contextlib
import io
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_gradguard.replay.open_files import files_open_for_writing
from lightning_gradguard.support.patches import Patches, do_nothing

Original = Callable[..., Any]
# Given an object, an attribute's name, and what to call in its place with the original and its arguments.
Divert = Callable[[object, str, Callable[..., Any]], None]

_CREATING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC


def discard_writes(patches: Patches, divert: Divert) -> None:
    """Redirect files that get opened for writing to the null device, and mute those that are open already."""
    open_files = files_open_for_writing()
    for module in (builtins, io):
        divert(module, "open", _open)
    divert(os, "open", _open_descriptor)
    divert(os, "mkdir", lambda mkdir, path, *args, **kwargs: mkdir(path) if os.path.lexists(path) else None)
    for name in ("fsync", "utime", "chmod"):
        divert(os, name, do_nothing)
    for file in open_files:
        if isinstance(file, io.TextIOWrapper):
            # A `write` that was bound earlier bypasses the patch below. Its text then reaches the muted buffer at once.
            with contextlib.suppress(OSError, ValueError):
                patches.on_undo(partial(_set_write_through, file, file.write_through))
                file.reconfigure(write_through=True)
    for file in open_files:
        divert(file, "write", lambda write, data: len(data))
        for name in ("writelines", "flush", "seek", "truncate", "close"):
            divert(file, name, do_nothing)


def _open(original: Original, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if isinstance(file, int) or "r" in mode:
        return original(file, mode, *args, **kwargs)
    null = original(os.devnull, mode.replace("x", "w"), *args, **kwargs)
    binary, cursor = getattr(null, "buffer", null), _Cursor()
    vars(getattr(binary, "raw", binary)).update(write=cursor.write, seek=cursor.seek, tell=cursor.tell)
    return null


def _open_descriptor(original: Original, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
    return original(os.devnull, os.O_RDWR) if flags & _CREATING else original(path, flags, *args, **kwargs)


class _Cursor:
    """The position in a null file, from which formats such as zip compute their offsets."""

    def __init__(self) -> None:
        self._position = self._end = 0

    def write(self, data: Any) -> int:
        self._position += (size := memoryview(data).nbytes)
        self._end = max(self._end, self._position)
        return size

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._end)[whence]
        return self._position

    def tell(self) -> int:
        return self._position


def _set_write_through(file: io.TextIOWrapper[Any], value: bool) -> None:
    with contextlib.suppress(OSError, ValueError):  # another thread has closed it
        file.reconfigure(write_through=value)
