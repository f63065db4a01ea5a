"""`finding.json` on disk: written atomically, and read back within a size limit."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from lightning_gradguard.finding import Finding
from lightning_gradguard.serialization import UnreadableFile, from_json, to_json

FILE_NAME = "finding.json"

_LARGEST = 2**24  # bytes; the guard's own are under a hundredth of this


def read_at_most(path: Path, limit: int) -> bytes:
    with path.open("rb") as file:
        data = file.read(limit + 1) if path.stat().st_size <= limit else None
    if data is None or len(data) > limit:
        raise UnreadableFile(f"{path.name} is larger than {limit / 2**20:g} MiB, which none of the guard's is")
    return data


def load(path: Path) -> Finding:
    return from_json(read_at_most(path, _LARGEST))


def named_in(message: str) -> list[Finding]:
    """The findings whose files a diagnostic's text points to, as far as they can be read."""
    findings = []
    for path in dict.fromkeys(re.findall(rf"^ *report: +(.+{re.escape(FILE_NAME)})$", message, re.MULTILINE)):
        with contextlib.suppress(OSError, UnreadableFile):
            findings.append(load(Path(path)))
    return findings


def folder_names(finding: Finding) -> Iterator[str]:
    name = f"step{finding.global_step}-rank{finding.rank}-{finding.kind}"
    return itertools.chain([name], (f"{name}-{attempt}" for attempt in itertools.count(2)))


def save(finding: Finding, report_dir: Path) -> Path:
    """Write a finding's folder. Ranks that share a disk end up with one copy, and no other finding is overwritten."""
    text = to_json(finding)
    staging = report_dir / f".{uuid.uuid4().hex}"
    try:
        staging.mkdir(parents=True)
        write_durably(staging / "part", text.encode())
        os.replace(staging / "part", staging / FILE_NAME)
        for name in folder_names(finding):
            folder = report_dir / name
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
