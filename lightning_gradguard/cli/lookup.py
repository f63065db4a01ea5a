"""From the path that the user typed to findings and repros."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lightning_gradguard.finding import Finding
from lightning_gradguard.report import files, skipped, text
from lightning_gradguard.repro import files as repro_files
from lightning_gradguard.serialization import UnreadableFile
from lightning_gradguard.support import words


class BadCall(Exception):
    """Something that the user can put right; said in one line, with no traceback."""


class Stored(NamedTuple):
    """A finding, and the file that it was read from."""

    path: Path
    finding: Finding

    @property
    def repro(self) -> Path | None:
        folder = self.path.parent / repro_files.FOLDER
        return folder if folder.is_dir() else None


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (UnreadableFile, OSError) as error:
        raise BadCall(f"cannot read {path}: {error}") from None


def complain(message: object) -> None:
    print(text.printable(f"gradguard: {message}"), file=sys.stderr)


def names_one_finding(path: Path) -> bool:
    return path.is_file() or (path / files.FILE_NAME).is_file()


def find_findings(path: Path) -> tuple[list[Stored], bool]:
    """The findings at or under a path, oldest step first, and whether every one of them could be read."""
    if names_one_finding(path):
        return [_load(path if path.is_file() else path / files.FILE_NAME)], True
    found, complete = [], True
    for file in _under(path, files.FILE_NAME):
        try:
            found.append(_load(file))
        except BadCall as error:
            complete = False
            complain(error)
    return sorted(found, key=lambda stored: (stored.path.parent.parent, stored.finding.global_step or 0)), complete


def find_skipped(path: Path) -> tuple[dict[Path, list[skipped.Entry]], bool]:
    """The skipped batches at or under a path, by folder, and whether every line could be read."""
    found: dict[Path, list[skipped.Entry]] = {}
    complete = True
    for file in [path] if path.is_file() else _under(path, skipped.PATTERN):
        with reading(file), file.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    found.setdefault(file.parent, []).extend([skipped.parse(line)] if line.strip() else [])
                except UnreadableFile as error:
                    complete = False
                    complain(f"cannot read line {number} of {file}: {error}")
    return found, complete


def find_repro(path: Path) -> Path:
    manifests = _under(path.parent if path.is_file() else path, repro_files.MANIFEST)
    if not manifests:
        raise BadCall(
            f"there is no repro at {path}; a run stores one with `GradGuard(save_repro=True)`, "
            f"and keeps the newest {repro_files.MOST_KEPT}"
        )
    if len(manifests) > 1:
        choices = words.listing([str(manifest.parent.parent) for manifest in manifests])
        raise BadCall(f"{path} holds {len(manifests)} repros; name one of {choices}")
    return manifests[0].parent


def _under(folder: Path, name: str) -> list[Path]:
    if not folder.is_dir() and folder.parts and folder.parts[0].endswith(":"):
        raise BadCall("this command reads local folders; copy the remote one here first")
    if not folder.is_dir():
        raise BadCall(f"{folder} does not exist")
    # A hidden folder is one that a run was still writing.
    return sorted(file for file in folder.rglob(name) if file.parent == folder or not file.parent.name.startswith("."))


def _load(file: Path) -> Stored:
    with reading(file):
        return Stored(file, files.load(file))
