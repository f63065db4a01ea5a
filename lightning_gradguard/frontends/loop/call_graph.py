"""Which loops in the user's source can reach a backward pass or an update. Nothing here imports torch.

Functions are followed through calls, variables, arguments, containers and imports. Types are not known, so a call of a
method counts as a call of all that have its name. A loop too many costs microseconds an iteration; one too few costs a
finding its line.
"""

from __future__ import annotations

import ast
import contextlib
import importlib.util
import re
import warnings
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from lightning_gradguard.frontends.loop import syntax
from lightning_gradguard.frontends.loop.user_files import imported_files
from lightning_gradguard.support.parsing import parse

_READ_IN_FULL = 1 << 20  # characters of source; after them, only files that call something that is known to train
# How far a loop may be from the backward pass. Without a limit, one wrong guess spreads over a whole code base.
_FARTHEST, _CALL, _HANDOVER = 9, 1, 2  # a function that is handed on as a value is the weaker guess
_CALLED = re.compile(r"\b(\w+)\(")
_ATTRIBUTE, _EXPORT = "an attribute", "a module's global"  # scopes that the whole program shares


class _Fact(NamedTuple):
    """The claim that calling a name's value can train; with ``depth`` 1, that calling the result of that call can."""

    scope: object
    name: object
    depth: int = 0


# torch's own ways to a gradient, and those of the frameworks that wrap them.
_GRAD = _Fact(_EXPORT, "grad")
_TRAINING = {
    _GRAD,
    _Fact(_EXPORT, "backward"),
    *(_Fact(_ATTRIBUTE, name) for name in ("backward", "manual_backward", "zero_grad")),
}


class CallGraph:
    """The call graph of each file that it has been asked about, and of the user's files that those import."""

    def __init__(self) -> None:
        self._true = dict.fromkeys(_TRAINING, 0)  # each with its distance
        self._consequences: defaultdict[_Fact, list[tuple[_Fact, int]]] = defaultdict(list)
        self._training_names = {fact.name for fact in _TRAINING}
        self._files: set[Path] = set()
        self._size = 0
        self._loops: dict[Path, list[_Fact]] = {}

    def training_loops(self, filename: str) -> set[object]:
        """Return the first line of each loop in the file that can train."""
        pending = deque([first := Path(filename).resolve()])
        self._files -= set() if first in self._loops else {first}  # it may call something that is known by now
        while pending:
            if (file := pending.popleft()) not in self._files:
                self._files.add(file)
                # Python reports such an error when it comes to the file itself.
                with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError):
                    pending += self._read(file)
        return {loop.name for loop in self._loops.get(first, ()) if loop in self._true}

    def _read(self, file: Path) -> list[Path]:
        text = importlib.util.decode_source(file.read_bytes())
        if self._size > _READ_IN_FULL and self._training_names.isdisjoint(_CALLED.findall(text)):
            return []
        self._size += len(text)
        with warnings.catch_warnings(action="ignore"):
            reader = _Reader(parse(text), file)
        self._loops[file] = reader.loops
        for cause, consequence, distance in reader.implications:
            self._consequences[cause].append((consequence, distance))
            if cause in self._true:
                self._conclude(consequence, self._true[cause] + distance)
        return reader.imported_files

    def _conclude(self, first: _Fact, distance: int) -> None:
        pending = [(first, distance)]
        while pending:
            fact, distance = pending.pop()
            if distance < self._true.get(fact, _FARTHEST + 1):
                self._true[fact] = distance
                self._training_names |= {fact.name} if fact.scope in (_ATTRIBUTE, _EXPORT) else set()
                pending += [(consequence, distance + more) for consequence, more in self._consequences[fact]]


def _imports_in(node: ast.AST) -> Iterator[ast.Import | ast.ImportFrom]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import | ast.ImportFrom):
            yield child
        elif not isinstance(child, ast.expr):
            yield from _imports_in(child)


def _root_of(node: ast.expr) -> str | None:
    """Return the first name of a dotted expression, or None."""
    return _root_of(node.value) if isinstance(node, ast.Attribute) else getattr(node, "id", None)


class _Scope(NamedTuple):
    """A module, class or function. ``bodies`` are the facts that follow if its statements train."""

    key: object
    names: frozenset[str]
    outer: _Scope | None
    bodies: tuple[_Fact, ...] = ()
    owner: _Fact | None = None  # the function or class itself
    is_class: bool = False


