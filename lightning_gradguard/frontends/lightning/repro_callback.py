"""The callback that replays a repro: it feeds the Trainer the stored steps, with their counters and random states."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lightning_gradguard.checks.context import Context
from lightning_gradguard.finding import Finding
from lightning_gradguard.frontends.lightning import lightning_private
from lightning_gradguard.frontends.lightning.adapter import TRANSFER_HOOKS
from lightning_gradguard.frontends.lightning.guards import GradGuard
from lightning_gradguard.frontends.lightning.packages import callbacks_of
from lightning_gradguard.frontends.lightning.repro_trainer import PRECISIONS
from lightning_gradguard.replay.replayable import Moment
from lightning_gradguard.repro.decode import Decoder
from lightning_gradguard.repro.errors import CannotReplay
from lightning_gradguard.repro.files import Manifest
from lightning_gradguard.repro.restore import Restorer
from lightning_gradguard.support.frozen import map_arrays
from lightning_gradguard.support.ownership import is_a
from lightning_gradguard.support.patches import Patches, do_nothing

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

# Passes over the stored steps. Some faults need a graph left over from the step before, or a run of overflows.
_LEAST_PASSES = {"graph_freed": 2, "inplace_conflict": 2, "scaler_misuse": 2, "scale_collapse": 32}
MOST_PASSES = 48
# A replay has no metrics for these to read, and they may save or upload things.
_CLOSING_HOOKS = ("on_train_epoch_end", "on_train_end", "on_fit_end")


class ReproCallback(GradGuard):
    """A guard that replays stored steps. The loader yields only positions, which are swapped for the real batches."""

    def __init__(
        self, manifest: Manifest, decoder: Decoder, restorer: Restorer, on_finding: Callable[[Context, Finding], None]
    ) -> None:
        settings = manifest["guard"]
        factor = decoder.decode(settings["spike_factor"])
        super().__init__(ignore=settings["ignore"], audit=settings["audit"], spike_factor=factor, time_limit=3600)
        self._manifest, self._decoder, self._restorer, self._on_finding = manifest, decoder, restorer, on_finding
        self._steps: list[dict[str, Any]] = manifest["steps"]
        self._patches = Patches()
        self._position = 0
        self._scale = 0.0
        self.steps_run = 0
        self.finished = False

    @property
    def _step(self) -> dict[str, Any]:
        return self._steps[self._position % len(self._steps)]

    def _moment(self) -> Moment:
        return Moment(self._step["epoch"], self._step["batch_idx"], self._step["global_step"])

    def _batch(self) -> Any:
        """Return a fresh copy of the stored batch, converted from the run's precision to the replay's."""
        assert self._fit is not None
        batch = self._decoder.decode(self._step["batch"])
        then, now = PRECISIONS.get(self._manifest["trainer"]["precision"]), PRECISIONS[self._fit.adapter.precision]
        if then is now:
            return batch
        return map_arrays(batch, lambda array: array.to(now) if array.dtype is then else array)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if self._fit is None:
            raise CannotReplay("the guard could not start on this model")
        session, host, patches = self._fit.session, self._fit.adapter, self._patches
        patches.set(host, "moment", self._moment)
        patches.set(host, "draws", tuple)  # its own loader's indices are not the run's
        patches.wrap(self._fit.publisher, "publish", self._publish)
        # A fix may add parameters, which would otherwise start a spike's baseline afresh.
        stored = self._manifest["guard"]["baselines"]
        baselines = {index: baseline | {"members": sys.maxsize} for index, baseline in stored.items()}
        session.load_state_dict(session.state_dict() | {"baselines": baselines})
        self._isolate(trainer, pl_module)
        patches.wrap(trainer.strategy, "training_step", self._training_step)
        lightning_private.set_clock(trainer, patches, self._moment())
        for step in reversed(self._steps):  # damage must show now: inside a step it would be taken for the fault
            self._decoder.decode(step["batch"])
            self._restorer.restore_random(step, host.device)
        self._restorer.restore(host)  # for the hooks that open an epoch
        self._scale = 0.0 if host.scaler is None else host.scaler.get_scale()

    def _isolate(self, trainer: Trainer, module: LightningModule) -> None:
        patches = self._patches
        patches.set(trainer, "save_checkpoint", do_nothing)
        for hook in TRANSFER_HOOKS:  # the batches were stored after these had run
            patches.set(module, hook, lambda position, *args, **kwargs: position)
        for config in trainer.lr_scheduler_configs:
            config.frequency = sys.maxsize  # never due, so the stored learning rate stands
        owners = [*module.modules(), *callbacks_of(trainer)]
        for owner in (owner for owner in owners if is_a(owner, "LightningModule", "Callback") and owner is not self):
            for name in ("log", "log_dict", *_CLOSING_HOOKS):
                patches.set(owner, name, do_nothing)
            patches.wrap(owner, "on_train_batch_start", self._with_stored_batch)
            patches.wrap(owner, "on_train_batch_end", self._with_stored_batch)

    def _with_stored_batch(self, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if type(args[-2]) is not int:  # the sandbox's replay brings a batch of its own
            return hook(*args, **kwargs)
        return hook(*args[:-2], self._batch(), self._step["batch_idx"], **kwargs)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._position = batch_idx
        lightning_private.set_clock(trainer, self._patches, self._moment())
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)

    def _training_step(self, original: Callable[..., Any], *positions: Any) -> Any:
        assert self._fit is not None
        host, step = self._fit.adapter, self._step
        if self.steps_run == self._position:  # a line search calls the step again
            if not self._position:
                self._restorer.restore(host)  # the state was taken here, after the hooks that precede a step
            self._restorer.restore_random(step, host.device)
            self.steps_run += 1
        # Lightning passes `batch_idx` only to a step that asks for it.
        return original(*(self._batch(), step["batch_idx"])[: len(positions)])

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        updated = not pl_module.automatic_optimization or trainer.global_step > self._step["global_step"]
        passes, partial = divmod(self.steps_run, len(self._steps))
        if updated and self._was_taken() and passes >= _LEAST_PASSES.get(self._manifest["kind"], 1):
            self.finished = trainer.should_stop = not partial or pl_module.automatic_optimization
        if any(finding.kind == self._manifest["kind"] and finding.severity != "info" for finding in self.findings):
            trainer.should_stop = True  # repeating a fault would only make up others, such as a collapsing scale
        # Turn the clock back, or the run's `max_steps` could end the replay early.
        lightning_private.set_clock(trainer, self._patches, self._moment())

    def _was_taken(self) -> bool:
        """Return False if the scaler skipped the step. That shows nothing, so it is retried at the lower scale."""
        assert self._fit is not None
        scaler = self._fit.adapter.scaler
        before, self._scale = self._scale, 0.0 if scaler is None else scaler.get_scale()
        return self._scale >= before

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.should_stop = True

    def _publish(self, original: Callable[..., None], finding: Finding, **options: Any) -> None:
        assert self._fit is not None
        known = len(self.findings)
        original(finding, **options | {"show": False, "save": False})
        if len(self.findings) > known:
            self._on_finding(self._fit.session.context, dataclasses.replace(finding, weights=""))
