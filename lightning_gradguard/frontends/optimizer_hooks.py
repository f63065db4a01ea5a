"""Wrappers on optimizers and scalers that have the session review each of their steps. They know no framework."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_gradguard.gate.cancelling import HookedUpdate, ScaledUpdate, Veto, WrappedUpdate
from lightning_gradguard.gate.update import Update
from lightning_gradguard.monitor.module_index import is_from_torch, parameters_of
from lightning_gradguard.monitor.partitioned import PartitionedOptimizer
from lightning_gradguard.session import Session
from lightning_gradguard.source.stack import Stack
from lightning_gradguard.support import torch_private
from lightning_gradguard.support.devices import is_capturing
from lightning_gradguard.support.patches import Patches
from lightning_gradguard.support.tensors import tensors_in
from lightning_gradguard.support.torch_private import transparent
from lightning_gradguard.support.uncompiled import uncompiled

Original = Callable[..., Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_U = TypeVar("_U", bound=Update)

_LEDGER = "its record of the scaler's calls"
_LEARNING_STEPS = 3  # of each optimizer, in which to see whether it moves the weights before it calls its closure


class UpdateListener(NamedTuple):
    """The callbacks of a front end that must be told of each update, since it has no framework to tell it."""

    before_update: Callable[[Optimizer], bool | None]  # returns False if the update is none of this session's
    after_update: Callable[[], None]  # once one that is not part of another has been applied or cancelled


def closure_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Original | None:
    """Return the closure among the arguments of an optimizer's `step`, if there is one."""
    closure = kwargs["closure"] if "closure" in kwargs else args[0] if args else None
    return closure if callable(closure) else None


def with_closure(args: tuple[Any, ...], kwargs: dict[str, Any], closure: Original) -> Arguments:
    """Return the arguments of an optimizer's `step`, with another closure in the place of its own."""
    return (args, kwargs | {"closure": closure}) if "closure" in kwargs else ((closure, *args[1:]), kwargs)


class _RecordingClosure:
    """A wrapper of an optimizer's closure that keeps the result of each call."""

    @transparent
    def __init__(self, closure: Original, update: WrappedUpdate) -> None:
        self._closure, self._update = closure, update
        self.results: list[object] = []
        self.before_first: Callable[[], None] | None = None

    @transparent
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._update.veto is not None:  # the optimizer has caught it, and tries again
            raise self._update.veto
        if self.before_first is not None and not self.results:
            self.before_first()
        self.results.append(self._closure(*args, **kwargs))
        return self.results[-1]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._closure, name)


def _first_version(optimizer: Optimizer) -> int | None:
    return next(map(torch_private.version, parameters_of(optimizer)), None)


