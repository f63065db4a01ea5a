"""The errors that refuse a replay with a one-line message: a damaged file, and a model that does not fit it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from lightning_gradguard.serialization.reading import UnreadableFile
from lightning_gradguard.support import words


class CannotReplay(Exception):
    """The model, the repro and the options do not go together."""


@contextlib.contextmanager
def blaming_the_file(what: str) -> Iterator[None]:
    """Turn errors into `UnreadableFile`, around code that hands stored values to torch, NumPy or Lightning."""
    try:
        yield
    except (CannotReplay, UnreadableFile):
        raise
    except Exception as error:
        raise UnreadableFile(f"{what} ({type(error).__name__}: {words.first_line(error)})") from None
