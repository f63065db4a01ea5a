"""Where the engine meets a running Trainer: wrappers on the instances of its strategy and precision plugin.

Callback hooks alone are not enough. They see the loss only once it is scaled, miss raw optimizers, come before the
user's own repairs, and never see an exception inside a spawned worker.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard.core.check import Check
from lightning_gradguard.core.update import PendingUpdate
from lightning_gradguard.engine import Engine
from lightning_gradguard.frontends.lightning import lightning_private
from lightning_gradguard.frontends.optimizer_hooks import OptimizerHooks, Original
from lightning_gradguard.support.patches import Patches
from lightning_gradguard.support.torch_private import transparent

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class LightningHooks:
    """Turns the Trainer's calls into the engine's events."""

    def __init__(self, trainer: Trainer, engine: Engine) -> None:
        self._trainer, self._engine, self._adapter = trainer, engine, engine.adapter
        self._patches = Patches()
        self._optimizers = OptimizerHooks(engine, self._note_error)
        self._in_step = False
        self._update: PendingUpdate | None = None  # the one that the precision plugin is taking
        # Where Lightning alone takes the steps, the plugin's wrappers see them all.
        self._sees_closure = hasattr(trainer.precision_plugin, lightning_private.BEFORE_STEP)
        self._wraps_optimizers = self._adapter.user_steps or not self._sees_closure

    def install(self) -> None:
        strategy, plugin = self._trainer.strategy, self._trainer.precision_plugin
        self._patches.wrap(strategy, "training_step", self._training_step)
        self._patches.wrap(strategy, "backward", self._followed_backward)
        self._patches.wrap(plugin, "pre_backward", self._pre_backward)
        self._patches.wrap(plugin, "backward", self._backward)
        if self._sees_closure:
            self._patches.wrap(plugin, "optimizer_step", self._optimizer_step)
            self._patches.wrap(plugin, lightning_private.BEFORE_STEP, self._before_step)
        if self._adapter.edits_before_step:
            self._patches.wrap(plugin, "clip_gradients", self._clip_gradients)
        self._arm(False)

    def remove(self) -> None:
        self._optimizers.remove()
        self._patches.undo()

    def begin_batch(self) -> None:
        self._engine.supervisor.attempt("wrapping the optimizers", self._wrap_optimizers)
        self._arm(True)

    def end_batch(self) -> None:
        self._arm(False)
        self._engine.end_batch()

    def _wrap_optimizers(self) -> None:
        if self._wraps_optimizers:
            self._optimizers.wrap_optimizers()
        if (scaler := self._adapter.scaler) is not None:
            self._optimizers.adopt_scaler(scaler)

    def _arm(self, armed: bool) -> None:
        """Only between our own batch hooks: the tuner runs batches with the callbacks taken away."""
        self._patches.active = armed
        self._optimizers.arm(armed)

    def _note_error(self, error: Exception) -> None:
        # Inside a manual step the user's code may yet catch it.
        if not self._in_step:
            self._engine.on_error(error)

    def _training_step(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        engine = self._engine
        engine.begin_step(args)
        self._in_step = True
        try:
            if engine.follower.tracer is None:
                output = original(*args, **kwargs)
            else:
                with engine.follower.following():
                    output = original(*args, **kwargs)
        except Exception as error:
            engine.on_error(error)
            raise
        finally:
            self._in_step = False
        engine.end_step(output)
        return output

    @transparent
    def _followed_backward(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if not self._engine.follower.through_backward:
            return original(*args, **kwargs)
        with self._engine.follower.following():
            return original(*args, **kwargs)

    @transparent
    def _pre_backward(self, original: Original, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._engine.note_loss(loss)
        self._optimizers.framework_scales = True
        try:
            return original(loss, *args, **kwargs)
        finally:
            self._optimizers.framework_scales = False

    @transparent
    def _backward(self, original: Original, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        engine, scaler = self._engine, self._adapter.scaler
        if scaler is not None:
            engine.notify(Check.before_scaled_backward)
        try:
            result = original(loss, *args, **kwargs)
        except Exception as error:
            self._note_error(error)
            raise
        if scaler is not None:
            engine.notify(Check.after_scaled_backward, scaler, engine.site())
        engine.notify(Check.after_backward, loss)
        if self._adapter.user_steps and engine.update is None:
            engine.supervisor.attempt("wrapping the optimizers", self._optimizers.wrap_optimizers)
        return result

    @transparent
    def _optimizer_step(self, original: Original, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        update = self._engine.begin_update(optimizer, self._adapter.scaler)
        if update is None:
            return original(optimizer, *args, **kwargs)
        self._update = update
        try:
            if not self._adapter.user_steps or "closure" not in kwargs:
                return self._optimizers.perform(update, original, optimizer, *args, **kwargs)
            closure = kwargs.pop("closure")
            step = transparent(lambda closure: original(optimizer, *args, closure=closure, **kwargs))
            return self._optimizers.perform_with(update, closure, step)
        finally:
            self._update = None

    @transparent
    def _before_step(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if (update := self._update) is None:
            return original(*args, **kwargs)
        self._engine.measure(update, before_hooks=True)
        result = original(*args, **kwargs)
        self._engine.decide(update, after_hooks=True)
        self._optimizers.cancel_if_vetoed(update)
        return result

    @transparent
    def _clip_gradients(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """Lightning's own clipping keeps finite gradients finite, so it is no reason to read them again."""
        if (update := self._update) is None:
            return original(*args, **kwargs)
        self._engine.note_edits(update, counting=True)
        result = original(*args, **kwargs)
        self._engine.note_edits(update, counting=False)
        return result
