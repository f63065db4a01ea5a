"""Tracking the training of one thread: its fits, its steps, and the updates that belong to no step."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_gradguard.finding import Finding, GradGuardError
from lightning_gradguard.frontends.last_resort import LastResort
from lightning_gradguard.frontends.loop import tape
from lightning_gradguard.frontends.loop.adapter import LoopAdapter
from lightning_gradguard.frontends.loop.call import Call
from lightning_gradguard.frontends.loop.copies import Origin
from lightning_gradguard.frontends.loop.fit import LoopFit
from lightning_gradguard.frontends.loop.fits import Fits
from lightning_gradguard.frontends.loop.interception import Interception
from lightning_gradguard.frontends.loop.libraries import library_callers
from lightning_gradguard.frontends.loop.lifecycle import Lifecycle
from lightning_gradguard.frontends.loop.members import likely_variables
from lightning_gradguard.frontends.loop.parts import Given
from lightning_gradguard.frontends.loop.supervision import supervised
from lightning_gradguard.frontends.loop.taping import Taping
from lightning_gradguard.frontends.optimizer_hooks import Arguments
from lightning_gradguard.monitor.clipping import Clip
from lightning_gradguard.monitor.draws import Draw
from lightning_gradguard.monitor.module_index import raw_optimizer
from lightning_gradguard.options import Options, Policy
from lightning_gradguard.replay.stage import is_out_of_memory
from lightning_gradguard.replay.step import Step
from lightning_gradguard.report.publisher import Publisher
from lightning_gradguard.report.supervisor import Supervisor
from lightning_gradguard.session.capture import announce_capture
from lightning_gradguard.support.devices import is_capturing
from lightning_gradguard.support.patches import Patches
from lightning_gradguard.support.tensors import tensors_in
from lightning_gradguard.support.torch_private import transparent
from lightning_gradguard.support.uncompiled import uncompiled

MOST_UPDATES = 16  # in one step, such as a critic's before the generator's
NO_LOOP = "no loop was recognised around this update, so there is no step to run again"
_TOO_LONG = "what was taken for the step holds the updates of several, as a loop over epochs does"
# What torch raises, and what programs raise on a bad value. Other exceptions are how a program leaves its loop.
_FAULTS = (RuntimeError, ValueError, IndexError, AssertionError, ArithmeticError)


class StepFinder(Protocol):
    """A tracker of running loop iterations, any of which may turn out to be a training step."""

    def claim(self, roots: Sequence[Tensor]) -> bool:
        """Try to begin a step for a backward pass, or for an update if ``roots`` is empty. Return whether it began."""

    def widen(self) -> bool:
        """Try to make the iteration around the last steps the step, before an update that follows them."""

    def snapshots(self) -> list[Step]: ...

    def reset(self) -> None:
        """Drop all snapshots, because another fit begins."""


class Tracker:
    """Receives one thread's backward passes and updates, and assigns each to a step of a fit."""

    fit: LoopFit | None = property(attrgetter("fits.current"))  # type: ignore[assignment]  # with no Python frame

    def __init__(self, options: Options, given: Given, record: Callable[[Finding], None]) -> None:
        self.interception, self._given, self.policy = Interception.acquire(), given, Policy([options])
        self.publisher = Publisher(self.policy, str(Path.cwd() / "gradguard"), record)
        self.supervisor = Supervisor(torch.device("cpu"), self._report)
        self._last_resort = LastResort(self.policy, record)
        self.tracker = self  # for `supervised`
        self.fits = Fits()
        self.lifecycle = Lifecycle(self, self.policy, self.publisher, has_one_fit=bool(given.optimizers))
        self.finder: StepFinder | None = None
        self.patches, self.taping = Patches(), Taping(self)
        self.is_paused = self.is_stopped = self.is_evaluating = False
        self.has_stepped_by_hand = False  # there was a backward pass in a fit with no optimizer
        self.has_failed = False  # the guard has raised, and minds no other loop until its own goes on
        self.running = 0
        self.updates = self.cancelled = 0  # all that were checked; and those that came after the fit was stopped
        self._last_error: GradGuardError | None = None  # of last checks that were made where nothing may raise
        self._sees_errors, self._failed_event = False, 0
        self._thread = threading.get_ident()
        self._replaced = self.interception.add_listener(self)
        if (failure := self.interception.listeners.failure) is not None:
            self.supervisor.note("listening to torch", failure)

    @property
    @transparent
    def is_idle(self) -> bool:
        interception = self.interception
        return self.is_paused or threading.get_ident() in interception.replaying or not interception.is_in_its_process

    @property
    def step(self) -> Call | None:
        """The step that is open, or None if there is none or only a placeholder."""
        fit = self.fit
        return fit.call if fit and fit.is_in_step and not fit.call.is_stand_in else None

    def pause(self) -> None:
        """End the running fit, since another guard takes over the thread."""
        self.is_paused = True
        self.supervisor.attempt("ending the fit", self.lifecycle.end_current)

    def resume(self) -> None:
        self.is_paused = False

    def adapter_for(self, call: Call, *, thorough: bool = False) -> LoopAdapter:
        taken = self.fits.shared.adapter.optimizers if self.fits.shared is not None else ()
        return LoopAdapter(call, self._given, self.interception, taken, thorough=thorough)

    def begin_step(self, call: Call, batch: object, *, sees_errors: bool, snapshot: Step | None = None) -> LoopFit:
        """Begin a step, and return its fit. A caller that ``sees_errors`` passes the step's error to `end_step`."""
        if self.fit is not None and self.fit.is_in_batch:
            self.fit.end_batch()
        self.running, self.publisher.has_raised = 0, self.publisher.has_raised and call.is_stand_in
        fit = self.lifecycle.fit_for(call)
        fit.adapter.is_stopped |= self.is_stopped
        fit.begin_step(call, batch, fit.clock.tick(call), snapshot=snapshot)
        self._sees_errors = sees_errors
        if call.block is not None and call.block.calls_next:
            self.taping.shadow_next(call.globals)
        if snapshot is not None or call.is_stand_in:
            fit.follow(is_possible=False)
        return fit

    def widen_step(self, call: Call, snapshot: Step, count: int) -> None:
        assert self.fit is not None
        self.fit.widen_step(call, snapshot, count)
        self._sees_errors = True

    @supervised
    def end_step(self, error: BaseException | None = None) -> bool:
        """End the open step. Return True if it was skipped for its error, which the caller must then suppress."""
        fit = self.fit
        assert fit is not None
        fit.stop_following()
        goes_on = error is not None and self.explain(error, in_step=True, can_resume=True)
        self.cancelled += goes_on and fit.adapter.is_stopped
        self.is_stopped |= fit.adapter.is_stopped
        if error is not None and not goes_on:
            fit.end_step()
        elif fit.call.updates or not fit.call.events:
            fit.end_batch()
        else:
            fit.end_step()  # its update may follow outside it
        return goes_on

    def explain(self, error: BaseException, *, in_step: bool, can_resume: bool = False) -> bool:
        fit = self.fit
        if fit is None or not isinstance(error, _FAULTS if in_step else Exception):
            return False
        fit.call.ends_after_events |= in_step and id(error) != self._failed_event
        return fit.explain(error, in_step=in_step, can_resume=can_resume)

    def raise_swallowed(self) -> None:
        """Raise again a `GradGuardError` that the loop caught, as loops catch any `RuntimeError` to survive OOM."""
        if (fit := self.fit) is not None and (error := fit.session.reporter.last_error) is not None:
            fit.session.reporter.last_error = None
            if fit.call.block is not None and not fit.call.block.expects_stop:
                raise error

    def forget_steps(self) -> None:
        """Drop the snapshots of running loops, because another fit begins, which may use other loops."""
        if self.finder is not None:
            self.finder.reset()

    def close(self, *, is_complete: bool) -> None:
        self.interception.remove_listener(self._thread, self, self._replaced)
        with contextlib.ExitStack() as finish:
            finish.callback(self.interception.release)
            finish.callback(self.patches.undo)
            finish.callback(tape.drop_handler, self._thread)
            for fit in self.fits:
                finish.callback(self.supervisor.attempt, "ending the fit", self.fits.end, fit, is_complete=is_complete)
        if self._last_error is not None and is_complete:
            raise self._last_error

    @supervised
    def on_new_optimizer(self, optimizer: Optimizer) -> None:
        """End the current fit if the new optimizer trains a different model."""
        if self._leaves_alone(optimizer):
            return
        if (step := self.step) is not None and step.place() is not None:
            return
        if (fit := self.fit) is not None and fit.adapter.parts.overlaps(optimizer):
            self.fits.held = fit  # the program may be about to drop the optimizer that holds it
        else:
            self.is_stopped = False
            self.lifecycle.end_current()
        self.forget_steps()

    @uncompiled
    def on_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        """Make sure that an optimizer's step is checked. torch's global hook calls this before the instance's hooks."""
        if is_capturing():
            announce_capture(optimizer)
        elif not self._is_covered(optimizer):
            if self._leaves_alone(optimizer):
                return None
            self._adopt(optimizer)
        is_left_out = self.supervisor.failures and not self._is_covered(optimizer)
        return self._last_resort.before_step(optimizer, args, kwargs) if is_left_out else None

    def _leaves_alone(self, optimizer: Optimizer) -> bool:
        """Pause a `LoopGuard` whose error has ended its loop, when the program turns to another optimizer."""
        is_announced = self.finder is None and self.fit is not None and not self.fit.call.is_stand_in
        if is_announced and self.fits.of(optimizer) is None and self.publisher.has_raised:
            self.is_paused = self.has_failed = True
        return self.is_paused

    def _is_covered(self, optimizer: Optimizer) -> bool:
        if (known := self.fits.of(optimizer)) is None:
            return any(fit.adapter.parts.drives(optimizer) for fit in self.fits)
        return known.hooks.covers(optimizer)

    @supervised
    def _adopt(self, optimizer: Optimizer) -> None:
        self.interception.note_optimizer(optimizer)
        if self.fit is None:
            self._require_step(())
        if self.fit is not None:
            self.fit.adopt_optimizer(optimizer)

    @supervised
    def on_scale(self, scaler: GradScaler, outputs: object) -> bool:
        """Record that a scaler is scaling a loss. Return whether the scaler has only now been wrapped."""
        if not (roots := [tensor for tensor in tensors_in(outputs) if tensor.requires_grad]):
            return False
        if (fit := self._require_step(roots)) is None or fit.adapter.parts.engines:  # an engine reads its own scaler
            return False
        fit.note_scale()
        is_new = not fit.hooks.covers(scaler)
        fit.adopt_scaler(scaler)
        return is_new

    @supervised
    def on_end_of_process_group(self) -> None:
        """End the shared fit, to release the group and its store, unless an error in flight may need explaining."""
        if sys.exception() is None:
            try:
                self.fits.end(self.fits.shared, is_complete=True)
            except GradGuardError as error:
                self._last_error = error

    def on_wrap(self, fit: LoopFit, optimizer: Optimizer) -> None:
        self.fits.claim(fit, optimizer)

    @supervised
    def before_loader_batch(self) -> None:
        self.is_evaluating = False
        if self.fit is not None and self.fit.held_out.is_open:
            self.fit.held_out.end()

    @supervised
    def on_loader_batch(self, iterator: object, batch: object, origin: Origin | None) -> None:
        if (step := self.step) is not None and not tape.is_answering() and step.place():
            step.drew_batches = True
        elif (fit := self.fit) is not None and origin is not None and (loader := origin.loader()) is not None:
            dataset = getattr(loader, "dataset", None)
            for draw in fit.call.draws:
                if getattr(draw.loader, "dataset", None) is dataset:
                    return
            if fit.call.draws or not torch.is_grad_enabled():  # or it may be the one that the steps' batches come from
                self.is_evaluating = True
                fit.held_out.begin(iterator, batch, Draw("batch", "loader", loader, origin.indices, False))

    @supervised
    def on_end_of_loader(self) -> None:
        if (fit := self.fit) is not None:
            fit.passes.note_last_batch()
            if self.finder is None and self._place_in_step() is None:  # a finder knows when its loops end
                fit.after_loop()

    @supervised
    def on_loader_error(self, error: Exception) -> tuple[object] | None:
        return None if self.fit is None else self.fit.session.errors.substitute(error)

    @supervised
    def before_backward(self, roots: tuple[Tensor, ...]) -> None:
        fit = self.fit
        is_placed = fit is not None and fit.is_in_step and not fit.call.is_stand_in and fit.call.place() is not None
        if (fit := fit if is_placed else self._require_step(roots)) is not None:
            fit.before_backward(roots)

    @supervised
    def after_backward(self, roots: tuple[Tensor, ...]) -> None:
        if (fit := self.fit) is not None and fit.is_in_step:
            self.has_stepped_by_hand |= not fit.adapter.optimizers
            fit.session.after_backward(roots[0])
            if fit.session.updates.current is None and not fit.hooks.are_wrapped():
                fit.wrap_optimizers()

    @supervised
    def on_no_grad(self) -> contextlib.ExitStack | None:
        if (fit := self.fit) is None or fit.session.updates.current is not None or torch.jit.is_tracing():
            return None
        is_in_step = self._place_in_step() is not None
        may_follow = not (is_in_step or fit.held_out.is_open)
        return fit.passes.begin_without_gradients(
            may_follow=may_follow, may_serve_step=is_in_step and not fit.call.updates
        )

    @supervised
    def on_save(self, saved: object, file: object) -> tuple[str, Callable[[], object]] | None:
        for fit in self.fits:
            if (save := fit.saves.before_save(saved, file)) is not None:
                noted = functools.partial(fit.session.attempt, "noting a checkpoint", fit.saves.after_save)
                return save.path, functools.partial(noted, save, fit.global_step)
        return None

    def metrics(self) -> dict[str, float]:
        """Return the current fit's values for a logger, with the skipped steps of all fits."""
        if (fit := self.fit) is None:
            return {}
        values = fit.session.metrics()
        values["skipped_steps"] += sum(each.session.skipped_steps for each in self.fits) - fit.session.skipped_steps
        return {f"gradguard/{name}": value for name, value in values.items()}

    @transparent
    def clips(self) -> list[Clip] | None:
        return None if (fit := self.fit) is None else fit.session.updates.clips

    @supervised
    def on_backward_error(self, error: Exception) -> None:
        self._failed_event = id(error)
        if not (self.step is not None and self._sees_errors) and not is_out_of_memory(error):
            self.explain(error, in_step=self.fit is not None and self.fit.is_in_step)

    @supervised
    def on_update_error(self, error: Exception) -> None:
        self.on_backward_error(error)

    @supervised
    def before_update(self, fit: LoopFit, optimizer: Optimizer) -> bool:
        """Find the step that an update belongs to. Return False if it comes from another thread that trains."""
        if threading.get_ident() != self._thread and self.interception.is_training_thread():
            return False
        fit.updates += not (unshared := fit.session.inspector.unshared) or raw_optimizer(optimizer) not in unshared
        if fit.session.updates.current is not None:  # it is a part of that one
            return True
        self.updates, self.running = self.updates + 1, id(optimizer)
        if fit is not self.fit:
            if self._place_in_step() is not None:
                return True
            self.fits.turn_to(fit)
        if optimizer not in fit.adapter.optimizers and "param_groups" in vars(optimizer):
            self._adopt(optimizer)  # a scaler's step, which may never call the optimizer's
        call = fit.call
        if (place := call.place() if fit.is_in_step and not call.is_stand_in else None) is None:
            if call.events and not call.is_stand_in and all(id(optimizer) != done for done, _ in call.updates):
                fit.end_step()
                if self.finder is not None:
                    self.finder.widen()
            else:
                self._require_step(())
        call, key = fit.call, (id(optimizer), place)
        takes_turns = len(fit.adapter.optimizers) > 1 and not call.drew_batches
        if place and ((key in call.updates and not takes_turns) or len(call.updates) >= MOST_UPDATES):
            call.refusal, call.is_too_long = _TOO_LONG, True
        call.events += fit.is_in_step
        call.updates.append(key)
        return True

    @uncompiled
    def after_update(self, fit: LoopFit) -> None:
        """Count an update that has been applied or cancelled."""
        fit.clock.pass_has_updated = fit.clock.step_has_updated = True
        self.running = 0
        self.cancelled += fit.adapter.is_stopped
        self.is_stopped |= fit.adapter.is_stopped
        has_more_to_say = fit.adapter.is_stopped or fit.session.has_skipped or fit.saves.last_good.kept
        self.fits.held = fit if has_more_to_say else None if self.fits.held is fit else self.fits.held
        if fit is self.fit and (fit.call.is_stand_in or fit.call.is_too_long):
            self._stand_in_for_next_step(fit.call.refusal)

    @supervised
    def _stand_in_for_next_step(self, refusal: str | None) -> None:
        """Begin a step at once, so that the buffers are saved before the next forward pass."""
        self.begin_step(Call(refusal, is_stand_in=True), (), sees_errors=False)

    def open_steps(self) -> list[Step]:
        """Return the snapshots of the running step, and of the running iterations that may turn out to be one."""
        steps = self.finder.snapshots() if self.finder is not None else []
        return [*steps, *(self.fit.step_buffer.steps[-1:] if self.fit and self._place_in_step() else ())]

    def _place_in_step(self) -> tuple[int, ...] | None:
        return None if (step := self.step) is None else step.place()

    def _require_step(self, roots: Sequence[Tensor]) -> LoopFit | None:
        """Make sure that a step is open, and return its fit. Return None before the program trains."""
        if self._place_in_step() is not None or (self.fit and self.fit.session.updates.current is not None):
            return self.fit
        if self.fit is None and not (self.interception.optimizers or self.finder):
            return None
        is_claimed = self.finder is not None and self.finder.claim(roots)
        if not is_claimed and not (self.fit and self.fit.is_in_step and self.fit.call.is_stand_in):
            call = Call(NO_LOOP, is_stand_in=True)
            if self.fit is None:
                optimizers = self.interception.optimizers
                call.variables = self.supervisor.attempt("finding the model", likely_variables, optimizers) or {}
            if self.fit is None and not self.interception.optimizers:
                return None  # a backward pass outside any loop
            self.begin_step(call, (), sees_errors=False).adapter.library_callers = library_callers()
        return self.fit

    def _report(self, finding: Finding) -> None:
        if not self.policy.ignores(finding):
            self.publisher.publish(finding, show=True, save=True, final=False)
