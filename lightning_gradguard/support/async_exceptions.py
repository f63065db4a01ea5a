"""Exceptions that one thread raises in another."""

from __future__ import annotations

import contextlib
import ctypes
import threading


class _Harmless(BaseException):
    """An exception that replaces a pending asynchronous one, and is caught at once."""


def raise_in(thread: int, error: type[BaseException]) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(error))


def drain() -> None:
    """Discard any asynchronous exception that is pending for this thread, and clear the interpreter's flag for it.

    Only a delivered exception clears the flag, and while it is set, Python 3.11 spins for ever under any trace
    function.
    """
    with contextlib.suppress(_Harmless):
        raise_in(threading.get_ident(), _Harmless)  # it lands as the call returns
