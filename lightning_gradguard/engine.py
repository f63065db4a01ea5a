"""The events of a fit, in the order in which they happen, each handed to the checks."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_gradguard.checks import make_checks
from lightning_gradguard.core.adapter import Adapter
from lightning_gradguard.core.check import Check
from lightning_gradguard.core.control import UpdateControl
from lightning_gradguard.core.dispatch import Checks
from lightning_gradguard.core.follower import Follower
from lightning_gradguard.core.responder import Responder
from lightning_gradguard.core.rollback import Rollback
from lightning_gradguard.core.update import PendingUpdate
from lightning_gradguard.distributed.communicator import Communicator
from lightning_gradguard.finding import GradGuardError
from lightning_gradguard.monitor.history import History
from lightning_gradguard.monitor.module_index import raw_optimizer
from lightning_gradguard.monitor.norms import as_scalar
from lightning_gradguard.options import Policy
from lightning_gradguard.replay.replayable import Moment
from lightning_gradguard.replay.replayer import Replayer
from lightning_gradguard.report.publisher import Publisher, say
from lightning_gradguard.support import devices, signals, torch_private
from lightning_gradguard.trace.stack import Stack

_P = ParamSpec("_P")
_R = TypeVar("_R")

_FIRST_INSPECTED = 3  # steps
_INSPECT_AGAIN = 100, 1000  # at this step, and at every multiple of that
_NOWHERE = Stack()
_SNAPSHOT, _READING, _FOLLOWING = "its snapshot", "reading the gradients", "following a live step"


def event(method: Callable[Concatenate[Engine, _P], _R]) -> Callable[Concatenate[Engine, _P], _R]:
    """The guard's own work is neither compiled with the user's step nor followed with it."""

    @functools.wraps(method)
    def unobserved(engine: Engine, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        tracer = engine.follower.tracer
        if tracer is None or tracer.paused:
            return method(engine, *args, **kwargs)
        tracer.paused = True
        try:
            return method(engine, *args, **kwargs)
        finally:
            tracer.paused = False

    return torch_private.uncompiled(unobserved)


class Engine:
    """What a front end calls. It builds the parts of one fit, and knows no kind of fault."""

    def __init__(self, adapter: Adapter, policy: Policy, peers: Communicator, publisher: Publisher) -> None:
        self.adapter, self.peers = adapter, peers
        self.responder = Responder(policy, peers, publisher, History(adapter.module_index), adapter.device, self._now)
        self.supervisor = supervisor = self.responder.supervisor
        self.replayer = Replayer(adapter, policy, peers.gather_for, functools.partial(supervisor.note, "a diagnosis"))
        self.follower = Follower(adapter)
        checks = make_checks(adapter, policy, peers, self.replayer, self.follower, self.responder.stop)
        self.checks = Checks(checks, supervisor, self.responder.report)
        self.control = UpdateControl(adapter, policy, peers, self.checks, self.responder, self.replayer)
        self.update: PendingUpdate | None = None
        self.on_scaler: Callable[[GradScaler], None] = lambda scaler: None  # told of those that the program owns
        self.resumed_from: str | None = None
        self._kept, self._attempt = self.replayer.kept, supervisor.attempt
        self._steps = self._failures_logged = 0
        self._sizes: list[int] = []
        self._borrowed: dict[int, list[Tensor]] = {}
        self._unscaled: dict[int, GradScaler] = {}  # by the optimizer's id
        self._last_error: Exception | None = None

    def _now(self) -> Moment:
        return self.adapter.moment() if (step := self._kept.latest) is None else step.moment

    @event
    def site(self, *, always: bool = False) -> Stack:
        """Where the user's code is now, if it is the one that makes such calls."""
        return Stack.here() if always or self.adapter.user_steps else _NOWHERE

    @event
    def begin_step(self, arguments: tuple[Any, ...]) -> None:
        number, recorder = self._steps, self._kept.recorder
        self._steps += 1
        due = number < _FIRST_INSPECTED or number == _INSPECT_AGAIN[0] or number % _INSPECT_AGAIN[1] == 0
        inspecting = bool(self._attempt(_SNAPSHOT, self._has_grown)) or due
        if inspecting:
            self._attempt(_SNAPSHOT, self._inspect)
        if (step := self._attempt(_SNAPSHOT, self._kept.begin)) is None:
            self._kept.clear()
            return
        self._attempt(_SNAPSHOT, recorder.keep_state, step)
        if self.adapter.unreplayable is None:
            self._attempt(_SNAPSHOT, recorder.keep_arguments, step, arguments)
        self.follower.batch = arguments[0] if arguments else None
        self.checks.notify(Check.begin_step, step, inspecting)
        if not number and self.resumed_from and next(self.checks.ask(Check.state_is_sound), False):
            self.responder.clean_checkpoint = self.resumed_from

    def _has_grown(self) -> bool:
        """Whether an optimizer has been replaced or given more parameters, which often come with new layers."""
        sizes = [
            n for each in self.adapter.optimizers for n in (id(each), *[len(g["params"]) for g in each.param_groups])
        ]
        before, self._sizes = self._sizes, sizes
        return before != sizes

    def _inspect(self) -> None:
        index, optimizers, recorder = self.adapter.module_index, self.adapter.optimizers, self._kept.recorder
        index.refresh()
        self._borrowed = {id(optimizer): index.borrowed_by(optimizer, optimizers) for optimizer in optimizers}
        found = recorder.survey()
        for scaler in found.scalers if not self.adapter.compiled else ():
            self.on_scaler(scaler)
        recorder.inspect(found)

    @event
    def end_step(self, output: object) -> None:
        if self.follower.tracer is not None:
            self._attempt(_FOLLOWING, self.follower.note_output, output)
        if (step := self._kept.latest) is not None:
            self._attempt(_SNAPSHOT, self._kept.recorder.end, step)
        if self.control.skipped is not None and not self.adapter.automatic:
            # A manual step goes on after a skip, and its later forward passes move the buffers again.
            self._attempt("putting buffers back", self._kept.restore_buffers, self.control.skipped)

    @event
    def note_loss(self, loss: Tensor) -> None:
        """Before it is scaled."""
        self._attempt(_READING, self._keep_loss, loss)
        if not self.adapter.automatic:
            self.announce("on_loss", loss)

    def _keep_loss(self, loss: Tensor) -> None:
        if (step := self._kept.latest) is not None and isinstance(loss, Tensor) and loss.numel():
            step.unread_losses.append(as_scalar(loss))

    def announce(self, name: str, subject: object) -> None:
        """Tell the observers of a step that is being followed."""
        if self.follower.tracer is not None:
            self._attempt(_FOLLOWING, self.follower.announce, name, subject)

    @event
    def notify(self, name: Callable[..., Any], *args: object) -> None:
        """For the events that only checks care about."""
        self.checks.notify(name, *args)

    @event
    def after_unscale(self, scaler: GradScaler, handle: Optimizer) -> None:
        self._unscaled[id(raw_optimizer(handle))] = scaler
        self.announce("on_unscale", raw_optimizer(handle))
        self.checks.notify(Check.after_unscale, handle)

    @event
    def after_scale_update(self, scaler: GradScaler, site: Stack) -> None:
        self._unscaled = {key: other for key, other in self._unscaled.items() if other is not scaler}
        self.checks.notify(Check.after_scale_update, scaler, site)

    @event
    def begin_update(
        self, handle: Optimizer, scaler: GradScaler | None, *, can_veto: bool = True
    ) -> PendingUpdate | None:
        """None if this call belongs to an update that has begun already, or to an optimizer that is not ours."""
        optimizer, optimizers = raw_optimizer(handle), self.adapter.optimizers
        if self.update is not None or optimizer not in optimizers:
            return None
        site, borrowed = Stack.here() if self.adapter.user_steps else _NOWHERE, self._borrowed.get(id(optimizer), ())
        update = PendingUpdate(
            optimizer, optimizers.index(optimizer), site, scaler, handle, borrowed, can_veto=can_veto
        )
        if isinstance(optimizer, torch.optim.LBFGS):
            update.rollback = self._attempt(_SNAPSHOT, Rollback, optimizer)
        self.update = update
        return update

    @event
    def measure(self, update: PendingUpdate, *, before_hooks: bool = False) -> None:
        """After backward and unscaling; before the user's hooks, and before clipping hides what the gradients were."""
        steps = self._attempt(_SNAPSHOT, self._kept.feeding, update.index) or []
        update.begin_evaluation(steps, unscaled=id(update.optimizer) in self._unscaled)
        self.checks.notify(Check.before_read, update)
        if (read := self._attempt(_READING, update.launch, self._kept.steps)) is not None:
            self._attempt(_READING, read)
        if before_hooks and self.adapter.edits_before_step:
            self._attempt(_READING, update.note_edits, counting=False)

    @event
    def note_edits(self, update: PendingUpdate, *, counting: bool) -> None:
        self._attempt(_READING, update.note_edits, counting=counting)

    @event
    def decide(self, update: PendingUpdate, *, after_hooks: bool = False) -> None:
        """Sets ``update.vetoed``, or raises `GradGuardError`."""
        if after_hooks:
            by_hooks = self.adapter.edits_before_step and not self.adapter.clips_by_value
            unscaled, failures = id(update.optimizer) in self._unscaled, self.supervisor.failures
            self._attempt(_READING, update.read_again, unscaled=unscaled, by_hooks=by_hooks)
            if self.supervisor.failures > failures:
                update.stats = None  # they may be out of date
        self.announce("on_optimizer_step", update.optimizer)
        try:
            self.checks.notify(Check.review, update)
            self.control.decide(update, (self._steps * 16 + update.index) % 2**16)
        except GradGuardError:
            self._attempt("taking back a step", self._abandon, update)
            raise
        finally:
            self._attempt(_SNAPSHOT, self._kept.note_step, update.index)

    def _abandon(self, update: PendingUpdate) -> None:
        if update.rollback is not None:
            update.rollback.restore()
        if update.scaler is not None:
            self._unscaled.clear()
            torch_private.forget_step(update.scaler)

    @event
    def end_update(self, update: PendingUpdate, *, completed: bool) -> None:
        self.update = None
        if not completed:
            return
        if update.vetoed:
            self._attempt("clearing the gradients", update.zero_gradients)
            if update.rollback is not None:
                self._attempt("taking back a step", update.rollback.restore)
        elif not update.overflowed and (step := self._kept.latest) is not None:
            step.updates.append(update.index)
        self.checks.notify(Check.after_update, update)

    @event
    def on_error(self, error: Exception, *, in_step: bool = True) -> None:
        """An error outside a step has nothing to replay, though a peer may know why."""
        if error is self._last_error or isinstance(error, GradGuardError | StopIteration):
            return
        self._last_error = error
        if not devices.has_failed(self.adapter.device):
            answers = self.checks.ask(Check.explain_error, error, in_step)
        else:
            answers = iter(())
        with signals.held():
            try:
                self.responder.annotate(error, lambda: next(answers, None))
            except Exception as failure:
                if not devices.has_failed(self.adapter.device):
                    self.supervisor.note("the explanation of errors", failure)

    @event
    def end_batch(self) -> None:
        self.update = None
        self.control.end_batch()
        try:
            self.checks.notify(Check.end_batch)
        finally:
            self.follower.end_batch()

    @event
    def scan_state(self) -> bool | None:
        """Report new poison in the weights. Returns whether they are sound, or None if no check has looked."""
        if self._steps:
            self.checks.notify(Check.scan_state)
        return next(self.checks.ask(Check.state_is_sound), None)

    def metrics(self) -> dict[str, float]:
        """Since the last call."""
        values = Counter({"skipped_steps": self.control.skips.total - self.control.skips.by_scaler_too})
        for metrics in self.checks.ask(Check.metrics):
            values.update(metrics)
        failed, self._failures_logged = self.supervisor.failures > self._failures_logged, self.supervisor.failures
        active = self.peers.in_agreement and not (failed or self.control.is_muted)
        return {name: float(value) for name, value in values.items()} | {"active": float(active)}

    def state_dict(self) -> dict[str, Any]:
        parts = [*self.checks.ask(Check.state_dict), self.control.skips.state_dict()]
        return {key: value for part in parts for key, value in part.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.checks.notify(Check.load_state_dict, state)
        self.control.skips.load_state_dict(state)

    def close(self) -> None:
        self.responder.may_raise, self._last_error = False, None
        self.control.end_batch()
        self.follower.end_batch()
        self._kept.clear()
        if self.control.skips.total and self.peers.rank == 0:
            say(self.control.skips.summary())
        self.peers.close()
