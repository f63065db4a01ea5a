"""Keeping a replay from writing to the SQLite databases that are open, such as MLflow's and Optuna's."""

from __future__ import annotations

import contextlib
import gc
import os
import stat
import sys
from collections.abc import Callable
from functools import partial

from lightning_gradguard.support.patches import Patches

_HEADER = b"SQLite format 3"


def authorize_writes(patches: Patches, may_write: Callable[[], bool]) -> None:
    """Make open SQLite connections ask ``may_write`` before any statement that does more than read.

    SQLite writes in C, where no patch reaches.
    """
    if (sqlite3 := sys.modules.get("sqlite3")) is None or not _has_database_open():
        return
    reading = sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE

    def authorize(action: int, *details: object) -> int:
        return int(sqlite3.SQLITE_OK if action in reading or may_write() else sqlite3.SQLITE_DENY)

    def set_authorizer(connection: object, authorizer: object) -> None:
        with contextlib.suppress(sqlite3.ProgrammingError):  # it is closed, or only for another thread
            sqlite3.Connection.set_authorizer(connection, authorizer)

    for connection in [each for each in gc.get_objects() if issubclass(type(each), sqlite3.Connection)]:
        patches.on_undo(partial(set_authorizer, connection, None))
        set_authorizer(connection, authorize)


def _has_database_open() -> bool:
    """Return whether the process has an SQLite file open. This check spares most programs a search of the heap."""
    for descriptor in map(int, os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ()):
        with contextlib.suppress(OSError):
            if stat.S_ISREG(os.fstat(descriptor).st_mode) and os.pread(descriptor, len(_HEADER), 0) == _HEADER:
                return True
    return False
