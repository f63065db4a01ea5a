"""Whether an expression in the user's source can have another value in a later step.

It follows each name to the object that it stands for, and to the statements that write it. What a name is called
decides nothing. None of the user's code is run.
"""

from __future__ import annotations

import argparse
import ast
import builtins
import functools
import inspect
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from lightning_gradguard.source.assignments import MUTATORS, Assignments
from lightning_gradguard.source.program import last_name
from lightning_gradguard.source.scopes import Function, function_of
from lightning_gradguard.source.stack import Variables
from lightning_gradguard.source.text import nodes_in, text_of
from lightning_gradguard.support import torch_private
from lightning_gradguard.support.nested import namespace_of
from lightning_gradguard.support.ownership import Ownership, is_a

UNKNOWN = object()

_PURE = (isinstance, hasattr, getattr, callable, len, bool, int, float, str, min, max, abs, any, all, type)
_ATOMS = (type(None), bool, int, float, str)
_RECORDS = (argparse.Namespace, types.SimpleNamespace, types.ModuleType, dict, tuple, type)  # nothing else writes them
_CONTAINERS = (list, dict, set, deque)
_DEEPEST = 6  # assignments and calls


@dataclass(frozen=True)
class Scope:
    """A function or a module, with what is known of its variables."""

    file: str
    function: Function | None  # None at the level of the module
    variables: Variables
    is_argument_variable: Callable[[str], bool] = lambda name: True
    runs_once: bool = False  # as the function that holds the whole training loop does


class _Writes(NamedTuple):
    """What the statements of one file write to, apart from a method's own attributes."""

    attributes: frozenset[str]  # of other objects than `self`, as a callback or a script sets them
    mutated: frozenset[str]  # containers, by their last name
    rebound: frozenset[str]  # by `global` or `nonlocal`, or in a loop


