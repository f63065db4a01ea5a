"""Finding the installed package whose own loop trains, for the advice to follow it with `--source`."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

from lightning_gradguard.frontends.loop import syntax
from lightning_gradguard.source.text import nodes_in, text_of
from lightning_gradguard.support.ownership import is_own_file


class Caller(NamedTuple):
    """A line of an installed package that led to a backward pass or an update."""

    package: str
    file: str
    line: int


def library_callers() -> list[Caller]:
    """Return the packages' lines, other than torch's, between here and the user's own code. Innermost first."""
    callers = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_own_file(frame.f_code.co_filename):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in ("torch", "lightning_gradguard") and package not in sys.stdlib_module_names:
            callers.append(Caller(package, frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return callers


def advice_on(callers: Sequence[Caller]) -> str | None:
    """Return the command that would follow the innermost loop among these lines, or None if none is in a loop."""
    for package, file, line in callers:
        trees = nodes_in(text_of(file))[:1]
        if any(isinstance(node, syntax.LOOPS) for tree in trees for node in syntax.path_to(tree, line)):
            command = shlex.join(["gradguard", "run", "--source", package, *_program()])
            return f"the training loop is inside `{package}`; for the line, run `{command}`"
    return None


def _program() -> list[str]:
    """Return the script or module that is running. Its own arguments are left out, since they may hold secrets."""
    if spec := getattr(sys.modules["__main__"], "__spec__", None):
        return ["-m", spec.name.removesuffix(".__main__")]
    return [sys.argv[0] if sys.argv[0].endswith(".py") else "SCRIPT"]
