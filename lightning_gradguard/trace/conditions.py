"""Two questions about the user's source, which spare a healthy run the replay that would otherwise answer them."""

from __future__ import annotations

import ast
import itertools
import re
import sys
from collections.abc import Collection, Iterator
from typing import Literal

from lightning_gradguard.support.ownership import Ownership
from lightning_gradguard.trace.source import Position, nodes_in, text_of, was_edited
from lightning_gradguard.trace.stack import Frame, Stack

Variability = Literal["fixed", "variable", "periodic"]

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_CLOCKS = re.compile(r"step|epoch|batch_i|iter|trainer|training")
_SWITCHES = ("set_grad_enabled", "requires_grad_", "inference_mode")
_COMMAND = "<string>"
_PURE = ("isinstance", "hasattr")


def variability(stack: Stack, ownership: Ownership, assigned: Collection[str]) -> Variability:
    """Whether a condition on the way to this call may turn out otherwise later, as that of a warm-up does.

    ``assigned`` holds the attributes that the program sets while it trains.
    """
    result: Variability = "fixed"
    files = {getattr(sys.modules.get("__main__"), "__file__", None) or "", *(f.code.co_filename for f in stack.frames)}
    assigned = {*assigned, *(name for file in files if ownership.owns_file(file) for name in _set_from_outside(file))}
    for frame in _without_launcher([frame for frame in stack.frames if ownership.owns_file(frame.code.co_filename)]):
        if not (scopes := _scopes_of(frame)):
            result = "variable"
            continue
        local = {*frame.code.co_varnames, *frame.code.co_cellvars}
        if frame.code.co_name == "<module>":
            local = {n.id for s in scopes for n in ast.walk(s) if isinstance(n, ast.Name) and type(n.ctx) is ast.Store}
        for condition in (condition for scope in scopes for condition in _conditions(scope, frame.position)):
            if _may_change(condition, local, assigned):
                if any(isinstance(node, ast.Mod) for node in ast.walk(condition)):
                    return "periodic"
                result = "variable"
    return result


def feeds(source: Frame, entry: Frame) -> bool:
    """Whether the expression at ``entry`` uses the result of that at ``source``, directly or through local names."""
    function = _function_of(source) if source.code is entry.code else None
    if function is None:
        return False
    derived: set[str] = set()

    def uses(node: ast.AST) -> bool:
        return _contains(node, source.position) or any(name in derived for name in _names(node))

    assignments = [node for node in ast.walk(function) if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign)]
    for node in sorted(assignments, key=lambda node: node.lineno):
        # A display holds unrelated values side by side.
        if node.value is not None and not isinstance(node.value, ast.Dict | ast.Tuple) and uses(node.value):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            derived.update(target.id for target in targets if isinstance(target, ast.Name))
    at_entry = [node for node in ast.walk(function) if _position(node) == entry.position]
    return any(map(uses, at_entry))


def _without_launcher(frames: list[Frame]) -> list[Frame]:
    """A spawned process begins in `python -c`, whose code has no source and decides nothing about a step."""
    if not frames or (frames[-1].code.co_filename, frames[-1].code.co_name) != (_COMMAND, "<module>"):
        return frames
    return list(itertools.dropwhile(lambda frame: frame.code.co_filename == _COMMAND, frames[::-1]))[::-1] or frames


def _set_from_outside(file: str) -> Iterator[str]:
    """The attributes that a file sets on something other than `self`, as a lambda callback or a script does."""
    for node in nodes_in(text_of(file)):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] * (getattr(node.value, "id", None) != "self")
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) == "setattr":
            yield from (str(name.value) for name in node.args[1:2] if isinstance(name, ast.Constant))


def _scopes_of(frame: Frame) -> list[ast.AST]:
    """The function around a frame's position; at module level, the loops around it or else its own statement."""
    if frame.code.co_name != "<module>" or was_edited(frame.code, *frame.position[:2]):
        return list(filter(None, [_function_of(frame)]))
    nodes = nodes_in(text_of(frame.code.co_filename))
    around: list[ast.AST] = [n for n in nodes if isinstance(n, ast.stmt) and _contains(n, frame.position)]
    loops: list[ast.AST] = [node for node in around if isinstance(node, ast.For | ast.While)]
    return loops[:1] or around[-1:]


def _function_of(frame: Frame) -> ast.AST | None:
    """The innermost function around a frame's position; None without the source that ran."""
    if was_edited(frame.code, *frame.position[:2]):
        return None
    around = [
        node
        for node in nodes_in(text_of(frame.code.co_filename))
        if isinstance(node, _FUNCTIONS) and _contains(node, frame.position)
    ]
    return around[-1] if around else None


def _conditions(function: ast.AST, position: Position) -> Iterator[ast.expr]:
    """Those that can decide whether the position is reached, or what becomes of its result."""
    for node in ast.walk(function):
        if isinstance(node, ast.If | ast.While):
            only_calls = all(isinstance(part, ast.Expr | ast.Raise | ast.Pass) for part in (*node.body, *node.orelse))
            if _contains(node, position) or not only_calls or "backward" in ast.unparse(node):
                yield node.test
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):  # a choice among values
            yield from (part for part in ast.walk(node.slice) if isinstance(part, ast.Compare | ast.BoolOp))
            yield from (
                part for part in ast.walk(node.slice) if isinstance(part, ast.Attribute) and part.attr != "shape"
            )
        elif isinstance(node, ast.IfExp):
            yield node.test
        elif isinstance(node, ast.Match):
            yield node.subject
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) in _SWITCHES:
            yield from (*node.args, *(keyword.value for keyword in node.keywords))


def _may_change(condition: ast.expr, local: set[str], assigned: Collection[str]) -> bool:
    owners = [node.value for node in ast.walk(condition) if isinstance(node, ast.Attribute)]
    for node in ast.walk(condition):
        if isinstance(node, ast.Name) and node in owners:
            continue  # such as `self`: it is the attribute that may change
        name = node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""
        if name in assigned or _CLOCKS.search(name) or (isinstance(node, ast.Name) and name in local):
            return True
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) not in _PURE:
            return True
    return False


def _names(node: ast.AST) -> Iterator[str]:
    return (part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Load))


def _position(node: ast.AST) -> Position:
    line, end_line, column, end_column = (
        getattr(node, name, None) for name in ("lineno", "end_lineno", "col_offset", "end_col_offset")
    )
    return line, end_line, column, end_column


def _contains(node: ast.AST, position: Position) -> bool:
    outer, inner = [value or 0 for value in _position(node)], [value or 0 for value in position]
    return (outer[0], outer[2]) <= (inner[0], inner[2]) and (inner[1], inner[3]) <= (outer[1], outer[3])
