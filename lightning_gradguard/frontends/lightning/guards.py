"""The public callbacks, which forward Lightning's hooks to one shared `LightningFit`."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from lightning_gradguard import options
from lightning_gradguard.distributed.connect import announce
from lightning_gradguard.finding import Finding, Span
from lightning_gradguard.finding.text import render
from lightning_gradguard.frontends.last_resort import LastResort
from lightning_gradguard.frontends.lightning import lightning_private
from lightning_gradguard.frontends.lightning.coverage import coverage_of
from lightning_gradguard.frontends.lightning.fit import LightningFit
from lightning_gradguard.frontends.lightning.packages import Callback, callbacks_of, package_of
from lightning_gradguard.frontends.lightning.safe_loading import allow_loading
from lightning_gradguard.frontends.lightning.validation import Validation
from lightning_gradguard.frontends.listeners import Listeners
from lightning_gradguard.kinds import INTERNAL, kinds_in
from lightning_gradguard.monitor.saved_state import SavedState
from lightning_gradguard.report import files
from lightning_gradguard.report.publisher import say
from lightning_gradguard.report.supervisor import internal_error
from lightning_gradguard.session import Session
from lightning_gradguard.support.ownership import is_a
from lightning_gradguard.support.patches import Patches

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

# At the top level of a checkpoint, and not under "callbacks": one record serves any mix of guards, and Lightning
# asks for no missing callback when the run is resumed without them.
CHECKPOINT_KEY = "gradguard"
_OF_ONE_FIT = ("_fit", "_closed", "_listeners", "_last_resort")
_LENT = ("log", "log_dict")  # the module's own methods, which Lightning sets on each callback


class Guard(Callback):
    """The options and hooks that all the callbacks share. A Trainer's first guard owns the `LightningFit` for all."""

    _kinds: ClassVar[tuple[str, ...]] = ()
    # Defaults, since guards from earlier releases are unpickled.
    _listeners: Listeners | None = None
    _fit: LightningFit | None = None
    _closed: Session | None = None  # from the end of training until the Trainer's last hook
    _last_resort: Patches | None = None

    def __init__(
        self,
        action: str = "raise",
        *,
        report_dir: str | os.PathLike[str] | None = None,
        ignore: str | Sequence[str | dict[str, str]] | None = (),
        save_repro: bool = False,
        audit: bool = False,
        spike_factor: float = 50.0,
        time_limit: float = 60.0,
        skip_spikes: bool = False,
        hold_scheduler: bool = False,
        max_consecutive_skips: int | float = 10,
        max_skip_share: float = 0.25,
        repro_megabytes: float = 1024.0,
        log_statistics: bool = False,
        log_depth: int = 0,
        replay: bool = True,
        sync: str = "auto",
        record_fields: str | Sequence[str] | None = (),
        stop_on: str | Sequence[str] | None = (),
        rewind: bool = False,
        **unknown: Any,
    ) -> None:
        """
        Args:
            action: On an error: ``"raise"`` before the update, ``"skip"`` the update, ``"stop"`` the fit with no
                exception, or only ``"warn"``.
            report_dir: A folder or URL for findings. By default, ``gradguard/`` in the Trainer's log directory.
            ignore: Kinds to leave alone, or ``"kind:glob"`` over parameter and module names.
            save_repro: Also store the failing batches and the state before them, for ``gradguard replay``.
            audit: Replay some healthy steps, to find overwritten tensors that torch cannot see, and the lines that
                live steps leave open.
            spike_factor: A gradient norm this many times its recent median is a spike.
            time_limit: Seconds that one diagnosis may take.
            skip_spikes: With ``action="skip"``, also drop the updates of gradient spikes.
            hold_scheduler: With ``action="skip"``, keep per-step schedulers from advancing on a skipped step.
            max_consecutive_skips: Stop when more steps than this would be skipped in a row.
            max_skip_share: Stop when more than this share of the recent steps would be skipped.
            repro_megabytes: The most that one repro may hold.
            log_statistics: Also log what `GradientMonitor` logs.
            log_depth: With ``log_statistics``, also log the norm of each module down to this depth.
            replay: With ``False``, a step is never run again, and findings say what live steps have shown.
            sync: When a step's statistics are read: ``"eager"``, before its update, or ``"deferred"``, a step later
                and with no wait for the device. ``"auto"`` is eager.
            record_fields: Fields of a record whose values a finding may show, besides paths of existing files.
            stop_on: Kinds whose warnings end the run: cleanly under ``action="stop"``, and otherwise by raising.
            rewind: Keep a recent good state in host memory, and go back to it after a blow-up.

        Raises:
            TypeError: For an unknown option.
            ValueError: For a value that an option cannot take.
        """
        given = {name: value for name, value in locals().items() if name in options.PARSERS}
        self._options = options.parse_options(type(self).__name__, self._kinds, given | unknown)
        self.findings: list[Finding] = []
        self._logs = False
        self._saved: dict[str, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in (*_LENT, *_OF_ONE_FIT)}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self.findings = []
        if stage == "fit" and trainer.global_step == 0:
            self._saved = None  # another Trainer's counters; a checkpoint's arrive after this
        if stage == "fit" and self is _guards_of(trainer)[0] and self._listeners is None:
            self._listeners = Listeners()
            self._listeners.install()
            with contextlib.suppress(Exception):  # the first step reports a model that cannot be walked
                self._listeners.training_at_setup = {id(module) for module in pl_module.modules() if module.training}
            self._listeners.announced = announce(trainer.world_size)  # Lightning's barrier follows

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        guards = _guards_of(trainer)
        if self is not guards[0] or self._fit is not None:
            return
        self._leave_job()
        self._logs, policy = (
            any(g._options.log_statistics for g in guards),
            options.Policy([g._options for g in guards]),
        )

        def record(finding: Finding) -> None:
            for guard in guards:
                if finding.kind in (*guard._kinds, INTERNAL):
                    guard.findings.append(finding)

        try:
            coverage = coverage_of(trainer, pl_module)
            if coverage.notice is not None and trainer.is_global_zero:
                say(f"gradguard: {coverage.notice}\n")
            if coverage.active:
                fit = LightningFit(trainer, pl_module, coverage, policy, record, self._listeners or Listeners())
                fit.open(self._saved)
                self._fit = fit
                if trainer.is_global_zero and guards[0]._kinds:
                    logging.getLogger(package_of(trainer).__name__).info(fit.session.greeting(coverage.unreplayable))
        except Exception as error:
            self._last_resort = Patches()
            for optimizer in trainer.optimizers:
                self._last_resort.on_undo(
                    optimizer.register_step_pre_hook(LastResort(policy, record).before_step).remove
                )
            if policy.wants(INTERNAL):
                record(failure := internal_error("starting, and tests only the gradients", error))
                say(render(failure))

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._fit is not None:
            self._fit.hooks.begin_batch(batch_idx)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._fit is not None:
            self._fit.hooks.end_batch()
            if self._fit.scoring.is_waiting and trainer.is_last_batch:
                self._fit.scoring.after_epochs_last_batch()
        if self._logs and lightning_private.logs_this_batch(trainer):
            values = {"active": 0.0} if self._fit is None else self._fit.session.metrics()
            for logger in trainer.loggers:
                logger.log_metrics(
                    {f"gradguard/{k}": v for k, v in values.items()}, lightning_private.logged_step(trainer)
                )

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is not None:
            self._fit.begin_validation()

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._fit is not None:
            self._fit.begin_validation_batch(batch, batch_idx, dataloader_idx)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._fit is not None:
            self._fit.note_validation(Validation.note_batch, batch_idx, dataloader_idx)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is not None:
            self._fit.end_validation_batches()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is not None:
            self._fit.end_validation()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is not None:
            self._fit.session.end_fit()
            self._close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        try:
            if trainer.sanity_checking and trainer.world_size == 1 and self._listeners is not None:
                self.on_train_start(trainer, pl_module)  # which has not come yet, and a loader's error needs a session
                self.on_validation_start(trainer, pl_module)
            session = self._closed if self._fit is None else self._fit.session
            if session is not None and isinstance(exception, Exception):
                session.errors.explain(exception, in_step=False)
            elif is_a(exception, "ProcessRaisedException"):  # only the text of a spawned worker's error comes back
                self.findings += [found for found in files.named_in(str(exception)) if found.kind in self._kinds]
        finally:
            self._close()
            self._leave_job()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()
        self._leave_job()
        for name in _LENT:  # or a guard that is kept for its findings would keep the model
            vars(self).pop(name, None)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._fit is not None:
            self._fit.session.updates.read_pending()
        state = self._saved if self._fit is None else self._fit.state_dict()
        if state is not None and (self._fit is not None or CHECKPOINT_KEY not in checkpoint):
            checkpoint[CHECKPOINT_KEY] = state

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._saved = checkpoint.get(CHECKPOINT_KEY)
        if self._listeners is not None and trainer.ckpt_path is not None:
            with contextlib.suppress(Exception):  # a strategy may keep its state in a form of its own
                self._listeners.saved_state = SavedState(checkpoint)

    def _close(self) -> None:
        if self._listeners is not None:
            self._listeners.remove()
        if self._last_resort is not None:
            self._last_resort.undo()
        fit, self._fit, self._listeners, self._last_resort = self._fit, None, None, None
        if fit is not None:
            self._saved, self._closed = fit.state_dict(), fit.session
            fit.close()
            if fit.session.peers.board is None:
                self._leave_job()

    def _leave_job(self) -> None:
        session, self._closed = self._closed, None
        if session is not None:
            session.leave_job()


