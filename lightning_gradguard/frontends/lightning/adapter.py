"""The session's view of a Trainer, and the replay of a step without the Trainer's loops."""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from operator import attrgetter
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torchmetrics import Metric

from lightning_gradguard.frontends.deepspeed import EngineOptimizer, is_training_engine
from lightning_gradguard.frontends.lightning import lightning_private
from lightning_gradguard.frontends.lightning.loaders import Loaders, uses_argument
from lightning_gradguard.frontends.lightning.packages import callbacks_of, package_of
from lightning_gradguard.frontends.listeners import Listeners
from lightning_gradguard.monitor.draws import Draw
from lightning_gradguard.monitor.module_index import ModuleIndex
from lightning_gradguard.monitor.parallelism import Parallelism
from lightning_gradguard.replay.replayable import Actions, Moment
from lightning_gradguard.source.stack import boundary
from lightning_gradguard.support import torch_private
from lightning_gradguard.support.ownership import in_package, is_a
from lightning_gradguard.support.patches import Patches, do_nothing

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_FRAMEWORK = ("lightning", "pytorch_lightning", "lightning_gradguard")


def _implements(owner: object, name: str) -> bool:
    function = inspect.unwrap(getattr(owner, name, do_nothing))
    code = getattr(function, "__code__", None)
    return code is None or not in_package(code.co_filename, *_FRAMEWORK)


