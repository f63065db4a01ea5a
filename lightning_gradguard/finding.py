"""The record of one fault."""

from __future__ import annotations

import dataclasses
import importlib
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from lightning_gradguard.kinds import VALUE_KINDS, Severity

SCHEMA = 1
POISONED = "poisoned: do not resume from these weights"  # as a finding's `weights`

FIRST_SIGN = "first sign"  # in a finding's `evidence`: the `global_step` at which the trouble began, and a `text`
Certainty = Literal["observed", "reproduced", "suspected", "unlocated"]


@dataclass(frozen=True)
class Span:
    """A place in the source. It carries its own text, so that a finding can be read on another machine."""

    file: str | None = None
    line: int | None = None
    function: str | None = None
    op: str | None = None
    module: str | None = None
    role: str = "origin"
    label: str = ""
    module_type: str | None = None
    column: int | None = None
    end_line: int | None = None
    end_column: int | None = None
    source: tuple[str, ...] = ()
    source_start: int | None = None
    cell: str | None = None  # such as `In[3]`, if the file is a notebook's cell


class Record(TypedDict):
    """One blamed row, and the way back to it: ``dataset[index]``, where ``dataset`` is reached from the Trainer."""

    row: int | None
    index: int | None
    dataset: str | None
    fields: dict[str, str | int]
    position: str | None


@dataclass(frozen=True)
class Finding:
    """One fault: what happened, where and when it began, and what to change.

    The fields are those of ``finding.json``, which docs/findings.md describes.
    """

    kind: str
    severity: Severity
    summary: str
    help: str
    certainty: Certainty
    rank: int = 0
    world_size: int = 1
    host: str = ""
    epoch: int | None = None
    batch_idx: int | None = None
    global_step: int | None = None
    origin: Span | None = None
    related: tuple[Span, ...] = ()
    optimizer: int | None = None
    parameters: tuple[str, ...] = ()
    samples: tuple[int, ...] = ()
    evidence: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    replacement: str | None = None
    weights: str = ""
    schema: int = SCHEMA
    records: tuple[Record, ...] = ()

    def __str__(self) -> str:
        """The message, as the run printed it."""
        # By name, since the renderer itself imports this module.
        return str(importlib.import_module("lightning_gradguard.report.text").render(self)).rstrip()


class GradGuardError(RuntimeError):
    """The guard stopped the run, because going on would harm it. ``finding`` says why."""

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
    """What two findings share when they have one cause."""
    if finding.origin is not None and finding.origin.line is not None:
        return finding.kind, finding.severity, finding.origin.file, finding.origin.line
    if finding.kind == "gradient_spike":  # its check picks those that are worth a report
        return finding.kind, finding.optimizer, finding.global_step
    subject = finding.evidence.get("field") or finding.evidence.get("check") or finding.evidence.get("subject")
    # With no line, which gradients a NaN reached varies from batch to batch and says nothing about its cause.
    reached = finding.kind in VALUE_KINDS
    return finding.kind, finding.severity, finding.optimizer, subject, () if reached else finding.parameters
