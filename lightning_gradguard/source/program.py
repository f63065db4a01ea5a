"""Collecting the user's functions that a run can reach, and searching their source."""

from __future__ import annotations

import ast
import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType, FunctionType

from torch import nn

from lightning_gradguard.finding import Span
from lightning_gradguard.source.stack import source_span
from lightning_gradguard.source.text import codes_in, nodes_in, text_of, was_edited
from lightning_gradguard.support.nested import namespace_of
from lightning_gradguard.support.ownership import Ownership

BUILDERS = ("__init__", "__post_init__", "setup", "configure_model", "configure_optimizers")

_HOOKS = ("on_", "training_step")  # the framework calls these too
_SIMPLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Return, ast.Delete)
_MOST_FUNCTIONS = 2000
_FIRST_LINE = operator.attrgetter("co_firstlineno")


class Program:
    """The user's code that a run can reach.

    That is the methods of the ``owners`` and of the objects that they hold, the functions those name, and ``others``.
    """

    def __init__(self, owners: Iterable[object], ownership: Ownership, others: Iterable[CodeType] = ()) -> None:
        self._ownership, self._seen = ownership, set[int]()
        self._nodes_of = functools.cache(lambda code: list(nodes_of(code)))
        self.aliases: dict[str | None, list[CodeType]] = {}  # the methods that a class has under a name
        self.codes: list[CodeType] = [code for code in dict.fromkeys(others) if ownership.owns_file(code.co_filename)]
        for owner in owners:
            self._add(owner, depth=2)
        self.names = {name for code in self.codes for name in names_in(code)}

    def mentions(self, *names: str) -> bool:
        return not self.names.isdisjoint(names)

    def nodes(self) -> Iterator[ast.AST]:
        return (node for code in self.codes for node in self._nodes_of(code))

    def statements(self, matches: Callable[[ast.AST], bool], *, builders: bool = False) -> list[Span]:
        """Return the simple statements that contain a matching node. With ``builders``, also search `BUILDERS`."""
        return [span for _, _, span in self.matching(matches, builders=builders)]

    def matching(self, matches: Callable[[ast.AST], bool], *, builders: bool) -> list[tuple[CodeType, ast.stmt, Span]]:
        """Return the same statements as `statements`, each as its function's code, its node and its span."""
        # Each counts for the innermost function, since a hook that a builder defines runs later.
        functions = sorted(filter(_is_function, {i: None for c in self.codes for i in codes_in(c)}), key=_FIRST_LINE)
        found = {
            (code.co_filename, node.lineno, node.col_offset): (code, node)
            for code in functions
            for node in self._nodes_of(code)
            if isinstance(node, _SIMPLE) and any(map(matches, ast.walk(node)))
            if not was_edited(code, node.lineno, node.end_lineno)
        }
        left_out = () if builders else builders_among([(code.co_name, code) for code in self.codes])
        return [(code, node, _span(code, node)) for code, node in found.values() if code.co_name not in left_out]

    def blocks(self, name: str) -> list[Span]:
        """Return the span of each `with` item and decorator that uses ``name``."""
        parts = (
            (code, part)
            for code in self.codes
            for node in nodes_of(code)
            for part in (
                *(item.context_expr for item in getattr(node, "items", ())),
                *getattr(node, "decorator_list", ()),
            )
        )
        return list({_span(code, part): None for code, part in parts if name in map(last_name, ast.walk(part))})

    def _add(self, value: object, depth: int) -> None:
        if id(value) in self._seen or len(self.codes) >= _MOST_FUNCTIONS:
            return
        self._seen.add(id(value))
        if isinstance(value, staticmethod | classmethod | property):
            self._add(value.fget if isinstance(value, property) else value.__func__, depth)
        elif isinstance(value, FunctionType):
            self._add_function(inspect.unwrap(value))
        elif isinstance(value, type):
            for cls in filter(self._ownership.owns_type, value.__mro__):
                for name, member in list(vars(cls).items()):
                    self._add(member, 0)
                    if isinstance(member, FunctionType):
                        self.aliases.setdefault(name, []).append(inspect.unwrap(member).__code__)
        elif depth:
            self._add(type(value), 0)
            for held in list(dict.values(namespace_of(value))):
                if isinstance(held, FunctionType) or self._ownership.owns_type(type(held)):
                    self._add(held, depth - 1)

    def _add_function(self, function: object) -> None:
        if isinstance(function, FunctionType) and self._ownership.owns_file(function.__code__.co_filename):
            self.codes += [function.__code__] * (function.__code__ not in self.codes)
            for name in sorted(names_in(function.__code__) & function.__globals__.keys()):
                self._add(function.__globals__[name], 0)
            for value in inspect.getclosurevars(function).nonlocals.values() if _is_bound(function) else ():
                self._add(value, 0)


