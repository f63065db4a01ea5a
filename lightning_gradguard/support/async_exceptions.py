"""Exceptions that one thread raises in another."""

from __future__ import annotations

import contextlib
import ctypes
import threading


class _Harmless(BaseException):
    """Takes the place of one that is on its way."""


def raise_in(thread: int, error: type[BaseException]) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(error))


def drain() -> None:
    """Drop one that has not landed in this thread yet, and lower the interpreter's flag for them.

    Only one that lands lowers the flag, and while it is up, Python 3.11 spins for ever under any trace function.
    """
    with contextlib.suppress(_Harmless):
        raise_in(threading.get_ident(), _Harmless)  # it lands as the call returns
