"""Converting a finding to strict JSON and back. Every field is checked on reading, since files get damaged."""

from __future__ import annotations

import dataclasses
import json
import math
from typing import Any

from lightning_gradguard.finding import SCHEMA, Finding, Span
from lightning_gradguard.serialization.reading import UnreadableFile, conform, parse

# Far above what the guard writes. Laying out spans takes time and room by the product of these.
_MOST_SPANS, _MOST_SOURCE_LINES, _LAST_COLUMN = 1000, 20_000, 10**6


def strict(value: Any) -> Any:
    """Return a value with each NaN and infinity in it replaced by a string, since JSON has neither."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    return [strict(item) for item in value] if isinstance(value, list | tuple) else value


def _without_absent_cell(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {key: value for key, value in items if key != "cell" or value is not None}


def to_json(finding: Finding) -> str:
    fields = {"schema": finding.schema, **dataclasses.asdict(finding, dict_factory=_without_absent_cell)}
    return json.dumps(strict(fields), indent=2, allow_nan=False) + "\n"


def from_json(text: str | bytes) -> Finding:
    finding: Finding = conform(parse(text, "a finding", "schema", SCHEMA), Finding)
    spans = [span for span in (finding.origin, *finding.related) if span is not None]
    if len(spans) > _MOST_SPANS or sum(len(span.source) for span in spans) > _MOST_SOURCE_LINES:
        raise UnreadableFile(f"it has more than {_MOST_SPANS} spans or {_MOST_SOURCE_LINES} lines of source")
    if not all(map(_lies_in_its_source, spans)):
        raise UnreadableFile("it is damaged: a span lies outside its `source`")
    return finding


def _lies_in_its_source(span: Span) -> bool:
    first, last = span.source_start or 0, (span.source_start or 0) + len(span.source) - 1
    has_its_lines = not span.source or first <= (span.line or first) <= (span.end_line or last) <= last
    return has_its_lines and max(span.column or 0, span.end_column or 0) <= _LAST_COLUMN
