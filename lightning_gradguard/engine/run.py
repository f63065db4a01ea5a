"""What all parts of the engine share during one fit."""

from __future__ import annotations

import dataclasses
import socket
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn, ParamSpec, TypeVar

from lightning_gradguard.core import internal_error
from lightning_gradguard.core.reporter import Reporter
from lightning_gradguard.core.rollback import Rollback
from lightning_gradguard.distributed.communicator import Communicator
from lightning_gradguard.finding import Finding, GradGuardError
from lightning_gradguard.monitor.grad_stats import GradStats, Stamp
from lightning_gradguard.monitor.history import History
from lightning_gradguard.monitor.state import Poison
from lightning_gradguard.options import Policy
from lightning_gradguard.replay.deadline import Deadline
from lightning_gradguard.replay.replayable import Moment, Replayable
from lightning_gradguard.replay.sandbox import Sandbox
from lightning_gradguard.replay.snapshot import Step
from lightning_gradguard.replay.step_buffer import StepBuffer
from lightning_gradguard.support import devices, words
from lightning_gradguard.trace.stack import Locator, Stack

_P = ParamSpec("_P")
_R = TypeVar("_R")

_MOST_FAILED_DIAGNOSES = 3


@dataclass(eq=False, slots=True)
class Update:
    """One optimizer step, from its call to its return."""

    optimizer: Any
    index: int
    site: Stack
    scaler: Any  # the one that will take the step, if any
    by_lightning: bool
    handle: Any  # the object that the scaler is given: the optimizer, or Lightning's wrapper of it
    rollback: Rollback | None = None
    reading: GradStats | None = None  # before hooks and clipping
    final: GradStats | None = None  # after them
    poisoned_buffers: list[Poison] = field(default_factory=list)
    stamp: Stamp | None = None
    edited_late: bool = False
    unscaled: bool = False
    vetoed: bool = False
    overflowed: bool = False


class Run:
    def __init__(self, host: Replayable, policy: Policy, peers: Communicator, reporter: Reporter) -> None:
        self.host, self.policy, self.peers, self.reporter = host, policy, peers, reporter
        self.module_index = host.module_index
        self.locator = Locator(host.module_index)
        self.window = StepBuffer(host)
        self.history = History(host.module_index)
        self.sandbox = Sandbox(host)
        self.sandbox.gather_for = peers.gather_for
        self.broken: set[str] = set()
        self.watching = False
        self.clean_checkpoint: str | None = None
        self.replay_failure: str | None = None  # why the last diagnosis was cut short
        self._failed_diagnoses: Counter[str] = Counter()

    def attempt(self, check: str, action: Callable[_P, _R], *args: _P.args, **kwargs: _P.kwargs) -> _R | None:
        """Run one of the guard's checks. If it fails, say so once and go on without it."""
        if check in self.broken:
            return None
        try:
            return action(*args, **kwargs)
        except GradGuardError:
            raise
        except Exception as error:
            if devices.has_failed(self.host.device):
                raise  # the program's own error, which has only surfaced here
            self.broken.add(check)
            self.report_internal(check, error)
            return None

    def diagnose(self, kind: str, search: Callable[_P, _R], *args: _P.args, **kwargs: _P.kwargs) -> _R | None:
        """Run a search under the time limit. One that fails is tried again on a later fault, a few times."""
        if self._failed_diagnoses[kind] >= _MOST_FAILED_DIAGNOSES:
            return None
        self.sandbox.deadline, self.replay_failure = Deadline(self.policy.options(kind).time_limit), None
        try:
            self.module_index.refresh()
            return search(*args, **kwargs)
        except Exception as error:
            self._failed_diagnoses[kind] += 1
            self.replay_failure = f"the diagnosis did not finish: {words.first_line(error)}"
            self.report_internal("a diagnosis", error)
            return None

    def why_no_replay(self, step: Step | None, *, together: bool = False) -> str | None:
        if self.host.unreplayable is not None:
            return self.host.unreplayable
        if self.host.sharded:
            return None if together and self.peers.in_agreement else "sharded ranks can only replay all together"
        if step is None:
            return "no snapshot of the step was kept"
        return "the step overwrote a large batch tensor before it could be copied" if step.batch_was_altered else None

    def can_replay_and_go_on(self, step: Step) -> bool:
        """While nothing has failed, a replay must be sure to leave no mark, and an iterator cannot be wound back."""
        return self.why_no_replay(step) is None and not self.window.recorder.survey().iterators

    def stamp(self, finding: Finding, moment: Moment | None = None) -> Finding:
        """Add where and when. By default, that is the step that ran last."""
        step = self.window.latest
        moment = moment or (self.host.moment() if step is None else step.moment)
        return dataclasses.replace(
            finding,
            rank=self.peers.rank,
            world_size=self.peers.world_size,
            host=socket.gethostname(),
            **moment._asdict(),
        )

    def in_context(self, finding: Finding) -> Finding:
        """Add what led up to it, and where to resume from."""
        if finding.kind == "internal_error" or "history" in finding.evidence:
            return finding
        resume = self.clean_checkpoint is not None and finding.severity == "error"
        checkpoint = {"checkpoint": f"the last one known to be clean is {self.clean_checkpoint}"} if resume else {}
        history = self.attempt("recalling the last steps", self.history.as_evidence) or {}
        return dataclasses.replace(finding, evidence=finding.evidence | checkpoint | history)

    def report_internal(self, check: str, error: BaseException) -> None:
        if ("internal_error", None) not in self.policy.options("internal_error").ignore:
            self.reporter.publish_own(self.stamp(internal_error.finding_for(check, error)))

    def report(self, finding: Finding) -> None:
        """Act on a stamped finding that this rank made by itself, and that no skip can cure."""
        if self.policy.ignores(finding):
            return
        if finding.severity == "error" and self.policy.options(finding.kind).action != "warn":
            self.peers.begin_failure()
            self.stop_alone(self.peers.end_failure(self.in_context(finding)) or finding)
        if self.reporter.is_new(finding):
            self.reporter.publish_own(self.in_context(finding))

    def stop_alone(self, finding: Finding) -> NoReturn:
        self.reporter.publish(finding, show=finding.rank == self.peers.rank, again=True)
        self.peers.release(abort=True)
        raise self.reporter.error_for(finding)
