"""Reaching a library's private names, any of which may be gone in its next release."""

from __future__ import annotations

import functools
import pkgutil
from typing import Any


class MissingName(AttributeError):
    """A private name is gone, and nothing public can stand in for it."""

    def __init__(self, name: str) -> None:
        super().__init__(f"the installed release has no `{name}`", name=name.rpartition(".")[2])


@functools.cache
def find(path: str) -> Any:
    """Return the object at ``module:attribute``, or None if there is none."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None


@functools.cache
def require(path: str) -> Any:
    """Return the object at ``module:attribute``, or raise `MissingName`."""
    if (found := find(path)) is None:
        raise MissingName(path.replace(":", "."))
    return found


def attribute(owner: object, path: str) -> Any:
    """Return the value at a dotted path below ``owner``, or raise `MissingName`."""
    try:
        return functools.reduce(getattr, path.split("."), owner)
    except AttributeError:
        raise MissingName(f"{type(owner).__name__}.{path}") from None
