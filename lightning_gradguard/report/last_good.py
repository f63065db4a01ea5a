"""Keeping the last checkpoint from before a ruin out of the way of later saves and removals."""

from __future__ import annotations

import os
from collections.abc import Callable

from fsspec.core import url_to_fs

from lightning_gradguard.finding.text import printable
from lightning_gradguard.report.checkpoints import Checkpoints, exists
from lightning_gradguard.report.publisher import say

POISONED_SUFFIX = ".poisoned"


class LastGood:
    """Holds on to at most one checkpoint that the run would have lost, for as long as there is a sign of ruin.

    A sign comes long before a finding, and most come to nothing. So the file is let go once none is left.
    """

    def __init__(self, checkpoints: Checkpoints, first_sign: Callable[[], int | None]) -> None:
        self._checkpoints, self._first_sign = checkpoints, first_sign
        self.kept: str | None = None  # a file that would not be there but for the guard
        self._named: str | None = None  # the file that a finding has named

    def before_save(self, path: str) -> None:
        """Move the last good checkpoint aside if this save would overwrite it."""
        if path in self._checkpoints.steps and self._is_needed(path) and exists(path):
            self._set_aside(path, is_copy=False)

    def may_remove(self, path: str) -> bool:
        """Return whether a checkpoint may go. If not, it is removed later, once it is no longer needed."""
        if not self._is_needed(path):
            return True
        self._keep(path)
        return False

    def after_save(self) -> None:
        if self.kept is not None and not self._is_needed(self.kept):
            self._keep(None)

    def secure(self, path: str) -> str:
        """Return a path under which this checkpoint will outlast the run. The first one that is asked for stays."""
        if self._named is None:
            is_safe = path == self.kept or self._checkpoints.is_dated(path)
            self._named = path if is_safe else self._set_aside(path, is_copy=True)
        return self._named

    def close(self) -> None:
        """Remove the file that was kept, unless the run has been ruined."""
        if self.kept not in (None, self._named) and self._checkpoints.ruined_since is None:
            self._keep(None)
        elif self.kept is not None:
            say(f"gradguard: the last checkpoint from before the trouble is kept as {printable(self.kept)}\n")

    def _is_needed(self, path: str) -> bool:
        steps = self._checkpoints.steps
        if self._named is not None or path not in steps:
            return path == self._named
        signs = [step for step in (self._first_sign(), self._checkpoints.ruined_since) if step is not None]
        # A slow ruin is dated only roughly, so a file that is kept already gives way to no later one.
        best = self._checkpoints.last_before(min(signs)) if signs else None
        if best is None:
            return bool(signs) and path == self.kept
        is_only_one = all(other == path or step != steps[path] for other, step in steps.items())
        return steps[path] == steps[best] and (is_only_one or path == self.kept)

    def _set_aside(self, path: str, *, is_copy: bool) -> str:
        steps = self._checkpoints.steps
        aside = f"{path.removesuffix(os.path.basename(path))}good-step={steps[path]}{os.path.splitext(path)[1]}"
        files, source = url_to_fs(path)
        (files.copy if is_copy else files.mv)(source, url_to_fs(aside)[1], recursive=files.isdir(source))
        steps[aside] = steps[path] if is_copy else steps.pop(path)
        self._keep(aside)
        return aside

    def _keep(self, path: str | None) -> None:
        before, self.kept = self.kept, path
        if before is not None and before != path:
            self._checkpoints.steps.pop(before, None)
            files, name = url_to_fs(before)
            if files.exists(name):
                files.rm(name, recursive=True)
