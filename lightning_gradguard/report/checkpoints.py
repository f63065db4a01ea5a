"""The checkpoints whose weights were found sound, and the one that a finding tells the user to resume from."""

from __future__ import annotations

import os
import re
from collections.abc import Callable

from fsspec.core import url_to_fs


def exists(path: str) -> bool:
    files, name = url_to_fs(path)
    return bool(files.exists(name))


class Checkpoints:
    """Knows the sound checkpoints by their global steps. A front end that can protect a file sets ``secure``."""

    def __init__(self) -> None:
        self.steps: dict[str, int] = {}  # by path, in the order of writing
        self.sees_removals = True  # or else the program may have renamed or removed a file
        self.ruined_since: int | None = None  # the first sign of a ruin that has been reported
        # Makes sure that a checkpoint outlasts the run. Returns the path under which it will, or None.
        self.secure: Callable[[str], str | None] = lambda path: None

    def last_before(self, global_step: int | None) -> str | None:
        """Return the newest checkpoint from before a step, or of all. Of twins, one with its step in its name."""
        earlier = [path for path, step in self.steps.items() if global_step is None or step <= global_step]
        ranked = sorted(earlier, key=lambda path: (self.steps[path], self.is_dated(path)))
        return next((path for path in reversed(ranked) if self.sees_removals or exists(path)), None)

    def is_dated(self, path: str) -> bool:
        """Return whether a checkpoint's name holds its step, so that no later save is given the same name."""
        return bool(re.search(rf"(step=|checkpoint-){self.steps[path]}(?!\d)", os.path.basename(path)))

    def note_ruin(self, global_step: int) -> None:
        self.ruined_since = global_step if self.ruined_since is None else min(self.ruined_since, global_step)

    def forget_after(self, global_step: int) -> None:
        """Drop the checkpoints of the steps that a rewind has undone."""
        for path in [path for path, step in self.steps.items() if step > global_step]:
            del self.steps[path]
