"""The path of every finding: filter it, merge it, agree on it, write it, print it, then raise or go on."""

from __future__ import annotations

import dataclasses
import math
import socket
import sys
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import torch

from lightning_gradguard.distributed.communicator import Communicator
from lightning_gradguard.finding import FIRST_SIGN, Finding, GradGuardError, with_evidence, with_notes
from lightning_gradguard.finding.advice import without_settled, worded
from lightning_gradguard.kinds import INTERNAL, NONFINITE_KINDS
from lightning_gradguard.monitor.history import History
from lightning_gradguard.monitor.weights import Weights, WeightsState
from lightning_gradguard.options import Policy
from lightning_gradguard.replay.replayable import Moment
from lightning_gradguard.report.checkpoints import Checkpoints
from lightning_gradguard.report.publisher import Publisher
from lightning_gradguard.report.supervisor import Supervisor
from lightning_gradguard.report.weights import with_state


def as_stop(finding: Finding) -> Finding:
    """Return a warning as the error that `stop_on` makes of it."""
    return dataclasses.replace(with_notes(finding, "`stop_on` ends the run for this kind"), severity="error")


class Setting(NamedTuple):
    """What a `Reporter` needs to know of the fit."""

    device: torch.device
    is_lightning: bool  # which wording of advice it takes
    now: Callable[[], Moment]  # dates the findings that have no date
    with_history: Callable[[Finding], Finding]  # adds what led up to one
    end_fit: Callable[[], None]  # cleanly, and with no further update
    help_for_line: Callable[[], str | None]  # how to run the program so that a finding with no line would have one


