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
from lightning_gradguard.serialization import from_json, to_json
from lightning_gradguard.serialization.reading import MIB, UnreadableFile, read_bytes

FILE_NAME = "finding.json"

_LARGEST = 16 * MIB  # the guard's own are under a hundredth of this


def load(path: Path) -> Finding:
    return from_json(read_bytes(path, _LARGEST))


def named_in(message: str) -> list[Finding]:
    """Load the findings whose files a printed diagnostic names, and skip those that cannot be read."""
    findings = []
    for path in dict.fromkeys(re.findall(rf"^ *report: +(.+{re.escape(FILE_NAME)})$", message, re.MULTILINE)):
        with contextlib.suppress(OSError, UnreadableFile):
            findings.append(load(Path(path)))
    return findings


def folder_names(finding: Finding) -> Iterator[str]:
    name = f"step{finding.global_step or 0}-rank{finding.rank}-{finding.kind}"
    return itertools.chain([name], (f"{name}-{attempt}" for attempt in itertools.count(2)))


def save(finding: Finding, report_dir: Path) -> Path:
    """Write a finding's folder. Ranks that share a disk end up with one copy, and no other finding is overwritten."""
    data = to_json(finding).encode()
    staging = report_dir / f".{uuid.uuid4().hex}"
    try:
        staging.mkdir(parents=True)
        write_durably(staging / "part", data)
        os.replace(staging / "part", staging / FILE_NAME)
        for name in folder_names(finding):
            folder = report_dir / name
            try:
                staging.rename(folder)
            except OSError:
                if not folder.exists():
                    raise
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, UnreadableFile):  # not this finding's
                if read_bytes(folder / FILE_NAME, len(data)) == data:
                    break
        return folder / FILE_NAME
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def write_durably(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
