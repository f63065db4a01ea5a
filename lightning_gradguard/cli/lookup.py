"""Finding and reading the findings and repros at the path that the user typed."""

from __future__ import annotations

import contextlib
import shlex
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from lightning_gradguard.finding import Finding, text
from lightning_gradguard.report import files, skipped
from lightning_gradguard.repro import files as repro_files
from lightning_gradguard.serialization.reading import UnreadableFile
from lightning_gradguard.support import words

_LONGEST_REASON = 400  # characters; it may quote the file


class BadCall(Exception):
    """An error that the user can fix. It is printed in one line, with no traceback."""


class Stored(NamedTuple):
    """A finding, and the file that it was read from."""

    path: Path
    finding: Finding
    repro_notes: list[str]  # how to replay its repro, and what that lacks


def unreadable(path: Path, reason: object) -> BadCall:
    return BadCall(f"cannot read {path}: {str(reason)[:_LONGEST_REASON]}")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to read a stored file into a one-line `BadCall` that names the file."""
    try:
        yield
    except (UnreadableFile, OSError) as error:
        raise unreadable(path, error) from None
    except MemoryError:
        raise unreadable(path, "it does not fit in memory") from None


def complain(message: object) -> None:
    print(text.printable(f"gradguard: {message}"), file=sys.stderr)


class Reader:
    """A reader of the stored files at or under some paths. It reports each damaged one in one line, and reads on."""

    def __init__(self, *paths: Path) -> None:
        self._paths = paths
        self.names_a_list = any(path.is_file() and path.match(skipped.PATTERN) for path in paths)
        is_a_finding = any(path.is_file() or (path / files.FILE_NAME).exists() for path in paths)
        self.names_one_finding = is_a_finding and not self.names_a_list
        self.exit_code = 0

    def findings(self, render: Callable[[Finding], object]) -> list[Stored]:
        """Return the findings that can be read and that ``render`` can show, oldest step first."""
        found = []
        for file in self._named(files.FILE_NAME, is_the_file=not self.names_a_list):
            with self._or_complain(file):
                found.append(Stored(file, _load(file, render), self._repro_notes(file.parent)))
        return sorted(found, key=lambda stored: (stored.path.parent.parent, stored.finding.global_step or 0))

    def skipped_batches(self, take: Callable[[Path, skipped.Entry], object]) -> None:
        """Call ``take`` with the folder and each valid entry of every list of skipped batches."""
        for file in self._named(skipped.PATTERN, is_the_file=self.names_a_list):
            with self._or_complain(file):
                for entry in skipped.read(file):
                    take(file.parent, entry)

    def check_skipped_batches(self) -> None:
        self.skipped_batches(lambda folder, entry: None)

    def _named(self, pattern: str, *, is_the_file: bool) -> list[Path]:
        found = []
        for path in self._paths:
            if path.is_file():
                found += [path] * is_the_file
            else:
                found += sorted(path.glob(pattern)) if self.names_one_finding else _under(path, pattern)
        return found

    def _repro_notes(self, finding_folder: Path) -> list[str]:
        if (folder := finding_folder / repro_files.FOLDER).is_dir():
            with self._or_complain(folder / repro_files.MANIFEST):
                manifest = repro_files.read_manifest(folder)
                command = f"replay:  gradguard replay {shlex.quote(str(finding_folder))} --model package.module:factory"
                omissions = [f"left out of the repro: {omission}" for omission in repro_files.omissions(manifest)]
                return [command, *omissions] if manifest["steps"] else omissions
        return []

    @contextlib.contextmanager
    def _or_complain(self, file: Path) -> Iterator[None]:
        try:
            with reading(file):
                yield
        except BadCall as error:
            complain(error)
            self.exit_code = 2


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


def _load(file: Path, render: Callable[[Finding], object]) -> Finding:
    finding = files.load(file)
    try:
        render(finding)
    except MemoryError:
        raise
    except Exception as error:  # `evidence` is free in form, so only showing a finding proves that it is sound
        raise UnreadableFile(f"it is damaged ({type(error).__name__}: {words.first_line(error)})") from None
    return finding