class Reporter:
    """Completes and publishes findings. A failure to write or print one never keeps its error from being raised."""

    def __init__(
        self,
        policy: Policy,
        peers: Communicator,
        publisher: Publisher,
        history: History,
        weights: Weights,
        setting: Setting,
    ) -> None:
        self._policy, self._peers, self._publisher, self._setting = policy, peers, publisher, setting
        self._history, self._weights = history, weights
        self.supervisor = Supervisor(setting.device, self.report)
        self.checkpoints = Checkpoints()
        self.requested_stop: Finding | None = None  # a warning of this rank's, on which all are to end the fit
        # Returns whether the run goes on from a fault that would end it, and if so sees to that.
        self.recovers_from: Callable[[Finding], bool] = lambda finding: False
        self.is_curable: Callable[[Finding], bool] = lambda finding: False  # the same question, with no effect
        self.on_rewind: list[Callable[[int], None]] = []  # told the global step to which the run has gone back
        self.may_raise = True
        self.last_error: GradGuardError | None = None

    def report(self, finding: Finding, *, is_described: bool = False) -> None:
        """Report a finding that this rank made by itself and that no skip can cure. An error ends the run.

        Unless it ``is_described`` already, a finding on non-finite values also says if the model's state has any.
        """
        if self._policy.ignores(finding):
            return
        if finding.kind in NONFINITE_KINDS and self._weights.condemned and not is_described:
            finding = with_state(finding, self.scan(), (), is_untouched=False)
        if self._policy.stops_on(finding):
            finding = as_stop(finding)
            if self._peers.world_size > 1 and self._peers.in_agreement:
                self.requested_stop = self.requested_stop or finding
                return
        is_recovered = self.may_raise and self.recovers_from(finding)
        if finding.severity == "error" and self.may_raise and self._policy.protects_from(finding) and not is_recovered:
            # One rank cannot end a fit cleanly, since its peers would wait for it.
            if self._policy.options(finding.kind).action != "stop" or self._peers.world_size > 1:
                self.stop(finding)
            self._setting.end_fit()
        if self._publisher.is_new(finding):
            finding = self.in_context(finding)
            first = self._peers.claim(finding)  # others may see it too, and one report is enough
            self._publish(finding, show=first, save=first)

    def publish_requested_stop(self) -> None:
        """Publish the finding that was to stop the ranks at their next update, if none has come. It may raise."""
        if (finding := self.requested_stop) is not None:
            self.requested_stop = None
            if self.may_raise and self._policy.options(finding.kind).action != "stop":
                self.stop(finding)
            self._publish(self.in_context(finding), show=True)

    def conclude(self, finding: Finding, *, final: bool, is_own: bool = False) -> None:
        """Publish a finding that the ranks chose together, or this rank's own. A ``final`` one ends the run."""
        self._publish(finding, show=is_own or self._peers.rank == 0 or not self._peers.in_agreement, final=final)

    def stop(self, finding: Finding) -> NoReturn:
        """End the run from this rank, and release the ranks that wait for it."""
        self._peers.begin_failure()
        finding = self.in_context(finding)
        self.stop_with(self._peers.end_failure(finding) or finding)

    def stop_with(self, finding: Finding) -> NoReturn:
        """End the run with the finding that the job has agreed on."""
        self._publish(finding, show=finding.rank == self._peers.rank, final=True)
        self._peers.release(abort=True)
        raise self.error_for(finding)

    def list_skipped(self, finding: Finding) -> None:
        located = dataclasses.replace(self._worded(finding), rank=self._peers.rank)
        self.supervisor.attempt("listing a skipped batch", self._publisher.list_skipped, located)

    def annotate(
        self, error: Exception, explain: Callable[[], Finding | None], goes_on: Callable[[Finding], bool]
    ) -> bool:
        """Add the job's diagnosis to the user's exception as a note, or return True if the run ``goes_on``."""
        peers = self._peers
        peers.begin_failure()
        own = explain()
        if own is not None and goes_on(own):
            peers.cancel_failure()
            return True
        if (finding := peers.end_failure(own)) is not None:
            # A launcher may kill this process before it prints its traceback, and prettified ones often drop notes.
            at_risk = peers.world_size > 1 or sys.excepthook is not sys.__excepthook__
            self._publish(finding, show=at_risk and finding.rank == peers.rank, final=True)
            self.supervisor.attempt("writing its report", self._publisher.annotate, error, finding)
        peers.release(abort=own is not None)
        return False

    def error_for(self, finding: Finding) -> GradGuardError:
        error = self.supervisor.attempt("writing its report", self._publisher.error_for, finding)
        self.last_error = error or GradGuardError(f"{finding.summary} [{finding.kind}]", finding)
        return self.last_error

    def scan(self) -> WeightsState:
        """Scan the weights for non-finite values. If the scan fails, return a state of "unknown"."""
        return self.supervisor.attempt("the scan of the weights", self._weights.scan) or WeightsState()

    def in_context(self, finding: Finding) -> Finding:
        """Add where and when a finding happened, what led up to it and where to resume from, and word its advice."""
        finding = self._worded(finding)
        finding = self._setting.now().stamp(finding) if finding.global_step is None else finding
        peers = self._peers
        if finding.host:  # the ranks have agreed on it already
            return finding
        finding = dataclasses.replace(finding, rank=peers.rank, world_size=peers.world_size, host=socket.gethostname())
        if finding.kind == INTERNAL:
            return finding
        finding = self._worded(self._setting.with_history(finding))
        if finding.certainty == "unlocated" and (help := self._setting.help_for_line()) is not None:
            finding = dataclasses.replace(finding, help=help)
        finding = self._with_checkpoint(finding)
        history = self.supervisor.attempt("recalling the last steps", self._history.as_evidence)
        return with_evidence(finding, **(history or {}))

    def _with_checkpoint(self, finding: Finding) -> Finding:
        """Name the checkpoint to resume from, if one is sure to be there when the run has ended."""
        began = finding.evidence.get(FIRST_SIGN, {}).get("global_step")
        action = self._policy.options(finding.kind).action
        if self.is_curable(finding):
            return finding
        raises, stops = (finding.severity == "error" and action == each for each in ("raise", "stop"))
        is_ruin = began is not None and finding.severity != "info"
        if is_ruin:
            self.checkpoints.note_ruin(began)
        is_poisoned = finding.severity == "error" and action == "warn" and bool(self._weights.condemned)
        path = self.checkpoints.last_before(began) if raises or stops or is_ruin or is_poisoned else None
        if path is not None and not (raises or is_poisoned):  # the run may save again, under the same name
            path = self.checkpoints.secure(path)
        if path is None or (began is not None and self.checkpoints.steps.get(path, math.inf) > began):
            return finding
        which = "whose weights were found finite" if began is None else "from before that"
        return with_evidence(finding, checkpoint=f"the last one {which} is {path}")

    def _worded(self, finding: Finding) -> Finding:
        finding = worded(finding, for_lightning=self._setting.is_lightning)
        return without_settled(finding, self._policy.options(finding.kind))

    def _publish(self, finding: Finding, *, show: bool, save: bool = True, final: bool = False) -> None:
        self.supervisor.attempt(
            "writing its report", self._publisher.publish, finding, show=show, save=save, final=final
        )
