"""Handing an event to the checks that observe it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from lightning_gradguard.core.check import Alarm, Check, Findings
from lightning_gradguard.core.supervisor import Supervisor
from lightning_gradguard.core.symptoms import Symptoms
from lightning_gradguard.core.update import PendingUpdate
from lightning_gradguard.finding import Finding

_P = ParamSpec("_P")
_R = TypeVar("_R")


class Checks:
    """The checks of one fit, in order. An event is named by its method, as in ``notify(Check.end_batch)``."""

    def __init__(self, checks: Sequence[Check], supervisor: Supervisor, report: Callable[[Finding], None]) -> None:
        self._supervisor, self._report = supervisor, report
        self._observers: dict[object, list[tuple[Check, Callable[..., Any]]]] = {
            event: [(check, getattr(check, name)) for check in checks if getattr(type(check), name) is not event]
            for name, event in vars(Check).items()
            if callable(event)
        }

    def notify(self, event: Callable[Concatenate[Check, _P], Findings], *args: _P.args, **kwargs: _P.kwargs) -> None:
        """Report what the checks return. An error ends the run."""
        for check, method in self._observers[event]:
            try:
                findings = list(method(*args, **kwargs) or ())
            except Exception as error:
                self._fail(check, error)
                continue
            for finding in findings:
                self._report(finding)

    def ask(
        self, event: Callable[Concatenate[Check, _P], _R | None], *args: _P.args, **kwargs: _P.kwargs
    ) -> Iterator[_R]:
        """The answers other than None. A check is asked only when its answer is wanted."""
        for check, method in self._observers[event]:
            if (answer := self._call(check, method, *args, **kwargs)) is not None:
                yield answer

    def measure(self, update: PendingUpdate) -> dict[Check, Sequence[float]]:
        """A check that fails gives zeros, so that the ranks' rows stay of one length."""
        return {
            check: self._call(check, method, update) or [0.0] * check.width
            for check, method in self._observers[Check.measure]
        }

    def judge(self, update: PendingUpdate, total: Symptoms, sums: dict[Check, Sequence[float]]) -> list[Alarm]:
        return [
            alarm
            for check, method in self._observers[Check.judge]
            if (alarm := self._call(check, method, update, total, sums.get(check, ()))) is not None
        ]

    def _call(self, check: Check, method: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        try:
            return method(*args, **kwargs)
        except Exception as error:
            self._fail(check, error)
            return None

    def _fail(self, check: Check, error: Exception) -> None:
        self._supervisor.note(check.name, error)
        with contextlib.suppress(Exception):
            check.reset()
