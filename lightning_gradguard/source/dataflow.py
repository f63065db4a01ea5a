"""A static analysis of whether a value passes from one call to another, by variables, containers and functions."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from lightning_gradguard.source.scopes import contains, scope_of
from lightning_gradguard.source.stack import Frame

# The parts of a value that come from the followed call, each as a path of keys. The empty path is the whole value.
Parts = frozenset[tuple[object, ...]]
Variables = dict[str, Parts]  # attributes too, as `.name`, whatever object they are on

_NONE: Parts = frozenset()
_WHOLE: Parts = frozenset({()})
_METADATA = ("shape", "size", "ndim", "dtype")
_ADDING = ("append", "extend", "insert", "add", "update", "setdefault")


def flows(source: Sequence[Frame], entry: Sequence[Frame]) -> bool:
    """Return whether the result of the call at ``source`` reaches the later call at ``entry``.

    Each call is given as the user's frames, innermost first.
    """
    source, entry = list(source), list(entry)
    while len(source) > 1 and len(entry) > 1 and source[-1] == entry[-1]:
        del source[-1], entry[-1]
    if not (source and entry):
        return False
    is_shared = scope_of(source[-1]) is scope_of(entry[-1])  # or else a library calls one function and then the other
    result, attributes = _WHOLE, Variables()
    for frame in source[:-1] if is_shared else source:
        walk = _Walk(frame, attributes, result=result)
        result, attributes = walk.returned, walk.attributes
    outermost = entry.pop()
    if is_shared:
        walk = _Walk(outermost, attributes, source[-1], result)
    else:
        walk = _Walk(outermost, attributes | dict.fromkeys(_parameters(outermost), result), result=_NONE)
    for frame in reversed(entry):
        given = dict(zip(_parameters(frame), walk.positional, strict=False)) | walk.keywords
        walk = _Walk(frame, walk.attributes | given, result=_NONE)
    return walk.is_reached


class _Walk:
    """Follows a value through one function, statement by statement.

    The value enters as ``result``, returned by the call at ``source``. By default that is the frame's own call.
    """

    def __init__(self, frame: Frame, variables: Variables, source: Frame | None = None, result: Parts = _WHOLE) -> None:
        scope, self._variables, self._result = scope_of(frame), dict(variables), result
        self._source, self._entry = _node_at(scope, source or frame), _node_at(scope, frame)
        self.returned, self.is_reached = _NONE, False
        self.positional: list[Parts] = []  # of the frame's own call
        self.keywords: Variables = {}
        if isinstance(scope, ast.Lambda):
            self.returned = self._value(scope.body)
        elif scope is not None:
            self._run(getattr(scope, "body", ()) if hasattr(scope, "args") else [scope])
        self.attributes = {name: parts for name, parts in self._variables.items() if name.startswith(".")}

    def _run(self, statements: Sequence[ast.AST]) -> None:
        for node in statements:
            if isinstance(node, ast.If | ast.While | ast.For):
                self._branch(node)
            elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
                parts = self._value(node.value)
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    self.is_reached |= target is self._entry and bool(parts)
                    self._bind(target, parts)
            elif isinstance(node, ast.AugAssign):
                self._bind(node.target, self._value(node))
            elif isinstance(node, ast.Return | ast.Expr) and node.value is not None:
                parts = self._value(node.value)
                self.returned |= parts if isinstance(node, ast.Return) else _NONE
            elif not hasattr(node, "decorator_list"):  # a definition runs nothing
                self._run([*getattr(node, "body", ()), *getattr(node, "orelse", ()), *getattr(node, "finalbody", ())])

    def _branch(self, node: ast.If | ast.While | ast.For) -> None:
        before = dict(self._variables)
        if isinstance(node, ast.For):
            self._bind(node.target, _whole(self._value(node.iter)))
        self._run(node.body)
        taken, self._variables = self._variables, before
        self._run(node.orelse)
        for name, parts in taken.items():
            self._variables[name] = self._variables.get(name, _NONE) | parts

    def _bind(self, target: ast.AST, parts: Parts) -> None:
        if isinstance(target, ast.Name | ast.Attribute):
            self._variables[_name(target)] = parts
        elif isinstance(target, ast.Tuple | ast.List):
            for position, element in enumerate(target.elts):
                self._bind(element, _item(parts, position))
        elif isinstance(target, ast.Subscript) and parts:
            key = target.slice
            added = _under(key.value, parts) if isinstance(key, ast.Constant) else _WHOLE
            self._bind(target.value, self._value(target.value) | added)

    def _value(self, node: ast.AST) -> Parts:
        parts = self._evaluate(node)
        if node is self._entry:
            self.is_reached |= bool(parts)
            if isinstance(node, ast.Call):
                self.positional = [self._value(argument) for argument in node.args]
                self.keywords = {keyword.arg: self._value(keyword.value) for keyword in node.keywords if keyword.arg}
        return self._result if node is self._source else parts

    def _evaluate(self, node: ast.AST) -> Parts:
        if isinstance(node, ast.Name):
            return self._variables.get(node.id, _NONE)
        if isinstance(node, ast.Attribute):
            of_owner = _whole(self._value(node.value))
            return _NONE if node.attr in _METADATA else self._variables.get(_name(node), _NONE) | of_owner
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            return _item(self._value(node.value), node.slice.value)
        if isinstance(node, ast.Dict) and all(isinstance(key, ast.Constant) for key in node.keys):
            items = zip(node.keys, node.values, strict=True)
            return _NONE.union(*(_under(getattr(key, "value", None), self._value(item)) for key, item in items))
        if isinstance(node, ast.Tuple):
            return _NONE.union(*(_under(position, self._value(item)) for position, item in enumerate(node.elts)))
        if isinstance(node, ast.IfExp):
            return self._value(node.body) | self._value(node.orelse)
        for clause in getattr(node, "generators", ()):
            self._bind(clause.target, _whole(self._value(clause.iter)))
        parts = _whole(_NONE.union(*map(self._value, ast.iter_child_nodes(node))))
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _ADDING and parts:
            self._bind(node.func.value, _WHOLE)
        return _NONE if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "len" else parts


def _name(node: ast.Name | ast.Attribute) -> str:
    return node.id if isinstance(node, ast.Name) else f".{node.attr}"


def _whole(parts: Parts) -> Parts:
    return _WHOLE if parts else _NONE


def _under(key: object, parts: Parts) -> Parts:
    return frozenset((key, *path) for path in parts)


def _item(parts: Parts, key: object) -> Parts:
    return frozenset(path[1:] for path in parts if not path or path[0] == key)


def _parameters(frame: Frame) -> tuple[str, ...]:
    """Return the names of the positional parameters of a frame's function, without a method's first."""
    code = frame.code
    is_method = "." in code.co_qualname.rpartition("<locals>.")[2]
    return code.co_varnames[is_method : code.co_argcount]


def _node_at(scope: ast.AST | None, frame: Frame) -> ast.AST | None:
    """Return the smallest expression or statement around a frame's position, or None."""
    around = [] if scope is None else [node for node in ast.walk(scope) if contains(node, frame.position)]
    return around[-1] if around else None
