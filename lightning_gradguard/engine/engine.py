"""The events of a fit, in the order in which they happen, each handed to the parts that care."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from lightning_gradguard.checks.graph import saved_tensors as graph_search
from lightning_gradguard.checks.graph.missing_grads import MissingGradCheck
from lightning_gradguard.checks.nonfinite.state import StateWatch
from lightning_gradguard.checks.progress.unoptimized import UnoptimizedParamCheck
from lightning_gradguard.checks.ranks.unused import DDPUnusedParamCheck
from lightning_gradguard.checks.scaler import misuse as scaling
from lightning_gradguard.checks.scaler.misuse import GradScalerCheck
from lightning_gradguard.core.live import Live
from lightning_gradguard.core.reporter import say
from lightning_gradguard.core.rollback import Rollback
from lightning_gradguard.engine.failures import Failures
from lightning_gradguard.engine.gate import Gate
from lightning_gradguard.engine.run import Run, Update
from lightning_gradguard.monitor.grad_stats import read_stats, stamp_of
from lightning_gradguard.monitor.module_index import raw_optimizer
from lightning_gradguard.monitor.norms import as_scalar
from lightning_gradguard.support import torch_private
from lightning_gradguard.trace.stack import Stack

_P = ParamSpec("_P")
_R = TypeVar("_R")

_FIRST_WATCHED = 3  # steps
_WATCH_AGAIN = 100, 1000  # at this step, and at every multiple of that
_NOWHERE = Stack()

SNAPSHOT, SENTINEL, STATE = "its snapshot", "reading the gradients", "the scan of the weights"
STRUCTURE, SCALER, LIVE = "the check for missing gradients", "the scaler's ledger", "following a live step"


def event(method: Callable[Concatenate[Engine, _P], _R]) -> Callable[Concatenate[Engine, _P], _R]:
    """The guard's own work is neither compiled with the user's step nor followed with it."""

    @functools.wraps(method)
    def unobserved(engine: Engine, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        tracer = engine.live.tracer
        if tracer is None or tracer.paused:
            return method(engine, *args, **kwargs)
        tracer.paused = True
        try:
            return method(engine, *args, **kwargs)
        finally:
            tracer.paused = False

    return torch_private.uncompiled(unobserved)


class Engine:
    def __init__(self, run: Run, adopt_scaler: Callable[[Any], None]) -> None:
        self.run = run
        self.live = Live(run)
        self.state = StateWatch(run)
        self.gate = Gate(run, self.state, self.live)
        self.scaling = GradScalerCheck(run)
        self.structure = MissingGradCheck(run, self.live)
        self.strays = UnoptimizedParamCheck(run)
        self.failures = Failures(run, self.state, self.scaling)
        self._reduction = DDPUnusedParamCheck(run)
        self.update: Update | None = None
        self._adopt_scaler = adopt_scaler
        self._has_scalers = run.host.scaler is not None
        self._steps = 0
        self._watch_next = False
        self._scans_state = run.policy.wants("nonfinite_state")
        self._audits = run.policy.wants("inplace_conflict") and run.policy.options("inplace_conflict").audit
        self._late_hooks = run.host.has_hooks("on_before_optimizer_step", "configure_gradient_clipping")
        # In automatic optimization Lightning makes these calls, unless the module has taken them over.
        self.has_sites = not run.host.automatic or run.host.has_hooks("optimizer_step")

    @event
    def site(self, *, always: bool = False) -> Stack:
        return Stack.here() if always or self.has_sites else _NOWHERE

    @event
    def begin_step(self, arguments: tuple[Any, ...]) -> None:
        run, number = self.run, self._steps
        self._steps += 1
        due = number < _FIRST_WATCHED or number == _WATCH_AGAIN[0] or number % _WATCH_AGAIN[1] == 0
        run.watching, self._watch_next = due or self._watch_next, False
        if run.watching:
            run.attempt(SNAPSHOT, self._watch)
        if not number and self._scans_state:
            run.attempt(STATE, self.state.begin)
        if run.attempt(SNAPSHOT, run.window.begin, arguments) is None:
            run.window.clear()
        if self.structure.suspects or self.live.is_tracing:
            run.attempt(LIVE, self.live.begin, arguments, self.structure.suspects)

    def _watch(self) -> None:
        self.run.module_index.refresh()
        found = self.run.window.recorder.survey()
        self.run.window.recorder.watch(found)
        for scaler in found.scalers if not self.run.host.compiled else ():
            self._adopt_scaler(scaler)
            self._has_scalers = True

    @event
    def watch_again(self) -> None:
        self._watch_next = True

    @event
    def end_step(self, output: Any) -> None:
        run, step = self.run, self.run.window.latest
        if self.live.tracer is not None:
            run.attempt(LIVE, self.live.note_output, output)
        if step is not None:
            run.attempt(SNAPSHOT, run.window.recorder.end, step)
        if self.gate.remedy.is_skipping:
            self.gate.remedy.end_step()

    @event
    def note_loss(self, loss: Tensor) -> None:
        """Before it is scaled."""
        self.run.attempt(SENTINEL, self._keep_loss, loss)
        if self.live.tracer is not None:
            self.run.attempt(LIVE, self.live.note_loss, loss)

    def _keep_loss(self, loss: Tensor) -> None:
        if (step := self.run.window.latest) is not None and isinstance(loss, Tensor) and loss.numel():
            step.unread_losses.append(as_scalar(loss))

    @event
    def before_scaled_backward(self) -> None:
        self.run.attempt(SCALER, self.scaling.before_backward)

    @event
    def after_scaled_backward(self, scaler: Any, site: Stack) -> None:
        self.run.attempt(SCALER, self.scaling.after_backward, scaler, site)

    @event
    def after_backward(self, loss: Tensor) -> None:
        run = self.run
        if self.live.tracer is not None:
            run.attempt(LIVE, self.live.note_backward)
        run.attempt(STRUCTURE, self.structure.note_backward, loss)
        if run.host.ddp is not None:
            run.attempt("the check for unused parameters", self._reduction.check, loss)

    @event
    def ledger(self, entry: Callable[..., None], *args: Any) -> None:
        self.run.attempt(SCALER, entry, *args)

    @event
    def begin_update(self, handle: Any, scaler: Any, *, by_lightning: bool) -> Update | None:
        """None if this call belongs to an update that has begun already, or to an optimizer that is not ours."""
        optimizer, optimizers = raw_optimizer(handle), self.run.host.optimizers
        if self.update is not None or optimizer not in optimizers:
            return None
        site = Stack.here() if self.has_sites else _NOWHERE
        self.update = Update(optimizer, optimizers.index(optimizer), site, scaler, by_lightning, handle)
        if isinstance(optimizer, torch.optim.LBFGS):
            self.update.rollback = self.run.attempt(SNAPSHOT, Rollback, optimizer)
        return self.update

    @event
    def measure(self, update: Update) -> None:
        """After backward and unscaling; before the user's hooks, and before clipping hides what the gradients were."""
        run = self.run
        update.reading, update.final, update.poisoned_buffers = None, None, []
        carrier = run.attempt(SCALER, self.scaling.prepare, update) if self._has_scalers else None
        run.attempt(SENTINEL, self._read, update, carrier or update.scaler)

    def _read(self, update: Update, scaler: Any) -> None:
        window = self.run.window
        unread = [step for step in window.steps if step.unread_losses]
        buffers = [
            (name, buffer)
            for name, slots, key in window.recorder.copied_buffers
            if (buffer := slots.get(key)) is not None and buffer.is_floating_point()
        ]
        losses = [loss for step in unread for loss in step.unread_losses]
        tensors = self.state.scanner.to_read(buffers)
        reading = read_stats(update.optimizer, losses, tensors, scaler, still_scaled=not update.unscaled)
        values = iter(reading.losses)
        for step in unread:
            step.losses += [next(values) for _ in step.unread_losses]
            step.unread_losses.clear()
        update.poisoned_buffers = self.state.scanner.among_buffers(buffers, reading.buffer_norms)
        update.reading = reading
        if self._late_hooks and update.by_lightning:
            update.stamp = stamp_of(reading.parameters)

    @event
    def around_clipping(self, *, before: bool) -> None:
        """Lightning's own clipping keeps finite gradients finite, so it is no reason to read them again."""
        update = self.update
        if update is not None and update.reading is not None and update.stamp is not None:
            stamp = stamp_of(update.reading.parameters)
            update.edited_late |= before and stamp != update.stamp
            update.stamp = stamp

    @event
    def decide(self, update: Update) -> None:
        run, remedy = self.run, self.gate.remedy
        run.attempt(SENTINEL, self._read_again, update)
        if self._has_scalers:
            run.attempt(SCALER, self.scaling.review, update)
        run.attempt(STRUCTURE, self.structure.note_update, update)
        run.attempt("the check for unoptimized parameters", self.strays.note_update)
        if self.live.tracer is not None:
            run.attempt(LIVE, self.live.note_update, update.optimizer)
        if remedy.is_skipping:
            remedy.veto(update)  # the rest of a skipped batch goes with it
        self.gate.decide(update, (self._steps * 16 + update.index) % 2**16)
        run.window.note_step(update.index)

    def _read_again(self, update: Update) -> None:
        reading = update.reading
        if reading is None or not update.by_lightning:
            return
        if update.stamp is not None:
            update.edited_late |= stamp_of(reading.parameters) != update.stamp
        if update.edited_late or not (math.isfinite(reading.norm) or reading.found_inf):
            unscaled = update.unscaled or bool(update.scaler and torch_private.inf_record(update.scaler, update.handle))
            update.unscaled = unscaled
            update.final = read_stats(update.optimizer, (), (), update.scaler, still_scaled=not unscaled)
            update.edited_late |= self._late_hooks and not self.run.host.clips_by_value

    @event
    def end_update(self, update: Update, *, completed: bool) -> None:
        run, step, self.update = self.run, self.run.window.latest, None
        if not completed:
            return
        if update.vetoed and update.rollback is not None:
            update.rollback.restore()
        if self._has_scalers:
            run.attempt(SCALER, self.scaling.after_step, update)
        if step is not None and not (update.vetoed or update.overflowed):
            step.updates.append(update.index)
        if self._scans_state and not self.gate.remedy.has_let_harm_through:
            run.attempt(STATE, self.state.after_update, update)

    @event
    def on_error(self, error: Exception) -> None:
        self.failures.on_error(error)

    @event
    def on_outside_error(self, error: Exception) -> None:
        """From a hook or the loop: nothing of this step's to replay, though a peer may know why."""
        self.failures.on_error(error, explain=any(text in str(error) for text in scaling.MESSAGES))

    @event
    def end_batch(self) -> None:
        run, step = self.run, self.run.window.latest
        self.gate.remedy.end_batch()
        run.attempt(STRUCTURE, self.structure.end_batch)
        self.live.end()
        if self._audits and run.watching and step is not None and run.why_no_replay(step) is None:
            for finding in run.diagnose("inplace_conflict", graph_search.audit, run, step) or ():
                run.report(run.stamp(finding))

    @event
    def end_run(self) -> None:
        run = self.run
        run.attempt(STRUCTURE, self.structure.end_run)
        run.attempt("the check for unoptimized parameters", self.strays.judge)
        self.is_poisoned()

    @event
    def is_poisoned(self, *, may_raise: bool = True) -> bool:
        """Scan the weights now, and report what is new."""
        if self.gate.remedy.has_let_harm_through:
            return bool(self.run.attempt(STATE, self.state.new_poison)) or self.state.ruined
        if self._scans_state and self._steps:
            self.run.attempt(STATE, self.state.check, may_raise=may_raise)
        return self.state.ruined

    def close(self) -> None:
        remedy = self.gate.remedy
        remedy.end_batch()
        self.live.end()
        self.run.window.clear()
        if remedy.skips.total and self.run.peers.rank == 0:
            say(remedy.skips.summary())
        self.run.peers.close()
