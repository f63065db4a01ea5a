"""Keeping the guard's own failures from ending the run: each becomes one `internal_error` finding."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable
from typing import ParamSpec, Protocol, TypeVar

import torch

from lightning_gradguard.finding import Finding, GradGuardError
from lightning_gradguard.kinds import INTERNAL
from lightning_gradguard.support import devices, signals, words
from lightning_gradguard.support.private import MissingName

_P = ParamSpec("_P")
_R = TypeVar("_R")


def internal_error(part: str, error: BaseException) -> Finding:
    cause = f"{type(error).__name__}: {words.first_line(error)}"
    return Finding(
        INTERNAL,
        "warning",
        f"the guard could not finish {part}: {cause} (torch {torch.__version__})",
        "training goes on under the checks that still work; if the cause is not the machine's, please report it with "
        "this finding.json",
        "observed",
        evidence={"check": part, "traceback": traceback.format_exception(error)[-12:]},
    )


class Resettable(Protocol):
    """A part of the guard that has a name, and can start afresh."""

    name: str

    def reset(self) -> None: ...


class Supervisor:
    """A runner of the guard's parts. A part that fails is reported once, and runs again the next time."""

    def __init__(self, device: torch.device, report: Callable[[Finding], None]) -> None:
        self._device, self._report = device, report
        self._reported: set[str | None] = set()
        self.failures = 0

    def attempt(self, part: str, action: Callable[_P, _R], /, *args: _P.args, **kwargs: _P.kwargs) -> _R | None:
        try:
            return action(*args, **kwargs)
        except Exception as error:
            self.note(part, error)
            return None

    def note_part(self, part: Resettable, error: Exception) -> None:
        """Report that a part has failed, and reset it."""
        self.note(part.name, error)
        with contextlib.suppress(Exception):
            part.reset()

    def note(self, part: str, error: Exception) -> None:
        """Report that the guard has failed at something. An error that is not the guard's own is raised again."""
        # CUDA raises a kernel's error from whichever call comes next.
        is_kernels = devices.is_failed_assertion(error, self._device) or devices.failure_of(self._device)
        if isinstance(error, GradGuardError) or is_kernels or signals.came_from_handler(error):
            raise error
        self.failures += 1
        subject = error.name if isinstance(error, MissingName) else part
        if subject not in self._reported:
            self._reported.add(subject)
            with contextlib.suppress(Exception):  # there is nobody left to tell
                self._report(internal_error(part, error))
