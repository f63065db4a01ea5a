"""Finding the user's own files that a module imports, without importing anything. Nothing here imports torch."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib.util
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

from lightning_gradguard.support.ownership import is_users_module

_MOST_NEIGHBOURS = 64  # folders beside a file, and beside each of those above it


def imported_files(statement: ast.Import | ast.ImportFrom, importer: Path) -> Iterator[Path]:
    """Yield the user's own source files that an import statement may run."""
    prefix = getattr(statement, "module", None)
    for alias in statement.names:
        parts = [*(prefix.split(".") if prefix else ()), *alias.name.split(".")]
        level: int = getattr(statement, "level", 0)
        folder = (
            importer.parents[min(level, len(importer.parents)) - 1] if level else _home_of(parts[0], importer.parent)
        )
        if folder is not None:
            for path in itertools.accumulate(parts, Path.joinpath, initial=folder):
                yield from filter(Path.is_file, (path / "__init__.py", path.parent / f"{path.name}.py"))


@functools.cache
def _home_of(name: str, near: Path) -> Path | None:
    """Return the folder that holds a top-level module or package of the user's, or None."""
    if name in sys.stdlib_module_names:
        return None
    with contextlib.suppress(ImportError, ValueError):
        if (spec := importlib.util.find_spec(name)) is not None:
            place = next(iter(spec.submodule_search_locations or ()), spec.origin)
            return Path(place).parent if place and is_users_module(name, place) else None
    # The program may yet add it to `sys.path`, which is nearly always done for a folder close by.
    for above in (near, *near.parents[:2]):
        with contextlib.suppress(OSError):
            for folder in (above, *itertools.islice(filter(Path.is_dir, above.iterdir()), _MOST_NEIGHBOURS)):
                if (folder / f"{name}.py").is_file() or (folder / name).is_dir():
                    return folder
    return None