class OptimizerHooks:
    """Opens an update for each step of an optimizer or a scaler, and aborts the step if the update is cancelled."""

    def __init__(
        self, session: Session, note_error: Callable[[Exception], None], listener: UpdateListener | None = None
    ) -> None:
        self._session, self._note_error, self._listener = session, note_error, listener
        self._scaler_patches = Patches()
        self._patches: dict[Optimizer, Patches] = {}
        self._wrappers: list[object] = []  # on each optimizer's `step`, when all were last known to be wrapped
        self._hooks: dict[Optimizer, list[RemovableHandle]] = {}  # before its step, and if need be after it
        self._scalers: list[GradScaler] = []
        self._use_given_gradients: set[int] = set()  # optimizers, by id
        self._steps_with_closure: Counter[int] = Counter()
        self.is_active = True  # while False, the wrappers pass every call straight on
        self.framework_scales = False  # the running call of `scale` is the framework's, which reports its backward
        session.inspector.on_scaler = self.adopt_scaler

    def remove(self) -> None:
        """Remove every wrapper and hook."""
        self.is_active, self._listener, self._wrappers = False, None, []
        self._keep_hooks_on([])
        for patches in (*self._patches.values(), self._scaler_patches):
            patches.undo()

    def release_scalers(self) -> None:
        """Remove the wrappers from the scalers, so that another session can wrap them."""
        self._scaler_patches.undo()
        self._scalers = []

    @uncompiled
    def are_wrapped(self) -> bool:
        """Return whether exactly the host's optimizers are wrapped, and no wrapper has been replaced."""
        optimizers, patches = self._session.host.optimizers, self._patches
        if list(patches) != optimizers:
            return False
        for optimizer, wrapper in zip(optimizers, self._wrappers):  # noqa: B905
            if vars(optimizer).get("step") is not wrapper and not patches[optimizer].wraps(optimizer, "step"):
                return False
        return True

    @uncompiled
    def wrap_optimizers(self) -> None:
        """Wrap each optimizer that is new, or whose wrapper has been replaced, as by a scheduler built later."""
        self._keep_hooks_on(self._session.host.optimizers)  # first, since they catch what no wrapper does
        self._session.attempt("wrapping the optimizers", self._wrap_optimizers)

    def covers(self, part: Optimizer | GradScaler) -> bool:
        """Return whether the steps of an optimizer or a scaler are intercepted."""
        return part in self._hooks or part in self._patches or part in self._scalers

    def _keep_hooks_on(self, optimizers: list[Optimizer]) -> None:
        for optimizer in self._hooks.keys() - set(optimizers):
            for handle in self._hooks.pop(optimizer):
                handle.remove()
        for optimizer in set(optimizers) - self._hooks.keys():
            with contextlib.suppress(AttributeError):  # one that never called `Optimizer.__init__` has no hooks
                self._hooks[optimizer] = [optimizer.register_step_pre_hook(self._before_unwrapped_step)]

    def _wrap_optimizers(self) -> None:
        optimizers = self._session.host.optimizers
        for optimizer, patches in list(self._patches.items()):
            if optimizer not in optimizers or not patches.wraps(optimizer, "step"):
                self._patches.pop(optimizer).undo()
        for optimizer in optimizers:
            if optimizer not in self._patches:
                patches = self._patches[optimizer] = Patches()
                patches.wrap(optimizer, "step", partial(self._optimizer_step, optimizer))
                if isinstance(optimizer, PartitionedOptimizer):
                    optimizer.install(patches)
        self._patches = {optimizer: self._patches[optimizer] for optimizer in optimizers}
        self._wrappers = [vars(optimizer)["step"] for optimizer in optimizers]

    def adopt_scaler(self, scaler: GradScaler) -> None:
        """Wrap a scaler's methods, unless that has been done."""
        if scaler.is_enabled() and not any(scaler is known for known in self._scalers):
            self._scalers.append(scaler)
            self._scaler_patches.wrap(scaler, "scale", partial(self._scale, scaler))
            self._scaler_patches.wrap(scaler, "unscale_", partial(self._unscale, scaler))
            self._scaler_patches.wrap(scaler, "step", partial(self._scaler_step, scaler))
            self._scaler_patches.wrap(scaler, "update", partial(self._update_scale, scaler))

    @transparent
    def perform(self, update: WrappedUpdate, is_ready: bool, step: Original, /, *args: Any, **kwargs: Any) -> Any:
        """Call ``step`` and then close the update. If its gradients are ready, review the update first.

        Return None if the call ends in a `Veto`.
        """
        session, completed, result, stop, was_caught = self._session, False, None, None, True
        try:
            if is_ready:
                session.updates.measure(update, may_defer=self._listener is not None and not update.moved_first)
                if not update.is_deferred and (outcome := session.updates.review(update)).action != "apply":
                    update.interrupt(outcome.error)
            result = step(*args, **kwargs)
            completed = True
        except Veto:
            if update.veto is None:  # it is for an update around this one
                raise
            was_caught = False
        except Exception as error:
            if update.veto is None:  # or else it is what the optimizer has made of the veto
                self._note_error(error)
                raise
        finally:
            if update.veto is not None:
                stop, update.veto, update.was_caught = update.veto.__cause__, None, was_caught
                completed, result = stop is None, None
            session.updates.end(update, completed=completed)
        if stop is not None:
            raise stop
        if self._listener is not None and session.updates.current is None:
            self._listener.after_update()
        return result

    @transparent
    def perform_with(self, update: WrappedUpdate, closure: Original, step: Callable[[Original], Any]) -> Any:
        """Run the user's own call of a step with a closure. A cancelled step returns the closure's first result.

        An optimizer may use the existing gradients before it calls the closure, as SAM does, or never call it. Once an
        optimizer has been seen to do so, those gradients are reviewed first.
        """
        key, recorder = id(update.optimizer), _RecordingClosure(closure, update)
        if self._steps_with_closure[key] < _LEARNING_STEPS:
            self._steps_with_closure[key] += 1
            recorder.before_first = partial(self._note_move, update, self._version_of(update))
        result = self.perform(update, key in self._use_given_gradients, step, recorder)
        if update.moved_first or not update.evaluations:
            self._use_given_gradients.add(key)
        return recorder.results[0] if update.is_cancelled and recorder.results else result

    @transparent
    def _note_move(self, update: Update, version: int | None) -> None:
        update.moved_first = self._version_of(update) != version

    @transparent
    def _version_of(self, update: Update) -> int | None:
        return self._session.attempt("reading the gradients", _first_version, update.optimizer)

    @uncompiled
    def _still_running(self) -> Update | None:
        """Return the open update. One whose unwrapped step has raised is closed first: no hook is told of that."""
        updates = self._session.updates
        if type(update := updates.current) is HookedUpdate and all(
            f is not update.caller for f, _ in traceback.walk_stack(sys._getframe())
        ):
            updates.end(update, completed=False)
        return updates.current

    @uncompiled
    def _begin(self, cls: type[_U], handle: Optimizer, scaler: GradScaler | None = None) -> _U | None:
        if not self.is_active or (self._listener and self._listener.before_update(handle) is False):
            return None
        return self._session.updates.begin(cls, handle, scaler)

    @transparent
    def _optimizer_step(self, optimizer: Optimizer, original: Original, *args: Any, **kwargs: Any) -> Any:
        running = self._session.updates.current and self._still_running()
        is_its_own = running is not None and running.optimizer is optimizer
        if is_its_own or (update := self._begin(WrappedUpdate, optimizer)) is None:
            return original(*args, **kwargs)
        if not (args or kwargs) or (closure := closure_in(args, kwargs)) is None:
            return self.perform(update, True, original, *args, **kwargs)
        return self.perform_with(update, closure, partial(self._step_with, update, original, args, kwargs))

    @transparent
    def _step_with(
        self, update: WrappedUpdate, step: Original, args: tuple[Any, ...], kwargs: dict[str, Any], closure: Original
    ) -> Any:
        args, kwargs = with_closure(args, kwargs, partial(self._then_reviewed, update, closure))
        return step(*args, **kwargs)

    @transparent
    def _then_reviewed(self, update: WrappedUpdate, closure: Original, /, *args: Any, **kwargs: Any) -> Any:
        result = closure(*args, **kwargs)
        self._session.updates.measure(update)
        if (outcome := self._session.updates.review(update)).action != "apply":
            update.interrupt(outcome.error)
        return result

    @uncompiled
    def _before_unwrapped_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        """Review a step that bypassed the wrapper: an optimizer's first, or a call of a `step` bound earlier."""
        if (running := self._session.updates.current) is not None and (
            type(running) is not HookedUpdate or self._still_running()
        ):
            return None
        if (update := self._begin(HookedUpdate, optimizer)) is None:
            return None
        update.can_cancel, update.caller = is_from_torch(optimizer), sys._getframe(1)
        if len(handles := self._hooks[optimizer]) == 1:
            handles.append(optimizer.register_step_post_hook(self._after_unwrapped_step))
        if (closure := closure_in(args[1:], kwargs)) is None:
            self._review_hooked(update, None)
            return None
        rest, kwargs = with_closure(args[1:], kwargs, partial(self._review_hooked, update, closure))
        return (args[0], *rest), kwargs

    @transparent
    def _review_hooked(self, update: HookedUpdate, closure: Original | None, /, *args: Any, **kwargs: Any) -> Any:
        update.is_in_review = True
        try:
            if not update.is_cancelled:
                loss = None if closure is None else closure(*args, **kwargs)
                self._session.updates.measure(update)
                if (error := self._session.updates.review(update).error) is not None:
                    raise error
                # From a cancellation on, a line search gets the last sound loss and no gradients, and so gives up.
                update.loss = update.loss if update.is_cancelled and update.evaluations > 1 else loss
        except BaseException:
            self._session.updates.end(update, completed=False)
            raise
        update.is_in_review = False
        return update.loss

    @uncompiled
    def _after_unwrapped_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        update = self._session.updates.current
        if type(update) is HookedUpdate and update.optimizer is optimizer and not update.is_in_review:
            update.caller = None
            self._session.updates.end(update, completed=True)
            if self._listener is not None:
                self._listener.after_update()

    @transparent
    def _scale(self, scaler: GradScaler, original: Original, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        scaled = original(outputs, *args, **kwargs)
        is_wanted = not self.framework_scales or self._session.follower.tracer is not None
        if self.is_active and is_wanted and not is_capturing():
            self._session.attempt(_LEDGER, self._note_scaled, scaler, outputs, scaled)
        return scaled

    def _note_scaled(self, scaler: GradScaler, losses: Any, scaled: Any) -> None:
        session, roots = self._session, [tensor for tensor in tensors_in(scaled) if tensor.requires_grad]
        for root in roots if session.follower.tracer is not None else ():
            session.follower.announce("on_scale", root)
        if self.framework_scales:
            return
        ended = partial(session.scalers.after_backward, scaler, Stack.here())

        # The user will call backward on these directly, so learn of it from inside the graph.
        def begins(_: Tensor) -> None:
            if not session.host.automatic:
                session.scalers.before_backward()
            session.attempt(_LEDGER, torch_private.after_backward, ended)

        for loss in tensors_in(losses):
            session.note_loss(loss)
        for root in roots:
            root.register_hook(begins)

    @transparent
    def _unscale(self, scaler: GradScaler, original: Original, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not self.is_active or is_capturing():
            return original(optimizer, *args, **kwargs)
        self._session.scalers.before_unscale(scaler, optimizer, self._session.updates.current)
        result = original(optimizer, *args, **kwargs)
        self._session.scalers.after_unscale(scaler, optimizer)
        return result

    @transparent
    def _scaler_step(
        self, scaler: GradScaler, original: Original, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        running = self._session.updates.current and self._still_running()
        if running is not None or (update := self._begin(ScaledUpdate, optimizer, scaler)) is None:
            return original(optimizer, *args, **kwargs)
        return self.perform(update, True, original, optimizer, *args, **kwargs)

    @transparent
    def _update_scale(self, scaler: GradScaler, original: Original, *args: Any, **kwargs: Any) -> Any:
        if not self.is_active:
            return original(*args, **kwargs)
        session = self._session
        session.scalers.updating = (
            session.attempt(_LEDGER, Stack.here) if session.updates.current is None else session.updates.current.site
        )
        result = original(*args, **kwargs)
        session.scalers.after_scale_update(scaler)
        return result
