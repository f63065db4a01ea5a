"""Silencing one thread, while the others go on printing and warning."""

from __future__ import annotations

import io
import sys
import threading
import warnings
from typing import Any, cast

from lightning_gradguard.support.patches import Patches


class _ThisThread:
    """A substitute for a warning filter's regex, which matches any message on the thread that created it."""

    def __init__(self) -> None:
        self.thread: int | None = threading.get_ident()

    def match(self, text: str) -> bool:
        return threading.get_ident() == self.thread


def ignore_warnings(patches: Patches) -> None:
    pattern, filters = _ThisThread(), cast(list[Any], warnings.filters)
    entry = "ignore", pattern, Warning, None, 0

    def remove() -> None:
        pattern.thread = None  # `catch_warnings` may have copied the list
        for each in (filters, cast(list[Any], warnings.filters)):
            if entry in each:
                each.remove(entry)

    filters.insert(0, entry)
    patches.on_undo(remove)


def discard_output(patches: Patches) -> None:
    if sys.stdout is not None:
        patches.set_for_thread(sys, "stdout", io.StringIO())
