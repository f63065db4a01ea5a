"""The one way out for a finding: ignore it, merge it, agree on it, write it, print it, then raise or go on."""

from __future__ import annotations

import dataclasses
import re
import socket
import sys
from collections.abc import Callable
from typing import NoReturn

import torch

from lightning_gradguard.core.supervisor import Supervisor
from lightning_gradguard.distributed.communicator import Communicator
from lightning_gradguard.finding import FIRST_SIGN, Finding, GradGuardError, with_evidence
from lightning_gradguard.kinds import INTERNAL
from lightning_gradguard.monitor.history import History
from lightning_gradguard.options import Policy
from lightning_gradguard.replay.replayable import Moment
from lightning_gradguard.report.publisher import Publisher


def qualified(finding: Finding) -> Finding:
    """Weights that have been running away may be finite, but they are not intact."""
    if (sign := finding.evidence.get(FIRST_SIGN)) is None:
        return finding
    harmed = f"weights are finite, but not to be trusted since step {sign['global_step']}"
    return dataclasses.replace(finding, weights=re.sub("weights are (intact|finite)(?=:)", harmed, finding.weights))


class Responder:
    """Its failure to write or print a finding never keeps it from raising. ``now`` dates those that have no date."""

    def __init__(
        self,
        policy: Policy,
        peers: Communicator,
        publisher: Publisher,
        history: History,
        device: torch.device,
        now: Callable[[], Moment],
    ) -> None:
        self._policy, self._peers, self._publisher, self._now = policy, peers, publisher, now
        self.history = history
        self.supervisor = Supervisor(device, self.report)
        self.checkpoints: dict[str, int] = {}  # those whose weights were scanned and finite, with their global steps
        self.in_view_of_history: Callable[[Finding], Finding] = lambda finding: finding
        self.may_raise = True
        self.end_fit: Callable[[], None] = lambda: None  # cleanly, and with no further update

    def report(self, finding: Finding) -> None:
        """A finding that this rank made by itself, and that no skip can cure."""
        if self._policy.ignores(finding):
            return
        if finding.severity == "error" and self.may_raise and self._policy.protects_from(finding):
            # One rank cannot end a fit cleanly, since its peers would wait for it.
            if self._policy.options(finding.kind).action != "stop" or self._peers.world_size > 1:
                self.stop(finding)
            self.end_fit()
        if self._publisher.is_new(finding):
            finding = self.in_context(finding)
            first = self._peers.claim(finding)  # others may see it too, and one report is enough
            self._publish(finding, show=first, save=first)

    def conclude(self, finding: Finding, *, final: bool, is_own: bool = False) -> None:
        """One that the ranks have chosen together, unless it ``is_own``. A ``final`` one ends the run."""
        self._publish(finding, show=is_own or self._peers.rank == 0 or not self._peers.in_agreement, final=final)

    def stop(self, finding: Finding) -> NoReturn:
        """End the run from this rank, and free the others."""
        self._peers.begin_failure()
        finding = self.in_context(finding)
        self.stop_with(self._peers.end_failure(finding) or finding)

    def stop_with(self, finding: Finding) -> NoReturn:
        """Like `stop`, for the finding that the job has agreed on."""
        self._publish(finding, show=finding.rank == self._peers.rank, final=True)
        self._peers.release(abort=True)
        raise self.error_for(finding)

    def list_skipped(self, finding: Finding) -> None:
        located = dataclasses.replace(finding, rank=self._peers.rank)
        self.supervisor.attempt("listing a skipped batch", self._publisher.list_skipped, located)

    def annotate(
        self, error: Exception, explain: Callable[[], Finding | None], goes_on: Callable[[Finding], bool]
    ) -> bool:
        """Add the job's explanation to the user's own exception, as a note; unless the run ``goes_on`` without it."""
        peers = self._peers
        peers.begin_failure()
        own = explain()
        own = None if own is None or self._policy.ignores(own) else self.in_context(own)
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
        return error or GradGuardError(f"{finding.summary} [{finding.kind}]", finding)

    def in_context(self, finding: Finding) -> Finding:
        """With where and when it happened, what led up to it, and where to resume from."""
        finding = self._now().stamp(finding) if finding.global_step is None else finding
        peers = self._peers
        if finding.host:  # the ranks have agreed on it already
            return finding
        finding = dataclasses.replace(finding, rank=peers.rank, world_size=peers.world_size, host=socket.gethostname())
        if finding.kind == INTERNAL:
            return finding
        finding = qualified(self.in_view_of_history(finding))
        began = finding.evidence.get(FIRST_SIGN, {}).get("global_step")
        earlier = [path for path, step in self.checkpoints.items() if began is None or step <= began]
        if earlier and (finding.severity == "error" or began is not None):
            which = "whose weights were found finite" if began is None else "from before that"
            finding = with_evidence(finding, checkpoint=f"the last one {which} is {earlier[-1]}")
        history = self.supervisor.attempt("recalling the last steps", self.history.as_evidence)
        return with_evidence(finding, **(history or {}))

    def _publish(self, finding: Finding, *, show: bool, save: bool = True, final: bool = False) -> None:
        self.supervisor.attempt(
            "writing its report", self._publisher.publish, finding, show=show, save=save, final=final
        )