def names_in(code: CodeType) -> set[str]:
    return {name for inner in codes_in(code) for name in inner.co_names}


def builders_among(methods: Sequence[tuple[str, CodeType]]) -> set[str]:
    """Return the names of the methods that only build the model: `BUILDERS`, and those that only these call."""
    builders, uses = set(BUILDERS), [(name, names_in(code)) for name, code in methods]
    while True:
        building = {used for name, names in uses if name in builders for used in names}
        training = {used for name, names in uses if name not in builders for used in names}
        more = {name for name, _ in uses if name in building - training - builders and not hasattr(nn.Module, name)}
        if not (more := {name for name in more if not name.startswith(_HOOKS)}):
            return builders
        builders |= more


def last_name(node: ast.AST) -> str | None:
    """Return the last name in an expression: `total` for ``total``, ``self.meter.total`` and ``self.total[key]``."""
    while isinstance(node, ast.Subscript):
        node = node.value
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else None


def is_call_of(node: ast.AST, *names: str) -> bool:
    return isinstance(node, ast.Call) and last_name(node.func) in names


def stores_to(name: str) -> Callable[[ast.AST], bool]:
    """Return a predicate for nodes that assign to an attribute called ``name``, or add to or write into ``name``."""

    def matches(node: ast.AST) -> bool:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            method = node.func.attr
            if method in ("register_buffer", "register_parameter"):
                return any(isinstance(first, ast.Constant) and first.value == name for first in node.args[:1])
            adds = method in ("append", "appendleft", "extend", "insert", "add", "update", "setdefault")
            writes = method.endswith("_") and method not in ("zero_", "detach_", "fill_")
            return (adds or writes) and last_name(node.func.value) == name
        if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Constant | None):
            return False
        targets = node.targets if isinstance(node, ast.Assign) else [getattr(node, "target", None)]
        parts = (part for target in targets for part in getattr(target, "elts", [target]))
        is_statement = isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign)
        return is_statement and any(not isinstance(p, ast.Name | None) and last_name(p) == name for p in parts)

    return matches


def _holds_training_loop(code: CodeType) -> bool:
    """Return whether code has a loop that calls `step()`."""
    loops = (node for node in nodes_of(code) if isinstance(node, ast.For | ast.While))
    return any(is_call_of(n, "step") for loop in loops for n in ast.walk(loop))


def _is_function(code: CodeType) -> bool:
    """Return whether code is a function, not a class body or comprehension. A script with a training loop counts."""
    if code.co_name == "<module>":
        return _holds_training_loop(code)
    is_named = not code.co_name.startswith("<") or code.co_name == "<lambda>"
    return is_named and bool(code.co_flags & inspect.CO_NEWLOCALS)


def _is_bound(function: FunctionType) -> bool:
    """Return whether every variable in a function's closure has a value."""
    try:
        return all(cell.cell_contents is not cell for cell in function.__closure__ or ())
    except ValueError:
        return False


def nodes_of(code: CodeType) -> Iterator[ast.AST]:
    """Return the syntax nodes on a function's lines, outermost first."""
    lines = [line for inner in codes_in(code) for *_, line in inner.co_lines() if line]
    first, last = code.co_firstlineno, max(lines, default=0)
    nodes = nodes_in(text_of(code.co_filename))
    functions = (node for node in nodes if isinstance(node, ast.FunctionDef) and code.co_name == "<module>")
    apart = {id(part) for function in functions for part in ast.walk(function)}  # they have their own code
    return (node for node in nodes if first <= getattr(node, "lineno", 0) <= last and id(node) not in apart)


def _span(code: CodeType, node: ast.stmt | ast.expr) -> Span:
    return source_span(
        code.co_filename, code.co_name, node.lineno, node.end_lineno, node.col_offset, node.end_col_offset
    )