class Changes:
    """Judges expressions. ``values`` gathers the plain values that it has read, to be compared with a later step's."""

    def __init__(self, assignments: Assignments, ownership: Ownership, files: set[str]) -> None:
        self._assignments, self._ownership = assignments, ownership
        writes = [_writes_in(text_of(file)) for file in files if ownership.owns_file(file)]
        self._attributes = assignments.assigned.union(*(each.attributes for each in writes))
        self._mutated = assignments.mutated.union(*(each.mutated for each in writes))
        self._depth = 0
        self.values: dict[tuple[str, int, int], object] = {}
        self.earlier: Mapping[tuple[str, int, int], object] = {}

    def may_change(self, node: ast.AST, scope: Scope) -> bool:
        """Return whether an expression may evaluate differently later. If that cannot be told, it may."""
        if self._depth >= _DEEPEST:
            return True
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            value, before = self.read(node, scope)
            if before is not UNKNOWN and before != value:
                return True
            if isinstance(value, _CONTAINERS) and last_name(node) in self._mutated:
                return True
        match node:
            case ast.Name(name):
                return self._is_rebound(name, scope) or is_a(self.value_of(node, scope), "Tensor", "ndarray")
            case ast.Attribute(owner, name):
                return self._is_written(self.value_of(owner, scope), name) or self._is_other_object(owner, scope)
            case ast.Call():
                return self._may_return_otherwise(node, scope)
        return any(self.may_change(part, scope) for part in ast.iter_child_nodes(node))

    def read(self, node: ast.expr, scope: Scope) -> tuple[object, object]:
        """Return an expression's value, and the plain value that it had in an earlier step, or `UNKNOWN` for each."""
        value, key = self.value_of(node, scope), (f"{scope.file} {ast.dump(node)}", node.lineno, node.col_offset)
        if type(value) not in _ATOMS:
            return value, UNKNOWN
        self.values[key] = value
        return value, self.earlier.get(key, UNKNOWN)

    def value_of(self, node: ast.AST, scope: Scope) -> object:
        """Return the object that a constant, a name or a chain of attributes and keys stands for, or `UNKNOWN`."""
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name) if name in scope.variables.locals or name in _locals_of(scope.function):
                return scope.variables.locals.get(name, UNKNOWN)
            case ast.Name(name):
                return scope.variables.globals.get(name, vars(builtins).get(name, UNKNOWN))
            case ast.Attribute(owner, name):
                return self._attribute_of(self.value_of(owner, scope), name)
            case ast.Subscript(owner, ast.Constant(key)) if isinstance(table := self.value_of(owner, scope), dict):
                return dict.get(table, key, UNKNOWN)
        return UNKNOWN

    def callee_of(self, call: ast.Call, scope: Scope) -> Scope | None:
        """Return the scope of the user's own function or method that a call runs, if it is known to run one."""
        function = self.value_of(call.func, scope)
        if not isinstance(function, types.FunctionType) or not self._ownership.owns_file(function.__code__.co_filename):
            return None
        if (node := function_of(function.__code__)) is None:
            return None
        owner = self.value_of(call.func.value, scope) if isinstance(call.func, ast.Attribute) else UNKNOWN
        is_method = isinstance(call.func, ast.Attribute) and hasattr(type(owner), call.func.attr) and node.args.args
        own = {node.args.args[0].arg: owner} if is_method else {}
        is_variable = functools.partial(self.is_argument_variable, call, scope, node, len(own))
        own |= {name: self.value_of(given, scope) for name, given in _arguments(call, node, len(own)).items() if name}
        return Scope(function.__code__.co_filename, node, Variables(own, function.__globals__), is_variable)

    def is_argument_variable(self, call: ast.Call, caller: Scope, function: Function, bound: int, name: str) -> bool:
        """Return whether a call may give a parameter another value later. ``bound`` counts those filled by `self`."""
        given = _arguments(call, function, bound)
        is_unpacked = None in given or any(isinstance(each, ast.Starred) for each in call.args)
        is_rest = any(each is not None and each.arg == name for each in (function.args.vararg, function.args.kwarg))
        return is_unpacked or is_rest or (name in given and self._deeper(given[name], caller))

    def _deeper(self, node: ast.AST, scope: Scope) -> bool:
        self._depth += 1
        try:
            return self.may_change(node, scope)
        finally:
            self._depth -= 1

    def _attribute_of(self, owner: object, name: str) -> object:
        if owner is UNKNOWN:
            return UNKNOWN
        found = inspect.getattr_static(owner, name, UNKNOWN)
        if isinstance(found, property) and not self._is_users(found.fget):
            try:
                return getattr(owner, name)
            except (AttributeError, RuntimeError):
                return UNKNOWN
        registries = torch_private.module_registries() if isinstance(owner, nn.Module) else ()
        for table in (owner, *map(namespace_of(owner).get, registries)) if found is UNKNOWN else ():
            if isinstance(table, dict) and dict.__contains__(table, name):
                return dict.__getitem__(table, name)
        if isinstance(found, types.MemberDescriptorType) or isinstance(owner, tuple):
            return getattr(owner, name, UNKNOWN)
        return found.__func__ if isinstance(found, staticmethod) else found

    def _is_users(self, function: object) -> bool:
        return (code := getattr(function, "__code__", None)) is not None and self._ownership.owns_file(code.co_filename)

    def _is_written(self, owner: object, name: str) -> bool:
        """Return whether an object's attribute may get another value, or have its value changed in place."""
        value = self._attribute_of(owner, name)
        if value is UNKNOWN or name in self._attributes or is_a(value, "Tensor", "ndarray"):
            return True
        if isinstance(owner, nn.Module) and name == "training":
            return value is not True  # a module that is kept in eval mode may be let go
        if isinstance(inspect.getattr_static(owner, name, None), property):
            return not isinstance(value, dict)  # such as `hparams`, which holds the settings
        if self._ownership.owns_type(type(owner)):
            return name in Assignments([owner], self._ownership).assigned
        return not isinstance(owner, (*_RECORDS, nn.Module, str))  # a library's object may count by itself

    def _is_other_object(self, node: ast.expr, scope: Scope) -> bool:
        """Return whether the owner of an attribute may be another object later. A model stays the same one."""
        return not isinstance(self.value_of(node, scope), nn.Module) and self.may_change(node, scope)

    def _is_rebound(self, name: str, scope: Scope) -> bool:
        function = scope.function
        if function is None or name not in _locals_of(function):
            return (
                name in _writes_in(text_of(scope.file)).rebound
                or name in self._attributes & scope.variables.globals.keys()
            )
        stores = [node for node in ast.walk(function) if _is_store(node, name)]
        if scope.runs_once:
            return any(_is_store(part, name) for loop in _loops_in(function) for part in ast.walk(loop))
        if not stores:
            is_self = name == next(iter(function.args.args), ast.arg("")).arg and not _is_plain(scope, name)
            return not is_self and scope.is_argument_variable(name)
        if len(stores) > 1 or name in {each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg)}:
            return True
        sources = [n.value for n in ast.walk(function) if isinstance(n, ast.Assign) and n.targets == stores]
        return not sources or self._deeper(sources[0], scope)

    def _may_return_otherwise(self, call: ast.Call, scope: Scope) -> bool:
        arguments: list[ast.AST] = [*call.args, *call.keywords]
        if (callee := self.callee_of(call, scope)) is not None and callee.function is not None:
            return any(self._deeper(part, callee) for part in _expressions_in(callee.function))
        if isinstance(call.func, ast.Attribute) and isinstance(self.value_of(call.func.value, scope), str | dict):
            arguments.append(call.func.value)
        elif (function := self.value_of(call.func, scope)) in (getattr, hasattr):
            match call.args:
                case [owner, ast.Constant(str(name)), *_]:
                    is_absent = self._attribute_of(self.value_of(owner, scope), name) is UNKNOWN
                    named = ast.copy_location(ast.Attribute(owner, name, ast.Load()), call)
                    return name in self._attributes if is_absent else self.may_change(named, scope)
            return True
        elif not any(function is pure for pure in _PURE):
            return True
        return any(self.may_change(argument, scope) for argument in arguments)


