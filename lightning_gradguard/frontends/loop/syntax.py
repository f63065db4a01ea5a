"""Static analysis of which names a list of statements reads and writes."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence

LOOPS = (ast.For, ast.While)
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
SCOPES = (*FUNCTIONS, ast.ClassDef)

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def in_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield these nodes and all below them, without entering functions or classes."""
    for node in nodes:
        yield node
        if not isinstance(node, SCOPES):
            yield from in_scope(ast.iter_child_nodes(node))


def loaded(*nodes: ast.AST) -> list[str]:
    """Return the names that these nodes read, in nested functions too, except the variables of comprehensions."""
    names: list[str] = []
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            names.append(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            names.append(node.target.id)
        inner = loaded(*ast.iter_child_nodes(node))
        if isinstance(node, _COMPREHENSIONS):
            own = stored(*(clause.target for clause in node.generators))
            inner = [*loaded(node.generators[0].iter), *(name for name in inner if name not in own)]
        names += inner
    return list(dict.fromkeys(names))


def stored(*nodes: ast.AST) -> list[str]:
    """Return the names that these nodes may bind or delete in their own scope."""
    names: list[str] = []
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.append(node.id)
        elif isinstance(node, ast.alias):
            names.append((node.asname or node.name).partition(".")[0])
        elif isinstance(name := getattr(node, "name", None) or getattr(node, "rest", None), str):
            names.append(name)  # of a function, a class, an exception or a pattern
        if isinstance(node, ast.comprehension):
            names += stored(*node.ifs)
        elif not isinstance(node, SCOPES):
            names += stored(*ast.iter_child_nodes(node))
    return list(dict.fromkeys(names))


def changed_in_place(nodes: Sequence[ast.AST]) -> list[str]:
    """Return the names whose items or attributes these nodes assign, or whose method they call for its effect."""
    parts = [node.value.func for node in nodes if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)]
    parts += [node for node in nodes if isinstance(node, ast.Attribute | ast.Subscript) and type(node.ctx) is ast.Store]
    owners = (getattr(part, "value", None) for part in parts)
    return [owner.id for owner in owners if isinstance(owner, ast.Name)]


def assigned_from(nodes: Sequence[ast.AST]) -> dict[str, list[str]]:
    """Map each name that these nodes bind only as ``name = value`` to the names that those values read."""
    values = {target: node.value for node in nodes if isinstance(node, ast.Assign) for target in node.targets}
    stores = [node for node in nodes if isinstance(node, ast.Name) and type(node.ctx) is ast.Store]
    found: dict[str, list[str]] = {store.id: [] for store in stores}
    for store in stores:
        if store not in values:
            found.pop(store.id, None)
        elif store.id in found:
            found[store.id] += loaded(values[store])
    return found


def read_first(statements: Iterable[ast.stmt], written: set[str]) -> Iterator[str]:
    """Yield the names that may be read before they are written. Add those that are surely written to ``written``."""

    def unwritten(*nodes: ast.AST) -> list[str]:
        return [name for name in loaded(*nodes) if name not in written]

    for node in statements:
        if isinstance(node, ast.With):
            yield from unwritten(*node.items)
            written.update(stored(*node.items))
            yield from read_first(node.body, written)
        elif isinstance(node, ast.If):
            yield from unwritten(node.test)
            first, second = set(written), set(written)
            yield from read_first(node.body, first)
            yield from read_first(node.orelse, second)
            written |= first & second
        elif isinstance(node, ast.For):
            yield from unwritten(node.iter, node.target, *node.orelse)
            yield from read_first(node.body, written | set(stored(node.target)))
        elif isinstance(node, ast.While):
            yield from unwritten(node.test, *node.orelse)
            yield from read_first(node.body, set(written))
        elif isinstance(node, ast.Try):
            yield from read_first(node.body, set(written))
            yield from unwritten(*node.handlers, *node.orelse, *node.finalbody)
        else:
            yield from unwritten(node)
            if isinstance(node, ast.Assign):
                written.update(stored(*node.targets))


def path_to(node: ast.AST, line: int) -> list[ast.AST]:
    """Return the nodes from this one down to the innermost statement that covers a line."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.match_case):
            if len(path := path_to(child, line)) > 1:
                return [node, *path]
        elif isinstance(child, ast.stmt | ast.ExceptHandler) and child.lineno <= line <= (child.end_lineno or 0):
            return [node, *path_to(child, line)]
    return [node]
