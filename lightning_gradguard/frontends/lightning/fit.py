"""One guarded call of `Trainer.fit`. All of a Trainer's guards share one `LightningFit`."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_gradguard.distributed.connect import connect
from lightning_gradguard.finding import Finding
from lightning_gradguard.finding.text import printable
from lightning_gradguard.frontends.lightning import lightning_private
from lightning_gradguard.frontends.lightning.adapter import LightningAdapter
from lightning_gradguard.frontends.lightning.checkpoints import CheckpointShield
from lightning_gradguard.frontends.lightning.coverage import Coverage
from lightning_gradguard.frontends.lightning.hooks import LightningHooks
from lightning_gradguard.frontends.lightning.loggers import log_finding, own_log_dir
from lightning_gradguard.frontends.lightning.scoring import Scoring
from lightning_gradguard.frontends.lightning.validation import Validation
from lightning_gradguard.frontends.listeners import Listeners
from lightning_gradguard.kinds import SILENT_KINDS, WITHOUT_REPRO
from lightning_gradguard.monitor.in_flight import EvaluationBatch
from lightning_gradguard.options import Policy
from lightning_gradguard.replay.errors import ReplayRefused
from lightning_gradguard.report.publisher import Publisher, say
from lightning_gradguard.session import Session
from lightning_gradguard.session.evaluations import HeldOut
from lightning_gradguard.support import torch_private
from lightning_gradguard.support.patches import Patches

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

STATE_VERSION = 1
_VALIDATION = "noting the validation"


class LightningFit:
    """Builds the `Session` for a Trainer, and installs and removes its hooks."""

    def __init__(
        self,
        trainer: Trainer,
        module: LightningModule,
        coverage: Coverage,
        policy: Policy,
        record: Callable[[Finding], None],
        listeners: Listeners,
    ) -> None:
        self._trainer, self._policy = trainer, policy
        peers, lost = connect(self._policy, trainer.global_rank, trainer.world_size, announced=listeners.announced)
        log_dir = peers.from_first(own_log_dir(trainer))
        self.publisher = Publisher(self._policy, f"{log_dir.rstrip('/')}/gradguard", record)
        self.publisher.after_save, self.publisher.after_show = self._save_repro, self._log
        self.adapter = LightningAdapter(trainer, module, coverage.unreplayable, listeners)
        self.session = Session(self.adapter, self._policy, peers, self.publisher)
        self.session.resumed_from = None if trainer.ckpt_path is None else str(trainer.ckpt_path)
        if lost is not None:
            self.session.supervisor.note("connecting to the other ranks", lost)
        if listeners.failure is not None:
            self.session.supervisor.note("listening to the loaders", listeners.failure)
        self.hooks = LightningHooks(trainer, self.session, self.adapter)
        self.validation: Validation | None = None
        self.scoring = Scoring(trainer, self.adapter, self.session.evaluations)
        self._patches = Patches()
        self._shield = CheckpointShield(trainer, self.session)

    def open(self, state: dict[str, Any] | None) -> None:
        if state is not None:
            self.session.supervisor.attempt("resuming its counters", self._load, state)
        try:
            self.hooks.install()
            self._shield.install()
            if self._policy.rewinds:
                self.adapter.hold_early_stopping(self.session.is_in_doubt)
        except Exception:
            self.hooks.remove()
            self._shield.remove()
            raise
        if any(guard.action == "skip" for guard in self._policy.guards):
            self.session.attempt("listening to the loaders", self._pass_over_failed_batches)

    def _pass_over_failed_batches(self) -> None:
        cls: Any = torch_private.index_drawer()[0]
        fetch, substitute = cls.__next__, self.session.errors.substitute

        def fetch_or_substitute(iterator: object) -> object:
            try:
                return fetch(iterator)
            except Exception as error:
                if isinstance(error, StopIteration) or (other := substitute(error)) is None:
                    raise
                return other[0]

        self._patches.set_for_thread(cls, "__next__", fetch_or_substitute)

    def begin_validation(self) -> None:
        self.session.updates.read_pending()
        loop, hook = self._trainer.fit_loop.epoch_loop.val_loop, "on_validation_batch_start"
        self.adapter.validation_loaders = self.session.attempt(
            _VALIDATION, self.adapter.loaders_of, loop, "val_dataloaders", hook
        )
        if (
            self.adapter.validation_loaders is not None
            and self._policy.wants("nonfinite_validation")
            and not self._trainer.sanity_checking
        ):
            self.validation = self.session.attempt(
                _VALIDATION,
                Validation,
                self._trainer,
                self.adapter,
                self.adapter.validation_loaders,
                self.session.context,
            )

    def begin_validation_batch(self, batch: object, batch_idx: int, loader_idx: int) -> None:
        if (loaders := self.adapter.validation_loaders) is not None:
            draws = self.session.attempt(_VALIDATION, loaders.draws) or ()
            self.session.attempt(_VALIDATION, self.session.in_flight.turn_to, EvaluationBatch(batch_idx, draws))
            self.session.evaluations.note_batch(HeldOut(batch, draws, batch_idx, loader_idx))
            self.scoring.before_validation_batch(batch, batch_idx, loader_idx)

    def note_validation(self, method: Callable[..., None], *args: object) -> None:
        """Call a method of the running `Validation`, if one is being recorded."""
        if self.validation is not None:
            self.session.attempt(_VALIDATION, method, self.validation, *args)

    def end_validation_batches(self) -> None:
        self.session.attempt(_VALIDATION, self.session.in_flight.turn_to, None)
        self.session.evaluations.note_batch(None)
        self.note_validation(Validation.before_closing)

    def end_validation(self) -> None:
        validation, self.validation, self.adapter.validation_loaders = self.validation, None, None
        if validation is not None:
            self.session.on_evaluation(validation)

    def close(self) -> None:
        self.hooks.remove()
        self.scoring.close()
        self._patches.undo()
        self.adapter.close()
        self.session.close()

    def state_dict(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, **self.session.state_dict()}

    def _log(self, finding: Finding, path: str | Path | None) -> None:
        for logger in self._trainer.loggers if self._trainer.is_global_zero else ():
            self.session.supervisor.attempt("handing a finding to a logger", log_finding, logger, finding, path)
            count, step = (
                {"gradguard/findings": float(len(self.publisher.alarms))},
                lightning_private.logged_step(self._trainer),
            )
            self.session.supervisor.attempt("handing a finding to a logger", logger.log_metrics, count, step)

    def _save_repro(self, finding: Finding, folder: Path) -> None:
        wanted = self._policy.options(finding.kind).save_repro and finding.kind not in WITHOUT_REPRO
        wanted = wanted and (finding.kind not in SILENT_KINDS or finding.severity == "error")
        if wanted and finding.severity != "info" and finding.rank == self.session.peers.rank:
            self.session.supervisor.attempt("saving a repro", self._capture, finding, folder)

    def _capture(self, finding: Finding, folder: Path) -> None:
        # They need safetensors, which most runs do not.
        from lightning_gradguard.frontends.lightning.repro_settings import settings_of
        from lightning_gradguard.repro import capture

        settings = settings_of(self._trainer, self.session, self._policy, finding)
        replayer = self.session.context.replayer
        try:
            with replayer.ending_run(finding.severity == "error" and replayer.errors_end_run):
                capture.save(
                    self.adapter,
                    self.session.step_buffer,
                    replayer,
                    self._policy.options(finding.kind),
                    finding,
                    settings,
                    folder,
                )
        except ReplayRefused as refusal:
            say(f"gradguard: no repro was saved: {printable(str(refusal))}\n")

    def _load(self, state: dict[str, Any]) -> None:
        if state["version"] > STATE_VERSION:
            raise ValueError(f"they were saved by a newer release (version {state['version']}), and start afresh")
        self.session.load_state_dict(state)
