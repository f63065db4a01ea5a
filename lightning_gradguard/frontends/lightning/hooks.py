"""Where the engine meets a running Trainer: wrappers on the instances of its strategy, plugin, optimizers and scalers.

Callback hooks alone are not enough. They see the loss only once it is scaled, miss raw optimizers, come before the
user's own repairs, and never see an exception inside a spawned worker.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from lightning_gradguard.engine.engine import Engine
from lightning_gradguard.engine.remedy import drop_gradients
from lightning_gradguard.engine.run import Run, Update
from lightning_gradguard.frontends.lightning import lightning_private
from lightning_gradguard.support import torch_private
from lightning_gradguard.support.patches import Patches
from lightning_gradguard.support.tensors import tensors_in
from lightning_gradguard.support.torch_private import transparent, uncompiled
from lightning_gradguard.trace.stack import Stack

Original = Callable[..., Any]


class LightningHooks:
    def __init__(self, trainer: Any, run: Run) -> None:
        self._trainer, self._host = trainer, run.host
        self.engine = Engine(run, self._adopt_scaler)
        self._patches, self._optimizer_patches = Patches(), Patches()
        self._optimizers: list[Any] = []
        self._scalers: list[Any] = []
        self._arm(False)
        self._in_step = False
        self._in_pre_backward = False

    def install(self) -> None:
        strategy, plugin = self._trainer.strategy, self._trainer.precision_plugin
        self._patches.wrap(strategy, "training_step", self._training_step)
        self._patches.wrap(plugin, "pre_backward", self._pre_backward)
        self._patches.wrap(plugin, "backward", self._backward)
        self._patches.wrap(plugin, "optimizer_step", self._lightning_step)
        self._patches.wrap(plugin, lightning_private.BEFORE_STEP, self._before_step)
        self._patches.wrap(plugin, "clip_gradients", self._clip_gradients)
        self._arm(False)
        if self._host.scaler is not None:
            self._adopt_scaler(self._host.scaler)

    def remove(self) -> None:
        self._arm(False)
        self._optimizer_patches.undo()
        self._patches.undo()

    def begin_batch(self) -> None:
        self._arm(True)
        if self._host.optimizers != self._optimizers:
            self._optimizer_patches.undo()
            self._optimizers = list(self._host.optimizers)
            self.engine.scaling.ledger.open_accounts(self._optimizers)
            self.engine.watch_again()
            # Where Lightning alone takes the steps and no scaler stands between, the plugin's wrappers see them all.
            for optimizer in self._optimizers if self.engine.has_sites or self._host.scaler is not None else ():
                self._optimizer_patches.wrap(optimizer, "step", partial(self._optimizer_step, optimizer))

    def end_batch(self) -> None:
        self._arm(False)
        self.engine.end_batch()

    def _arm(self, armed: bool) -> None:
        """Only between our own batch hooks: the tuner runs batches with the callbacks taken away."""
        self._patches.active = self._optimizer_patches.active = armed

    def _adopt_scaler(self, scaler: Any) -> None:
        if scaler.is_enabled() and not any(scaler is known for known in self._scalers):
            self._scalers.append(scaler)
            self._patches.wrap(scaler, "scale", partial(self._scale, scaler))
            self._patches.wrap(scaler, "unscale_", partial(self._unscale, scaler))
            self._patches.wrap(scaler, "step", partial(self._scaler_step, scaler))
            self._patches.wrap(scaler, "update", partial(self._update_scale, scaler))

    def note_error(self, error: Exception) -> None:
        # Inside a manual step the user's code may yet catch it.
        if not self._in_step:
            self.engine.on_error(error)

    def _training_step(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        engine = self.engine
        engine.begin_step(args)
        self._in_step = True
        try:
            if engine.live.tracer is None:
                output = original(*args, **kwargs)
            else:
                with engine.live.following():
                    output = original(*args, **kwargs)
        except Exception as error:
            engine.on_error(error)
            raise
        finally:
            self._in_step = False
        engine.end_step(output)
        return output

    @transparent
    def _pre_backward(self, original: Original, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.engine.note_loss(loss)
        self._in_pre_backward = True
        try:
            return original(loss, *args, **kwargs)
        finally:
            self._in_pre_backward = False

    @transparent
    def _backward(self, original: Original, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        engine, scaler = self.engine, self._host.scaler
        if scaler is not None:
            engine.before_scaled_backward()
        try:
            if engine.live.traces_ops:
                with engine.live.following():
                    result = original(loss, *args, **kwargs)
            else:
                result = original(loss, *args, **kwargs)
        except Exception as error:
            self.note_error(error)
            raise
        if scaler is not None:
            engine.after_scaled_backward(scaler, engine.site())
        engine.after_backward(loss)
        return result

    @transparent
    def _lightning_step(self, original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        update = self.engine.begin_update(optimizer, self._host.scaler, by_lightning=True)
        return self._perform(update, original, optimizer, *args, **kwargs)

    @transparent
    def _perform(self, update: Update | None, step: Original, /, *args: Any, **kwargs: Any) -> Any:
        if update is None:
            return step(*args, **kwargs)
        completed = False
        try:
            result = step(*args, **kwargs)
            completed = True
        except Exception as error:
            self.note_error(error)
            raise
        finally:
            self.engine.end_update(update, completed=completed)
        return result

    @transparent
    def _before_step(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        update = self.engine.update
        if update is None or not update.by_lightning:
            return original(*args, **kwargs)
        self.engine.measure(update)
        result = original(*args, **kwargs)
        self.engine.decide(update)
        return result

    @transparent
    def _clip_gradients(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if self.engine.update is None or self.engine.update.stamp is None:
            return original(*args, **kwargs)
        self.engine.around_clipping(before=True)
        result = original(*args, **kwargs)
        self.engine.around_clipping(before=False)
        return result

    @transparent
    def _optimizer_step(self, optimizer: Any, original: Original, *args: Any, **kwargs: Any) -> Any:
        current = self.engine.update
        if current is not None:
            if current.vetoed and current.scaler is not None:
                drop_gradients(optimizer)
            return original(*args, **kwargs)
        update = self.engine.begin_update(optimizer, None, by_lightning=False)
        closure = args[0] if args else kwargs.pop("closure", None)
        if update is None or closure is None:
            return self._perform(update, self._checked, update, original, *args, **kwargs)
        return self._perform(update, original, partial(self._then_checked, update, closure), *args[1:], **kwargs)

    @transparent
    def _checked(self, update: Update | None, step: Original, /, *args: Any, **kwargs: Any) -> Any:
        if update is not None:
            self.engine.measure(update)
            self.engine.decide(update)
        return step(*args, **kwargs)

    @transparent
    def _then_checked(self, update: Update, closure: Original) -> Any:
        result = closure()
        return self._checked(update, lambda: result)

    @transparent
    def _scale(self, scaler: Any, original: Original, outputs: Any) -> Any:
        scaled = original(outputs)
        if not self._in_pre_backward:
            self._follow_own_backward(scaler, outputs, scaled)
        return scaled

    @uncompiled
    def _follow_own_backward(self, scaler: Any, losses: Any, scaled: Any) -> None:
        """The user will call backward on these directly, so learn of it from inside the graph."""
        engine, site = self.engine, self.engine.site(always=True)

        def begins(_: Tensor) -> None:
            engine.before_scaled_backward()
            torch_private.after_backward(partial(engine.after_scaled_backward, scaler, site))

        for loss in tensors_in(losses):
            engine.note_loss(loss)
        for tensor in tensors_in(scaled):
            if tensor.requires_grad:
                tensor.register_hook(begins)

    @transparent
    def _unscale(self, scaler: Any, original: Original, optimizer: Any) -> Any:
        engine = self.engine
        engine.ledger(engine.scaling.before_unscale, scaler, optimizer, engine.site(always=True))
        result = original(optimizer)
        engine.ledger(engine.scaling.after_unscale, optimizer)
        return result

    @transparent
    def _scaler_step(self, scaler: Any, original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        update = self.engine.begin_update(optimizer, scaler, by_lightning=False)
        return self._perform(update, self._checked, update, original, optimizer, *args, **kwargs)

    @transparent
    def _update_scale(self, scaler: Any, original: Original, *args: Any, **kwargs: Any) -> Any:
        engine = self.engine
        site: Stack = engine.site(always=engine.update is None)
        engine.ledger(engine.scaling.before_update, site)
        result = original(*args, **kwargs)
        engine.ledger(engine.scaling.after_update, scaler, site)
        return result
