"""The training of one thread: its fits, its steps, and the updates that belong to no step."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import threading
from collections.abc import Callable, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_gradguard.core.supervisor import Supervisor
from lightning_gradguard.finding import Finding, GradGuardError
from lightning_gradguard.frontends.loop import tape
from lightning_gradguard.frontends.loop.adapter import LoopAdapter
from lightning_gradguard.frontends.loop.call import Call, Taped
from lightning_gradguard.frontends.loop.fits import Fits
from lightning_gradguard.frontends.loop.interception import Interception
from lightning_gradguard.frontends.loop.lifecycle import Lifecycle
from lightning_gradguard.frontends.loop.parts import Given
from lightning_gradguard.frontends.loop.session import Session
from lightning_gradguard.frontends.loop.supervision import supervised
from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.options import Options, Policy
from lightning_gradguard.replay.budget import budget_for
from lightning_gradguard.replay.stage import is_out_of_memory
from lightning_gradguard.replay.step import Step
from lightning_gradguard.report.publisher import Publisher
from lightning_gradguard.support.patches import Patches
from lightning_gradguard.support.tensors import tensors_in
from lightning_gradguard.support.torch_private import transparent

MOST_UPDATES = 16  # in one step, such as a critic's before the generator's
NO_LOOP = "no loop was recognised around this update, so there is no step to run again"
_TOO_LONG = "what was taken for the step holds the updates of several, as a loop over epochs does"
# What torch raises, and what programs raise on a bad value. Other exceptions are how a program leaves its loop.
_FAULTS = (RuntimeError, ValueError, IndexError, AssertionError, ArithmeticError)


class StepFinder(Protocol):
    """Knows of iterations that are under way, and that may turn out to be steps."""

    def claim(self, roots: Sequence[Tensor]) -> bool:
        """Begin a step for a backward pass, or for an update if there are no ``roots``. Whether it has."""

    def widen(self) -> bool:
        """Before an update that follows the last steps: take in the iteration around them, if that is the step."""

    def snapshots(self) -> list[Step]: ...

    def reset(self) -> None:
        """Another fit begins."""


class Tracker:
    """Hears of a thread's backward passes and updates, and sees to it that each belongs to a step of a session."""

    session: Session | None = property(attrgetter("fits.current"))  # type: ignore[assignment]  # with no Python frame

    def __init__(self, options: Options, given: Given, record: Callable[[Finding], None]) -> None:
        options = dataclasses.replace(options, sync="eager")  # a loop may expose its weights anywhere
        self.interception, self._given, self._policy = Interception.acquire(), given, Policy([options])
        self._publisher = Publisher(self._policy, str(Path.cwd() / "gradguard"), record)
        self.supervisor = Supervisor(torch.device("cpu"), self._report)
        self.tracker = self  # for `supervised`
        self.fits = Fits()
        self.lifecycle = Lifecycle(self, self._policy, self._publisher, has_one_session=bool(given.optimizers))
        self.finder: StepFinder | None = None
        self.patches = Patches()
        self.is_paused = self.is_stopped = False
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
        is_replaying = self.session is not None and self.session.adapter.is_replaying
        return self.is_paused or is_replaying or not self.interception.is_in_its_process

    @property
    def step(self) -> Call | None:
        """The one that is open, unless it only stands in for one."""
        session = self.session
        return session.call if session and session.is_in_step and not session.call.is_stand_in else None

    def pause(self) -> None:
        """End the running fit, since another guard takes over the thread."""
        self.is_paused = True
        self.supervisor.attempt("ending the fit", self.lifecycle.end_current)

    def resume(self) -> None:
        self.is_paused = False

    def adapter_for(self, call: Call, *, thorough: bool = False) -> LoopAdapter:
        taken = self.fits.shared.adapter.optimizers if self.fits.shared is not None else ()
        return LoopAdapter(call, self._given, self.interception, taken, thorough=thorough)

    def begin_step(self, call: Call, batch: object, *, sees_errors: bool, snapshot: Step | None = None) -> Session:
        """If the caller ``sees_errors``, it passes those that leave the step to `end_step`."""
        if self.session is not None:
            self.session.end_batch()
        session = self.lifecycle.session_for(call)
        session.adapter.is_stopped |= self.is_stopped
        session.begin_step(call, batch, session.clock.tick(call), snapshot=snapshot)
        self._sees_errors = sees_errors
        if call.block is not None and call.block.calls_next:
            self.tape_calls_in(call.globals)
        if snapshot is not None or call.is_stand_in:
            session.follow(is_possible=False)
        return session

    def widen_step(self, call: Call, snapshot: Step, count: int) -> None:
        assert self.session is not None
        self.session.widen_step(call, snapshot, count)
        self._sees_errors = True

    @supervised
    def end_step(self, error: BaseException | None = None) -> bool:
        """True if the step has been skipped for its error, which is then to be dropped."""
        session = self.session
        assert session is not None
        session.stop_following()
        goes_on = error is not None and self.explain(error, in_step=True, can_resume=True)
        self.cancelled += goes_on and session.adapter.is_stopped
        self.is_stopped |= session.adapter.is_stopped
        if error is not None and not goes_on:
            session.end_step()
        elif session.call.updates or not session.call.events:
            session.end_batch()
        else:
            session.end_step()  # its update may follow outside it
        return goes_on

    def explain(self, error: BaseException, *, in_step: bool, can_resume: bool = False) -> bool:
        session = self.session
        if session is None or not isinstance(error, _FAULTS if in_step else Exception):
            return False
        session.call.ends_after_events |= in_step and id(error) != self._failed_event
        return session.explain(error, in_step=in_step, can_resume=can_resume)

    def raise_swallowed(self) -> None:
        """`GradGuardError` is a `RuntimeError`, which many loops catch in order to survive a lack of memory."""
        if (session := self.session) is not None and (error := session.stopped_by) is not None:
            session.stopped_by = None
            if session.call.block is not None and not session.call.block.expects_stop:
                raise error

    def forget_steps(self) -> None:
        """Another fit begins, whose loops may be others."""
        if self.finder is not None:
            self.finder.reset()

    def tape_calls_in(self, namespace: dict[str, Any]) -> None:
        tape.shadow_next(namespace, self.patches)
        tape.set_handler(self._next)

    def close(self, *, is_complete: bool) -> None:
        self.interception.remove_listener(self._thread, self, self._replaced)
        with contextlib.ExitStack() as finish:
            finish.callback(self.interception.release)
            finish.callback(self.patches.undo)
            finish.callback(tape.drop_handler, self._thread)
            for session in self.fits:
                finish.callback(
                    self.supervisor.attempt, "ending the fit", self.fits.end, session, is_complete=is_complete
                )
        if self._last_error is not None and is_complete:
            raise self._last_error

    @supervised
    def on_new_optimizer(self, optimizer: Optimizer) -> None:
        """End the current session if the new optimizer trains a different model."""
        if (step := self.step) is not None and step.place() is not None:
            return
        if (session := self.session) is not None and session.adapter.parts.overlaps(optimizer):
            self.fits.held = session  # the program may be about to drop the optimizer that holds it
        else:
            self.is_stopped = False
            self.lifecycle.end_current()
        self.forget_steps()

    @supervised
    def on_unchecked_step(self, optimizer: Optimizer) -> None:
        """From torch's own hook, which comes just before those of the instance."""
        if (known := self.fits.of(optimizer)) is not None and known.hooks_cover(optimizer):
            return
        self.interception.note_optimizer(optimizer)
        if self.session is None:
            self._require_step(())
        if self.session is not None:
            self.session.adopt_optimizer(optimizer)

    @supervised
    def on_scale(self, scaler: GradScaler, outputs: object) -> bool:
        """Whether the scaler has only now been given its wrappers."""
        if not (roots := [tensor for tensor in tensors_in(outputs) if tensor.requires_grad]):
            return False
        if (session := self._require_step(roots)) is None:
            return False
        session.note_scale()
        is_new = not session.hooks_cover(scaler)
        session.adopt_scaler(scaler)
        return is_new

    @supervised
    def on_end_of_process_group(self) -> None:
        """Let go of it, and of its store, unless an error is on its way that may yet need explaining."""
        if sys.exception() is None:
            try:
                self.fits.end(self.fits.shared, is_complete=True)
            except GradGuardError as error:
                self._last_error = error

    def on_wrap(self, session: Session, optimizer: Optimizer) -> None:
        self.fits.claim(session, optimizer)

    @transparent
    def is_for_another_thread(self) -> bool:
        return threading.get_ident() != self._thread and self.interception.is_training_thread()

    @supervised
    def on_loader_batch(self) -> None:
        if (step := self.step) is not None and not tape.is_answering() and step.place():
            step.drew_batches = True

    @supervised
    def before_backward(self, roots: tuple[Tensor, ...]) -> None:
        if (session := self._require_step(roots)) is not None:
            session.before_backward(roots)

    @supervised
    def after_backward(self, roots: tuple[Tensor, ...]) -> None:
        if self.session is not None and self.session.is_in_step:
            self.session.after_backward(roots)

    @supervised
    def on_backward_error(self, error: Exception) -> None:
        self._failed_event = id(error)
        if not (self.step is not None and self._sees_errors) and not is_out_of_memory(error):
            self.explain(error, in_step=self.session is not None and self.session.is_in_step)

    @supervised
    def on_update_error(self, error: Exception) -> None:
        self.on_backward_error(error)

    @supervised
    def before_update(self, session: Session, optimizer: Optimizer) -> None:
        self.updates += 1
        if session is not self.session:
            if self._place_in_step() is not None:
                return
            self.fits.turn_to(session)
        if optimizer not in session.adapter.optimizers and "param_groups" in vars(optimizer):
            self.on_unchecked_step(optimizer)  # a scaler's step, which may never call the optimizer's
        if (place := self._place_in_step()) is None:
            call = session.call
            if call.events and not call.is_stand_in and all(id(optimizer) != done for done, _ in call.updates):
                session.end_step()
                if self.finder is not None:
                    self.finder.widen()
            else:
                self._require_step(())
        call, key = session.call, (id(optimizer), place)
        takes_turns = len(session.adapter.optimizers) > 1 and not call.drew_batches
        if place and ((key in call.updates and not takes_turns) or len(call.updates) >= MOST_UPDATES):
            call.refusal, call.is_too_long = _TOO_LONG, True
        call.events += session.is_in_step
        call.updates.append(key)

    @supervised
    def after_update(self, session: Session) -> None:
        session.clock.note_update()
        self.cancelled += session.adapter.is_stopped
        self.is_stopped |= session.adapter.is_stopped
        has_more_to_say = session.adapter.is_stopped or session.engine.control.skips.total
        self.fits.held = session if has_more_to_say else None if self.fits.held is session else self.fits.held
        if session is self.session and (session.call.is_stand_in or session.call.is_too_long):
            # At once, so that the buffers are saved before the next forward pass.
            self.begin_step(Call(session.call.refusal, is_stand_in=True), (), sees_errors=False)

    def _place_in_step(self) -> tuple[int, ...] | None:
        return None if (step := self.step) is None else step.place()

    def _require_step(self, roots: Sequence[Tensor]) -> Session | None:
        """None in a program that has no optimizer."""
        if self._place_in_step() is not None or (self.session and self.session.engine.update is not None):
            return self.session
        if self.session is None and not self.interception.optimizers:
            return None
        is_claimed = self.finder is not None and self.finder.claim(roots)
        if not is_claimed and not (self.session and self.session.is_in_step and self.session.call.is_stand_in):
            call = Call(NO_LOOP, is_stand_in=True)
            call.variables = self.likely_variables() if self.session is None else {}
            self.begin_step(call, (), sees_errors=False)
        return self.session

    def likely_variables(self) -> dict[str, object]:
        """For want of a step's: the newest optimizer, and the main module's names for what it trains."""
        optimizers = self.interception.optimizers[-1:]
        held = {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}
        variables: dict[str, object] = {"optimizers": optimizers}
        for name, value in list(vars(sys.modules["__main__"]).items()):
            parts = value.parameters() if issubclass(type(value), nn.Module) else [value]
            variables |= {} if held.isdisjoint(map(id, parts)) else {name: value}
        return variables

    @transparent
    def _next(self, *args: Any) -> Any:
        if self.is_idle or not (steps := self._taping()):
            return next(*args)
        try:
            value = next(*args)
        except Exception as error:
            self._tape(steps, args[0], None, type(error))
            raise
        self._tape(steps, args[0], value, None)
        return value

    @supervised
    def _taping(self) -> list[Step]:
        steps = self.finder.snapshots() if self.finder is not None else []
        is_inside = self.session is not None and self._place_in_step()
        return [*steps, *(self.session.kept.steps[-1:] if self.session and is_inside else ())]

    @supervised
    def _tape(self, steps: list[Step], iterator: object, value: object, error: type[Exception] | None) -> None:
        room = budget_for(self.session.adapter.device if self.session else torch.device("cpu")).healthy // 3
        for step in steps:
            origin = self.interception.origins.origin_of(value)
            tape.add_result(step, iterator, Taped(error=error) if error else value, origin, room)

    def _report(self, finding: Finding) -> None:
        if not self._policy.ignores(finding):
            self._publisher.publish(finding, show=True, save=True, final=False)
