"""Which loops in the user's source can reach a backward pass or an update. Nothing here imports torch.

Functions are followed through calls, variables, arguments, containers and imports. Types are not known, so all methods
of one name count as one. A loop too many costs microseconds an iteration; one too few costs a finding its line.
"""

from __future__ import annotations

import ast
import contextlib
import importlib.util
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from lightning_gradguard.frontends.loop import syntax
from lightning_gradguard.frontends.loop.user_files import imported_files

_MOST_FILES = 2000
_ATTRIBUTE, _EXPORT = "an attribute", "a module's global"  # scopes that the whole program shares


class _Fact(NamedTuple):
    """That calling what a name holds can train; or with ``depth`` 1, calling the result of that call."""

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
    """Knows each file that it has been asked about, and the user's files that those import."""

    def __init__(self) -> None:
        self._true = set(_TRAINING)
        self._consequences: defaultdict[_Fact, list[_Fact]] = defaultdict(list)
        self._files: set[Path] = set()
        self._loops: defaultdict[Path, list[_Fact]] = defaultdict(list)

    def training_loops(self, filename: str) -> set[object]:
        """The first lines of the file's loops that can train."""
        pending = [first := Path(filename).resolve()]
        while pending:
            if (file := pending.pop()) not in self._files and (file == first or len(self._files) < _MOST_FILES):
                self._files.add(file)
                # Python reports such an error when it comes to the file itself.
                with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError):
                    pending += self._read(file)
        return {loop.name for loop in self._loops[first] if loop in self._true}

    def _read(self, file: Path) -> list[Path]:
        with warnings.catch_warnings(action="ignore"):
            reader = _Reader(ast.parse(importlib.util.decode_source(file.read_bytes())))
        self._loops[file] = reader.loops
        for cause, consequence in reader.implications:
            self._consequences[cause].append(consequence)
            pending = [consequence] if cause in self._true else []
            while pending:
                if (fact := pending.pop()) not in self._true:
                    self._true.add(fact)
                    pending += self._consequences[fact]
        return [found for statement in reader.imports for found in imported_files(statement, file)]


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

    def __init__(self, module: ast.Module) -> None:
        self.implications: list[tuple[_Fact, _Fact]] = []
        self.loops: list[_Fact] = []
        self.imports = [node for node in ast.walk(module) if isinstance(node, ast.Import | ast.ImportFrom)]
        self._imported = {name for statement in self.imports for name in syntax.stored(statement)}
        self._module = _Scope(object(), frozenset(syntax.stored(*module.body)), None)
        self._visit_all(module.body, self._module)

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
            self._imply(self._held(node.value, scope, 0), [scope.owner._replace(depth=1)])
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                self._alias(_Fact(_EXPORT, alias.name), self._bound(alias.asname or alias.name, scope))

    def _define(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, scope: _Scope) -> None:
        own = _Fact(object(), node.name)
        self._alias(own, self._bound(node.name, scope))
        for decorator in node.decorator_list:
            for callee in self._held(getattr(decorator, "func", decorator), scope, 0):
                self._imply([own], [_Fact(callee.name, 0)])
        if isinstance(node, ast.ClassDef):
            self._visit_all(node.body, _Scope(own.scope, frozenset(), scope, scope.bodies, own, is_class=True))
            return
        arguments = node.args
        parameters = [each.arg for each in (*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs)]
        inner = _Scope(own.scope, frozenset((*parameters, *syntax.stored(*node.body))), scope, (own,), own)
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
        callees = list(self._held(function, scope, 0))
        if isinstance(function, ast.Attribute) and function.attr == _GRAD.name:  # `p.grad` is never called
            callees.append(_GRAD)
        self._imply(callees, scope.bodies)
        for key, argument in arguments:
            if given := list(self._held(argument, scope, 0)):
                # The callee may call it, keep it as a parameter, or be a container's `append`.
                receivers = self._targets(function.value, scope) if isinstance(function, ast.Attribute) else ()
                self._imply(given, [*scope.bodies, *(_Fact(callee.name, key) for callee in callees)])
                self._imply(given, receivers if getattr(function, "attr", "") in ("append", "extend") else ())

    def _assign(self, targets: list[ast.expr], value: ast.expr, scope: _Scope) -> None:
        if isinstance(targets[0], ast.Tuple) and isinstance(value, ast.Tuple) and len(targets) == 1:
            for target, item in zip(targets[0].elts, value.elts, strict=False):
                self._assign([target], item, scope)
            return
        facts = [fact for target in targets for fact in self._targets(target, scope)]
        for depth in (0, 1):
            self._imply(self._held(value, scope, depth), [fact._replace(depth=depth) for fact in facts])

    def _held(self, node: ast.AST, scope: _Scope, depth: int) -> Iterator[_Fact]:
        """The facts from which it follows that the expression's value, or an item of it, trains when it is called."""
        if depth > 1:
            return
        if isinstance(node, ast.Name):
            yield self._variable(node.id, scope)._replace(depth=depth)
        elif isinstance(node, ast.Attribute):
            yield _Fact(_ATTRIBUTE, node.attr, depth)
            if ast.unparse(node).partition(".")[0] in self._imported:
                yield _Fact(_EXPORT, node.attr, depth)
        elif isinstance(node, ast.Lambda):
            yield from self._held(node.body, scope, 0) if depth else ()
            self._visit_all([node.body], scope._replace(bodies=(own := _Fact(object(), "<lambda>"),)))
            yield from () if depth else [own]
        elif isinstance(node, ast.Call):
            yield from self._held(node.func, scope, depth + 1)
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
            return [_Fact(_ATTRIBUTE, node.attr)]
        parts = [node.value] if isinstance(node, ast.Subscript | ast.Starred) else getattr(node, "elts", ())
        return [fact for part in parts for fact in self._targets(part, scope)]

    def _bound(self, name: str, scope: _Scope) -> list[_Fact]:
        if scope.is_class:
            return [_Fact(_ATTRIBUTE, name)]
        variable = self._variable(name, scope)
        return [variable, _Fact(_EXPORT, name)] if variable.scope is self._module.key else [variable]

    def _variable(self, name: str, scope: _Scope) -> _Fact:
        """One that the module never binds may have come by `import *`."""
        around: _Scope | None = scope
        while around is not None and name not in around.names:
            around = around.outer
        return _Fact(_EXPORT if around is None else around.key, name)

    def _alias(self, source: _Fact, targets: list[_Fact]) -> None:
        for depth in (0, 1):
            self._imply([source._replace(depth=depth)], [target._replace(depth=depth) for target in targets])

    def _imply(self, causes: Iterable[_Fact], consequences: Iterable[_Fact]) -> None:
        consequences = list(consequences)
        self.implications += [(cause, consequence) for cause in causes for consequence in consequences]
