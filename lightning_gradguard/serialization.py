"""A finding as strict JSON, and back. What is read is checked field by field, since files get damaged."""

from __future__ import annotations

import dataclasses
import json
import math
from typing import Any

from lightning_gradguard.finding import SCHEMA, Finding, Record, Span

_LARGEST_NUMBER = 2**63
_LARGEST_POSITION = 10**6  # of a column
_TYPES = {"str": str, "Severity": str, "Certainty": str, "int": int, "Span": Span, "dict[str, Any]": dict}
_RECORD = {"row": int | None, "index": int | None, "dataset": str | None, "fields": dict, "position": str | None}


class UnreadableFile(ValueError):
    """A file that this release did not write, or cannot open."""


def strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become strings."""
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
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UnreadableFile(f"it is truncated or not JSON ({error})") from None
    if not isinstance(fields, dict) or not isinstance(fields.get("schema"), int):
        raise UnreadableFile("it is not a finding: it has no schema number")
    if fields["schema"] > SCHEMA:
        raise UnreadableFile(
            f"its schema is {fields['schema']} and this release reads up to {SCHEMA}; upgrade the package"
        )
    try:
        origin = None if fields.get("origin") is None else _span(fields["origin"])
        related = [_span(span) for span in fields.get("related", ())]
        finding: Finding = _build(Finding, fields | {"origin": origin, "related": related})
    except (TypeError, AttributeError) as error:
        raise UnreadableFile(f"it is not a finding: a field is missing or has the wrong type ({error})") from None
    return finding


def _span(fields: dict[str, Any]) -> Span:
    span: Span = _build(Span, fields)
    first, last = span.source_start or 0, (span.source_start or 0) + len(span.source) - 1
    if span.source and not first <= (span.line or first) <= (span.end_line or last) <= last:
        raise TypeError("`line` or `end_line` lies outside `source`")
    if max(span.column or 0, span.end_column or 0) > _LARGEST_POSITION:
        raise TypeError("`column`")
    return span


def _build(cls: Any, fields: dict[str, Any]) -> Any:
    types = {field.name: str(field.type) for field in dataclasses.fields(cls)}
    values = {key: tuple(item) if isinstance(item, list) else item for key, item in fields.items() if key in types}
    for key, value in values.items():
        if not _has_type(value, types[key]):
            raise TypeError(f"`{key}`")
    return cls(**values)


def is_record(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key, ...), kind) for key, kind in _RECORD.items())


def _has_type(value: object, annotation: str) -> bool:
    if annotation.endswith(" | None"):
        return value is None or _has_type(value, annotation.removesuffix(" | None"))
    if annotation == Record.__name__:
        return is_record(value)
    if annotation.startswith("tuple["):
        item_type = annotation.removeprefix("tuple[").removesuffix(", ...]")
        return isinstance(value, tuple) and all(_has_type(item, item_type) for item in value)
    return isinstance(value, _TYPES[annotation]) and not (isinstance(value, int) and abs(value) > _LARGEST_NUMBER)
