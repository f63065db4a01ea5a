"""One guarded fit, as the front ends see it: the events of its steps and updates, in the order in which they come."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_gradguard.checks import make_parts
from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.dispatch import Checks
from lightning_gradguard.checks.evaluation import Evaluation
from lightning_gradguard.checks.inspection import SNAPSHOT, Inspector
from lightning_gradguard.checks.roles import Check
from lightning_gradguard.checks.scaler.events import ScalerEvents
from lightning_gradguard.distributed.communicator import Communicator
from lightning_gradguard.finding import Finding, GradGuardError
from lightning_gradguard.gate import deferred
from lightning_gradguard.gate.gate import READING, Gate, Outcome
from lightning_gradguard.gate.host import Host
from lightning_gradguard.gate.recovery import Recovery
from lightning_gradguard.gate.roles import Restorer, Rule
from lightning_gradguard.gate.rollback import Rollback
from lightning_gradguard.gate.update import Update
from lightning_gradguard.kinds import NONFINITE_KINDS
from lightning_gradguard.monitor.draws import Draw
from lightning_gradguard.monitor.history import History
from lightning_gradguard.monitor.module_index import raw_optimizer
from lightning_gradguard.monitor.norms import as_scalar
from lightning_gradguard.monitor.weights import Weights, WeightsState
from lightning_gradguard.options import Policy
from lightning_gradguard.replay.follower import Follower
from lightning_gradguard.replay.replayable import Moment
from lightning_gradguard.replay.replayer import Replayer
from lightning_gradguard.replay.step import Step
from lightning_gradguard.replay.step_buffer import StepBuffer
from lightning_gradguard.report.publisher import Publisher, say
from lightning_gradguard.report.reporter import Reporter, Setting
from lightning_gradguard.report.weights import with_state
from lightning_gradguard.source.stack import Locator, Stack
from lightning_gradguard.support import devices, signals, torch_private
from lightning_gradguard.support.class_cache import forget_classes
from lightning_gradguard.support.uncompiled import uncompiled

_R = TypeVar("_R")
_U = TypeVar("_U", bound=Update)

_FIRST_INSPECTED = 3  # steps
_INSPECT_AGAIN = 100, 1000  # at this step, and at every multiple of that
_REVIEWED_TOGETHER = 16  # updates
_CHECKUP_GAPS = 20, 1000  # steps: the least and the most
_NOWHERE = Stack()
_NO_TENSORS: Sequence[Tensor] = ()
_FOLLOWING, _CANCELLING = "following a live step", "cancelling an update"
# The methods that a front end may call from inside the user's step.
_INSIDE_STEP = (
    "note_loss",
    "after_backward",
    "begin_update",
    "measure",
    "note_edits",
    "review",
    "end_update",
    "on_error",
    "attempt",
    "read_pending",
    "before_checkpoint",
    "end_step",
    "end_batch",
)


class Session:
    """All that a front end calls. It knows no framework and no kind of fault.

    Building it runs none of the user's code but for the checks, and without those updates are still vetoed.
    """

    has_skipped = property(attrgetter("_gate.skips.by_cause"))  # true once any of the budget for skips has been used

    def __init__(self, host: Host, policy: Policy, peers: Communicator, publisher: Publisher) -> None:
        self.host, self.peers, self._policy, self._publisher = host, peers, policy, publisher
        index, self.step_buffer, self.follower = host.module_index, StepBuffer(host), Follower(host)
        self._history = history = History(index)
        self._weights = weights = Weights(index, history, lambda: host.optimizers)
        setting = Setting(host.device, host.is_lightning, self._now, self._with_history, self._end_cleanly)
        self.reporter = reporter = Reporter(policy, peers, publisher, history, weights, setting)
        self.supervisor = supervisor = reporter.supervisor
        on_failure = functools.partial(supervisor.note, "a diagnosis")
        self._replayer = replayer = Replayer(host, policy, self.step_buffer.budget, peers.gather_for, on_failure)
        locator, self._checks = Locator(index, host.replacements.removal_of), Checks((), reporter)
        self.context = Context(
            host, policy, peers, index, locator, history, weights, self.step_buffer, replayer, self.follower, reporter
        )
        self.scalers = ScalerEvents(self.context)
        parts = supervisor.attempt("starting its checks", make_parts, self.context, self.scalers) or []
        self._checks, rules = Checks(parts, reporter), [part for part in parts if isinstance(part, Rule)]
        self._recovery = Recovery(host, self.step_buffer, [p for p in parts if isinstance(p, Restorer)], supervisor)
        # An optimizer that the other ranks do not step has a gate with no peers, and a budget of its own for skips.
        self._gate, self._own_gate = (
            Gate(
                host,
                policy,
                channel,
                rules,
                history=history,
                weights=weights,
                replayer=replayer,
                recovery=self._recovery,
                reporter=reporter,
            )
            for channel in (peers, Communicator(peers.rank, peers.world_size))
        )
        self._deferral = None
        if deferred.suits(host, policy):
            self._deferral = deferred.Deferral(host, policy, weights, self.step_buffer, peers.world_size)
        self.inspector = Inspector(host, self.step_buffer, supervisor, peers.board is not None)
        self.follower.hide(self, _INSIDE_STEP)
        self.update: Update | None = None  # the innermost that is under way
        self.resumed_from: str | None = None
        self._outer_updates: list[Update | None] = []
        self._copies_of = host.parallelism.copies_of if host.sharded else None
        self._reads_buffers = policy.wants(*NONFINITE_KINDS)
        self._logs = any(guard.log_statistics for guard in policy.guards)
        self._params_with_grad: dict[int, int] = {}  # in each optimizer's last update
        self._steps = self._failures_logged = self._last_checkup = 0
        self._next_checkup = 1
        self._last_error: Exception | None = None

    @uncompiled
    def begin_step(self, arguments: tuple[Any, ...], moment: Moment, draws: Sequence[Draw] | None = None) -> None:
        """Keep what a replay or a skip of the next step would need. The first of its ``arguments`` is the batch.

        ``draws`` are the batch's indices, if the front end has them at hand.
        """
        number, step, deferral, checks = self._steps, None, self._deferral, self._checks
        self._steps += 1
        due = number < _FIRST_INSPECTED or number == _INSPECT_AGAIN[0] or number % _INSPECT_AGAIN[1] == 0
        if deferral is not None and (
            due or not deferral.may_outlast_batch or (self._logs and self.host.logs_this_batch())
        ):
            self.read_pending()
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
        """Cancel every update of the running step, since the fit has been stopped before."""
        self._recovery.drop_batch([], None, holds_schedulers=False)

    @uncompiled
    def end_step(self, output: object) -> None:
        """Note what the user's step has returned, and what it has changed."""
        if self.follower.tracer is not None:
            self.supervisor.attempt(_FOLLOWING, self.follower.note_output, output)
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
            self.supervisor.attempt(_FOLLOWING, self.follower.announce, "on_loss", loss)

    @uncompiled
    def after_backward(self, loss: Tensor) -> None:
        """Tell the checks that a backward pass has ended."""
        if self._checks.to_all or self._checks.watchers:
            self._checks.notify(Check.after_backward, loss)

    @uncompiled
    def attempt(self, part: str, action: Callable[..., _R], *args: object) -> _R | None:
        """Run a front end's own work, so that it is neither compiled nor followed, and may fail."""
        try:
            return action(*args)
        except Exception as error:
            self.supervisor.note(part, error)
            return None

    @uncompiled
    def begin_update(self, cls: type[_U], handle: Optimizer, scaler: GradScaler | None = None) -> _U | None:
        """Open an update. Return None if this call belongs to one that is open, or to an optimizer that is not ours."""
        optimizers = self.host.optimizers
        optimizer = handle if handle in optimizers else raw_optimizer(handle)
        if optimizer not in optimizers or (self.update is not None and not self.update.is_apart_from(optimizer)):
            return None
        index = optimizers.index(optimizer)
        update = cls(optimizer, index, Stack.here() if self.host.user_steps else _NOWHERE, scaler, handle)
        update.model_parameters = self.inspector.model_parameters.get(id(optimizer), ())
        if isinstance(optimizer, torch.optim.LBFGS):
            update.rollback = self.supervisor.attempt(SNAPSHOT, Rollback, optimizer)
        if unshared := self.inspector.unshared:
            index -= sum(other in unshared for other in optimizers[:index])  # its peers lack those
        update.exchange_id = None if optimizer in unshared else (self._steps * 16 + index) % 2**16
        self._outer_updates.append(self.update)
        self.update = update
        return update

    @uncompiled
    def measure(self, update: Update, *, before_hooks: bool = False) -> None:
        """Read an update's gradients, after backward and unscaling, and before clipping hides what they were."""
        buffer, deferral = self.step_buffer, self._deferral
        update.evaluations += 1
        update.stats, update.edited_late, update.unscaled = None, False, id(update.optimizer) in self.scalers.unscaled
        if deferral is not None and deferral.unread is not None:
            self.read_pending()
        scale_of = self.scalers.before_read(update) if self.scalers.is_used else update.scaler
        try:
            update.steps, others = buffer.take_for(update.index), _NO_TENSORS
            if self._reads_buffers and buffer.recorder.copied_buffers:
                update.buffers, others = self._weights.to_read(buffer.recorder.copied_buffers)
            if deferral is not None and before_hooks and self._may_defer() and deferral.admits(update):
                deferral.launch(update, others)
            else:
                update.measure(buffer.steps, others, scale_of, self._copies_of)()
            if before_hooks and not update.is_deferred and self.host.edits_before_step:
                update.note_edits(counting=False)
        except Exception as error:
            self.supervisor.note(READING, error)
            update.stats = None

    @uncompiled
    def note_edits(self, update: Update, *, counting: bool) -> None:
        """Note whether an update's gradients have been written to since the last call, if that is ``counting``."""
        self.supervisor.attempt(READING, update.note_edits, counting=counting)

    @uncompiled
    def review(self, update: Update, *, after_hooks: bool = False) -> Outcome:
        """Decide on an update that has been measured. Unless it is to be applied, it has been cancelled on return."""
        try:
            if after_hooks and (stats := update.stats) is not None:
                if self.host.edits_before_step:
                    update.note_edits(counting=True)
                if update.edited_late or not (math.isfinite(stats.norm) or stats.found_inf):
                    update.measure_again(self._copies_of, unscaled=id(update.optimizer) in self.scalers.unscaled)
                    update.edited_late |= self.host.edits_before_step and self.host.clipping != "value"
        except Exception as error:
            self.supervisor.note(READING, error)
            update.stats = None  # they may be out of date
        if self.follower.tracer is not None:
            self.supervisor.attempt(_FOLLOWING, self.follower.announce, "on_optimizer_step", update.optimizer)
        outcome = self._judge(update)
        if outcome.error is not None and update.scaler is not None:
            self.scalers.unscaled.clear()
            self.supervisor.attempt(_CANCELLING, torch_private.forget_step, update.scaler)
        return outcome

    @uncompiled
    def end_update(self, update: Update, *, completed: bool) -> None:
        """Close an update. It is ``completed`` unless its step has raised."""
        self.update = self._outer_updates.pop() if self._outer_updates else None
        try:
            update.finish(completed=completed)
        except Exception as error:
            self.supervisor.note(_CANCELLING, error)
        if completed and not update.is_deferred:
            if update.was_applied and update.steps:
                update.steps[-1].updates.append(update.index)
            if self._checks.to_all or self._checks.watchers:
                self._checks.notify(Check.after_update, update)
        elif completed and update.scaler is not None and update.buffers and self.peers.world_size > 1:
            self.read_pending()  # the device cannot put these buffers back, and a callback may be about to read them

    @uncompiled
    def read_pending(self) -> None:
        """Decide on the deferred update, if there is one. It comes before anything that shows the state to others."""
        if self._deferral is None or self._deferral.unread is None:
            return
        buffer, to_all = self.step_buffer, self._checks.to_all
        try:
            try:
                update = self._deferral.read()
            except Exception as error:
                self.supervisor.note(READING, error)
                return
            if not update.was_applied and buffer.previous in update.steps:
                self.supervisor.attempt("putting buffers back", buffer.restore_buffers)  # a later step has moved them
            buffer.turn_back_to(update.steps)
            if (stop := self._judge(update).error) is not None:
                raise stop
            if not (update.is_cancelled or update.overflowed):
                update.steps[-1].updates.append(update.index)
            if self._checks.to_all or self._checks.watchers:
                self._checks.notify(Check.after_update, update)
            if self._recovery.dropped is not None and not self._recovery.is_ending:
                self._recovery.end_batch()  # a skip does not reach into the running batch
        finally:
            self._checks.to_all = to_all
            buffer.stop_holding()

    @uncompiled
    def on_error(
        self,
        error: Exception,
        *,
        in_step: bool = True,
        can_resume: Callable[[], bool] | None = None,
        may_be_caught: bool = False,
    ) -> bool:
        """Add the diagnosis to an error. One outside a step has nothing to replay, though a peer may know why.

        Return True if the step is to be skipped instead, which needs a front end that ``can_resume`` after it.
        """
        if error is self._last_error or isinstance(error, GradGuardError | StopIteration):
            return False
        if self.peers.world_size > 1:
            self._deferral = None  # the peers have not read theirs, and cannot be asked
        if not devices.has_failed(self.host.device):
            try:
                self.read_pending()  # an unread fault may be what the program has tripped over
            except GradGuardError as earlier:
                raise earlier from error
        self._last_error, step = error, self.step_buffer.latest if in_step else None

        def goes_on(finding: Finding) -> bool:
            is_skippable = step is not None and step.failure is not None and self._gate.may_skip_failed(finding)
            return is_skippable and can_resume is not None and can_resume()

        may_skip = can_resume is not None and any(guard.action == "skip" for guard in self._policy.guards)
        with signals.held(), self._replayer.ending_run(not (may_skip or may_be_caught)):
            try:
                if self.reporter.annotate(error, functools.partial(self._explain, error, step), goes_on):
                    self._last_error = None  # its traceback holds the step's tensors
                    return True
            except Exception as failure:
                if not devices.has_failed(self.host.device):
                    self.supervisor.note("the explanation of errors", failure)
        return False

    @uncompiled
    def skip_failed_step(self) -> None:
        """Drop a step that raised: clear its gradients and restore `requires_grad`. For manual steps and loops."""
        step = self.step_buffer.steps[-1]
        for parameter, was_trainable in step.trainable:  # it may have toggled an optimizer
            parameter.requires_grad = was_trainable
        for optimizer in self.host.optimizers if step.losses or step.unread_losses else ():
            optimizer.zero_grad()
        self._gate.skip_failed(step)

    @uncompiled
    def end_batch(self, *, is_last: bool = False) -> None:
        """Call the checks that are due, after a batch's last hook. ``is_last`` says that it ends an epoch."""
        self.update, self._outer_updates, checks = None, [], self._checks
        if self._recovery.dropped is not None:
            self._recovery.end_batch()
        try:
            checks.to_all |= not (self.step_buffer.stepped or self.host.automatic)
            if checks.to_all or checks.watchers:
                checks.notify(Check.end_batch)
            if is_last:
                self.read_pending()
            if self._steps >= self._next_checkup:
                self._checkup()
            elif len(self._history.unreviewed) >= _REVIEWED_TOGETHER:
                checks.notify(Check.review, self._history.take_unreviewed())
        finally:
            self.follower.batch = None
            if self.follower.is_active:
                self.follower.end_batch()

    def discard_step(self) -> None:
        """Forget the step whose batch has just ended: it did no training, and the other ranks need not have had it."""
        self._steps -= 1
        del self.step_buffer.steps[-1:]

    @uncompiled
    def on_evaluation(self, evaluation: Evaluation) -> None:
        """Have the checks look at a validation that has just ended."""
        if not self._gate.is_muted:
            self._checks.notify(Check.on_evaluation, evaluation)

    @uncompiled
    def before_checkpoint(self) -> WeightsState:
        """Report any new poison in the state that is about to be saved, and return what a scan says of it."""
        self.read_pending()
        if self._steps:
            self._checks.notify(Check.before_checkpoint)
        return self._state_if_wanted() if self._steps else WeightsState()

    def note_checkpoint(self, path: str, global_step: int = 0, state: WeightsState | None = None) -> None:
        """Note that a checkpoint has been written with this ``state``, or with none that it has been removed."""
        self.reporter.checkpoints.pop(path, None)
        if state is not None and state.values == "finite" and state.suspect_since is None:
            self.reporter.checkpoints[path] = global_step

    @uncompiled
    def end_fit(self) -> None:
        """Make the last checks, after the last step of a fit that has not failed."""
        self.read_pending()
        if self._steps > self._last_checkup:
            self._checkup()
        self._checks.notify(Check.end_fit)
        self.peers.leave()

    @property
    def may_defer(self) -> bool:
        """Whether an update may be left unread until `read_pending`."""
        return self._deferral is not None

    @property
    def skipped_steps(self) -> int:
        """How many updates the guard has skipped, without those that a scaler would have."""
        return sum(gate.skips.total - gate.skips.by_scaler_too for gate in (self._gate, self._own_gate))

    def metrics(self) -> dict[str, float]:
        """Return the values for the loggers, gathered since the last call."""
        values = Counter({"skipped_steps": self.skipped_steps})
        for metrics in self._checks.ask(Check.metrics):
            values.update(metrics)
        failed, self._failures_logged = self.supervisor.failures > self._failures_logged, self.supervisor.failures
        active = self.peers.in_agreement and not (failed or self._gate.is_muted)
        return {name: float(value) for name, value in values.items()} | {"active": float(active)}

    def state_dict(self) -> dict[str, Any]:
        """Return the counters that a resumed fit takes up."""
        parts = [*self._checks.ask(Check.state_dict), self._gate.skips.state_dict()]
        return {key: value for part in parts for key, value in part.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up the counters of an earlier fit."""
        self._checks.notify(Check.load_state_dict, state)
        self._gate.skips.load_state_dict(state)

    def close(self) -> None:
        """Take the checks' hooks off, print the tally of skips, and close the ranks' channel."""
        self.reporter.may_raise, self.reporter.last_error, self._last_error = False, None, None
        self._recovery.end_batch()
        self._checks.notify(Check.close)
        self.follower.end_batch()
        self.step_buffer.clear()
        if self.has_skipped and self.peers.rank == 0:
            say(self._gate.skips.summary(self._publisher.skip_list))
        self.peers.close()
        forget_classes()

    def dismantle(self) -> None:
        """Break the cycles among the parts of a closed session, so that the model is freed at once."""
        self._checks.watchers.clear()
        for part in (self._checks, self.reporter, self._replayer, self.inspector, self.scalers, self.follower, self):
            vars(part).clear()

    def _judge(self, update: Update) -> Outcome:
        stats, checks = update.stats, self._checks
        count = -1 if stats is None or stats.missing else len(stats.parameters)
        checks.to_all |= count <= 0 or count != self._params_with_grad.get(update.index)
        self._params_with_grad[update.index] = count
        try:
            if checks.to_all or checks.watchers:
                checks.notify(Check.before_update, update)
        except GradGuardError as error:
            return Outcome("stop", error)
        if update.exchange_id is not None:
            return self._gate.review(update, is_inspected=self.inspector.is_inspecting and not update.is_deferred)
        dropped = self._recovery.dropped
        outcome = self._own_gate.review(update, is_inspected=False)
        if dropped is None:
            self._recovery.end_batch()  # the other ranks go on with this batch
        if outcome.error is not None:
            self.peers.begin_failure()
            self.peers.end_failure(outcome.error.finding)
            self.peers.release(abort=True)
        return outcome

    def _may_defer(self) -> bool:
        for check in self._checks.gradient_readers:
            if check.watching:
                return False
        if self.inspector.is_inspecting or self._recovery.dropped is not None or self._gate.is_muted:
            return False
        return self._gate.agreement.is_implied and not (self._logs and self.host.logs_this_batch())

    def _explain(self, error: Exception, step: Step | None) -> Finding | None:
        has_failed = devices.is_kernel_failure(error) or devices.has_failed(self.host.device)
        finding = self._checks.explain(error, step, has_device_failed=has_failed)
        if finding is None or self._policy.ignores(finding):
            return None
        is_about_values = finding.kind in NONFINITE_KINDS and step is not None
        if is_about_values and self._policy.protects_from(finding):
            self.supervisor.attempt("putting buffers back", self.step_buffer.restore_buffers)
        finding = self.reporter.in_context(finding)
        if step is None or not is_about_values:
            return finding
        when = "after an update of its own" if step.updates else "before its update"
        return with_state(finding, self.reporter.scan(), [f"the step failed {when}"], is_untouched=not step.updates)

    def _checkup(self) -> None:
        self.read_pending()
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
