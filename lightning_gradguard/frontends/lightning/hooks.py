"""Wrappers on a running Trainer's strategy and precision plugin, which report their calls to a session.

Callback hooks alone are not enough. They see the loss only once it is scaled, miss raw optimizers, come before the
user's own repairs, and never see an exception inside a spawned worker.
"""

from __future__ import annotations

import threading
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_gradguard.frontends.lightning import failed_step, lightning_private
from lightning_gradguard.frontends.lightning.adapter import LightningAdapter
from lightning_gradguard.frontends.optimizer_hooks import OptimizerHooks, Original
from lightning_gradguard.gate.cancelling import ScaledUpdate, WrappedUpdate
from lightning_gradguard.monitor import clipping
from lightning_gradguard.session import Session
from lightning_gradguard.source.stack import boundary
from lightning_gradguard.support.devices import is_capturing
from lightning_gradguard.support.patches import Patches
from lightning_gradguard.support.torch_private import transparent

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


@transparent
def _step_with(
    step: Original, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any], closure: Original
) -> Any:
    return step(optimizer, *args, closure=closure, **kwargs)


class LightningHooks:
    """Turns the Trainer's calls into the session's events."""

    def __init__(self, trainer: Trainer, session: Session, adapter: LightningAdapter) -> None:
        self._trainer, self._session, self._adapter = trainer, session, adapter
        self._can_resume = partial(failed_step.can_resume, adapter, trainer.world_size)
        self._patches, self._while_following = Patches(), Patches()
        self._plugin = trainer.precision_plugin
        self._scaler: GradScaler | None = None
        self._optimizers = OptimizerHooks(session, self._note_error)
        self._in_step, self._may_defer = False, session.updates.deferral is not None
        self._update: WrappedUpdate | None = None  # the one that the precision plugin is taking
        # Where Lightning alone takes the steps, the plugin's wrappers see them all.
        self._sees_closure = hasattr(trainer.precision_plugin, lightning_private.BEFORE_STEP)
        self._wraps_optimizers = adapter.user_steps or bool(adapter.parallelism.engines) or not self._sees_closure

    def install(self) -> None:
        strategy, plugin = self._trainer.strategy, self._trainer.precision_plugin
        self._patches.wrap(strategy, "training_step", self._training_step)
        self._patches.wrap(plugin, "pre_backward", self._pre_backward)
        self._patches.wrap(plugin, "backward", self._backward)
        if self._sees_closure:
            self._patches.wrap(plugin, "optimizer_step", self._optimizer_step)
            self._patches.wrap(plugin, lightning_private.BEFORE_STEP, self._before_step)
        if self._adapter.edits_before_step:
            self._patches.wrap(plugin, "clip_gradients", self._clip_gradients)
        if self._adapter.edits_scaled_gradients:  # the user's code runs between backward and the read
            clipping.listen(self._patches, partial(self._clips, threading.get_ident()))
        self._optimizers.is_active = False

    def remove(self) -> None:
        self._optimizers.remove()
        self._while_following.undo()
        self._patches.undo()

    def begin_batch(self, batch_idx: int) -> None:
        """Enable the wrappers until `end_batch`. They must be off when the tuner runs batches without callbacks."""
        self._adapter.batch_idx = batch_idx
        if self._wraps_optimizers and not self._optimizers.are_wrapped():  # no step is running, so none is compiled
            self._optimizers.wrap_optimizers()
        if getattr(self._plugin, "scaler", None) is not self._scaler:
            self._scaler = self._adapter.scaler
            if self._scaler is not None:
                self._optimizers.adopt_scaler(self._scaler)
        self._optimizers.is_active = True

    def end_batch(self) -> None:
        self._optimizers.is_active = False
        if self._session.follower.through_backward:
            self._while_following.undo()
        self._session.end_batch(is_last=self._may_defer and self._trainer.is_last_batch)

    @transparent
    def _clips(self, thread: int) -> list[clipping.Clip] | None:
        return self._session.updates.clips if self._optimizers.is_active and threading.get_ident() == thread else None

    def _note_error(self, error: Exception) -> None:
        # Inside a manual step the user's code may yet catch it.
        if not self._in_step:
            self._session.errors.explain(error)

    @boundary
    def _training_step(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        session = self._session
        if not self._optimizers.is_active:
            return original(*args, **kwargs)
        if self._update is not None and self._update.veto is not None:  # the optimizer has caught it, and tries again
            raise self._update.veto
        session.begin_step(args, self._adapter.moment())
        self._in_step = True
        try:
            if session.follower.tracer is None:
                output = original(*args, **kwargs)
            else:
                if session.follower.through_backward:
                    self._while_following.wrap(self._trainer.strategy, "backward", self._followed)
                with session.follower.following():
                    output = original(*args, **kwargs)
        except Exception as error:
            if not session.errors.explain(error, can_resume=self._can_resume):
                raise
            if self._adapter.automatic:
                output = failed_step.stand_in_loss(self._adapter, arms_ddp=True)
            else:
                output = session.errors.skip_failed_step()
        finally:
            self._in_step = False
        session.end_step(output)
        return output

    @transparent
    def _followed(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        with self._session.follower.following():
            return original(*args, **kwargs)

    @transparent
    def _pre_backward(self, original: Original, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._optimizers.is_active and not (self._in_step and is_capturing()):
            self._session.note_loss(loss)
        self._optimizers.framework_scales = True
        try:
            return original(loss, *args, **kwargs)
        finally:
            self._optimizers.framework_scales = False

    @transparent
    def _backward(self, original: Original, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        session, scaler = self._session, self._scaler
        if not self._optimizers.is_active or (self._in_step and is_capturing()):
            return original(loss, *args, **kwargs)
        if scaler is not None and not self._adapter.automatic:
            session.scalers.before_backward()
        try:
            result = original(loss, *args, **kwargs)
        except Exception as error:
            # A loss with no graph has not begun a backward pass, so another can take its place.
            can_resume = None if loss.requires_grad else self._can_resume
            if self._in_step or not session.errors.explain(error, can_resume=can_resume):
                raise
            session.note_loss(loss := failed_step.stand_in_loss(self._adapter, arms_ddp=False))
            result = original(loss, *args, **kwargs)
        if scaler is not None and session.scalers.follows_gradients:
            session.scalers.after_backward(scaler)
        session.after_backward(loss)
        # A scaler's steps are seen without a wrapper on the optimizer.
        is_bare = self._adapter.user_steps and scaler is None and session.updates.current is None
        if is_bare and not self._optimizers.are_wrapped():
            self._optimizers.wrap_optimizers()
        return result

    @transparent
    def _optimizer_step(self, original: Original, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        cls = WrappedUpdate if self._scaler is None else ScaledUpdate
        update = self._session.updates.begin(cls, optimizer, self._scaler) if self._optimizers.is_active else None
        if update is None:
            return original(optimizer, *args, **kwargs)
        self._update = update
        try:
            if not self._adapter.user_steps or "closure" not in kwargs:
                return self._optimizers.perform(update, False, original, optimizer, *args, **kwargs)
            closure = kwargs.pop("closure")
            return self._optimizers.perform_with(
                update, closure, partial(_step_with, original, optimizer, args, kwargs)
            )
        finally:
            self._update = None

    @transparent
    def _before_step(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if (update := self._update) is None:
            return original(*args, **kwargs)
        self._session.updates.measure(update, before_hooks=True, may_defer=True)
        if self._session.follower.through_backward and update.scaler is not None:
            result = self._followed(original, *args, **kwargs)
        else:
            result = original(*args, **kwargs)
        if (
            not update.is_deferred
            and (outcome := self._session.updates.review(update, after_hooks=True)).action != "apply"
        ):
            update.interrupt(outcome.error)
        return result

    @transparent
    def _clip_gradients(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """Run Lightning's own clipping, which keeps finite gradients finite and so does not count as an edit."""
        if (update := self._update) is None:
            return original(*args, **kwargs)
        self._session.updates.note_edits(update, counting=True)
        result = original(*args, **kwargs)
        self._session.updates.note_edits(update, counting=False)
        return result
