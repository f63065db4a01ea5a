"""Finding the syntax node of the user's source that a frame is running."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterable
from types import CodeType, ModuleType

from lightning_gradguard.source.stack import Frame, Variables
from lightning_gradguard.source.text import Position, nodes_in, text_of, was_edited
from lightning_gradguard.support.ownership import is_a

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def function_of(code: CodeType) -> Function | None:
    """Return the syntax node of a function's code, or None for a module's, or if the source does not have it."""
    for node in nodes_in(text_of(code.co_filename)):
        if isinstance(node, Function) and getattr(node, "name", "<lambda>") == code.co_name:
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            if first == code.co_firstlineno:
                return node
    return None


def variables_for(code: CodeType, owners: Iterable[object]) -> Variables:
    """Return what is known of a function's variables when it is not running: its globals, and a method's object."""
    modules = (vars(module) for module in list(sys.modules.values()) if isinstance(module, ModuleType))
    namespace = next((each for each in modules if each.get("__file__") == code.co_filename), {})
    cls = code.co_qualname.split(".")[-2:-1]
    own = next((owner for owner in owners if cls and code.co_argcount and is_a(owner, *cls)), None)
    return Variables({} if own is None else {code.co_varnames[0]: own}, namespace)


def scope_of(frame: Frame) -> ast.AST | None:
    """Return the innermost function around a frame's position; at module level, the outermost loop or the statement.

    Return None if the source is missing or has been edited.
    """
    if was_edited(frame.code, *frame.position[:2]):
        return None
    around = [node for node in nodes_in(text_of(frame.code.co_filename)) if contains(node, frame.position)]
    functions = [node for node in around if isinstance(node, Function)]
    loops = [node for node in around if isinstance(node, ast.For | ast.While)]
    statements = [node for node in around if isinstance(node, ast.stmt)]
    return next(iter([*functions[-1:], *loops[:1], *statements[-1:]]), None)


def contains(node: ast.AST, position: Position) -> bool:
    line, end_line, column, end_column = (value or 0 for value in position)
    start = getattr(node, "lineno", 0), getattr(node, "col_offset", 0)
    end = getattr(node, "end_lineno", 0) or 0, getattr(node, "end_col_offset", 0) or 0
    return line > 0 and start <= (line, column) and (end_line, end_column) <= end
