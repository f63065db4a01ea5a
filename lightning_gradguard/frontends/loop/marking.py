"""Marking the loops of a file as it is loaded. Nothing here imports torch."""

from __future__ import annotations

import ast
import builtins
import contextlib
import re
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, ClassVar

from lightning_gradguard.frontends.loop import syntax

NAME = "__gradguard__"  # of the marker, among a module's globals

IDLE = contextlib.nullcontext()
# These read a function's bytecode, and know no `with`.
_COMPILERS = re.compile(r"jit|vectorize|kernel|cfunc|stencil")
# Their loops are part of a step or of its loading, and are the ones that run most often.
_SPARED = frozenset({"forward", "__getitem__"})
_TEMPLATE = f"""
with {NAME}._iteration(0):
    pass
if {NAME}._stopping and {NAME}._stops(0):
    break
"""


def _never() -> bool:
    return False


class Marker:
    """What the loops of one file call. It is idle unless there is a ``listener``, and so is any copy of it."""

    listener: ClassVar[Callable[[Marker, int, FrameType], contextlib.AbstractContextManager[Any]] | None] = None
    is_compiling: ClassVar[Callable[[], bool]] = _never

    def __init__(self, text: str = "") -> None:
        self.text = text
        self._stopping: tuple[int, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return Marker, ()

    def stop(self, line: int) -> None:
        """Have the loop on this line break when its running iteration ends."""
        self._stopping += (line,)

    def _iteration(self, line: int) -> contextlib.AbstractContextManager[Any]:
        if Marker.is_compiling():
            return contextlib.nullcontext()
        if Marker.listener is None or not self.text:
            return IDLE
        return Marker.listener(self, line, sys._getframe(1))

    def _stops(self, line: int) -> bool:
        before, self._stopping = self._stopping, tuple(other for other in self._stopping if other != line)
        return line in before


def compile_marked(text: str, filename: str, namespace: dict[str, Any]) -> CodeType:
    """Compile a module with its loops marked, and put what they need into its namespace. Positions do not move."""
    tree = compile(text, filename, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    assert isinstance(tree, ast.Module)
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call) and _is_compiler(node.func))
    compiled = {getattr(argument, "id", "") for call in calls for argument in call.args}
    if _mark(tree, _SPARED | compiled, marks=True):
        namespace[NAME] = Marker(text)
    try:
        return compile(tree, filename, "exec", dont_inherit=True)
    except (SyntaxError, RecursionError):  # such as too many nested blocks
        return compile(text, filename, "exec", dont_inherit=True)


def _mark(node: ast.AST, spared: frozenset[str], *, marks: bool) -> bool:
    """Whether it has marked any loop."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        if node.name in spared or any(map(_is_compiler, node.decorator_list)):
            return False
        marks = True
    elif isinstance(node, ast.ClassDef):
        if any(map(_is_compiler, node.decorator_list)):
            return False
        marks = False
    is_wanted = marks and isinstance(node, syntax.LOOPS) and _may_train(node.body)
    children = [child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr)]
    has_marked = sum(_mark(child, spared, marks=marks) for child in children) > 0
    if is_wanted and isinstance(node, syntax.LOOPS):
        marked: list[Any] = ast.parse(_TEMPLATE).body
        for part in (part for statement in marked for part in ast.walk(statement)):
            if isinstance(part, ast.Constant):
                part.value = node.lineno
            if hasattr(part, "lineno"):
                vars(part).update(lineno=node.lineno, end_lineno=node.lineno)
                vars(part).update(col_offset=node.col_offset, end_col_offset=node.col_offset)
        marked[0].body, node.body = node.body, marked
    return has_marked or is_wanted


def _is_compiler(node: ast.expr) -> bool:
    return _COMPILERS.search(ast.unparse(node)) is not None if _is_dotted(node) else False


def _is_dotted(node: ast.expr) -> bool:
    inner = node.func if isinstance(node, ast.Call) else node.value if isinstance(node, ast.Attribute) else None
    return isinstance(node, ast.Name) or (inner is not None and _is_dotted(inner))


def _may_train(body: list[ast.stmt]) -> bool:
    """Whether it calls anything but Python's built-in functions."""
    calls = (node for node in syntax.in_scope(body) if isinstance(node, ast.Call))
    return any(not hasattr(builtins, getattr(call.func, "id", "")) for call in calls)
