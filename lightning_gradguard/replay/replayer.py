"""The entry point for replays: whether a step can be run again, and searches that have a time limit and may fail."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, ParamSpec, TypeVar

from lightning_gradguard.monitor.draws import Draw
from lightning_gradguard.monitor.layout import BatchLayout
from lightning_gradguard.monitor.partitioned import partitioned_among
from lightning_gradguard.options import Policy
from lightning_gradguard.replay.budget import Budget
from lightning_gradguard.replay.collectives import Gather
from lightning_gradguard.replay.deadline import Deadline
from lightning_gradguard.replay.errors import ReplayFailed, ReplayRefused
from lightning_gradguard.replay.reload import Reloaded, reload
from lightning_gradguard.replay.replayable import Moment, Replayable
from lightning_gradguard.replay.sandbox import Sandbox
from lightning_gradguard.replay.stage import Stage
from lightning_gradguard.replay.step import Step
from lightning_gradguard.support import signals, words

_P = ParamSpec("_P")
_R = TypeVar("_R")

_FREE_FAILURES = 3  # after these, a kind's search is tried at doubling intervals


@dataclass(frozen=True)
class NotRun:
    """The result of an experiment that could not be run to its end. It is false, and is evidence of nothing."""

    reason: str
    is_refusal: bool = False  # it was given up for the program's sake, and will be the next time too

    def __bool__(self) -> Literal[False]:
        return False

    @classmethod
    def after(cls, error: Exception) -> NotRun:
        """Make the result for a replay in which the program raised. Its text is left out: it may quote data."""
        return cls(f"the replay raised {type(error).__name__} instead")


def reason_of(result: object, otherwise: str = "it did not recur in a replay") -> str:
    """Return why a search has found nothing: the reason why it did not run, or else ``otherwise``."""
    return result.reason if isinstance(result, NotRun) else otherwise


class Replayer:
    """Runs saved steps again, within a time limit. ``on_failure`` is called when the guard itself fails at that."""

    def __init__(
        self,
        host: Replayable,
        policy: Policy,
        budget: Budget,
        gather_for: Callable[[Moment], Gather | None],
        on_failure: Callable[[Exception], None],
    ) -> None:
        self._host, self.policy, self._budget, self._on_failure = host, policy, budget, on_failure
        self.sandbox = Sandbox(host, budget, gather_for)
        self.open = self.sandbox.open
        self._failures: Counter[str] = Counter()  # in a row, by kind
        self._refusal: NotRun | None = None  # of the last search
        self._reloaded: tuple[Step | None, dict[str, Reloaded | None]] = None, {}

    @property
    def never(self) -> str | None:
        """The reason why no step of this fit can be replayed, or None if steps can be."""
        return self._host.unreplayable if self.policy.replays else "`replay=False` forbids running the step again"

    def why_not(self, step: Step | None, *, together: bool = False) -> str | None:
        """Return why a step cannot be replayed, or None if it can. ``together`` says that all ranks will replay."""
        if self.never is not None:
            return self.never
        if self._host.replays_together and not together:
            return "sharded ranks can only replay all together"
        if why := next(filter(None, (each.unreplayable for each in partitioned_among(self._host.optimizers))), None):
            return why
        if step is not None and step.evicted:
            return f"its batch was given up, to hold less than {self._budget.healthy / 2**20:.0f} MiB"
        if step is None or step.arguments is None or step.state is None:
            return "no snapshot of the step was kept"
        altered = step.arguments.were_altered and not self._host.replays_together
        return "the step overwrote a large batch tensor before it could be copied" if altered else None

    def may_audit(self, kind: str, step: Step | None) -> bool:
        """Return whether a step that has not failed may be replayed."""
        return self.policy.options(kind).audit and self.why_not(step) is None

    @property
    def errors_end_run(self) -> bool:
        """Whether every finding of severity `error` ends the run, whatever its kind."""
        return all(guard.action in ("raise", "stop") for guard in self.policy.guards)

    @contextlib.contextmanager
    def ending_run(self, run_ends: bool) -> Iterator[None]:
        """Let the replays in this block make changes that cannot be undone, if the ``run_ends`` with the fault."""
        before, self.sandbox.run_ends = self.sandbox.run_ends, run_ends
        try:
            yield
        finally:
            self.sandbox.run_ends = before

    @contextlib.contextmanager
    def with_whole_weights(self) -> Iterator[None]:
        """Let each rank replay by itself in this block, even if an engine splits the weights. All must call this."""
        with contextlib.ExitStack() as stack:
            for optimizer in () if self.never else partitioned_among(self._host.optimizers):
                stack.enter_context(optimizer.whole_weights(self._budget.diagnosis))
            yield

    def layout_of(self, step: Step, *, reloading: bool = True) -> BatchLayout:
        """Return a step's batch layout. With ``reloading``, try the collate function to find batch dimensions."""
        tests = [self.reloaded(step, draw) for draw in step.draws if reloading]
        return BatchLayout(step.batch, step.draws, {path: d for test in tests if test for path, d in test.dims.items()})

    def reloaded(self, step: Step, draw: Draw) -> Reloaded | None:
        """Load a failed step's records again. Return None where that is needless, forbidden or impossible."""
        if draw.is_stacked or not draw.is_batched or not self.policy.replays:
            return None
        if self._reloaded[0] is not step:
            self._reloaded = step, {}
        if draw.path not in (known := self._reloaded[1]):
            seconds = min(guard.time_limit for guard in self.policy.guards) / 4
            known[draw.path] = reload(draw, self.sandbox, seconds)
        return known[draw.path]

    def run(self, kind: str, step: Step | None, experiment: Callable[[Stage], _R]) -> _R | NotRun:
        """Rewind the program to before a step, and return the result of ``experiment`` there."""
        if (why := self.why_not(step)) is not None or step is None:
            return NotRun(why or "")

        def in_sandbox() -> _R:
            with self.open(step) as stage:
                return experiment(stage)

        return self.search(kind, in_sandbox)

    def search(self, kind: str, search: Callable[_P, _R], *args: _P.args, **kwargs: _P.kwargs) -> _R | NotRun:
        """Call a function that may open several replays, all under one time limit: that of the ``kind``."""
        if self._failures[kind] >= _FREE_FAILURES and self._failures[kind].bit_count() != 1:
            self._failures[kind] += 1
            untried = NotRun("earlier diagnoses did not finish, so this one was not tried")
            return untried if self._refusal is None else self._refusal
        self.sandbox.deadline, self._refusal = Deadline(self.policy.options(kind).time_limit), None
        try:
            with signals.held():
                self._host.module_index.refresh()
                result = search(*args, **kwargs)
        except ReplayRefused as refusal:
            self._failures[kind] += 1
            self._refusal = NotRun(str(refusal), is_refusal=True)
            return self._refusal
        except Exception as error:
            self._failures[kind] += 1
            self._on_failure(error)
            return NotRun(f"the diagnosis did not finish: {words.first_line(error)}")
        finally:
            self._reloaded = None, {}
        del self._failures[kind]
        return result

    @staticmethod
    def attempt(experiment: Callable[_P, _R], *args: _P.args, **kwargs: _P.kwargs) -> _R | NotRun:
        """Run an optional part of a search. If it fails, return `NotRun`, so that the finding is not lost."""
        try:
            return experiment(*args, **kwargs)
        except Exception as error:
            return NotRun(str(error) if isinstance(error, ReplayFailed) else f"it failed with {type(error).__name__}")