class _Reader:
    """Turns one module into implications between facts."""

    def __init__(self, module: ast.Module, file: Path) -> None:
        self.implications: list[tuple[_Fact, _Fact, int]] = []
        self.loops: list[_Fact] = []
        imports = list(_imports_in(module))
        self.imported_files = list(dict.fromkeys(found for each in imports for found in imported_files(each, file)))
        self._imported, self._file = {name for statement in imports for name in syntax.stored(statement)}, file
        self._unbound = _EXPORT if "*" in self._imported else object()
        self._in_sight = frozenset((file, *self.imported_files))
        self._module = _Scope(object(), frozenset(syntax.stored(*module.body)), None)
        self._attributes_read: set[_Fact] = set()
        self._visit_all(module.body, self._module)
        for fact in self._attributes_read:
            self._imply([fact._replace(scope=each) for each in self._in_sight], [fact])

    def _visit_all(self, nodes: Iterable[ast.AST], scope: _Scope) -> None:
        for node in nodes:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                self._define(node, scope)
            elif isinstance(node, syntax.LOOPS):
                self.loops.append(loop := _Fact(self._module.key, node.lineno))
                if isinstance(node, ast.For):
                    self._assign([node.target], node.iter, scope)
                self._visit_all([node.iter if isinstance(node, ast.For) else node.test, *node.orelse], scope)
                self._visit_all(node.body, scope._replace(bodies=(*scope.bodies, loop)))
            else:
                self._visit(node, scope)
                self._visit_all(ast.iter_child_nodes(node), scope)

    def _visit(self, node: ast.AST, scope: _Scope) -> None:
        if isinstance(node, ast.Call):
            self._call(node.func, [*enumerate(node.args), *((each.arg, each.value) for each in node.keywords)], scope)
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.NamedExpr) and node.value is not None:
            self._assign(getattr(node, "targets", None) or [vars(node)["target"]], node.value, scope)
        elif isinstance(node, ast.Return) and node.value is not None and scope.owner is not None:
            self._imply(self._held(node.value, scope, 0), [scope.owner._replace(depth=1)], _HANDOVER)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                self._alias(_Fact(_EXPORT, alias.name), self._bound(alias.asname or alias.name, scope))

    def _define(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, scope: _Scope) -> None:
        own = _Fact(object(), node.name)
        self._alias(own, [] if node.name == "__init__" else self._bound(node.name, scope))
        for decorator in node.decorator_list:
            for callee in self._held(getattr(decorator, "func", decorator), scope, 0):
                self._imply([own], [_Fact(callee.name, 0)], _HANDOVER)
        if isinstance(node, ast.ClassDef):
            self._visit_all(node.body, _Scope(own.scope, frozenset(), scope, scope.bodies, own, is_class=True))
            return
        arguments = node.args
        parameters = [each.arg for each in (*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs)]
        starred = [each.arg for each in (arguments.vararg, arguments.kwarg) if each is not None]
        inner = _Scope(own.scope, frozenset((*parameters, *starred, *syntax.stored(*node.body))), scope, (own,), own)
        called_as = node.name
        if scope.is_class and scope.owner is not None:
            parameters = parameters[1:]
            if node.name == "__init__":
                called_as = str(scope.owner.name)
                self._imply([own], [scope.owner])
            elif node.name in ("__call__", "forward"):
                self._imply([own], [scope.owner._replace(depth=1)])
        for position, name in enumerate(parameters):
            self._imply([_Fact(called_as, position), _Fact(called_as, name)], [_Fact(own.scope, name)])
        for argument, default in zip(arguments.args[::-1], arguments.defaults[::-1], strict=False):
            self._imply(self._held(default, scope, 0), [_Fact(own.scope, argument.arg)])
        self._visit_all(node.body, inner)

    def _call(self, function: ast.expr, arguments: list[tuple[object, ast.expr]], scope: _Scope) -> None:
        callees = list(self._called(function, scope, 0))
        if isinstance(function, ast.Attribute) and function.attr == _GRAD.name:  # `p.grad` is never called
            callees.append(_GRAD)
        self._imply(callees, scope.bodies, _CALL)
        for key, argument in arguments:
            if given := list(self._held(argument, scope, 0)):
                # The callee may call it, keep it as a parameter, or be a container's `append`.
                receivers = self._targets(function.value, scope) if isinstance(function, ast.Attribute) else ()
                self._imply(given, [*scope.bodies, *(_Fact(callee.name, key) for callee in callees)], _HANDOVER)
                self._imply(
                    given, receivers if getattr(function, "attr", "") in ("append", "extend") else (), _HANDOVER
                )

    def _assign(self, targets: list[ast.expr], value: ast.expr, scope: _Scope) -> None:
        if isinstance(targets[0], ast.Tuple) and isinstance(value, ast.Tuple) and len(targets) == 1:
            for target, item in zip(targets[0].elts, value.elts, strict=False):
                self._assign([target], item, scope)
            return
        facts = [fact for target in targets for fact in self._targets(target, scope)]
        for depth in (0, 1):
            self._imply(self._held(value, scope, depth), [fact._replace(depth=depth) for fact in facts], _HANDOVER)

    def _called(self, node: ast.AST, scope: _Scope, depth: int) -> Iterator[_Fact]:
        if isinstance(node, ast.Attribute) and depth <= 1:
            yield _Fact(_ATTRIBUTE, node.attr, depth)
            yield from [_Fact(_EXPORT, node.attr, depth)] if _root_of(node) in self._imported else ()
        else:
            yield from self._held(node, scope, depth)

    def _held(self, node: ast.AST, scope: _Scope, depth: int) -> Iterator[_Fact]:
        """Yield the facts which imply that the expression's value, or an item of it, trains when it is called."""
        if depth > 1:
            return
        if isinstance(node, ast.Name):
            yield self._variable(node.id, scope)._replace(depth=depth)
        elif isinstance(node, ast.Attribute):
            # Data shares its names with methods, as a range's `step` does. So only those nearby are taken for values.
            self._attributes_read.add(nearby := _Fact(self._in_sight, node.attr, depth))
            yield nearby
            yield from {_Fact(_ATTRIBUTE, node.attr, depth)} & _TRAINING
            if _root_of(node) in self._imported:
                yield _Fact(_EXPORT, node.attr, depth)
        elif isinstance(node, ast.Lambda):
            yield from self._held(node.body, scope, 0) if depth else ()
            self._visit_all([node.body], scope._replace(bodies=(own := _Fact(object(), "<lambda>"),)))
            yield from () if depth else [own]
        elif isinstance(node, ast.Call):
            yield from self._called(node.func, scope, depth + 1)
            if isinstance(node.func, ast.Attribute) and node.func.attr in ("get", "items", "values"):
                yield from self._held(node.func.value, scope, depth)
            for argument in (*node.args, *node.keywords):  # as `torch.compile` and `partial` hand theirs back
                yield from self._held(argument, scope, depth)
        elif isinstance(node, ast.Subscript):
            yield from self._held(node.value, scope, depth)
        elif not isinstance(node, ast.Compare | ast.JoinedStr):
            for child in ast.iter_child_nodes(node):
                yield from self._held(child, scope, depth)

    def _targets(self, node: ast.AST, scope: _Scope) -> list[_Fact]:
        if isinstance(node, ast.Name):
            return self._bound(node.id, scope)
        if isinstance(node, ast.Attribute):
            return [_Fact(_ATTRIBUTE, node.attr), _Fact(self._file, node.attr)]
        parts = [node.value] if isinstance(node, ast.Subscript | ast.Starred) else getattr(node, "elts", ())
        return [fact for part in parts for fact in self._targets(part, scope)]

    def _bound(self, name: str, scope: _Scope) -> list[_Fact]:
        if scope.is_class:
            return [_Fact(_ATTRIBUTE, name), _Fact(self._file, name)]
        variable = self._variable(name, scope)
        return [variable, _Fact(_EXPORT, name)] if variable.scope is self._module.key else [variable]

    def _variable(self, name: str, scope: _Scope) -> _Fact:
        """Return the fact for a variable in its scope. A name that is never bound may come from `import *`."""
        around: _Scope | None = scope
        while around is not None and name not in around.names:
            around = around.outer
        return _Fact(self._unbound if around is None else around.key, name)

    def _alias(self, source: _Fact, targets: list[_Fact]) -> None:
        for depth in (0, 1):
            self._imply([source._replace(depth=depth)], [target._replace(depth=depth) for target in targets])

    def _imply(self, causes: Iterable[_Fact], consequences: Iterable[_Fact], distance: int = 0) -> None:
        consequences = list(consequences)
        self.implications += [(cause, consequence, distance) for cause in causes for consequence in consequences]
