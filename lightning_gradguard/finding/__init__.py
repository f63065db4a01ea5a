"""`Finding`, the description of one detected fault, and the exception that carries it."""

from __future__ import annotations

import dataclasses
from typing import Any

from lightning_gradguard.finding.fields import SCHEMA, Certainty, FindingFields, Record, Span
from lightning_gradguard.finding.text import headline, printable, render, when
from lightning_gradguard.kinds import VALUE_KINDS, Severity

__all__ = ["SCHEMA", "Certainty", "Record", "Severity", "Span"]

POISONED = "poisoned: do not resume from these weights"  # as a finding's `weights`
FIRST_SIGN = "first sign"  # in a finding's `evidence`: the `global_step` at which the trouble began, and a `text`

Span.__module__ = __name__  # pickled guards name it so, and restricted unpicklers go by that name


@dataclasses.dataclass(frozen=True, repr=False)
class Finding(FindingFields):
    """One fault: what happened, where and when it began, and what to change. docs/formats.md lists its fields."""

    def __repr__(self) -> str:
        return f"<Finding {headline(self)}, in {printable(when(self))}>"

    def __str__(self) -> str:
        """Return the message, as the run printed it."""
        return render(self).rstrip()


class GradGuardError(RuntimeError):
    """Raised when the guard stops a run because continuing would harm it. ``finding`` says why."""

    def __init__(self, message: str, finding: Finding) -> None:
        super().__init__(message)
        self.finding = finding

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], self.finding), self.__dict__


def with_notes(finding: Finding, *notes: str) -> Finding:
    return dataclasses.replace(finding, notes=(*finding.notes, *notes))


def with_evidence(finding: Finding, **evidence: object) -> Finding:
    return dataclasses.replace(finding, evidence=finding.evidence | evidence)


def cause_key(finding: Finding) -> tuple[object, ...]:
    """Return a key that is equal for findings with the same cause."""
    if finding.origin is not None and finding.origin.line is not None:
        return finding.kind, finding.severity, finding.origin.file, finding.origin.line
    if finding.kind in ("gradient_spike", "rewind"):  # their checks pick those that are worth a report
        return finding.kind, finding.optimizer, finding.global_step
    subject = finding.evidence.get("field") or finding.evidence.get("check") or finding.evidence.get("subject")
    # With no line, which gradients a NaN reached varies from batch to batch and says nothing about its cause.
    reached = finding.kind in VALUE_KINDS
    return finding.kind, finding.severity, finding.optimizer, subject, () if reached else finding.parameters