def _arguments(call: ast.Call, function: Function, bound: int) -> dict[str | None, ast.expr]:
    names = [each.arg for each in (*function.args.posonlyargs, *function.args.args)][bound:]
    return {**dict(zip(names, call.args, strict=False)), **{each.arg: each.value for each in call.keywords}}


def _is_plain(scope: Scope, name: str) -> bool:
    """Return whether a variable holds a value, and not an object with methods, which `self` would."""
    value = scope.variables.locals.get(name, UNKNOWN)
    return value is UNKNOWN or isinstance(value, (*_ATOMS, *_RECORDS, *_CONTAINERS))


def _is_store(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name and not isinstance(node.ctx, ast.Load)


def _loops_in(node: ast.AST) -> Iterator[ast.AST]:
    return (part for part in ast.walk(node) if isinstance(part, ast.For | ast.While))


def _expressions_in(function: Function) -> Iterator[ast.expr]:
    """Yield what a function returns, and every condition in it."""
    if isinstance(function, ast.Lambda):
        yield function.body
    for node in ast.walk(function):
        if isinstance(node, ast.Return) and node.value is not None:
            yield node.value
        elif isinstance(node, ast.If | ast.While):
            yield node.test


@functools.lru_cache(maxsize=256)
def _locals_of(function: Function | None) -> frozenset[str]:
    parts = [] if function is None else list(ast.walk(function))
    shared = {name for part in parts if isinstance(part, ast.Global | ast.Nonlocal) for name in part.names}
    stored = {part.id for part in parts if isinstance(part, ast.Name) and not isinstance(part.ctx, ast.Load)}
    return frozenset((stored | {part.arg for part in parts if isinstance(part, ast.arg)}) - shared)


@functools.lru_cache(maxsize=16)
def _writes_in(text: str) -> _Writes:
    attributes, mutated, rebound = set[str](), set[str](), set[str]()
    nodes = nodes_in(text)
    selves = {
        id(part)
        for cls in nodes
        if isinstance(cls, ast.ClassDef)
        for method in cls.body
        if isinstance(method, ast.FunctionDef) and method.args.args
        for part in ast.walk(method)
        if isinstance(part, ast.Name) and part.id == method.args.args[0].arg
    }
    for node in nodes:
        match node:
            case ast.Attribute(owner, name, ast.Store()) if id(owner) not in selves:
                attributes.add(name)
            case ast.Call(ast.Name("setattr"), [_, ast.Constant(str(name)), _]):
                attributes.add(name)
            case ast.Subscript(owner, _, ast.Store() | ast.Del()):
                mutated.add(last_name(owner) or "")
            case ast.Call(ast.Attribute(owner, method)) if method in MUTATORS:
                mutated.add(last_name(owner) or "")
            case ast.Global(names) | ast.Nonlocal(names):
                rebound.update(names)
            case ast.For() | ast.While():
                rebound.update(p.id for p in ast.walk(node) if isinstance(p, ast.Name) and type(p.ctx) is ast.Store)
    return _Writes(frozenset(attributes), frozenset(mutated), frozenset(rebound))
