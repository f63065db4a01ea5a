"""The dispatch of events to the checks that observe them, and of exceptions to the explainers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

from lightning_gradguard.checks.roles import PER_BATCH, Check, Explainer, Findings
from lightning_gradguard.checks.wording import as_suspicion
from lightning_gradguard.finding import Finding
from lightning_gradguard.gate.roles import Part
from lightning_gradguard.replay.step import Step
from lightning_gradguard.report.reporter import Reporter

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _listed(method: Callable[[], Findings]) -> list[Finding]:
    return list(method() or ())


class Checks:
    """The checks and explainers of one fit, in order. An event is named by its method: ``notify(Check.end_batch)``."""

    def __init__(self, parts: Sequence[Part], reporter: Reporter) -> None:
        self._checks = [part for part in parts if isinstance(part, Check)]
        self._explainers = [part for part in parts if isinstance(part, Explainer)]
        self._fail, self._report = reporter.supervisor.note_part, reporter.report
        self._observers: dict[object, list[tuple[Check, Callable[..., Any]]]] = {
            event: [(check, getattr(check, name)) for check in self._checks if getattr(type(check), name) is not event]
            for name, event in vars(Check).items()
            if callable(event)
        }
        self.watchers: set[Check] = set()
        for check in self._checks:
            check.watchers = self.watchers
            check.watching = check.always_watches
        self.gradient_readers = [check for check in self._checks if check.reads_gradients]
        self.to_all = False  # the running batch is inspected or unusual, so its events go to checks that do not watch

    def retire(self) -> None:
        """Send no more events, except those that end the fit without reading a tensor."""
        for event in self._observers.keys() - {Check.close, Check.leave_job, Check.state_dict}:
            self._observers[event] = []

    def inspect(self, inspecting: bool) -> None:
        """Tell every check whether the running batch is inspected, which allows for costlier work."""
        for check in self._checks:
            check.inspecting = inspecting

    def notify(self, event: Callable[Concatenate[Check, _P], Findings], *args: _P.args, **kwargs: _P.kwargs) -> None:
        """Send an event to the checks, and report their findings. A finding that is an error ends the run."""
        to_all = self.to_all or event not in PER_BATCH
        for check, method in self._observers[event]:
            if to_all or check.watching:
                try:
                    if (returned := method(*args)) is None:
                        continue
                    findings = list(returned)
                except Exception as error:
                    self._fail(check, error)
                    continue
                for finding in findings:
                    self._report(finding)

    def tell_suspicions(self) -> None:
        """Report what the checks would have said at the end of a fit that an exception has cut short."""
        ends = [(check, partial(_listed, end)) for check, end in self._observers[Check.end_fit] if check.has_suspicions]
        for finding in itertools.chain(*self._answers(ends, ())):
            self._report(
                as_suspicion(finding, "the run ended before that was settled")
                if finding.severity != "info"
                else finding
            )

    def ask(
        self, event: Callable[Concatenate[Check, _P], _R | None], *args: _P.args, **kwargs: _P.kwargs
    ) -> Iterator[_R]:
        """Send an event to one check at a time, as the caller iterates, and yield each answer other than None."""
        return self._answers(self._observers[event], args)

    def explain(self, error: Exception, step: Step | None, *, has_device_failed: bool) -> Finding | None:
        """Return the first explanation of an error that an explainer gives."""
        asked = [(each, each.explain) for each in self._explainers if each.is_for_failed_device == has_device_failed]
        return next(self._answers(asked, (error, step)), None)

    def _answers(self, methods: Sequence[tuple[Part, Callable[..., Any]]], args: tuple[Any, ...]) -> Iterator[Any]:
        for part, method in methods:
            try:
                answer = method(*args)
            except Exception as error:
                self._fail(part, error)
                continue
            if answer is not None:
                yield answer
