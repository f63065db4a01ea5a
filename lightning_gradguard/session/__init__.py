"""The interface between a front end and the guard: the events of one fit's steps and updates, in their order."""

from __future__ import annotations

import functools
import math
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, TypeVar

from torch import Tensor

from lightning_gradguard.checks import make_parts
from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.dispatch import Checks
from lightning_gradguard.checks.evaluation import Evaluation
from lightning_gradguard.checks.inspection import SNAPSHOT, Inspector
from lightning_gradguard.checks.roles import Check
from lightning_gradguard.checks.scaler.events import ScalerEvents
from lightning_gradguard.distributed.communicator import ChannelLost, Communicator, PeerFailed
from lightning_gradguard.finding import Finding
from lightning_gradguard.gate.gate import READING
from lightning_gradguard.gate.host import Host
from lightning_gradguard.kinds import NONFINITE_KINDS
from lightning_gradguard.monitor.draws import Draw
from lightning_gradguard.monitor.history import History
from lightning_gradguard.monitor.in_flight import InFlight
from lightning_gradguard.monitor.norms import as_scalar
from lightning_gradguard.monitor.weights import Weights, WeightsState
from lightning_gradguard.options import Policy
from lightning_gradguard.replay.follower import Follower
from lightning_gradguard.replay.replayable import Moment
from lightning_gradguard.replay.replayer import Replayer
from lightning_gradguard.replay.step_buffer import StepBuffer
from lightning_gradguard.report.publisher import Publisher, say
from lightning_gradguard.report.reporter import Reporter, Setting
from lightning_gradguard.session.errors import Errors
from lightning_gradguard.session.evaluations import Evaluations
from lightning_gradguard.session.updates import FOLLOWING, Updates
from lightning_gradguard.source.stack import Locator
from lightning_gradguard.support.class_cache import forget_classes
from lightning_gradguard.support.uncompiled import uncompiled

_R = TypeVar("_R")

_FIRST_INSPECTED = 3  # steps
_INSPECT_AGAIN = 100, 1000  # at this step, and at every multiple of that
_SETTLED = 10  # steps, before which a fit that fails has nothing to suspect
_REVIEWED_TOGETHER = 16  # updates
_CHECKUP_GAPS = 20, 1000  # steps: the least and the most
_CHECKPOINT_EXCHANGE = 2**16  # no optimizer step has this number
# The methods that a front end may call from inside the user's step.
_INSIDE_STEP = ("note_loss", "after_backward", "attempt", "before_checkpoint", "end_step", "end_batch")