class LightningAdapter:
    """The `Host` of a Trainer's fit."""

    is_lightning, may_hold_another_threads = True, False
    optimizers = property(attrgetter("_holder.optimizers"))  # read many times a step, so with no Python frame

    def __init__(
        self, trainer: Trainer, module: LightningModule, unreplayable: str | None, listeners: Listeners
    ) -> None:
        self._trainer, self._module = trainer, module
        self.module_index = ModuleIndex(module)
        self.device: torch.device = trainer.strategy.root_device
        self.automatic = bool(module.automatic_optimization)
        self._first_step = trainer.global_step
        self.batch_idx = 0  # as the last `on_train_batch_start` was told
        engines = [EngineOptimizer(model)] if is_training_engine(model := trainer.strategy.model) else []
        self._holder = SimpleNamespace(optimizers=engines) if engines else trainer.strategy
        self.parallelism = Parallelism(self.module_index, [model], engines)
        self.replays_together = self.parallelism.replays_together
        self.unreplayable = unreplayable or self.parallelism.unreplayable
        self.sharded, self.ddp = self.parallelism.is_sharded, self.parallelism.ddp
        by_value = trainer.gradient_clip_algorithm == "value"
        self.clipping = ("value" if by_value else "norm") if trainer.gradient_clip_val else None
        self.compiled = lightning_private.is_compiled(module) or torch_private.is_compiled(module.training_step)
        self.precision = str(trainer.precision_plugin.precision)
        self._plugin = trainer.precision_plugin
        self.user_steps = not self.automatic or self.has_hooks("optimizer_step")
        self.edits_scaled_gradients = self.user_steps or self.has_hooks("on_after_backward", "backward")
        self.edits_before_step = self.has_hooks("on_before_optimizer_step", "configure_gradient_clipping")
        self.has_gradient_hooks = self.edits_before_step or self.has_hooks("on_before_backward", "on_after_backward")
        self.handles_gradients = self.user_steps or self.has_gradient_hooks or self.has_hooks("optimizer_zero_grad")
        self.may_defer = not self.handles_gradients
        self.replacements, self._draw_log = listeners.replacements, listeners.draws
        self.training_at_setup = listeners.training_at_setup
        self.validates: bool | None = trainer.enable_validation and not vars(trainer).get("overfit_batches")
        saved = listeners.saved_state
        self.saved_state = saved if saved is not None and 0 < saved.global_step == trainer.global_step else None
        self.validation_loaders: Loaders | None = None  # while a validation runs
        self._loaders = self.loaders_of(trainer.fit_loop, "train_dataloader", "on_train_batch_start")
        self.draws = self._loaders.draws
        self.syncs_logs = False  # a replayed step has logged a value that every rank must log with it
        self._until_close, self._pending = Patches(), Patches()

    @property
    def scaler(self) -> GradScaler | None:
        scaler: GradScaler | None = getattr(self._plugin, "scaler", None)
        return scaler if scaler is not None and scaler.is_enabled() else None

    def moment(self) -> Moment:
        return Moment(self._trainer.current_epoch, self.batch_idx, self._trainer.global_step)

    def draw_of(self, iterator: object, number: int) -> tuple[Draw, bool] | None:
        loaders = self.validation_loaders or self._loaders
        return None if (draw := loaders.draw_of(iterator, number)) is None else (draw, loaders is self._loaders)

    def logs_this_batch(self) -> bool:
        return lightning_private.logs_this_batch(self._trainer)

    def logged_metrics(self) -> list[Metric]:
        return lightning_private.logged_metrics(self._trainer)

    def averagers(self) -> dict[str, Mapping[str, object]]:
        callbacks = (
            each for each in callbacks_of(self._trainer) if not is_a(each, "Checkpoint", "ProgressBar", "Guard")
        )
        owners = enumerate((self._module, *callbacks))
        return {
            str(at): {k: v for k, v in vars(owner).items() if not callable(v) or isinstance(v, nn.Module)}
            for at, owner in owners
        }

    def planned_updates(self) -> int | None:
        trainer = self._trainer
        per_epoch = trainer.num_training_batches / trainer.accumulate_grad_batches
        limits = [
            limit for limit in (trainer.max_steps, max(trainer.max_epochs or 0, 0) * per_epoch) if 0 < limit < math.inf
        ]
        return int(min(limits)) - self._first_step if limits else None

    def synced_logs(self) -> dict[str, object]:
        hooks = lightning_private.synced_logs(self._trainer)
        return {name: getattr(self._module, hook, None) for name, hook in hooks.items()}

    def before_batch_is_logged(self, action: Callable[[], object]) -> None:
        def once(original: Callable[[], None]) -> None:
            patches.undo()
            action()
            original()

        patches = Patches()
        patches.wrap(*lightning_private.end_of_batch(self._trainer), once)
        self._pending.undo()
        self._pending = patches

    def help_for_line(self) -> None:
        return None

    def end_fit(self) -> None:
        self._trainer.should_stop = True
        # These would keep it going.
        self._until_close.set(self._trainer.fit_loop, "min_epochs", 0)
        self._until_close.set(self._trainer.fit_loop.epoch_loop, "min_steps", None)

    def hold_early_stopping(self, is_held: Callable[[], bool]) -> None:
        """Put off an `EarlyStopping` while ``is_held``, or the fit would end on weights that a rewind may undo."""

        def check(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            before = self._trainer.should_stop
            original(*args, **kwargs)
            self._trainer.should_stop = before if is_held() else self._trainer.should_stop

        for callback in callbacks_of(self._trainer):
            if hasattr(callback, lightning_private.EARLY_STOPPING_CHECK):
                self._until_close.wrap(callback, lightning_private.EARLY_STOPPING_CHECK, check)

    def close(self) -> None:
        self._pending.undo()
        self._until_close.undo()

    def stateful(self) -> dict[str, object]:
        schedulers = [config.scheduler for config in self._trainer.lr_scheduler_configs]
        return {
            "": self._module,
            **{type(callback).__name__ + f"#{index}": callback for index, callback in enumerate(self._own_callbacks())},
            "datamodule": getattr(self._trainer, "datamodule", None),
            "schedulers": schedulers,
        }

    def stands_in_for(self, stream: object) -> bool:
        return False

    def framework_attributes(self) -> set[str]:
        return set(vars(package_of(self._module).LightningModule()))

    def has_hooks(self, *names: str) -> bool:
        owners = [self._module, *callbacks_of(self._trainer)]
        return any(hasattr(owner, name) and _implements(owner, name) for owner in owners for name in names)

    def own_hooks(self, *names: str) -> list[tuple[str, str]]:
        """Return the class and the name of each of these hooks that the module or the user's own callbacks have."""
        owners = [self._module, *self._own_callbacks()]
        return [(type(owner).__name__, name) for owner in owners for name in names if _implements(owner, name)]

    def loaders_of(self, loop: object, name: str, hook: str) -> Loaders:
        """Return the `Loaders` of a loop. ``hook`` names the hook that is given each batch before its step."""
        return Loaders(loop, name, self._draw_log, self._may_edit_batches(hook))

    def _may_edit_batches(self, hook: str) -> bool:
        owners = [each for each in (self._module, getattr(self._trainer, "datamodule", None)) if each is not None]
        if any(_implements(owner, name) for owner in owners for name in TRANSFER_HOOKS):
            return True
        starts = [(self._module, 0), *((callback, 2) for callback in callbacks_of(self._trainer))]
        return any(_implements(owner, hook) and uses_argument(getattr(owner, hook), at) for owner, at in starts)

    def hold_schedulers(self, patches: Patches) -> None:
        configs = self._trainer.lr_scheduler_configs
        if not self.automatic:
            for config in configs:
                patches.set(config.scheduler, "step", do_nothing)
            return
        held = [config.scheduler for config in configs if config.interval == "step"]

        def step_unless_held(step: Callable[..., None], scheduler: Any, *args: Any) -> None:
            if not any(scheduler is other for other in held):
                step(scheduler, *args)

        patches.wrap(self._module, "lr_scheduler_step", step_unless_held)

    def isolate(self, patches: Patches, actions: Actions, moment: Moment, *, hooks: bool) -> None:
        trainer = self._trainer
        loggers = [module for _, module in self.module_index.modules if is_a(module, "LightningModule")]
        for owner in (*loggers, *callbacks_of(trainer)):
            patches.set(owner, "log", self._note_log)
            patches.set(owner, "log_dict", self._note_log)
        patches.on_undo(partial(setattr, trainer, "loggers", trainer.loggers))
        trainer.loggers = [package_of(trainer, "loggers.logger").DummyLogger() for _ in trainer.loggers]
        patches.set_for_thread(trainer, "save_checkpoint", do_nothing)
        patches.on_undo(partial(setattr, trainer, "should_stop", trainer.should_stop))
        lightning_private.set_clock(trainer, patches, moment)
        patches.set(trainer.strategy, "backward", partial(self._backward, actions, hooks))
        wrappers = self._module.optimizers()
        for wrapper in wrappers if isinstance(wrappers, list) else [wrappers]:
            optimizer = next(iter(self.parallelism.engines), wrapper.optimizer)
            patches.set(wrapper, "step", partial(self._step, actions, hooks, optimizer))

    @boundary
    def replay_step(self, arguments: tuple[Any, ...], actions: Actions, *, hooks: bool, plain: bool) -> None:
        with contextlib.nullcontext() if plain else self._trainer.precision_plugin.train_step_context():
            output = self._module.training_step(*arguments)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if not self.automatic:
            return
        optimizer = self.optimizers[0]
        self.call_hook(hooks, "on_before_zero_grad", optimizer)
        optimizer.zero_grad()
        if isinstance(loss, Tensor):
            self._backward(actions, hooks, loss / self._trainer.accumulate_grad_batches, optimizer)
        self._step(actions, hooks, optimizer)

    @boundary
    def replay_between_batches(self, arguments: tuple[Any, ...], moment: Moment) -> None:
        outputs = {"loss": torch.zeros((), device=self.device)}
        self.call_hook(True, "on_train_batch_end", outputs, arguments[0], moment.batch_idx)
        self.call_hook(True, "on_train_batch_start", arguments[0], moment.batch_idx + 1)

    def _note_log(self, *args: Any, sync_dist: bool = False, on_step: bool | None = None, **kwargs: Any) -> None:
        self.syncs_logs |= sync_dist and on_step is not False

    def _backward(
        self, actions: Actions, hooks: bool, loss: Tensor, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Tensor:
        actions.note_loss(loss)
        scaled = loss if self.scaler is None else actions.scale(loss)
        self.call_hook(hooks, "on_before_backward", scaled)
        self._module.backward(scaled, *args, **kwargs)
        self.call_hook(hooks, "on_after_backward")
        return scaled.detach()

    def _step(
        self, actions: Actions, hooks: bool, optimizer: Optimizer, closure: Callable[[], Any] | None = None, **_: Any
    ) -> Any:
        with torch.enable_grad():
            result = None if closure is None else closure()
        if not torch_private.unscales_itself(optimizer):
            actions.unscale(optimizer)
        self.call_hook(hooks, "on_before_optimizer_step", optimizer)
        if hooks and self.automatic and _implements(self._module, "configure_gradient_clipping"):
            trainer = self._trainer
            self._module.configure_gradient_clipping(
                optimizer, trainer.gradient_clip_val, trainer.gradient_clip_algorithm
            )
        actions.step(optimizer)
        lightning_private.count_manual_step(self._trainer)
        return result

    def call_hook(self, enabled: bool, hook: str, *args: Any) -> None:
        """Call a hook on the module and the user's own callbacks. A library's callback may save, upload or draw."""
        if enabled:
            for callback in self._own_callbacks():
                if _implements(callback, hook):
                    getattr(callback, hook)(self._trainer, self._module, *args)
            getattr(self._module, hook)(*args)

    def _own_callbacks(self) -> list[Any]:
        owns = self.module_index.ownership.owns_type
        return [
            c
            for c in callbacks_of(self._trainer)
            if owns(type(c)) and not is_a(c, "Checkpoint", "ProgressBar", "Guard")
        ]
