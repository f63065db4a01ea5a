"""A session's handling of evaluations: it hands their batches to the checks, and has a few of them followed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.dispatch import Checks
from lightning_gradguard.checks.evaluation import HeldOut, Pass
from lightning_gradguard.checks.roles import Check
from lightning_gradguard.finding import Finding
from lightning_gradguard.support.uncompiled import uncompiled
from lightning_gradguard.trace.tracer import Tracer

__all__ = ["HeldOut"]

_FOLLOWING = "following an evaluation"
_MOST_CALLS = 20_000  # that are observed in one pass, which may score a whole dataset


class Evaluations:
    """The part of a session that a front end calls while the program runs its model without training it."""

    def __init__(self, context: Context, checks: Checks) -> None:
        self._follower, self._supervisor, self._checks = context.follower, context.reporter.supervisor, checks
        self.report = context.reporter.report
        self._tracer: Tracer | None = None

    @property
    def is_inside_call(self) -> bool:
        return self._tracer is not None and self._tracer.is_inside_call

    @uncompiled
    def note_batch(self, batch: HeldOut | None) -> None:
        """Tell the checks of the batch that is about to be evaluated, or with None that the evaluation has ended."""
        self._checks.notify(Check.on_held_out, batch)

    @uncompiled
    def begin_pass(self, batch: object, *, is_declared: bool, is_whole: bool) -> bool:
        """Let the checks observe what runs inside `following`, until `end_pass`. Return whether any of them does."""
        if self._tracer is not None or not self._supervisor.attempt(_FOLLOWING, self._can_follow):
            return False
        self._tracer = Tracer(most_calls=_MOST_CALLS)
        self._checks.notify(Check.begin_pass, Pass(self._tracer, batch, is_declared, is_whole))
        self._tracer = self._tracer if self._tracer.observers else None
        return self._tracer is not None

    def following(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._tracer is None else self._tracer.following(ops=False, functions=True)

    @uncompiled
    def end_pass(self) -> list[Finding]:
        """Return what the checks have found. The caller reports it, once it knows that this was an evaluation."""
        tracer, self._tracer = self._tracer, None
        found = [finding for findings in self._checks.ask(Check.end_pass) for finding in findings]
        return found if tracer is not None and tracer.failure is None else []  # half a pass may lack the excuse

    @contextlib.contextmanager
    def followed(self, batch: object, *, is_declared: bool) -> Iterator[None]:
        """Follow a block, and report what is found in it, unless it raises."""
        if not self.begin_pass(batch, is_declared=is_declared, is_whole=True):
            yield
            return
        try:
            with self.following():
                yield
        finally:
            findings = self.end_pass()
        for finding in findings:
            self.report(finding)

    def _can_follow(self) -> bool:
        with Tracer().following(ops=False, functions=True):  # if a mode cannot be had, fail here and not in the pass
            pass
        return self._follower.leaves_no_mark()