class Session:
    """The object that a front end calls during one fit. Its `updates`, `errors` and `scalers` take those events.

    It knows no framework and no kind of fault. If its checks cannot be built, harmful updates are still cancelled.
    """

    has_skipped = property(attrgetter("_gate.skips.by_cause"))  # true once any of the budget for skips has been used

    def __init__(self, host: Host, policy: Policy, peers: Communicator, publisher: Publisher) -> None:
        self.host, self.peers, self._policy, self._publisher = host, peers, policy, publisher
        index, self.step_buffer, self.follower = host.module_index, StepBuffer(host), Follower(host)
        self._history = history = History(index)
        self._weights = weights = Weights(index, history, lambda: host.optimizers)
        setting = Setting(
            host.device, host.is_lightning, self._now, self._with_history, self._end_cleanly, host.help_for_line
        )
        self.reporter = reporter = Reporter(policy, peers, publisher, history, weights, setting)
        self.supervisor = supervisor = reporter.supervisor
        on_failure = functools.partial(supervisor.note, "a diagnosis")
        self._replayer = replayer = Replayer(host, policy, self.step_buffer.budget, peers.gather_for, on_failure)
        locator, self._checks = Locator(index, host.replacements.removal_of), Checks((), reporter)
        self.in_flight = InFlight(host.device)
        self.context = Context(
            host,
            policy,
            peers,
            index,
            locator,
            history,
            weights,
            self.step_buffer,
            replayer,
            self.follower,
            reporter,
            self.in_flight,
        )
        self.scalers = ScalerEvents(self.context)
        parts = supervisor.attempt("starting its checks", make_parts, self.context, self.scalers) or []
        self._checks = checks = Checks(parts, reporter)
        self.inspector = Inspector(host, self.step_buffer, supervisor, peers.board is not None)
        self.updates = Updates(self.context, parts, checks, self.scalers, self.inspector)
        reporter.on_rewind.append(lambda step: checks.notify(Check.after_rewind, step))
        self.errors = Errors(self.context, checks, self.updates, self._leave_device_alone)
        self.evaluations = Evaluations(self.context, checks)
        self._gate, self._recovery = self.updates.gate, self.updates.recovery
        self.follower.hide(self, _INSIDE_STEP)
        self.resumed_from: str | None = None
        self._steps = self._failures_logged = self._last_checkup = 0
        self._next_checkup: float = 1
        self._has_ended = False  # with no exception

    def greeting(self, unreplayable: str | None) -> str:
        """Return the line that says that the guard is on, and what it does not cover in this set-up."""
        never = unreplayable or (None if self._policy.replays else "`replay=False`")
        is_compiled = self.supervisor.attempt(FOLLOWING, self.follower.meets_compiled_code)
        gaps = {
            f"no step is replayed, so most findings have no line ({never})": never,
            "beside compiled code, losses' inputs and the evaluation's mode are not checked": is_compiled,
            "a sharded model is not checked for zero, stale or rounded updates, or on resuming": self.host.sharded,
        }
        action = self._policy.guards[0].action
        return "; ".join([f'gradguard is on, with action="{action}"', *(gap for gap, holds in gaps.items() if holds)])

    @uncompiled
    def begin_step(self, arguments: tuple[Any, ...], moment: Moment, draws: Sequence[Draw] | None = None) -> None:
        """Save what a replay or a skip of the next step would need. The first of its ``arguments`` is the batch.

        ``draws`` are the batch's dataset indices, if the front end has them at hand.
        """
        number, step, deferral, checks = self._steps, None, self.updates.deferral, self._checks
        self._steps, self.updates.step_number, self.updates.clips = number + 1, number + 1, []
        due = number < _FIRST_INSPECTED or number == _INSPECT_AGAIN[0] or number % _INSPECT_AGAIN[1] == 0
        if deferral is not None and (
            due or not deferral.may_outlast_batch or (self.updates.logs and self.host.logs_this_batch())
        ):
            self.updates.read_pending()
        was_inspecting = self.inspector.is_inspecting
        try:
            self.inspector.snapshot(step := self.step_buffer.begin(moment), arguments, draws, due)
        except Exception as error:
            self.supervisor.note(SNAPSHOT, error)
        checks.to_all = self.inspector.is_inspecting
        if checks.to_all != was_inspecting:
            checks.inspect(checks.to_all)
        if step is None:
            self.step_buffer.clear()  # or an earlier step would be taken for this one
            return
        self.follower.batch = arguments[0] if arguments else None
        for restorer in self._recovery.savers:
            try:
                restorer.save(step)
            except Exception as error:
                self.supervisor.note_part(restorer, error)
        if checks.to_all or checks.watchers:
            checks.notify(Check.begin_step, step)
        if not number:
            self.supervisor.attempt(SNAPSHOT, self._weights.checkup, 0, step.moment.global_step)
            if self.resumed_from:
                self.note_checkpoint(self.resumed_from, step.moment.global_step, self._state_if_wanted())

    def drop_step(self) -> None:
        """Cancel every update of the running step, because the fit has already been stopped."""
        self._recovery.drop_batch([], None, holds_schedulers=False)

    @uncompiled
    def end_step(self, output: object) -> None:
        """Record what the user's step has returned, and which state it has changed."""
        if self.follower.tracer is not None:
            self.supervisor.attempt(FOLLOWING, self.follower.note_output, output)
        try:
            if self.step_buffer.recorder.is_comparing and self.step_buffer.steps:
                self.step_buffer.recorder.end(self.step_buffer.steps[-1])
        except Exception as error:
            self.supervisor.note(SNAPSHOT, error)
        if self._recovery.dropped is not None:
            self._recovery.end_step()

    @uncompiled
    def note_loss(self, loss: Tensor) -> None:
        """Record the unscaled loss of the running step, before its backward pass."""
        try:
            if (steps := self.step_buffer.steps) and isinstance(loss, Tensor) and loss.numel():
                steps[-1].unread_losses.append(as_scalar(loss))
        except Exception as error:
            self.supervisor.note(READING, error)
        if self.peers.board is not None:
            self._checks.notify(Check.before_backward, loss)
        if self.follower.tracer is not None and not self.host.automatic:
            self.supervisor.attempt(FOLLOWING, self.follower.announce, "on_loss", loss)

    @uncompiled
    def after_backward(self, loss: Tensor) -> None:
        """Tell the checks that a backward pass has ended."""
        self.updates.clips = []
        if self._checks.to_all or self._checks.watchers:
            self._checks.notify(Check.after_backward, loss)

    @uncompiled
    def attempt(self, part: str, action: Callable[..., _R], *args: object) -> _R | None:
        """Run a front end's own code outside `torch.compile` and tracing. If it fails, report that and return None."""
        try:
            return action(*args)
        except Exception as error:
            self.supervisor.note(part, error)
            return None

    @uncompiled
    def end_batch(self, *, is_last: bool = False) -> None:
        """Run the checks that are due after a batch's last hook. ``is_last`` says that the batch ends an epoch."""
        self.updates.current, checks = None, self._checks
        if self._recovery.dropped is not None:
            self._recovery.end_batch()
        try:
            checks.to_all |= not (self.step_buffer.stepped or self.host.automatic)
            if checks.to_all or checks.watchers:
                checks.notify(Check.end_batch)
            if self.in_flight.queued:
                self.supervisor.attempt(READING, self.in_flight.forget_finished)
            if is_last:
                self.updates.read_pending()
            if self._steps >= self._next_checkup:
                self._checkup()
            elif len(self._history.unreviewed) >= _REVIEWED_TOGETHER:
                checks.notify(Check.review, self._history.take_unreviewed())
        finally:
            self.follower.batch = None
            if self.follower.is_active:
                self.follower.end_batch()

    def discard_step(self) -> None:
        """Forget the step that has just ended, because it did no training and other ranks may not have run it."""
        self._steps -= 1
        del self.step_buffer.steps[-1:]

    @uncompiled
    def on_evaluation(self, evaluation: Evaluation) -> None:
        """Run the checks on a validation that has just ended."""
        if not self._gate.is_muted:
            self._checks.notify(Check.on_evaluation, evaluation)

    @uncompiled
    def before_checkpoint(self) -> WeightsState:
        """Report any new non-finite values in the state that is about to be saved, and return the scan's result."""
        self.updates.read_pending()
        if self._steps:
            self._checks.notify(Check.before_checkpoint)
        return self._state_if_wanted() if self._steps else WeightsState()

    def on_any_shard(self, fact: bool) -> bool:
        """Return whether a fact holds on any shard. Shards are saved side by side, so ranks must pick one path."""
        try:
            return bool(self.peers.total([fact], _CHECKPOINT_EXCHANGE)[0]) if self.host.sharded else fact
        except (ChannelLost, PeerFailed):
            return fact

    def note_checkpoint(self, path: str, global_step: int = 0, state: WeightsState | None = None) -> None:
        """Record that a checkpoint with this ``state`` has been written or, if that is None, removed."""
        self.reporter.checkpoints.steps.pop(path, None)
        if state is not None and state.values == "finite" and state.suspect_since is None:
            self.reporter.checkpoints.steps[path] = global_step

    def first_sign(self) -> int | None:
        """Return the global step of the earliest sign that the run may be on its way to ruin, or None."""
        return min(self._checks.ask(Check.first_sign), default=None)

    def is_in_doubt(self) -> bool:
        """Return whether the last updates may yet be undone. The answer is the same on all ranks."""
        return any(self._checks.ask(Check.is_in_doubt))

    @uncompiled
    def end_fit(self) -> None:
        """Run the final checks, after the last step of a fit that has not failed."""
        self.updates.read_pending()
        if self._steps > self._last_checkup:
            self._checkup()
        self._has_ended = True
        self._checks.notify(Check.end_fit)
        self.reporter.publish_requested_stop()
        self.peers.leave()

    @property
    def skipped_steps(self) -> int:
        """The number of updates that the guard has skipped, except those that a scaler would have skipped anyway."""
        return sum(gate.skips.total - gate.skips.by_scaler_too for gate in (self._gate, self.updates.own_gate))

    def metrics(self) -> dict[str, float]:
        """Return the values for the loggers, gathered since the last call."""
        values = Counter({"skipped_steps": self.skipped_steps, "findings": len(self._publisher.alarms)})
        for metrics in self._checks.ask(Check.metrics):
            values.update(metrics)
        failed, self._failures_logged = self.supervisor.failures > self._failures_logged, self.supervisor.failures
        active = self.peers.in_agreement and not (failed or self._gate.is_muted)
        return {name: float(value) for name, value in values.items()} | {"active": float(active)}

    def state_dict(self) -> dict[str, Any]:
        """Return the counters that a resumed fit continues from."""
        parts = [*self._checks.ask(Check.state_dict), self._gate.skips.state_dict()]
        return {key: value for part in parts for key, value in part.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the counters of an earlier fit."""
        self._checks.notify(Check.load_state_dict, state)
        self._gate.skips.load_state_dict(state)

    def close(self) -> None:
        """Remove the checks' hooks, and print the summary of skipped steps. `leave_job` must follow."""
        self.reporter.may_raise, self.reporter.last_error, self.errors.last = False, None, None
        self._recovery.end_batch()
        self.reporter.publish_requested_stop()
        # With peers, a read of the device could wait for a rank that has died.
        if (
            not (self._has_ended or self._publisher.has_error)
            and self.peers.world_size == 1
            and self._steps >= _SETTLED
        ):
            self._checks.tell_suspicions()
        self._checks.notify(Check.close)
        self.follower.end_batch()
        self.step_buffer.clear()
        if self.has_skipped and self.peers.rank == 0:
            say(self._gate.skips.summary(self._publisher.skip_list))
        if self.updates.own_gate.skips.total:
            say(self.updates.own_gate.skips.summary(self._publisher.skip_list))
        self._publisher.sum_up()
        forget_classes()

    def leave_job(self) -> None:
        """Close the channel to the other ranks. Until now, a deadlock with them is still ended and explained."""
        self._checks.notify(Check.leave_job)
        self.peers.close()

    def dismantle(self) -> None:
        """Break the reference cycles among a closed session's parts, so that the model is freed at once."""
        self._checks.watchers.clear()
        for part in (
            self._checks,
            self.reporter,
            self._replayer,
            self.inspector,
            self.scalers,
            self.follower,
            self.updates,
            self.errors,
            self.evaluations,
            self,
        ):
            vars(part).clear()

    def _leave_device_alone(self) -> None:
        """Stop all that would launch a kernel or read a tensor, since a device that has failed refuses both."""
        self._checks.retire()
        self.updates.deferral, self._next_checkup, self._last_checkup = None, math.inf, sys.maxsize
        self.step_buffer.recorder.is_comparing, self._weights.is_readable = False, False

    def _checkup(self) -> None:
        self.updates.read_pending()
        least, most = _CHECKUP_GAPS
        self._last_checkup = steps = self._steps
        self._next_checkup = least if steps < least else steps + min(max(least, steps // 2), most)
        self.supervisor.attempt(SNAPSHOT, self._weights.checkup, steps, self._now().global_step + 1)
        self._checks.notify(Check.review, self._history.take_unreviewed())
        self._checks.notify(Check.checkup, steps)

    def _state_if_wanted(self) -> WeightsState:
        is_wanted = self._policy.wants(NONFINITE_KINDS[-1]) or self._weights.is_let_through
        return self.reporter.scan() if is_wanted else WeightsState()

    def _now(self) -> Moment:
        return self.host.moment() if (step := self.step_buffer.latest) is None else step.moment

    def _with_history(self, finding: Finding) -> Finding:
        return next(self._checks.ask(Check.with_history, finding), finding)

    def _end_cleanly(self) -> None:
        self._recovery.end_fit()
