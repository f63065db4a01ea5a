"""Wrappers on optimizers and scalers, and the ways in which each cancels a step. Nothing here knows a framework."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import repeat
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_gradguard.core.check import Check
from lightning_gradguard.core.update import PendingUpdate
from lightning_gradguard.core.veto import Veto
from lightning_gradguard.engine import Engine
from lightning_gradguard.finding import GradGuardError
from lightning_gradguard.monitor.module_index import is_from_torch, parameters_of
from lightning_gradguard.support import torch_private
from lightning_gradguard.support.patches import Patches, do_nothing
from lightning_gradguard.support.tensors import tensors_in
from lightning_gradguard.support.torch_private import transparent
from lightning_gradguard.trace.stack import Stack

Original = Callable[..., Any]

_CANCELLING = "cancelling an update"
_LEARNING_STEPS = 3  # of each optimizer, in which to see whether it moves the weights before it calls its closure


class _RecordingClosure:
    """Calls a closure, and keeps its results."""

    @transparent
    def __init__(self, closure: Original, update: PendingUpdate) -> None:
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
    """Tells the engine of each step that an optimizer or a scaler takes, and keeps a vetoed one from running."""

    def __init__(self, engine: Engine, note_error: Callable[[Exception], None]) -> None:
        self._engine, self._note_error = engine, note_error
        self._scaler_patches = Patches()
        self._patches: dict[Optimizer, Patches] = {}
        self._scalers: list[GradScaler] = []
        self._bypassing: tuple[PendingUpdate, list[Tensor | None]] | None = None
        self._use_given_gradients: set[int] = set()  # optimizers, by id
        self._steps_with_closure: Counter[int] = Counter()
        self._active = True
        self.wraps_any = False
        self.framework_scales = False  # the running call of `scale` is the framework's, which reports its backward
        engine.inspector.on_scaler = self.adopt_scaler

    def arm(self, active: bool) -> None:
        self._active = self._scaler_patches.active = active
        for patches in self._patches.values():
            patches.active = active

    def remove(self) -> None:
        self.arm(False)
        for patches in (*self._patches.values(), self._scaler_patches):
            patches.undo()

    def release_scalers(self) -> None:
        self._scaler_patches.undo()
        self._scalers = []

    @transparent
    def wrap_optimizers(self) -> None:
        """Those that are new, or whose wrapper has been replaced, as a scheduler that is built later does."""
        self._engine.attempt("wrapping the optimizers", self._wrap_optimizers)

    def are_wrapped(self) -> bool:
        optimizers, patches = self._engine.adapter.optimizers, self._patches
        return list(patches) == optimizers and all(map(Patches.wraps, patches.values(), optimizers, repeat("step")))

    def _wrap_optimizers(self) -> None:
        if self.are_wrapped():
            return
        optimizers = self._engine.adapter.optimizers
        for optimizer, patches in list(self._patches.items()):
            if optimizer not in optimizers or not patches.wraps(optimizer, "step"):
                self._patches.pop(optimizer).undo()
        for optimizer in optimizers:
            if optimizer not in self._patches:
                patches = self._patches[optimizer] = Patches()
                self.wraps_any = True
                patches.wrap(optimizer, "step", partial(self._optimizer_step, optimizer))
                with contextlib.suppress(AttributeError):  # one that never called `Optimizer.__init__` has no hooks
                    patches.on_undo(optimizer.register_step_pre_hook(self._before_bypass).remove)
                    patches.on_undo(optimizer.register_step_post_hook(self._after_bypass).remove)

    def adopt_scaler(self, scaler: GradScaler) -> None:
        if scaler.is_enabled() and not any(scaler is known for known in self._scalers):
            self._scalers.append(scaler)
            self.wraps_any = True
            self._scaler_patches.wrap(scaler, "scale", partial(self._scale, scaler))
            self._scaler_patches.wrap(scaler, "unscale_", partial(self._unscale, scaler))
            self._scaler_patches.wrap(scaler, "step", partial(self._scaler_step, scaler))
            self._scaler_patches.wrap(scaler, "update", partial(self._update_scale, scaler))

    @transparent
    def perform(self, update: PendingUpdate | None, step: Original, /, *args: Any, **kwargs: Any) -> Any:
        """Run the call that an update belongs to. None if it ends in a `Veto`."""
        if update is None:
            return step(*args, **kwargs)
        completed, result, stop, was_caught = False, None, None, True
        try:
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
                stop, update.veto = update.veto.__cause__, None
                completed, result = stop is None, None
                if (withheld := update.withheld) is not None:
                    update.withheld = None
                    self._engine.attempt(_CANCELLING, partial(withheld.give_back, was_caught=was_caught))
            if update.is_settled and update.after_step is None:
                self._engine.update = update.outer
            else:
                self._engine.end_update(update, completed=completed)
        if stop is not None:
            raise stop
        return result

    @transparent
    def perform_with(self, update: PendingUpdate, closure: Original, step: Callable[[Original], Any]) -> Any:
        """Like `perform`, for the user's own call of a step with a closure, whose result a cancelled step returns too.

        An optimizer may use the gradients that are there before it calls the closure, as SAM does, or never call it.
        Once it has been seen to, those gradients are checked first.
        """
        key, recorder = id(update.optimizer), _RecordingClosure(closure, update)
        if self._steps_with_closure[key] < _LEARNING_STEPS:
            self._steps_with_closure[key] += 1
            version = self._version_of(update)
            recorder.before_first = partial(self._note_move, update, version)
        if key in self._use_given_gradients:
            result = self.perform(update, self._checked, update, step, recorder)
        else:
            result = self.perform(update, step, recorder)
        if update.moved_first or not update.evaluations:
            self._use_given_gradients.add(key)
        return recorder.results[0] if update.vetoed and recorder.results else result

    @transparent
    def _note_move(self, update: PendingUpdate, version: int | None) -> None:
        update.moved_first = self._version_of(update) != version

    @transparent
    def _version_of(self, update: PendingUpdate) -> int | None:
        return self._engine.attempt("reading the gradients", _first_version, update.optimizer)

    @transparent
    def check(self, update: PendingUpdate) -> None:
        self._engine.measure(update)
        self.decide(update)

    @transparent
    def decide(self, update: PendingUpdate, *, after_hooks: bool = False) -> None:
        try:
            self._engine.decide(update, after_hooks=after_hooks)
        except GradGuardError as error:
            self._cancel(update, error)

    @transparent
    def cancel_if_vetoed(self, update: PendingUpdate) -> None:
        if update.vetoed and update.scaler is None:  # a scaler must take its own step, to keep its record
            torch_private.count_as_stepped(update.optimizer)
            self._cancel(update, None)

    @transparent
    def _cancel(self, update: PendingUpdate, stop: GradGuardError | None) -> NoReturn:
        update.veto = Veto()
        self._engine.attempt(_CANCELLING, update.withhold_gradients)
        raise update.veto from stop

    @transparent
    def _optimizer_step(self, optimizer: Optimizer, original: Original, *args: Any, **kwargs: Any) -> Any:
        running = self._engine.update
        is_its_own = running is not None and running.optimizer is optimizer
        if is_its_own or (update := self._engine.begin_update(optimizer, None)) is None:
            return original(*args, **kwargs)
        name = "closure" if "closure" in kwargs else None
        closure = kwargs[name] if name else args[0] if args else None
        if not callable(closure):
            return self.perform(update, self._checked, update, original, *args, **kwargs)
        return self.perform_with(update, closure, partial(self._step_with, update, original, name, args, kwargs))

    @transparent
    def _step_with(
        self,
        update: PendingUpdate,
        step: Original,
        name: str | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        closure: Original,
    ) -> Any:
        checked = partial(self._then_checked, update, closure)
        return step(*args, **kwargs | {name: checked}) if name else step(checked, *args[1:], **kwargs)

    @transparent
    def _checked(self, update: PendingUpdate, step: Original, /, *args: Any, **kwargs: Any) -> Any:
        self.check(update)
        self.cancel_if_vetoed(update)
        return step(*args, **kwargs)

    @transparent
    def _then_checked(self, update: PendingUpdate, closure: Original, /, *args: Any, **kwargs: Any) -> Any:
        result = closure(*args, **kwargs)
        self.check(update)
        self.cancel_if_vetoed(update)
        return result

    def _before_bypass(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A step that came past the wrapper. A hook cannot cancel it, but torch's own sit out one with no gradients."""
        if torch.compiler.is_dynamo_compiling() or self._engine.update is not None or not self._active:
            return
        if any(map(callable, (*args[1:], *kwargs.values()))):
            return  # its gradients are yet to be computed
        sits_out = is_from_torch(optimizer)
        if (update := self._engine.begin_update(optimizer, None, can_veto=sits_out)) is not None:
            try:
                self._engine.measure(update)
                self._engine.decide(update)
            except BaseException:
                self._engine.end_update(update, completed=False)
                raise
            self._bypassing = update, [parameter.grad for parameter in update.parameters]
            for parameter in update.parameters if update.vetoed else ():
                parameter.grad = None

    def _after_bypass(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_dynamo_compiling() and self._bypassing and self._bypassing[0].optimizer is optimizer:
            (update, gradients), self._bypassing = self._bypassing, None
            for parameter, gradient in zip(update.parameters, gradients, strict=True) if update.vetoed else ():
                parameter.grad = gradient
            self._engine.end_update(update, completed=True)

    @transparent
    def _scale(self, scaler: GradScaler, original: Original, outputs: Any) -> Any:
        scaled = original(outputs)
        if not self.framework_scales or self._engine.follower.tracer is not None:
            self._engine.attempt("the scaler's ledger", self._note_scaled, scaler, outputs, scaled)
        return scaled

    def _note_scaled(self, scaler: GradScaler, losses: Any, scaled: Any) -> None:
        engine, roots = self._engine, [tensor for tensor in tensors_in(scaled) if tensor.requires_grad]
        for root in roots:
            engine.announce("on_scale", root)
        if self.framework_scales:
            return
        ended = partial(engine.notify, Check.after_scaled_backward, scaler, Stack.here())

        # The user will call backward on these directly, so learn of it from inside the graph.
        def begins(_: Tensor) -> None:
            engine.notify(Check.before_scaled_backward)
            engine.attempt("the scaler's ledger", torch_private.after_backward, ended)

        for loss in tensors_in(losses):
            engine.note_loss(loss)
        for root in roots:
            root.register_hook(begins)

    @transparent
    def _unscale(self, scaler: GradScaler, original: Original, optimizer: Optimizer) -> Any:
        engine = self._engine
        engine.scalers.before_unscale(scaler, optimizer, engine.update)
        result = original(optimizer)
        engine.scalers.after_unscale(scaler, optimizer)
        return result

    @transparent
    def _scaler_step(
        self, scaler: GradScaler, original: Original, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        if self._engine.update is not None:
            return self._step_unless_vetoed(False, original, optimizer, *args, **kwargs)
        update = self._engine.begin_update(optimizer, scaler)
        return self.perform(update, self._step_unless_vetoed, update is not None, original, optimizer, *args, **kwargs)

    @transparent
    def _step_unless_vetoed(
        self, unchecked: bool, step: Original, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        update = self._engine.update
        if update is not None and unchecked:
            self.check(update)
        if update is None or not update.vetoed:
            return step(optimizer, *args, **kwargs)
        torch_private.count_as_stepped(update.optimizer)
        with Patches() as patches:
            patches.set(update.optimizer, "step", do_nothing)
            if optimizer is not update.optimizer:
                patches.set(optimizer, "step", do_nothing)
            return step(optimizer, *args, **kwargs)

    @transparent
    def _update_scale(self, scaler: GradScaler, original: Original, *args: Any, **kwargs: Any) -> Any:
        engine = self._engine
        site = engine.scalers.before_scale_update(engine.update)
        result = original(*args, **kwargs)
        engine.scalers.after_scale_update(scaler, site)
        return result
