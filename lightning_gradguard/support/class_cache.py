"""Caches keyed by class. They are cleared when a fit ends, since a local class's closures can hold a whole program."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_clearers: list[Callable[[], None]] = []


def cached_by_class(function: Callable[[type], T]) -> Callable[[type], T]:
    cached = functools.lru_cache(maxsize=512)(function)
    _clearers.append(cached.cache_clear)
    return cached


def forget_classes() -> None:
    for clear in _clearers:
        clear()
