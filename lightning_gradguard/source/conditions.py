"""Finding the conditions in the user's source that control a call, and whether they may change in later steps."""

from __future__ import annotations

import ast
import itertools
import math
import re
import sys
from collections.abc import Collection, Iterator
from typing import Literal

from lightning_gradguard.source.scopes import contains, scope_of
from lightning_gradguard.source.stack import Frame, Stack
from lightning_gradguard.source.text import Position, nodes_in, text_of
from lightning_gradguard.support.ownership import Ownership

Variability = Literal["fixed", "variable", "periodic"]

_CLOCKS = re.compile(r"step|epoch|batch_i|iter|trainer|training")
_SWITCHES = ("set_grad_enabled", "requires_grad_", "inference_mode")
_ADDING = ("append", "extend")
_COMMAND = "<string>"
_PURE = ("isinstance", "hasattr")


def variability(
    stack: Stack, ownership: Ownership, assigned: Collection[str], *, of_value: bool = False
) -> Variability:
    """Return whether the conditions that lead to a call are fixed, may change (as in a warm-up), or are periodic.

    ``assigned`` holds the attributes that the program sets while it trains. With ``of_value``, only conditions on what
    happens to the call's result count, not those on whether gradients are enabled or a backward pass follows.
    """
    result: Variability = "fixed"
    is_outside_training = False
    files = {getattr(sys.modules.get("__main__"), "__file__", None) or "", *(f.code.co_filename for f in stack.frames)}
    assigned = {*assigned, *(name for file in files if ownership.owns_file(file) for name in _set_from_outside(file))}
    for frame in _without_launcher([frame for frame in stack.frames if ownership.owns_file(frame.code.co_filename)]):
        if (scope := scope_of(frame)) is None:
            result = "variable"
            continue
        local = {*frame.code.co_varnames, *frame.code.co_cellvars}
        if frame.code.co_name == "<module>":
            local = {n.id for n in ast.walk(scope) if isinstance(n, ast.Name) and type(n.ctx) is ast.Store}
        loops = [
            node for node in ast.walk(scope) if isinstance(node, ast.For | ast.While) and contains(node, frame.position)
        ]
        is_outside_training |= any(map(_calls_backward, loops))
        if is_outside_training and not loops:
            continue  # it runs only once
        for condition in _conditions(loops[0] if is_outside_training else scope, frame.position, of_value):
            if _may_change(condition, local, assigned) and not _is_optional_argument(condition, scope, frame.position):
                if any(isinstance(node, ast.Mod) for node in ast.walk(condition)):
                    return "periodic"
                result = "variable"
    return result


def _without_launcher(frames: list[Frame]) -> list[Frame]:
    """Drop the `python -c` frames that start a spawned process. They have no source and do not affect a step."""
    if not frames or (frames[-1].code.co_filename, frames[-1].code.co_name) != (_COMMAND, "<module>"):
        return frames
    return list(itertools.dropwhile(lambda frame: frame.code.co_filename == _COMMAND, frames[::-1]))[::-1] or frames


def _set_from_outside(file: str) -> Iterator[str]:
    """Yield the attributes that a file sets on objects other than `self`, as a lambda callback or a script does."""
    for node in nodes_in(text_of(file)):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] * (getattr(node.value, "id", None) != "self")
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) == "setattr":
            yield from (str(name.value) for name in node.args[1:2] if isinstance(name, ast.Constant))


def _conditions(scope: ast.AST, position: Position, of_value: bool) -> Iterator[ast.expr]:
    """Yield the conditions that can decide whether a position is reached, or what happens to its result or the loss."""
    statements = _statements_that_matter(scope, position)
    exits = [] if of_value else [node for node in ast.walk(scope) if isinstance(node, ast.Return | ast.Continue)]
    backwards = [node for node in statements if _calls_backward(node) and not contains(node, position)]
    decided = statements - set(backwards) if of_value and len(backwards) == 1 else statements.union(exits)
    for node in ast.walk(scope):
        if isinstance(node, ast.If | ast.Match) and not decided.isdisjoint(ast.walk(node)):
            yield node.test if isinstance(node, ast.If) else node.subject
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) in _SWITCHES and not of_value:
            yield from (*node.args, *(keyword.value for keyword in node.keywords))
    for node in (part for statement in statements for part in ast.walk(statement)):
        if isinstance(node, ast.IfExp):
            yield node.test
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):  # a choice among values
            for part in ast.walk(node.slice):
                if isinstance(part, ast.Compare | ast.BoolOp) or (
                    isinstance(part, ast.Attribute) and part.attr != "shape"
                ):
                    yield part


def _statements_that_matter(scope: ast.AST, position: Position) -> set[ast.AST]:
    """Return the statement at a position, those that run backward or return a value, and all that they depend on."""
    if isinstance(scope, ast.Lambda):
        return {scope.body}
    simple = [node for node in ast.walk(scope) if isinstance(node, ast.stmt) and not hasattr(node, "body")]
    simple = [node for node in simple if not isinstance(node, ast.Match)]
    found: set[ast.AST] = {
        node
        for node in simple
        if (isinstance(node, ast.Return) and node.value is not None)
        or contains(node, position)
        or _calls_backward(node)
        or any(getattr(part, "attr", "").startswith("requires_grad") for part in ast.walk(node))
    }
    # A `with` block or a loop reads its own expressions, such as a context that was chosen earlier.
    headers = [getattr(node, "context_expr", None) or getattr(node, "iter", None) for node in ast.walk(scope)]
    read = {name for header in headers if header is not None for name in _names(header, ast.Load)}
    while True:
        read.update(name for node in found for name in _names(node, ast.Load))
        if not (more := {node for node in simple if node not in found and not read.isdisjoint(_written(node))}):
            return found
        found |= more


def _calls_backward(node: ast.AST) -> bool:
    return any(getattr(part, "attr", "").endswith("backward") for part in ast.walk(node))


def _written(statement: ast.AST) -> Iterator[str]:
    """Yield the variables and attributes that a statement assigns or adds an item to."""
    yield from _names(statement, ast.Store)
    for node in ast.walk(statement):
        is_store = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
        if isinstance(node, ast.Subscript | ast.Attribute) and (is_store or getattr(node, "attr", "") in _ADDING):
            yield from _names(node.value, ast.Load)


def _is_optional_argument(condition: ast.expr, scope: ast.AST, position: Position) -> bool:
    """Return whether a condition after the position is like `labels is not None`, which the caller decides."""
    match condition, scope:
        case ast.Compare(ast.Name(name), [ast.Is() | ast.IsNot()], [ast.Constant(None)]), ast.FunctionDef(args=given):
            is_argument = any(each.arg == name for each in (*given.args, *given.kwonlyargs))
            return is_argument and name not in _names(scope, ast.Store) and condition.lineno > (position[1] or math.inf)
    return False


def _may_change(condition: ast.expr, local: set[str], assigned: Collection[str]) -> bool:
    """Return whether a condition calls a function, or reads a local, an ``assigned`` name or a step counter."""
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


def _names(node: ast.AST, context: type[ast.expr_context]) -> Iterator[str]:
    for part in ast.walk(node):
        if isinstance(part, ast.Name | ast.Attribute) and isinstance(part.ctx, context):
            yield part.id if isinstance(part, ast.Name) else f".{part.attr}"
