"""The events of a fit, in the order in which they happen, each handed to the checks."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_gradguard.checks import make_checks
from lightning_gradguard.core.adapter import Adapter
from lightning_gradguard.core.check import Check
from lightning_gradguard.core.control import UpdateControl
from lightning_gradguard.core.deferral import Deferral, suits
from lightning_gradguard.core.dispatch import Checks
from lightning_gradguard.core.events import event
from lightning_gradguard.core.follower import Follower
from lightning_gradguard.core.inspection import SNAPSHOT, Inspector
from lightning_gradguard.core.judge import Judge
from lightning_gradguard.core.responder import Responder
from lightning_gradguard.core.rollback import Rollback
from lightning_gradguard.core.routine import Routine
from lightning_gradguard.core.scaler_events import ScalerEvents
from lightning_gradguard.core.update import PendingUpdate
from lightning_gradguard.distributed.communicator import Communicator
from lightning_gradguard.finding import Finding, GradGuardError
from lightning_gradguard.monitor.history import History
from lightning_gradguard.monitor.module_index import raw_optimizer
from lightning_gradguard.monitor.norms import as_scalar
from lightning_gradguard.options import Policy
from lightning_gradguard.replay.replayable import Moment
from lightning_gradguard.replay.replayer import Replayer
from lightning_gradguard.report.publisher import Publisher, say
from lightning_gradguard.support import devices, signals, torch_private
from lightning_gradguard.support.class_cache import forget_classes
from lightning_gradguard.trace.stack import Stack

_R = TypeVar("_R")

_FIRST_INSPECTED = 3  # steps
_INSPECT_AGAIN = 100, 1000  # at this step, and at every multiple of that
_REVIEWED_TOGETHER = 16  # updates
_CHECKUP_GAPS = 20, 1000  # steps: the least and the most
_NOWHERE = Stack()
_READING, _FOLLOWING = "reading the gradients", "following a live step"


class Engine:
    """What a front end calls. It builds the parts of one fit, and knows no kind of fault."""

    def __init__(self, adapter: Adapter, policy: Policy, peers: Communicator, publisher: Publisher) -> None:
        self.adapter, self.peers, self._publisher = adapter, peers, publisher
        self.responder = Responder(policy, peers, publisher, History(adapter.module_index), adapter.device, self._now)
        self.supervisor = supervisor = self.responder.supervisor
        self.replayer = Replayer(adapter, policy, peers.gather_for, functools.partial(supervisor.note, "a diagnosis"))
        self.follower = Follower(adapter)
        checks = make_checks(adapter, policy, peers, self.replayer, self.follower, self.responder)
        self.checks = Checks(checks, supervisor, self.responder.report)
        alone = Communicator(peers.rank, peers.world_size)
        self.unshared_control = UpdateControl(adapter, policy, alone, self.checks, self.responder, self.replayer)
        self.control = UpdateControl(adapter, policy, peers, self.checks, self.responder, self.replayer)
        self.routine = Routine(self.checks, self.responder.history, self.control.skips, peers.world_size)
        kept, is_plain = self.replayer.kept, adapter.automatic and not (adapter.handles_gradients or adapter.sharded)
        self._may_be_routine = is_plain
        self._logs = any(guard.log_statistics for guard in policy.guards)
        deferral = Deferral(adapter, policy, self.checks, kept, peers.world_size) if suits(adapter, policy) else None
        self.inspector = Inspector(adapter, self.checks, kept, supervisor, peers.board is not None)
        self.scalers = ScalerEvents(adapter, self.checks, self.follower, self.announce)
        self._judge = Judge(self.checks, self.control, self.routine, deferral, kept, supervisor)
        self.may_defer = deferral is not None
        self.copies_of: Callable[[Tensor], int] | None = None  # how many ranks hold a gradient of a sharded model
        self.update: PendingUpdate | None = None
        self.resumed_from: str | None = None
        self.observes_end_of_step = True  # False while a call of `end_step` would do nothing
        self._kept, self._attempt = self.replayer.kept, supervisor.attempt
        self._steps = self._failures_logged = self._last_checkup = 0
        self._next_checkup = 1
        self.responder.in_view_of_history = self._in_view_of_history
        self._last_error: Exception | None = None

    def _now(self) -> Moment:
        return self.adapter.moment() if (step := self._kept.latest) is None else step.moment

    @event
    def begin_step(self, arguments: tuple[Any, ...]) -> None:
        number = self._steps
        self._steps += 1
        due = number < _FIRST_INSPECTED or number == _INSPECT_AGAIN[0] or number % _INSPECT_AGAIN[1] == 0
        step, checks, deferral = None, self.checks, self._judge.deferral
        if deferral is not None and (due or not deferral.may_outlast_batch or self._logs_this_batch()):
            self.read_pending()
        try:
            self.inspector.snapshot(step := self._kept.begin(), arguments, due)
        except Exception as error:
            self.supervisor.note(SNAPSHOT, error)
        if step is None:
            self._kept.clear()  # or an earlier step would be taken for this one
            return
        self.follower.batch = arguments[0] if arguments else None
        if self.inspector.is_inspecting or not checks.are_asleep:
            checks.notify(Check.begin_step, step)
            is_plain = self._may_be_routine and self.control.agreement.is_implied and self.follower.tracer is None
            may_pass = is_plain and not (self.inspector.is_inspecting or self.control.is_muted)
            self.routine.limit = checks.ordinary_up_to() if may_pass else 0.0
        self.observes_end_of_step = (
            self._kept.recorder.is_comparing or self.follower.tracer is not None or not self.adapter.automatic
        )
        if not number and self.resumed_from and next(self.checks.ask(Check.state_is_sound), False):
            self.responder.checkpoints[self.resumed_from] = step.moment.global_step

    def _logs_this_batch(self) -> bool:
        return self._logs and self.adapter.logs_this_batch()

    @event
    def end_step(self, output: object) -> None:
        if self.follower.tracer is not None:
            self._attempt(_FOLLOWING, self.follower.note_output, output)
        try:
            if self._kept.steps:
                self._kept.recorder.end(self._kept.steps[-1])
        except Exception as error:
            self.supervisor.note(SNAPSHOT, error)
        if self.control.skipped is not None and not self.adapter.automatic:
            # A manual step goes on after a skip, and its later forward passes move the buffers again.
            self._attempt("putting buffers back", self._kept.restore_buffers, self.control.skipped)

    @event
    def note_loss(self, loss: Tensor) -> None:
        """Before it is scaled."""
        try:
            if (steps := self._kept.steps) and isinstance(loss, Tensor) and loss.numel():
                steps[-1].unread_losses.append(as_scalar(loss))
        except Exception as error:
            self.supervisor.note(_READING, error)
        if self.peers.board is not None:
            self.checks.notify(Check.before_backward, loss)
        if not self.adapter.automatic:
            self.announce("on_loss", loss)

    @event
    def attempt(self, part: str, action: Callable[..., _R], *args: object) -> _R | None:
        """Run a front end's own part of the guard."""
        return self._attempt(part, action, *args)

    def announce(self, name: str, subject: object) -> None:
        """Tell the observers of a step that is being followed."""
        if self.follower.tracer is not None:
            self._attempt(_FOLLOWING, self.follower.announce, name, subject)

    @event
    def notify(self, name: Callable[..., Any], *args: object) -> None:
        """For the events that only checks care about."""
        self.checks.notify(name, *args)

    @event
    def after_backward(self, loss: Tensor, scaler: GradScaler | None) -> None:
        if scaler is not None:
            site = Stack.here() if self.adapter.user_steps else _NOWHERE
            self.checks.notify(Check.after_scaled_backward, scaler, site)
        self.checks.notify(Check.after_backward, loss)

    @event
    def begin_update(
        self, handle: Optimizer, scaler: GradScaler | None, *, can_veto: bool = True
    ) -> PendingUpdate | None:
        """None if this call belongs to an update that has begun already, or to an optimizer that is not ours."""
        optimizers = self.adapter.optimizers
        optimizer = handle if handle in optimizers else raw_optimizer(handle)
        if optimizer not in optimizers or (self.update is not None and not self.update.is_apart_from(optimizer)):
            return None
        site = Stack.here() if self.adapter.user_steps else _NOWHERE
        borrowed = self.inspector.borrowed.get(id(optimizer), ())
        update = PendingUpdate(
            optimizer, optimizers.index(optimizer), site, scaler, handle, borrowed, can_veto=can_veto
        )
        if isinstance(optimizer, torch.optim.LBFGS):
            update.rollback = self._attempt(SNAPSHOT, Rollback, optimizer)
        update.occasion = (self._steps * 16 + update.index) % 2**16
        if unshared := self.inspector.unshared:
            update.is_shared = optimizer not in unshared
            update.occasion -= sum(other in unshared for other in optimizers[: update.index])  # its peers lack those
        update.outer, update.copies_of, self.update = self.update, self.copies_of, update
        return update

    @event
    def measure(self, update: PendingUpdate, *, before_hooks: bool = False) -> None:
        """After backward and unscaling; before the user's hooks, and before clipping hides what the gradients were."""
        update.begin_evaluation(unscaled=id(update.optimizer) in self.scalers.unscaled)
        kept, deferral, update.is_inspected = self._kept, self._judge.deferral, self.inspector.is_inspecting
        if deferral is not None:
            self._judge.read_pending()
        if not self.checks.are_asleep or kept.recorder.copied_buffers:
            was_asleep = self.checks.are_asleep
            self.checks.notify(Check.before_read, update)
            self.checks.are_asleep = was_asleep
        try:
            update.waiting = kept.steps[:]
            update.steps = kept.steps[:] if self._may_be_routine else kept.feeding(update.index)
            if deferral is not None and before_hooks and self._may_defer() and deferral.admits(update):
                deferral.launch(update)
            else:
                update.take(update.launch()())
                may_pass = before_hooks and self._may_be_routine and self.control.skipped is None
                update.is_settled = may_pass and self.routine.passes(update)
            if update.is_settled:
                kept.stepped.add(update.index)
            elif before_hooks and self.adapter.edits_before_step:
                update.note_edits(counting=False)
        except Exception as error:
            self.supervisor.note(_READING, error)
            update.stats = None

    def _may_defer(self) -> bool:
        is_special = self.inspector.is_inspecting or self.control.skipped is not None or self._logs_this_batch()
        return self.control.agreement.is_implied and not (is_special or self.control.is_muted)

    @event
    def read_pending(self) -> None:
        """Judge a deferred update. It comes before anything that shows the state to others."""
        self._judge.read_pending()

    @event
    def note_edits(self, update: PendingUpdate, *, counting: bool) -> None:
        self._attempt(_READING, update.note_edits, counting=counting)

    @event
    def decide(self, update: PendingUpdate, *, after_hooks: bool = False) -> None:
        """Sets ``update.vetoed``, or raises `GradGuardError`."""
        try:
            self._kept.note_step(update.index)
            if after_hooks:
                by_hooks = self.adapter.edits_before_step and not self.adapter.clips_by_value
                update.read_again(unscaled=id(update.optimizer) in self.scalers.unscaled, by_hooks=by_hooks)
        except Exception as error:
            self.supervisor.note(_READING, error)
            update.stats = None  # they may be out of date
        self.announce("on_optimizer_step", update.optimizer)
        try:
            self._judge.decide(update) if update.is_shared else self._decide_unshared(update)
        except GradGuardError:
            self._attempt("taking back a step", self._abandon, update)
            raise

    def _decide_unshared(self, update: PendingUpdate) -> None:
        """With no word to the other ranks, unless it ends the run."""
        update.vetoed |= self.control.skipped is not None and update.can_veto
        self.checks.notify(Check.review, update)
        try:
            self.unshared_control.decide(update, update.occasion)
        except GradGuardError as error:
            self.peers.begin_failure()
            self.peers.end_failure(error.finding)
            self.peers.release(abort=True)
            raise
        finally:
            self.unshared_control.end_batch()

    def _abandon(self, update: PendingUpdate) -> None:
        if update.rollback is not None:
            update.rollback.restore()
        if update.scaler is not None:
            self.scalers.unscaled.clear()
            torch_private.forget_step(update.scaler)

    @event
    def end_update(self, update: PendingUpdate, *, completed: bool) -> None:
        self.update, update.outer = update.outer, None
        if update.after_step is not None:
            self._attempt("taking back a step", update.after_step)
        if update.is_settled or not completed:
            return
        if update.vetoed:
            self._attempt("clearing the gradients", update.clear_gradients)
            if update.rollback is not None:
                self._attempt("taking back a step", update.rollback.restore)
        elif not update.overflowed and update.steps:
            update.steps[-1].updates.append(update.index)
        self.checks.notify(Check.after_update, update)

    @event
    def on_error(
        self,
        error: Exception,
        *,
        in_step: bool = True,
        can_resume: Callable[[], bool] | None = None,
        may_be_caught: bool = False,
    ) -> bool:
        """Explain an error. One outside a step has nothing to replay, though a peer may know why.

        True if the step is to be skipped instead, which needs a front end that ``can_resume`` after it.
        """
        if error is self._last_error or isinstance(error, GradGuardError | StopIteration):
            return False
        if not devices.has_failed(self.adapter.device):
            self._judge.read_pending_before(error, is_alone=self.peers.world_size == 1)
        self._last_error, step = error, self._kept.latest
        self.routine.catch_up()
        if devices.is_kernel_failure(error) or devices.has_failed(self.adapter.device):
            answers = self.checks.ask(Check.explain_device_error, error)
        else:
            answers = self.checks.ask(Check.explain_error, error, in_step)

        def goes_on(finding: Finding) -> bool:
            is_skippable = step is not None and step.failure is not None and self.control.may_skip_failed(finding)
            return is_skippable and can_resume is not None and can_resume()

        may_skip = can_resume is not None and any(guard.action == "skip" for guard in self.replayer.policy.guards)
        with signals.held(), self.replayer.ending_run(not (may_skip or may_be_caught)):
            try:
                if self.responder.annotate(error, lambda: next(answers, None), goes_on):
                    self._last_error = None  # its traceback holds the step's tensors
                    return True
            except Exception as failure:
                if not devices.has_failed(self.adapter.device):
                    self.supervisor.note("the explanation of errors", failure)
        return False

    @event
    def skip_failed_step(self) -> None:
        """After `on_error` has said so, where the program steps its optimizers itself."""
        step = self._kept.steps[-1]
        for parameter, was_trainable in step.trainable:  # it may have toggled an optimizer
            parameter.requires_grad = was_trainable
        for optimizer in self.adapter.optimizers if step.losses or step.unread_losses else ():
            optimizer.zero_grad()
        self.control.skip_failed(step)

    @event
    def end_batch(self, *, is_last: bool = False) -> None:
        """``is_last`` of an epoch."""
        self.update, checks = None, self.checks
        if self.control.skipped is not None:
            self.control.end_batch()
        try:
            if not checks.are_asleep:
                checks.notify(Check.end_batch)
            if is_last:
                self._judge.read_pending()
            if self._steps >= self._next_checkup:
                self._checkup()
            elif len(self.responder.history.unreviewed) >= _REVIEWED_TOGETHER:
                self._review_history()
        finally:
            if checks.are_asleep:  # then none has asked it for anything
                self.follower.batch = None
            else:
                self.follower.end_batch()

    def discard_step(self) -> None:
        """After `end_batch`: the last step did no training, and the other ranks need not have had it."""
        self._steps -= 1
        del self._kept.steps[-1:]

    @event
    def end_fit(self) -> None:
        """After the last step."""
        self._judge.read_pending()
        if self._steps > self._last_checkup:
            self._checkup()
        self.checks.notify(Check.end_fit)
        self.peers.leave()

    def _review_history(self) -> None:
        self.routine.catch_up()
        self.checks.notify(Check.review_history, self.responder.history.take_unreviewed())

    def _checkup(self) -> None:
        self._judge.read_pending()
        least, most = _CHECKUP_GAPS
        self._last_checkup = steps = self._steps
        self._next_checkup = least if steps < least else steps + min(max(least, steps // 2), most)
        self._review_history()
        self.checks.notify(Check.checkup, steps)

    def _in_view_of_history(self, finding: Finding) -> Finding:
        return next(self.checks.ask(Check.in_view_of_history, finding), finding)

    @event
    def scan_state(self) -> bool | None:
        """Report new poison in the weights. Returns whether they are sound, or None if no check has looked."""
        self._judge.read_pending()
        if self._steps:
            self.checks.notify(Check.scan_state)
        return next(self.checks.ask(Check.state_is_sound), None)

    @property
    def skipped_steps(self) -> int:
        """How many the guard has skipped, without those that a scaler would have."""
        return sum(each.skips.total - each.skips.by_scaler_too for each in (self.control, self.unshared_control))

    def metrics(self) -> dict[str, float]:
        """Since the last call."""
        values = Counter({"skipped_steps": self.skipped_steps})
        for metrics in self.checks.ask(Check.metrics):
            values.update(metrics)
        failed, self._failures_logged = self.supervisor.failures > self._failures_logged, self.supervisor.failures
        active = self.peers.in_agreement and not (failed or self.control.is_muted)
        return {name: float(value) for name, value in values.items()} | {"active": float(active)}

    def state_dict(self) -> dict[str, Any]:
        self.routine.catch_up()
        parts = [*self.checks.ask(Check.state_dict), self.control.skips.state_dict()]
        return {key: value for part in parts for key, value in part.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.checks.notify(Check.load_state_dict, state)
        self.control.skips.load_state_dict(state)

    def close(self) -> None:
        self.responder.may_raise, self._last_error = False, None
        self.control.end_batch()
        self.checks.notify(Check.close)
        self.follower.end_batch()
        self._kept.clear()
        if self.control.skips.total and self.peers.rank == 0:
            say(self.control.skips.summary(self._publisher.skip_list))
        self.peers.close()
        forget_classes()

    def dismantle(self) -> None:
        """After `close`: break the cycles among the parts, so that the model is freed without a garbage collection."""
        for part in (self.checks, self.responder, self.replayer, self.inspector, self.scalers, self):
            vars(part).clear()
