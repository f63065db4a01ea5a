"""A session's handling of each optimizer update: open it, measure it, have it reviewed, and close it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.dispatch import Checks
from lightning_gradguard.checks.inspection import SNAPSHOT, Inspector
from lightning_gradguard.checks.roles import Check
from lightning_gradguard.checks.scaler.events import ScalerEvents
from lightning_gradguard.distributed.communicator import ABORTED, Communicator
from lightning_gradguard.finding import GradGuardError
from lightning_gradguard.gate import deferred
from lightning_gradguard.gate.gate import READING, Gate, Outcome
from lightning_gradguard.gate.recovery import Recovery
from lightning_gradguard.gate.roles import Part, Restorer, Rule
from lightning_gradguard.gate.rollback import Rollback
from lightning_gradguard.gate.update import Update
from lightning_gradguard.kinds import NONFINITE_KINDS
from lightning_gradguard.monitor.clipping import Clip
from lightning_gradguard.monitor.module_index import raw_optimizer
from lightning_gradguard.session.capture import announce_capture
from lightning_gradguard.source.stack import Stack
from lightning_gradguard.support import torch_private
from lightning_gradguard.support.uncompiled import uncompiled

_U = TypeVar("_U", bound=Update)

FOLLOWING, _CANCELLING = "following a live step", "cancelling an update"
_NOWHERE = Stack()
_NO_TENSORS: Sequence[Tensor] = ()


class Updates:
    """The part of a session that optimizer wrappers call. It measures and reviews an update, at once or a step late."""

    def __init__(
        self, context: Context, parts: Sequence[Part], checks: Checks, scalers: ScalerEvents, inspector: Inspector
    ) -> None:
        self._host, self._peers, self._weights = host, peers, weights = context.host, context.peers, context.weights
        self._step_buffer, self._follower, policy = context.step_buffer, context.follower, context.policy
        self._checks, self._scalers, self._inspector, self._reporter = checks, scalers, inspector, context.reporter
        self._supervisor, rules = context.reporter.supervisor, [part for part in parts if isinstance(part, Rule)]
        restorers = [part for part in parts if isinstance(part, Restorer)]
        self.recovery = Recovery(host, self._step_buffer, restorers, self._supervisor)
        gate_for = functools.partial(
            Gate,
            host,
            policy,
            rules=rules,
            history=context.history,
            weights=weights,
            replayer=context.replayer,
            recovery=self.recovery,
            reporter=context.reporter,
        )
        # An optimizer that the other ranks do not step has a gate with no peers, and a budget of its own for skips.
        self.gate, self.own_gate = gate_for(peers), gate_for(Communicator(peers.rank, peers.world_size))
        self.deferral: deferred.Deferral | None = None
        if deferred.suits(host, policy):
            self.deferral = deferred.Deferral(host, policy, weights, self._step_buffer, peers)
        self.current: Update | None = None  # the innermost that is under way
        self.step_number = 0  # how many steps have begun, which is the same on all ranks
        self.clips: list[Clip] = []  # a front end adds those that the program makes between backward and update
        self.logs = any(guard.log_statistics for guard in policy.guards)
        self._outer: list[Update | None] = []
        self._copies_of = host.parallelism.copies_of if host.sharded else None
        self._reads_buffers = policy.wants(*NONFINITE_KINDS)
        self._params_with_grad: dict[int, int] = {}  # in each optimizer's last update
        self._follower.hide(self, ("begin", "measure", "note_edits", "review", "end", "read_pending"))

    @uncompiled
    def begin(self, cls: type[_U], handle: Optimizer, scaler: GradScaler | None = None) -> _U | None:
        """Open an update. Return None if the call is part of an open update, or cannot be checked by this fit."""
        optimizers = self._host.optimizers
        optimizer = handle if handle in optimizers else raw_optimizer(handle)
        if optimizer not in optimizers or (self.current is not None and not self.current.is_apart_from(optimizer)):
            return None
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            announce_capture(optimizer)
            return None
        index = optimizers.index(optimizer)
        update = cls(optimizer, index, Stack.here() if self._host.user_steps else _NOWHERE, scaler, handle)
        update.model_parameters = self._inspector.model_parameters.get(id(optimizer), ())
        if isinstance(optimizer, torch.optim.LBFGS):
            update.rollback = self._supervisor.attempt(SNAPSHOT, Rollback, optimizer)
        if unshared := self._inspector.unshared:
            index -= sum(other in unshared for other in optimizers[:index])  # its peers lack those
        update.exchange_id = None if optimizer in unshared else (self.step_number * 16 + index) % 2**16
        self._outer = [] if self.current is None else self._outer  # a step that was never closed leaves some
        self._outer.append(self.current)
        self.current = update
        return update

    @uncompiled
    def measure(self, update: Update, *, before_hooks: bool = False, may_defer: bool = False) -> None:
        """Read an update's gradients, after backward and unscaling. If it ``may_defer``, that may come a step late."""
        buffer, deferral = self._step_buffer, self.deferral
        update.evaluations, update.clips = update.evaluations + 1, self.clips[:]
        update.stats, update.edited_late, update.unscaled = None, False, id(update.optimizer) in self._scalers.unscaled
        if deferral is not None and deferral.unread is not None:
            self.read_pending()
        scale_of = self._scalers.before_read(update) if self._scalers.is_used else update.scaler
        try:
            update.steps, others = buffer.take_for(update.index), _NO_TENSORS
            if self._reads_buffers and buffer.recorder.copied_buffers:
                update.buffers, others = self._weights.to_read(buffer.recorder.copied_buffers)
            if deferral is not None and may_defer and self._may_defer() and deferral.admits(update):
                deferral.launch(update, others)
            else:
                update.measure(buffer.steps, others, scale_of, self._copies_of)()
            if before_hooks and not update.is_deferred and self._host.edits_before_step:
                update.note_edits(counting=False)
        except Exception as error:
            self._supervisor.note(READING, error)
            update.stats = None

    @uncompiled
    def note_edits(self, update: Update, *, counting: bool) -> None:
        """Record the versions of an update's gradients. With ``counting``, flag any write since the last call."""
        self._supervisor.attempt(READING, update.note_edits, counting=counting)

    @uncompiled
    def review(self, update: Update, *, after_hooks: bool = False) -> Outcome:
        """Decide on a measured update. Unless the outcome is "apply", the update is cancelled when this returns."""
        try:
            if after_hooks and (stats := update.stats) is not None:
                if self._host.edits_before_step:
                    update.note_edits(counting=True)
                if update.edited_late or not (math.isfinite(stats.norm) or stats.found_inf):
                    update.measure_again(self._copies_of, unscaled=id(update.optimizer) in self._scalers.unscaled)
                    update.edited_late |= self._host.edits_before_step and self._host.clipping != "value"
        except Exception as error:
            self._supervisor.note(READING, error)
            update.stats = None  # they may be out of date
        if self._follower.tracer is not None:
            self._supervisor.attempt(FOLLOWING, self._follower.announce, "on_optimizer_step", update.optimizer)
        outcome = self._judge(update)
        if outcome.error is not None and update.scaler is not None:
            self._scalers.unscaled.clear()
            self._supervisor.attempt(_CANCELLING, torch_private.forget_step, update.scaler)
        return outcome

    @uncompiled
    def end(self, update: Update, *, completed: bool) -> None:
        """Close an update. It is ``completed`` unless the optimizer's step has raised."""
        self.current = self._outer.pop() if self._outer else None
        try:
            update.finish(completed=completed)
        except Exception as error:
            self._supervisor.note(_CANCELLING, error)
        if completed and not update.is_deferred:
            if update.was_applied and update.steps:
                update.steps[-1].updates.append(update.index)
            if self._checks.to_all or self._checks.watchers:
                self._checks.notify(Check.after_update, update)
        elif completed and update.scaler is not None and update.buffers and self._peers.world_size > 1:
            self.read_pending()  # the device cannot put these buffers back, and a callback may be about to read them

    @uncompiled
    def read_pending(self) -> None:
        """Read and decide on the deferred update, if any. Call this before other code can see the model's state."""
        if self.deferral is None or self.deferral.unread is None:
            return
        buffer, to_all = self._step_buffer, self._checks.to_all
        try:
            try:
                update = self.deferral.read()
            except Exception as error:
                self._supervisor.note(READING, error)
                return
            if not update.was_applied and buffer.previous in update.steps:
                self._supervisor.attempt("putting buffers back", buffer.restore_buffers)  # a later step has moved them
            buffer.turn_back_to(update.steps)
            if (stop := self._judge(update).error) is not None:
                raise stop
            if not (update.is_cancelled or update.overflowed):
                update.steps[-1].updates.append(update.index)
            if self._checks.to_all or self._checks.watchers:
                self._checks.notify(Check.after_update, update)
            if self.recovery.dropped is not None and not self.recovery.is_ending:
                self.recovery.end_batch()  # a skip does not reach into the running batch
        finally:
            self._checks.to_all = to_all
            buffer.stop_holding()

    def _judge(self, update: Update) -> Outcome:
        stats, checks = update.stats, self._checks
        if self._peers.is_aborted:
            return self._stop_after_abort(update)
        count = -1 if stats is None or stats.missing else len(stats.parameters)
        checks.to_all |= count <= 0 or count != self._params_with_grad.get(update.index)
        self._params_with_grad[update.index] = count
        try:
            if checks.to_all or checks.watchers:
                checks.notify(Check.before_update, update)
        except GradGuardError as error:
            return Outcome("stop", error)
        if update.exchange_id is not None:
            return self.gate.review(update, is_inspected=self._inspector.is_inspecting and not update.is_deferred)
        dropped = self.recovery.dropped
        outcome = self.own_gate.review(update, is_inspected=False)
        if dropped is None:
            self.recovery.end_batch()  # the other ranks go on with this batch
        if outcome.error is not None:
            self._peers.begin_failure()
            self._peers.end_failure(outcome.error.finding)
            self._peers.release(abort=True)
        return outcome

    def _stop_after_abort(self, update: Update) -> Outcome:
        """Stop before an update whose gradients may not have been reduced, with the finding behind the abort."""
        if update.can_cancel:
            self._supervisor.attempt(_CANCELLING, update.cancel)
        try:
            self._checks.explain(RuntimeError(ABORTED.summary), None, has_device_failed=False)  # raises for a deadlock
            self._reporter.stop(ABORTED)
        except GradGuardError as error:
            return Outcome("stop", error)

    def _may_defer(self) -> bool:
        for check in self._checks.gradient_readers:
            if check.watching:
                return False
        if self._inspector.is_inspecting or self.recovery.dropped is not None or self.gate.is_muted:
            return False
        return self.gate.agreement.is_implied and not (self.logs and self._host.logs_this_batch())
