"""Finding the process's files that are open for writing."""

from __future__ import annotations

import contextlib
import gc
import io
import itertools
import os
import stat
import weakref
from collections.abc import Iterator
from typing import Any

_FILE_BASE: Any = io.IOBase.__base__  # `IOBase` itself is only registered for the built-in files

_last_search: tuple[set[object] | None, list[weakref.ref[Any]]] = None, []


def files_open_for_writing() -> list[Any]:
    """Return the file objects that are open for writing.

    This searches the heap, since a logging handler or a `csv.writer` hides its file. That takes a tenth of a second, so
    the result is cached until a file is opened or closed.
    """
    global _last_search
    (before, known), descriptors = _last_search, _descriptors()
    files = [reference() for reference in known]
    if descriptors is None or before is None or not descriptors <= before or not all(map(_is_writable, files)):
        types, objects = set(_subclasses(_FILE_BASE)), gc.get_objects()
        files = list(itertools.compress(objects, map(types.__contains__, map(type, objects))))
        # A buffer may hold what the live step wrote, so the file below it must stay as it is.
        below = {id(file.raw) for file in files if isinstance(file, io.BufferedWriter | io.BufferedRandom)}
        files = [file for file in files if id(file) not in below and _is_writable(file)]
        _last_search = descriptors, list(map(weakref.ref, files))
    return files


def _descriptors() -> set[object] | None:
    """Return each open descriptor but sockets, with its device and inode, or None if the system does not list them."""
    if not os.path.isdir("/dev/fd"):
        return None
    found: set[object] = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # it was that of the listing
            if not stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                found.add((descriptor, status.st_dev, status.st_ino))
    return found


def _is_writable(file: Any) -> bool:
    with contextlib.suppress(Exception):  # it is gone, half built or detached
        return not isinstance(file, io.StringIO | io.BytesIO) and not file.closed and bool(file.writable())
    return False


def _subclasses(cls: type) -> Iterator[type]:
    subclass: type
    for subclass in type.__subclasses__(cls):
        yield subclass
        yield from _subclasses(subclass)
