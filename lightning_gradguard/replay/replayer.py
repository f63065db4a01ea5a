"""The way in to replays: whether a step can be run again, and searches that are bounded in time and may fail."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

from lightning_gradguard.monitor.draws import Draw
from lightning_gradguard.monitor.layout import BatchLayout
from lightning_gradguard.options import Policy
from lightning_gradguard.replay.collectives import Gather
from lightning_gradguard.replay.deadline import Deadline
from lightning_gradguard.replay.errors import ReplayRefused
from lightning_gradguard.replay.reload import Reloaded, reload
from lightning_gradguard.replay.replayable import Moment, Replayable
from lightning_gradguard.replay.sandbox import Sandbox
from lightning_gradguard.replay.step import Step
from lightning_gradguard.replay.step_buffer import StepBuffer
from lightning_gradguard.support import signals, words
from lightning_gradguard.trace.assignments import Assignments
from lightning_gradguard.trace.program import Program
from lightning_gradguard.trace.stack import Locator, Stack

_P = ParamSpec("_P")
_R = TypeVar("_R")

_FREE_FAILURES = 3  # after these, a kind's search is tried at doubling intervals


class Replayer:
    """Runs the kept steps again for a check. ``on_failure`` hears of each search that could not finish."""

    def __init__(
        self,
        host: Replayable,
        policy: Policy,
        gather_for: Callable[[Moment], Gather | None],
        on_failure: Callable[[Exception], None],
    ) -> None:
        self.host, self.module_index = host, host.module_index
        self.locator = Locator(host.module_index, host.replacements.removal_of)
        self.kept = StepBuffer(host)
        self.sandbox = Sandbox(host, self.kept.budget, gather_for)
        self.open = self.sandbox.open
        self.failure: str | None = None  # why the last search was cut short
        self.refusal: str | None = None  # that reason, if it was for the program's sake
        self.policy, self._on_failure = policy, on_failure
        self._failures: Counter[str] = Counter()
        self._reloaded: tuple[Step | None, dict[str, Reloaded | None]] = None, {}

    @property
    def never(self) -> str | None:
        """Why no step of this fit can be run again, if none can."""
        return self.host.unreplayable if self.policy.replays else "`replay=False` forbids running the step again"

    def why_not(self, step: Step | None, *, together: bool = False) -> str | None:
        """``together`` says that all ranks are about to replay."""
        if self.never is not None:
            return self.never
        if self.host.sharded and not together:
            return "sharded ranks can only replay all together"
        if step is not None and step.evicted:
            return f"its batch was given up, to hold less than {self.kept.budget.healthy / 2**20:.0f} MiB"
        if step is None or step.arguments is None or step.state is None:
            return "no snapshot of the step was kept"
        altered = step.arguments.were_altered and not self.host.sharded
        return "the step overwrote a large batch tensor before it could be copied" if altered else None

    def may_audit(self, kind: str, step: Step | None) -> bool:
        """Whether a step that has not failed may be run again."""
        return self.policy.options(kind).audit and self.why_not(step) is None

    @property
    def errors_end_run(self) -> bool:
        """Whether a finding of the severity `error` does, whatever its kind."""
        return all(guard.action in ("raise", "stop") for guard in self.policy.guards)

    @contextlib.contextmanager
    def ending_run(self, run_ends: bool) -> Iterator[None]:
        """If the ``run_ends`` with the fault, the replays in this block may change what cannot be put back."""
        before, self.sandbox.run_ends = self.sandbox.run_ends, run_ends
        try:
            yield
        finally:
            self.sandbox.run_ends = before

    def layout_of(self, step: Step, *, reloading: bool = True) -> BatchLayout:
        """With ``reloading``, a collate function is tried out, to see which dimension counts the records."""
        tests = [self.reloaded(step, draw) for draw in step.draws if reloading]
        return BatchLayout(step.batch, step.draws, {path: d for test in tests if test for path, d in test.dims.items()})

    def reloaded(self, step: Step, draw: Draw) -> Reloaded | None:
        """A failed step's records, loaded again. None where that is needless, forbidden or impossible."""
        if draw.is_stacked or not draw.is_batched or not self.policy.replays:
            return None
        if self._reloaded[0] is not step:
            self._reloaded = step, {}
        if draw.path not in (known := self._reloaded[1]):
            seconds = min(guard.time_limit for guard in self.policy.guards) / 4
            known[draw.path] = reload(draw, self.sandbox, seconds)
        return known[draw.path]

    def program(self, *stacks: Stack | None) -> Program:
        """The user's functions: those of the modules and callbacks, and those on these stacks."""
        owners = [*(module for _, module in self.module_index.modules), *self.host.stateful().values()]
        codes = [frame.code for stack in stacks if stack is not None for frame in stack.frames]
        return Program(owners, self.module_index.ownership, codes)

    def assignments(self) -> Assignments:
        """What the user's modules and callbacks write to while they train."""
        owners = [*(module for _, module in self.module_index.modules), *self.host.stateful().values()]
        return Assignments(owners, self.module_index.ownership)

    def search(self, kind: str, search: Callable[_P, _R], *args: _P.args, **kwargs: _P.kwargs) -> _R | None:
        """Run a search under the time limit of its kind; None if it fails."""
        if self._failures[kind] >= _FREE_FAILURES and self._failures[kind].bit_count() != 1:
            self._failures[kind] += 1
            self.failure = self.refusal or "earlier diagnoses did not finish, so this one was not tried"
            return None
        self.sandbox.deadline = Deadline(self.policy.options(kind).time_limit)
        self.failure = self.refusal = None
        try:
            with signals.held():
                self.module_index.refresh()
                result = search(*args, **kwargs)
        except ReplayRefused as refusal:
            self._failures[kind] += 1
            self.failure = self.refusal = str(refusal)
            return None
        except Exception as error:
            self._failures[kind] += 1
            self.failure = f"the diagnosis did not finish: {words.first_line(error)}"
            self._on_failure(error)
            return None
        finally:
            self._reloaded = None, {}
        del self._failures[kind]
        return result

    @staticmethod
    def experiment() -> contextlib.AbstractContextManager[None]:
        """Around a replay that can only add to a finding, and whose failure must not lose it."""
        return contextlib.suppress(Exception)
