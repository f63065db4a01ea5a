"""Handing an event to the checks that observe it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from lightning_gradguard.core.check import PER_BATCH, ROUTINE, Alarm, Check, Findings
from lightning_gradguard.core.supervisor import Supervisor
from lightning_gradguard.core.symptoms import Symptoms
from lightning_gradguard.core.update import PendingUpdate
from lightning_gradguard.finding import Finding

_P = ParamSpec("_P")
_R = TypeVar("_R")


class Checks:
    """The checks of one fit, in order. An event is named by its method, as in ``notify(Check.end_batch)``."""

    def __init__(self, checks: Sequence[Check], supervisor: Supervisor, report: Callable[[Finding], None]) -> None:
        self._checks, self._supervisor, self._report, self._inspecting = checks, supervisor, report, False
        self._observers: dict[object, list[tuple[Check, Callable[..., Any]]]] = {
            event: [(check, getattr(check, name)) for check in checks if getattr(type(check), name) is not event]
            for name, event in vars(Check).items()
            if callable(event)
        }
        self._per_batch = list({check: None for event in PER_BATCH for check, _ in self._observers[event]})
        self.gradient_readers = [check for check in checks if check.reads_gradients]
        self.are_asleep = False  # none needs `begin_step` or `end_batch`, and none has been called since it said so

    def ordinary_up_to(self) -> float:
        """The lowest that any check gives."""
        limit, may_sleep = math.inf, True
        for check in self._per_batch:
            if check.due:
                try:
                    limit, may_sleep = min(limit, check.ordinary_up_to()), may_sleep and not check.sees_every_batch
                except Exception as error:
                    self._fail(check, error)
                    limit = 0.0
                if not limit:
                    break
        self.are_asleep = may_sleep and limit > 0
        return limit

    def inspect(self, inspecting: bool) -> None:
        """Say whether the running batch is an inspected one."""
        self._inspecting, self.are_asleep = inspecting, False
        for check in self._checks:
            check.inspecting = inspecting

    def notify(self, event: Callable[Concatenate[Check, _P], Findings], *args: _P.args, **kwargs: _P.kwargs) -> None:
        """Report what the checks return. An error ends the run."""
        to_all, self.are_asleep = self._inspecting or event not in ROUTINE, False
        for check, method in self._observers[event]:
            if to_all or check.due:
                try:
                    if (returned := method(*args)) is None:
                        continue
                    findings = list(returned)
                except Exception as error:
                    self._fail(check, error)
                    continue
                for finding in findings:
                    self._report(finding)

    def ask(
        self, event: Callable[Concatenate[Check, _P], _R | None], *args: _P.args, **kwargs: _P.kwargs
    ) -> Iterator[_R]:
        """The answers other than None. A check is asked only when its answer is wanted."""
        self.are_asleep = False
        for check, method in self._observers[event]:
            try:
                answer = method(*args, **kwargs)
            except Exception as error:
                self._fail(check, error)
                continue
            if answer is not None:
                yield answer

    def measure(self, update: PendingUpdate) -> dict[Check, Sequence[float]]:
        numbers = {}
        for check, method in self._observers[Check.measure]:
            try:
                numbers[check] = method(update)
            except Exception as error:
                numbers[check] = [0.0] * check.width  # so that the ranks' rows stay of one length
                self._fail(check, error)
        return numbers

    def judge(self, update: PendingUpdate, total: Symptoms, sums: dict[Check, Sequence[float]]) -> list[Alarm]:
        alarms, to_all = [], self._inspecting or not total.is_finite
        for check, method in self._observers[Check.judge]:
            try:
                if (to_all or check.due) and (alarm := method(update, total, sums.get(check, ()))) is not None:
                    alarms.append(alarm)
            except Exception as error:
                self._fail(check, error)
        return alarms

    def _fail(self, check: Check, error: Exception) -> None:
        self._supervisor.note(check.name, error)
        with contextlib.suppress(Exception):
            check.reset()
