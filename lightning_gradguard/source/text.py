"""Reading the source of running code, and detecting that its file has been edited since it was compiled."""

from __future__ import annotations

import ast
import dis
import functools
import linecache
import sys
from collections.abc import Iterator
from types import CodeType

from lightning_gradguard.support.parsing import parse
from lightning_gradguard.support.patches import Patches
from lightning_gradguard.support.quiet import ignore_warnings

Position = tuple[int | None, int | None, int | None, int | None]  # line, end line, and the byte offsets within them


def text_of(file: str) -> str:
    return "".join(linecache.getlines(file))


def cell_of(file: str) -> str | None:
    """Return the name of the notebook cell that a file name stands for, such as `In[3]`, or None."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    name = None if shell is None else shell.compile.format_code_name(file)
    return None if name is None else str(name[1])


@functools.lru_cache(maxsize=16)
def nodes_in(text: str) -> tuple[ast.AST, ...]:
    try:
        with Patches() as patches:
            ignore_warnings(patches)
            return tuple(ast.walk(parse(text)))
    except (SyntaxError, ValueError):
        return ()


def was_edited(code: CodeType, line: int | None, end_line: int | None) -> bool:
    """Return whether these lines of the file no longer compile to the names and constants of the running code."""
    text = text_of(code.co_filename)
    if not text or line is None:
        return False
    ran = {mark for mark in _marks(code) if line <= (mark[0][0] or 0) <= (end_line or line)}
    return not ran <= _marks_in(text)


@functools.lru_cache(maxsize=16)
def _marks_in(text: str) -> frozenset[tuple[Position, object]]:
    return frozenset(mark for code in compiled(text, "<source>") for mark in _marks(code))


def compiled(text: str, file: str) -> list[CodeType]:
    """Return all the code objects that a module's source compiles to, or none if it does not compile."""
    try:
        with Patches() as patches:
            ignore_warnings(patches)
            return list(codes_in(compile(text, file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)))
    except (SyntaxError, ValueError):
        return []


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object and all the code objects nested in it."""
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from codes_in(inner)


def _marks(code: CodeType) -> Iterator[tuple[Position, object]]:
    """Yield the position and text of each public name, binary operator and float in a code object.

    Other names are left out, since import hooks such as pytest's add their own.
    """
    for op in dis.get_instructions(code):
        named = op.opname.startswith("LOAD_") and isinstance(op.argval, str) and op.argval.isidentifier()
        spelled = (named and not op.argval.startswith("_")) or op.opname == "BINARY_OP" or type(op.argval) is float
        if spelled and op.positions is not None and op.opname != "LOAD_CLOSURE":
            yield (op.positions[0], op.positions[1], op.positions[2], op.positions[3]), repr(op.argval)
