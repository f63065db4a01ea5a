"""The reader for all stored JSON. It enforces limits on size and nesting, and checks data against declared types."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import math
import os
import stat
import typing
from collections.abc import Iterator
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, BinaryIO, Literal, Union

MIB = 2**20
DEEPEST = 128  # lists and objects inside one another; the deepest batch that a repro stores takes about 80

_WHOLE_NUMBERS = range(-(2**63), 2**63 + 1)


class UnreadableFile(ValueError):
    """Raised for a file that cannot be read: it is damaged, too large, or in a format that this release lacks."""


def read_bytes(path: Path, limit: int) -> bytes:
    """Return the content of a file of at most ``limit`` bytes."""
    with _open(path, limit) as file:
        return file.read(os.fstat(file.fileno()).st_size)


def read_lines(path: Path, limit: int, longest: int) -> Iterator[tuple[int, bytes]]:
    """Yield each line of a file of at most ``limit`` bytes, with its number. No line may pass ``longest`` bytes."""
    with _open(path, limit) as file:
        for number, line in enumerate(iter(lambda: file.readline(longest + 1), b""), 1):
            if len(line) > longest:
                raise UnreadableFile(f"line {number} is longer than {longest // MIB} MiB")
            yield number, line


def _open(path: Path, limit: int) -> BinaryIO:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # a pipe or a device may never end
        raise UnreadableFile("it is not a regular file")
    if status.st_size > limit:
        raise UnreadableFile(f"it is larger than {limit // MIB} MiB")
    return path.open("rb")


def parse(data: str | bytes, what: str, version_key: str, newest: int) -> dict[str, Any]:
    """Return the JSON object in ``data``, whose ``version_key`` must give a format that is no later than ``newest``."""
    try:
        document = json.loads(data)
        is_too_deep = _is_too_deep(document)
    except ValueError as error:
        raise UnreadableFile(f"it is truncated or not JSON ({error})") from None
    except RecursionError:
        is_too_deep = True
    if is_too_deep:
        raise UnreadableFile(f"it is nested more than {DEEPEST} deep")
    if not isinstance(document, dict) or not isinstance(version := document.get(version_key), int):
        raise UnreadableFile(f"it is not {what}: it has no `{version_key}` number")
    if version > newest:
        raise UnreadableFile(f"its format is {version} and this release reads up to {newest}; upgrade the package")
    return document


def _is_too_deep(document: object) -> bool:
    level: list[Any] = [[document]]
    for _ in range(DEEPEST + 1):
        items = itertools.chain.from_iterable(each.values() if type(each) is dict else each for each in level)
        if not (level := [item for item in items if type(item) is dict or type(item) is list]):
            return False
    return True


def conform(value: Any, shape: Any, name: str = "") -> Any:
    """Check parsed JSON against a type annotation, and return it converted to the annotated tuples and dataclasses.

    A `Literal` accepts any string, since a later release may add choices. ``Annotated[int, range(...)]`` bounds an int.
    """
    origin, arguments = _parts_of(shape)
    if shape is Any:
        return value
    if origin in (Union, UnionType):
        choices = [choice for choice in arguments if (choice is type(None)) == (value is None)]
        return conform(value, type(value) if type(value) in choices else (choices or arguments)[0], name)
    if origin in (list, tuple) and isinstance(value, list):
        return origin(conform(item, arguments[0], f"{name}[{at}]") for at, item in enumerate(value))
    if origin is dict and isinstance(value, dict):
        return {key: conform(item, arguments[1], f"{name}[{key[:40]!r}]") for key, item in value.items()}
    if (fields := _fields_of(shape)) is not None and isinstance(value, dict):
        checked = {}
        for key, (part, is_required) in fields.items():
            if key in value:
                checked[key] = conform(value[key], part, f"{name}.{key}")
            elif is_required:
                raise _malformed(f"{name}.{key}")
        return shape(**checked) if dataclasses.is_dataclass(shape) else value | checked  # type: ignore[operator]
    if isinstance(value, int) and (shape in (int, float) or origin is Annotated):
        is_sound = value in (arguments[1] if arguments else _WHOLE_NUMBERS)
    else:
        is_sound = type(value) is (str if origin is Literal else shape)
        is_sound = is_sound and (shape is not float or math.isfinite(value))  # strict JSON has no NaN
    if not is_sound:
        raise _malformed(name)
    return value


@functools.cache
def _parts_of(shape: Any) -> tuple[Any, tuple[Any, ...]]:
    return typing.get_origin(shape), typing.get_args(shape)


@functools.cache
def _fields_of(shape: Any) -> dict[str, tuple[Any, bool]] | None:
    """Return the type of each field of a dataclass or `TypedDict` and whether it is required; None for other types."""
    if dataclasses.is_dataclass(shape):
        required = {f.name for f in dataclasses.fields(shape) if f.default is f.default_factory is dataclasses.MISSING}
    elif typing.is_typeddict(shape):
        required = shape.__required_keys__
    else:
        return None
    return {key: (part, key in required) for key, part in typing.get_type_hints(shape, include_extras=True).items()}


def _malformed(name: str) -> UnreadableFile:
    return UnreadableFile(f"it is damaged: `{name.lstrip('.')}` is missing or malformed")