def _guards_of(trainer: Trainer) -> list[Guard]:
    present = dict.fromkeys(callback for callback in callbacks_of(trainer) if isinstance(callback, Guard))
    return sorted(present, key=lambda guard: (not guard._kinds, isinstance(guard, EnvironmentGuard)))


class GradGuard(Guard):
    """Every check: non-finite values, autograd's errors and the loss scaler.

    >>> trainer = lightning.Trainer(callbacks=[GradGuard()])  # doctest: +SKIP
    """

    _kinds = kinds_in("nonfinite", "autograd", "scaler")


class NonFiniteGuard(Guard):
    """NaN and infinity in the batch, the forward pass, the gradients and the state; and gradient spikes."""

    _kinds = kinds_in("nonfinite")


class AutogradGuard(Guard):
    """In-place conflicts, cut and freed graphs, and parameters that DDP or the optimizers miss."""

    _kinds = kinds_in("autograd")


class ScalerGuard(Guard):
    """Optimizers with no gradients, misuse of a GradScaler, and a collapsing loss scale."""

    _kinds = kinds_in("scaler")


class GradientMonitor(Guard):
    """Logs gradient norms, the loss scale and skipped steps at ``log_every_n_steps``. It checks nothing."""

    def __init__(self, log_depth: int = 0, *, sync: str = "auto", **unknown: Any) -> None:
        """
        Args:
            log_depth: Also log the norm of each module down to this depth.
            sync: As for `GradGuard`.
        """
        options.reject_unknown(type(self).__name__, unknown, ["log_depth", "sync"])
        super().__init__("warn", log_statistics=True, log_depth=log_depth, sync=sync)


class EnvironmentGuard(Guard):
    """The one that ``GRADGUARD=1`` adds. It covers only what the Trainer's own guards do not."""

    _kinds = GradGuard._kinds


allow_loading(
    [GradGuard, NonFiniteGuard, AutogradGuard, ScalerGuard, GradientMonitor, EnvironmentGuard],
    [options.Options, Finding, Span],
)
