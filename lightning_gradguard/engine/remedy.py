"""Carrying out a decision about an optimizer step: report, put buffers back, and skip or raise."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Literal

from lightning_gradguard.checks.nonfinite.state import POISONED, StateWatch
from lightning_gradguard.core.skips import Skips
from lightning_gradguard.core.symptoms import Symptoms
from lightning_gradguard.distributed.communicator import ChannelLost
from lightning_gradguard.engine.run import Run, Update
from lightning_gradguard.finding import Finding, with_notes
from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.monitor.state import Poison
from lightning_gradguard.replay.snapshot import Step
from lightning_gradguard.support import torch_private, words
from lightning_gradguard.support.patches import Patches

Outcome = Literal["continue", "skip", "raise"]


def drop_gradients(optimizer: object) -> None:
    """Every torch optimizer leaves a parameter and its state alone when its gradient is None. Zeros would move both."""
    for parameter in parameters_of(optimizer):
        parameter.grad = None


class Remedy:
    def __init__(self, run: Run, state: StateWatch) -> None:
        self._run, self._state = run, state
        self.skips = Skips()
        # Under "warn", everything that follows a harmful step has that one cause.
        self.has_let_harm_through = False
        self._skipped: list[Step] = []  # the window that the current batch has given up
        self._until_batch_end = Patches()

    @property
    def is_skipping(self) -> bool:
        return bool(self._skipped)

    def would_stop(self, finding: Finding, total: Symptoms) -> bool:
        return not self._run.policy.ignores(finding) and self._outcome(finding, total)[0] == "raise"

    def apply(self, update: Update, finding: Finding | None, total: Symptoms, *, fresh: bool) -> None:
        """``fresh`` means that the ranks have just chosen this finding, and not remembered it from an earlier step."""
        run, buffers = self._run, update.poisoned_buffers
        if finding is None or run.policy.ignores(finding):
            self._state.scanner.accept(buffers)
            self._settle(fresh)
            return
        outcome, refusal = self._outcome(finding, total)
        options, steps = run.policy.options(finding.kind), run.window.feeding(update.index)
        if outcome != "continue":
            self.put_buffers_back(steps)
        restores = outcome != "continue" or (options.action != "warn" and update.overflowed)
        if restores:
            self._mend(buffers)
        consequence = self._consequence(finding, update, outcome, bool(total.buffers), restores)
        finding = dataclasses.replace(finding, weights=consequence)
        if refusal is not None:
            finding = dataclasses.replace(with_notes(finding, refusal), severity="error")
        if fresh:
            speaks = run.peers.rank == 0 or not run.peers.in_agreement
            run.reporter.publish(finding, show=speaks, again=outcome == "raise")
        self._settle(fresh)
        if outcome == "raise":
            self.abandon(update)
            raise run.reporter.error_for(finding)
        if outcome == "skip":
            self.skips.note_skip(finding)
            self._skipped = list(steps)
            if options.hold_scheduler:
                run.host.hold_schedulers(self._until_batch_end)
            self.veto(update)
        elif not restores:
            (self._state.condemn if finding.severity == "error" else self._state.scanner.accept)(buffers)
            self.has_let_harm_through |= finding.severity == "error" and bool(total.gradients or total.learning_rate)

    def _outcome(self, finding: Finding, total: Symptoms) -> tuple[Outcome, str | None]:
        options = self._run.policy.options(finding.kind)
        if options.action == "warn" or finding.severity == "info":
            return "continue", None
        stops: Outcome = "raise" if finding.severity == "error" else "continue"
        in_buffers = bool(finding.parameters) and set(finding.parameters) <= self._run.module_index.buffers().keys()
        curable = finding.kind != "scale_collapse" and (finding.kind != "nonfinite_state" or in_buffers)
        if options.action == "raise" or not curable or (finding.kind == "gradient_spike" and not options.skip_spikes):
            return stops, None
        seen_by_all = (total.gradients or total.overflow) and not self._run.host.sharded
        if not (self._run.peers.in_agreement or seen_by_all):
            return stops, None  # one rank's skip would leave the replicas apart
        refusal = self.skips.refusal(options)
        return ("skip", None) if refusal is None else ("raise", f"the run stops here because {refusal}")

    def _consequence(self, finding: Finding, update: Update, outcome: Outcome, spoiled: bool, restored: bool) -> str:
        if finding.weights == POISONED:
            return POISONED
        if outcome == "continue" and finding.severity == "error" and not update.overflowed:
            harmed = (
                "buffers stay poisoned"
                if finding.kind == "nonfinite_state"
                else "update goes ahead and harms the weights"
            )
            return f'`action="warn"` only reports: the {harmed}'
        verb = {"raise": "stopped before the update", "skip": "the update is skipped", "continue": "training goes on"}
        parts = [f"weights are {'intact' if outcome != 'continue' or update.overflowed else 'finite'}: {verb[outcome]}"]
        if spoiled:
            parts.append("poisoned buffers were put back" if restored else "some buffers stay poisoned")
        step = self._run.window.latest
        if outcome != "continue" and step is not None and step.updates and update.rollback is None:
            parts.append(
                f"the earlier update by optimizer {words.listing(sorted(set(step.updates)))} in this batch stands"
            )
        return "; ".join(parts)

    def _settle(self, needed: bool) -> None:
        if needed:
            with contextlib.suppress(ChannelLost):
                self._run.peers.settle()

    def _mend(self, buffers: list[Poison]) -> None:
        """Poison may predate the window, or lie in a lazy module that had no statistics to copy yet."""
        for poison in buffers:
            if (step := self._state.last_clean_step(poison)) is not None:
                current = self._run.module_index.buffers().get(poison.name)
                if current is None or not current.isfinite().all():
                    step.restore_buffers({poison.name})
            else:
                getattr(self._run.module_index.owner_of(poison.name), "reset_running_stats", lambda: None)()

    @staticmethod
    def put_buffers_back(steps: Sequence[Step]) -> None:
        if steps:
            steps[0].restore_buffers()

    def veto(self, update: Update) -> None:
        update.vetoed = True
        # A scaler must see the gradients first, or it finds no record; `optimizer.step` drops them then.
        if update.scaler is None:
            drop_gradients(update.optimizer)

    @staticmethod
    def abandon(update: Update) -> None:
        if update.rollback is not None:
            update.rollback.restore()
        if update.scaler is not None:
            torch_private.forget_step(update.scaler)

    def end_step(self) -> None:
        """A manual step goes on after a skip, and its later forward passes move the buffers again."""
        if not self._run.host.automatic:
            self.put_buffers_back(self._skipped)

    def end_batch(self) -> None:
        self._skipped = []
        self._until_batch_end.undo()
