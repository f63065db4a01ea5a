"""`graph_freed` for a batch that arrives with a graph. That predates every step, so the source is searched for it."""

from __future__ import annotations

import ast
import dataclasses
import inspect
import sys
from collections.abc import Iterator

from torch import Tensor

from lightning_gradguard.checks.context import Context
from lightning_gradguard.finding import Finding, Span
from lightning_gradguard.records.datasets import innermost_datasets
from lightning_gradguard.replay.step import Step
from lightning_gradguard.source.stack import source_span
from lightning_gradguard.source.text import nodes_in, text_of
from lightning_gradguard.support.nested import arrays_in
from lightning_gradguard.trace.graph import FREED_MESSAGE, saved_tensor_error

_SCOPES = (ast.FunctionDef, ast.Module)
_DETACHES = ("detach", "numpy", "tolist", "item", "data")


def finding_for(context: Context, step: Step) -> Finding | None:
    attached = ((name, a) for name, a in arrays_in(step.batch) if isinstance(a, Tensor) and a.grad_fn is not None)
    field = next((name for name, array in attached if saved_tensor_error(array, FREED_MESSAGE)), None)
    if field is None:
        return None
    draws = [draw for draw in step.draws if field.startswith(draw.path) and hasattr(draw.loader, "dataset")]
    classes = {type(dataset) for draw in draws for dataset in innermost_datasets(draw.loader.dataset)}
    spans = list(dict.fromkeys(span for cls in classes for span in _makers(context, cls)))
    spans = [dataclasses.replace(span, label="this may build the graph", role="shared") for span in spans]
    origin = dataclasses.replace(spans[0], label="this builds the graph", role="origin") if len(spans) == 1 else None
    return Finding(
        "graph_freed",
        "error",
        f"`{field}` arrives with a graph, which an earlier backward has freed",
        "compute the dataset's tensors under `torch.no_grad()`, or `.detach()` them; if the layer that makes them "
        "should train, apply it inside the step; `retain_graph=True` would only hide this",
        "unlocated" if origin is None else "observed",
        origin=origin,
        related=tuple(spans[:4]) if origin is None else (),
        evidence={"field": field},
        notes=("the data was computed once, with gradients on, and every batch shares that graph",),
    )


def _makers(context: Context, cls: type) -> Iterator[Span]:
    """Yield the statements that apply a module to the data that goes into a dataset of this class."""
    host, ownership = context.host, context.module_index.ownership
    homes = [sys.modules.get(kind.__module__) for kind in (cls, *map(type, host.stateful().values()))]
    files = [getattr(home, "__file__", None) for home in (*homes, sys.modules.get("__main__"))]
    files += [entry.filename for entry in inspect.stack(0)]
    for file in filter(ownership.owns_file, dict.fromkeys(filter(None, files))):
        nodes = nodes_in(text_of(file))
        defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
        methods = [n for c in nodes if isinstance(c, ast.ClassDef) and c.name == cls.__name__ for n in c.body]
        for scope in (node for node in nodes if isinstance(node, _SCOPES)):
            statements = list(_with_gradients(scope))
            for statement in _feeding(statements, cls.__name__, is_its_own=scope in methods):
                if _applies_module(statement, scope, statements, defined):
                    where = statement.lineno, statement.end_lineno, statement.col_offset, statement.end_col_offset
                    yield source_span(file, getattr(scope, "name", "<module>"), *where)


def _with_gradients(node: ast.AST) -> Iterator[ast.stmt]:
    """Yield a scope's simple statements in order, except those under `no_grad` or `inference_mode`."""
    context = [*getattr(node, "items", ()), *getattr(node, "decorator_list", ())]
    if not any(word in ast.unparse(part) for part in context for word in ("no_grad", "inference_mode")):
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Expr | ast.Return):
                yield child
            elif isinstance(child, ast.stmt) and not isinstance(child, ast.FunctionDef | ast.ClassDef):
                yield from _with_gradients(child)


def _feeding(statements: list[ast.stmt], constructor: str, *, is_its_own: bool) -> Iterator[ast.stmt]:
    """Yield, last first, the statements that feed the constructor or, in the dataset's methods, its attributes."""
    wanted: set[str] = set()
    for statement in reversed(statements):
        calls = [node for node in _attached(statement) if isinstance(node, ast.Call)]
        builds = any(ast.unparse(call.func).rpartition(".")[2] in (constructor, "DataLoader") for call in calls)
        stored = _stored(statement)
        if builds or stored & wanted or (is_its_own and any(name.startswith("self.") for name in stored)):
            wanted |= {ast.unparse(n) for n in _attached(statement) if isinstance(n, ast.Name | ast.Attribute)}
            yield statement


def _stored(statement: ast.stmt) -> set[str]:
    """Return the names that a statement assigns or appends to."""
    nodes = list(ast.walk(statement))
    targets = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    targets += [node.value for node in nodes if isinstance(node, ast.Attribute) and node.attr in ("append", "extend")]
    return {ast.unparse(node.value if isinstance(node, ast.Subscript) else node) for node in targets}


def _attached(node: ast.AST) -> Iterator[ast.AST]:
    """Yield a syntax node and its descendants, except the expressions that are detached from the graph."""
    if not (isinstance(node, ast.Attribute) and node.attr in _DETACHES and ast.unparse(node.value) != "self"):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _attached(child)


def _applies_module(statement: ast.stmt, scope: ast.AST, statements: list[ast.stmt], defined: set[str]) -> bool:
    """Return whether a statement calls a variable or attribute, which may be a module, and not a function or class."""
    values = {name for other in statements for name in _stored(other)}
    values |= {node.arg for node in ast.walk(getattr(scope, "args", ast.Pass())) if isinstance(node, ast.arg)}

    def is_value(callee: ast.expr) -> bool:
        name = ast.unparse(callee).removesuffix(".forward").removesuffix(".encode")
        is_attribute = name.startswith("self.") and name.count(".") == 1 and name[5:] not in defined
        return isinstance(callee, ast.Call) or name in values or is_attribute

    return any(isinstance(node, ast.Call) and is_value(node.func) for node in _attached(statement))
