"""Searches of the source text for `no_grad` blocks, in-place operators and assignments to attributes."""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Iterator
from types import CodeType

from lightning_gradguard.finding import Span
from lightning_gradguard.source.stack import Frame, source_span
from lightning_gradguard.source.text import nodes_in, text_of, was_edited

_GRADIENTS_OFF = re.compile(r"no_grad|inference_mode|set_grad_enabled")


def _statements_at(file: str, line: int | None) -> Iterator[ast.stmt]:
    for node in nodes_in(text_of(file)):
        if isinstance(node, ast.stmt) and line is not None and node.lineno <= line <= (node.end_lineno or 0):
            yield node


def _span(file: str, function: str, node: ast.stmt | ast.expr) -> Span:
    return source_span(file, function, node.lineno, node.end_lineno, node.col_offset, node.end_col_offset)


def _edited(code: CodeType, node: ast.stmt) -> bool:
    return was_edited(code, node.lineno, node.end_lineno)


def no_grad_block(frame: Frame) -> Span | None:
    """Return the span of a `with torch.no_grad()` or similar that encloses this frame's line, or None."""
    file = frame.code.co_filename
    for node in _statements_at(file, frame.position[0]):
        if isinstance(node, ast.With) and node.lineno >= frame.code.co_firstlineno:
            for item in node.items:
                if _GRADIENTS_OFF.search(ast.unparse(item.context_expr)) and not _edited(frame.code, node):
                    return _span(file, frame.code.co_name, item.context_expr)
    return None


def out_of_place(span: Span) -> str | None:
    """Return the span's line with ``x += y`` rewritten as ``x = x + y``, or None if the span is anything else."""
    if span.file is None or span.line is None or span.source_start is None or span.column is None:
        return None
    for node in _statements_at(span.file, span.line):
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name) and node.lineno == node.end_lineno:
            text = span.source[span.line - span.source_start]
            start, end = node.col_offset, node.end_col_offset
            if text.isascii() and (span.column - 1, (span.end_column or 0) - 1) == (start, end):
                rewritten = ast.unparse(ast.BinOp(node.target, node.op, node.value))
                return f"{text[:start]}{node.target.id} = {rewritten}{text[end:]}"
    return None


def assignments_to(owner: type, attribute: str) -> list[Span]:
    """Return the statements in a class and its bases that assign anything but a literal to ``self.attribute``."""
    spans = []
    for cls in owner.__mro__:
        for name, member in vars(cls).items():
            code = getattr(inspect.unwrap(member), "__code__", None) if inspect.isfunction(member) else None
            if code is None or attribute not in (*code.co_names, *code.co_consts):
                continue
            last = max(line or 0 for *_, line in code.co_lines())
            found = {n for line in range(code.co_firstlineno, last + 1) for n in _statements_at(code.co_filename, line)}
            spans += [
                _span(code.co_filename, name, node)
                for node in found
                if _assigns(node, attribute) and not _edited(code, node)
            ]
    return sorted(spans, key=lambda span: span.line or 0)


def call_naming(function: object, name: str) -> Span | None:
    """Return the span of the one call in a function that is given the string ``name``, or None."""
    code = getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None
    if code is None:
        return None
    lines = range(code.co_firstlineno, max(line or 0 for *_, line in code.co_lines()) + 1)
    statements = [
        node
        for node in nodes_in(text_of(code.co_filename))
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and node.lineno in lines
        if any(isinstance(part, ast.Constant) and part.value == name for part in ast.walk(node))
    ]
    is_found = len(statements) == 1 and not _edited(code, statements[0])
    return _span(code.co_filename, code.co_name, statements[0]) if is_found else None


def _assigns(node: ast.stmt, attribute: str) -> bool:
    if not isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) or node.value is None:
        return False
    stores = (n for n in ast.walk(node) if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store))
    return not isinstance(node.value, ast.Constant) and any(store.attr == attribute for store in stores)
