"""Parsing source on any thread. Python 3.11 fails with a `SystemError` if two threads build a syntax tree at once."""

from __future__ import annotations

import ast
import threading

_TURN = threading.RLock()


def parse(text: str, filename: str = "<unknown>") -> ast.Module:
    """Return the syntax tree of a module's source."""
    with _TURN:
        return ast.parse(text, filename)
