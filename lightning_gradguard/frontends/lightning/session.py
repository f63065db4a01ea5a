"""One fit under guard. However many guards a Trainer has, they share one of these."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from lightning_gradguard.core.reporter import Reporter
from lightning_gradguard.distributed.communicator import ChannelLost, Communicator
from lightning_gradguard.engine.run import Run
from lightning_gradguard.finding import Finding
from lightning_gradguard.frontends.lightning import lightning_private
from lightning_gradguard.frontends.lightning.adapter import LightningAdapter
from lightning_gradguard.frontends.lightning.checkpoints import CheckpointShield
from lightning_gradguard.frontends.lightning.coverage import Coverage
from lightning_gradguard.frontends.lightning.hooks import LightningHooks
from lightning_gradguard.monitor.statistics import Statistics
from lightning_gradguard.options import Options, Policy

STATE_VERSION = 1
_SLACK = 5.0  # seconds that a rank waits for its peers, beyond two diagnoses


class Session:
    def __init__(
        self,
        trainer: Any,
        module: Any,
        coverage: Coverage,
        guards: Sequence[Options],
        record: Callable[[Finding], None],
    ) -> None:
        self._trainer = trainer
        policy, lost = Policy(guards), None
        log_dir = trainer.log_dir  # a broadcast, so every rank asks, and before anything that could fail on one
        peers = Communicator(trainer.global_rank, trainer.world_size)
        if trainer.world_size > 1 and torch.distributed.is_available() and torch.distributed.is_initialized():
            from lightning_gradguard.distributed.gloo import GlooCommunicator

            peers = ranks = GlooCommunicator(2 * max(guard.time_limit for guard in guards) + _SLACK)
            try:
                ranks.open()
            except ChannelLost as error:
                lost = error
        local = log_dir if log_dir is not None and "://" not in str(log_dir) else Path.cwd()
        reporter = Reporter(policy, Path(local, "gradguard"), peers, record)
        self.run = Run(LightningAdapter(trainer, module, coverage.unreplayable), policy, peers, reporter)
        reporter.after_save = self._save_repro
        if lost is not None:
            self.run.report_internal("opening its channel to the other ranks", lost)
        self.seam = LightningHooks(trainer, self.run)
        self.engine = self.seam.engine
        self._shield = CheckpointShield(trainer, self.engine)
        if depths := [guard.log_depth for guard in guards if guard.log_statistics]:
            self.engine.gate.statistics = Statistics(self.run.module_index, max(depths))
        self.run.clean_checkpoint = trainer.ckpt_path and str(trainer.ckpt_path)

    def open(self, state: dict[str, Any] | None) -> None:
        if state is not None:
            self.run.attempt("resuming its counters", self._load, state)
        try:
            self.seam.install()
            self._shield.install()
        except Exception:
            self.seam.remove()
            self._shield.remove()
            raise

    def begin_batch(self) -> None:
        self.seam.begin_batch()
        if (statistics := self.engine.gate.statistics) is not None:
            statistics.is_due = lightning_private.logs_this_batch(self._trainer)

    def statistics(self) -> dict[str, float]:
        run, gate = self.run, self.engine.gate
        assert gate.statistics is not None
        values = run.attempt("its statistics", gate.statistics.take, len(run.host.optimizers)) or {}
        active = not run.broken and run.peers.in_agreement and not gate.remedy.has_let_harm_through
        return values | {"skipped_steps": float(gate.skipped_steps), "active": float(active)}

    def close(self) -> None:
        self.seam.remove()
        self._shield.may_raise = False
        self.engine.close()

    def state_dict(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, **self.engine.gate.state_dict()}

    def _save_repro(self, finding: Finding, folder: Path) -> None:
        wanted = self.run.policy.options(finding.kind).save_repro and finding.kind != "internal_error"
        if wanted and finding.severity != "info" and finding.rank == self.run.peers.rank:
            from lightning_gradguard.repro import (
                capture as repro_capture,  # it needs safetensors, which most runs do not
            )

            self.run.attempt("saving a repro", repro_capture.save, self._trainer, self.run, finding, folder)

    def _load(self, state: dict[str, Any]) -> None:
        if state["version"] > STATE_VERSION:
            raise ValueError(f"they were saved by a newer release (version {state['version']}), and start afresh")
        self.engine.gate.load_state_dict(state)
