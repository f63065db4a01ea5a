"""`finding.json`: strict JSON, written atomically, and read back whole."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import math
import os
import re
import shutil
import uuid
from pathlib import Path
from typing import Any

from lightning_gradguard.finding import SCHEMA, Finding, Span
from lightning_gradguard.report.text import render

FILE_NAME = "finding.json"


class UnreadableFile(ValueError):
    """A file that this release did not write, or cannot open."""


def strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become strings."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    return [strict(item) for item in value] if isinstance(value, list | tuple) else value


def to_json(finding: Finding) -> str:
    fields = {"schema": finding.schema, **dataclasses.asdict(finding)}
    return json.dumps(strict(fields), indent=2, allow_nan=False) + "\n"


def from_json(text: str | bytes) -> Finding:
    try:
        fields = json.loads(text)
    except ValueError as error:
        raise UnreadableFile(f"it is truncated or not JSON ({error})") from None
    if not isinstance(fields, dict) or not isinstance(fields.get("schema"), int):
        raise UnreadableFile("it is not a finding: it has no schema number")
    if fields["schema"] > SCHEMA:
        raise UnreadableFile(
            f"its schema is {fields['schema']} and this release reads up to {SCHEMA}; upgrade the package"
        )
    try:
        origin = None if fields.get("origin") is None else _build(Span, fields["origin"])
        related = [_build(Span, span) for span in fields.get("related", ())]
        finding: Finding = _build(Finding, fields | {"origin": origin, "related": related})
        render(finding)  # it reads every field, so one of the wrong type fails here
        int(finding.global_step or 0)
    except (TypeError, ValueError, AttributeError, LookupError) as error:
        raise UnreadableFile(f"it is not a finding: a field is missing or has the wrong type ({error})") from None
    return finding


def named_in(message: str) -> list[Finding]:
    """The findings whose files a diagnostic's text points to, as far as they can be read."""
    findings = []
    for path in dict.fromkeys(re.findall(rf"^ *report: +(.+{re.escape(FILE_NAME)})$", message, re.MULTILINE)):
        with contextlib.suppress(OSError, UnreadableFile):
            findings.append(from_json(Path(path).read_bytes()))
    return findings


def _build(cls: Any, fields: dict[str, Any]) -> Any:
    known = {field.name for field in dataclasses.fields(cls)}
    return cls(**{key: tuple(item) if isinstance(item, list) else item for key, item in fields.items() if key in known})


def save(finding: Finding, report_dir: Path) -> Path:
    """Write a finding's folder. Ranks that share a disk end up with one copy, and no other finding is overwritten."""
    text = to_json(finding)
    staging = report_dir / f".{uuid.uuid4().hex}"
    try:
        staging.mkdir(parents=True)
        write_durably(staging / "part", text.encode())
        os.replace(staging / "part", staging / FILE_NAME)
        for attempt in itertools.count(1):
            name = f"step{finding.global_step}-rank{finding.rank}-{finding.kind}"
            folder = report_dir / (name if attempt == 1 else f"{name}-{attempt}")
            try:
                staging.rename(folder)
            except OSError:
                if not folder.exists():
                    raise
            if (folder / FILE_NAME).is_file() and (folder / FILE_NAME).read_bytes() == text.encode():
                break
        return folder / FILE_NAME
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def write_durably(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
