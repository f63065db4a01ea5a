"""Helpers for the findings on faults that raise no error: the hint on `ignore`, and the statement to blame."""

from __future__ import annotations

import dataclasses
import glob
import itertools
from collections.abc import Sequence

from lightning_gradguard.finding import Finding, Span, with_notes

_MOST_CANDIDATES = 4


def ignore_entries(kind: str, names: Sequence[str]) -> list[str]:
    """Return the narrowest `ignore` patterns that cover these parameter names, one for each top-level module."""
    entries = []
    for top in dict.fromkeys(name.split(".")[0] for name in names):
        paths = [name.split(".") for name in names if name.split(".")[0] == top]
        shared = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
        prefix = glob.escape(".".join(parts[0] for parts in shared))
        entries.append(f"{kind}:{prefix}" if len(paths) == 1 else f"{kind}:{prefix}.*")
    return entries


def with_ignore_note(finding: Finding) -> Finding:
    entries = ", ".join(f'"{entry}"' for entry in ignore_entries(finding.kind, finding.parameters) or [finding.kind])
    return with_notes(finding, f"if this is meant: `ignore=[{entries}]`")


def as_suspicion(finding: Finding, doubt: str) -> Finding:
    """Return a finding as a suspicion, which is printed in one line. ``doubt`` says why it may be no fault."""
    return dataclasses.replace(with_notes(finding, doubt), severity="info", certainty="suspected")


def with_statement(finding: Finding, candidates: Sequence[Span], label: str) -> Finding:
    """Return the finding with the only candidate statement as its origin. Several are just listed as related."""
    if len(candidates) == 1:
        return dataclasses.replace(finding, origin=dataclasses.replace(candidates[0], label=label))
    shown = [dataclasses.replace(span, label=f"perhaps {label}", role="candidate") for span in candidates]
    return dataclasses.replace(finding, related=(*shown[:_MOST_CANDIDATES], *finding.related))
