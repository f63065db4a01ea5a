"""A `report_dir` that is a URL, through fsspec. Object stores can neither rename a folder nor append to a file."""

from __future__ import annotations

import contextlib
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import fsspec

from lightning_gradguard.finding import Finding
from lightning_gradguard.report import files
from lightning_gradguard.serialization import to_json


def save(finding: Finding, report_dir: str) -> str:
    """Like `files.save`."""
    data = to_json(finding).encode()
    for name in itertools.islice(files.folder_names(finding), 10_000):
        url = f"{report_dir.rstrip('/')}/{name}/{files.FILE_NAME}"
        if (present := _read(url)) is None:
            _write(url, data)
        if present in (None, data):
            return url
    raise FileExistsError(url)


def append(url: str, data: bytes) -> None:
    """By writing the file anew, so only one process may."""
    _write(url, (_read(url) or b"") + data)


@contextlib.contextmanager
def uploading(url: str) -> Iterator[Path]:
    """A local folder, whose files go below the URL afterwards."""
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "finding")).mkdir()
        yield folder
        filesystem, target = fsspec.core.url_to_fs(url)
        for file in filter(Path.is_file, folder.rglob("*")):
            filesystem.makedirs(f"{target}/{file.parent.relative_to(folder).as_posix()}", exist_ok=True)
            filesystem.put_file(str(file), f"{target}/{file.relative_to(folder).as_posix()}")


def _read(url: str) -> bytes | None:
    filesystem, path = fsspec.core.url_to_fs(url)
    return bytes(filesystem.cat_file(path)) if filesystem.exists(path) else None


def _write(url: str, data: bytes) -> None:
    filesystem, path = fsspec.core.url_to_fs(url)
    filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
    filesystem.pipe_file(path, data)
