"""Finding the syntax node of the user's source that a frame is running."""

from __future__ import annotations

import ast

from lightning_gradguard.source.stack import Frame
from lightning_gradguard.source.text import Position, nodes_in, text_of, was_edited

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def scope_of(frame: Frame) -> ast.AST | None:
    """Return the innermost function around a frame's position; at module level, the outermost loop or the statement.

    Return None if the source is missing or has been edited.
    """
    if was_edited(frame.code, *frame.position[:2]):
        return None
    around = [node for node in nodes_in(text_of(frame.code.co_filename)) if contains(node, frame.position)]
    functions = [node for node in around if isinstance(node, _FUNCTIONS)]
    loops = [node for node in around if isinstance(node, ast.For | ast.While)]
    statements = [node for node in around if isinstance(node, ast.stmt)]
    return next(iter([*functions[-1:], *loops[:1], *statements[-1:]]), None)


def contains(node: ast.AST, position: Position) -> bool:
    line, end_line, column, end_column = (value or 0 for value in position)
    start = getattr(node, "lineno", 0), getattr(node, "col_offset", 0)
    end = getattr(node, "end_lineno", 0) or 0, getattr(node, "end_col_offset", 0) or 0
    return line > 0 and start <= (line, column) and (end_line, end_column) <= end
