"""Instrumenting ("marking") the training loops of a file as it is loaded. Nothing here imports torch."""

from __future__ import annotations

import ast
import contextlib
import sys
from collections.abc import Collection
from types import CodeType, FrameType
from typing import Any, ClassVar, Protocol

from lightning_gradguard.frontends.loop import syntax
from lightning_gradguard.support.parsing import parse

NAME = "__gradguard__"  # of the marker, among a module's globals

IDLE = contextlib.nullcontext()
_AROUND_LOOP = f"""
with {NAME}._loop():
    pass
"""
_AROUND_BODY = f"""
with {NAME}._iteration(0):
    pass
if {NAME}._stopping and {NAME}._stops(0):
    break
"""


class LoopListener(Protocol):
    """The receiver of the instrumented loops' events."""

    def is_compiling(self) -> bool: ...

    def loop(self) -> contextlib.AbstractContextManager[Any]: ...

    def iteration(self, marker: Marker, line: int, frame: FrameType) -> contextlib.AbstractContextManager[Any]: ...


class Marker:
    """The object that one file's instrumented loops call. It is idle with no ``listener``, and so is any copy of it."""

    listener: ClassVar[LoopListener | None] = None

    def __init__(self, text: str) -> None:
        self.text = text
        self._stopping: tuple[int, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return Marker, ("",)

    def stop(self, line: int) -> None:
        """Have the loop on this line break when its running iteration ends."""
        self._stopping += (line,)

    def _loop(self) -> contextlib.AbstractContextManager[Any]:
        if Marker.listener is None or Marker.listener.is_compiling():
            return contextlib.nullcontext()
        return Marker.listener.loop() if self.text else IDLE

    def _iteration(self, line: int) -> contextlib.AbstractContextManager[Any]:
        if Marker.listener is None or Marker.listener.is_compiling():
            return contextlib.nullcontext()
        return Marker.listener.iteration(self, line, sys._getframe(1)) if self.text else IDLE

    def _stops(self, line: int) -> bool:
        before, self._stopping = self._stopping, tuple(other for other in self._stopping if other != line)
        return line in before


def compile_marked(text: str, filename: str, namespace: dict[str, Any], lines: Collection[object]) -> CodeType:
    """Compile a module with the loops on these lines marked, and put the marker into its namespace.

    Positions do not move.
    """
    if lines:
        tree = parse(text, filename)
        with contextlib.suppress(SyntaxError, RecursionError):  # such as too many nested blocks
            code: CodeType = compile(_Marking(lines).visit(tree), filename, "exec", dont_inherit=True)
            namespace[NAME] = Marker(text)
            return code
    return compile(text, filename, "exec", dont_inherit=True)


class _Marking(ast.NodeTransformer):
    """Puts each loop that begins on one of some lines, and its body, into a `with` block."""

    def __init__(self, lines: Collection[object]) -> None:
        self._lines = lines

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.expr):
            return node
        self.generic_visit(node)
        if not (isinstance(node, syntax.LOOPS) and node.lineno in self._lines):
            return node
        inner, (outer,) = _template(_AROUND_BODY, node), _template(_AROUND_LOOP, node)
        inner[0].body, node.body, outer.body = node.body, inner, [node]
        return outer


def _template(text: str, loop: ast.stmt) -> list[Any]:
    """Parse statements, positioned at the start of a loop and with its line number in the place of each constant."""
    statements = parse(text).body
    for part in (part for statement in statements for part in ast.walk(statement)):
        if isinstance(part, ast.Constant):
            part.value = loop.lineno
        if hasattr(part, "lineno"):
            vars(part).update(lineno=loop.lineno, end_lineno=loop.lineno)
            vars(part).update(col_offset=loop.col_offset, end_col_offset=loop.col_offset)
    return statements
