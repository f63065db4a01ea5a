"""Writing to a `report_dir` URL through fsspec. Object stores can neither rename a folder nor append to a file."""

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
    """Write a finding below a URL, as `files.save` does on disk, and return the file's URL."""
    data = to_json(finding).encode()
    for name in itertools.islice(files.folder_names(finding), 10_000):
        url = f"{report_dir.rstrip('/')}/{name}/{files.FILE_NAME}"
        if (present := _read(url)) is None:
            _write(url, data)
        if present in (None, data):
            return url
    raise FileExistsError(url)


def append(url: str, data: bytes) -> None:
    """Append to a remote file by rewriting all of it. Only one process may do so for each file."""
    _write(url, (_read(url) or b"") + data)


@contextlib.contextmanager
def uploading(url: str) -> Iterator[Path]:
    """Yield a temporary local folder, and upload its files below ``url`` afterwards."""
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
