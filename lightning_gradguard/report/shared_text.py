"""A finding's message as a logger gets it."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from lightning_gradguard.finding import Finding, Record, text


def text_for_loggers(finding: Finding, path: str | Path | None) -> str:
    """Return the message without the values of its records, since loggers often write to a third party."""
    records = tuple(Record(**record | {"fields": {}}) for record in finding.records)
    is_quoting = finding.kind == "invalid_input" and "field" in finding.evidence
    summary = f"`{finding.evidence['field']}` has a value that is out of range" if is_quoting else finding.summary
    return text.render(dataclasses.replace(finding, records=records, summary=summary), path)
