"""Finding the conditions in the user's source that control a call, and whether they may turn in later steps."""

from __future__ import annotations

import ast
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Literal

from lightning_gradguard.source.changes import Changes, Scope
from lightning_gradguard.source.scopes import Function, contains, function_of, scope_of
from lightning_gradguard.source.stack import Frame, Stack, Variables
from lightning_gradguard.source.text import Position, nodes_in, text_of
from lightning_gradguard.support.ownership import Ownership, in_package

Variability = Literal["fixed", "variable", "periodic"]

_SWITCHES = ("set_grad_enabled", "requires_grad_", "inference_mode")
_BACKWARDS = ("backward", "manual_backward")
_ADDING = ("append", "extend")
_COMMAND = "<string>"
_NOWHERE: Position = (None, None, None, None)


def variability(
    stack: Stack, ownership: Ownership, changes: Changes, *, has_own_loop: bool, of_value: bool = False
) -> Variability:
    """Return whether the conditions that lead to a call are fixed, may change (as in a warm-up), or are periodic.

    ``has_own_loop`` says that no framework calls the stack's outermost function. With ``of_value``, only conditions on
    what happens to the call's result count, not those on whether gradients are enabled.
    """
    result: Variability = "fixed"
    frames = _without_launcher([frame for frame in stack.frames if ownership.owns_file(frame.code.co_filename)])
    has_trained = False  # the function of an inner frame runs the backward pass
    for frame, scope in zip(frames, _scopes_of(frames, stack, changes, has_own_loop), strict=True):
        if (node := scope_of(frame)) is None:
            result = "variable"
            continue
        loops = _loops_around(node, frame.position)
        if scope.runs_once and not loops:
            continue
        trains = functools.partial(_runs_backward, scope, changes)
        region = _Region(loops[0] if scope.runs_once else node, frame.position, has_trained, trains=trains)
        has_trained |= bool(region.backwards)
        for condition, where in region.conditions(scope, changes, of_value=of_value):
            if changes.may_change(condition, where) and not _is_optional_argument(condition, where, frame.position):
                if not any(isinstance(part, ast.Mod) for part in ast.walk(condition)):
                    result = "variable"
                elif not _has_come_round(condition, where, changes):
                    return "periodic"
    return result


def may_come_later(
    code: CodeType, variables: Variables, changes: Changes, matches: Callable[[ast.AST], bool] | None = None
) -> bool:
    """Return whether a function has a condition that may turn, over a statement that holds a matching node.

    By default the statements are those that feed its loss.
    """
    function = function_of(code)
    node = function or (next(iter(nodes_in(text_of(code.co_filename))), None) if code.co_name == "<module>" else None)
    if node is None:
        return False
    region = _Region(node, _NOWHERE, matches=matches)
    conditions = region.conditions(Scope(code.co_filename, function, variables), changes, of_value=False)
    return bool(region.ends) and any(changes.may_change(condition, where) for condition, where in conditions)


def is_backward(node: ast.AST) -> bool:
    """Return whether a node is a call that runs a backward pass."""
    return isinstance(node, ast.Call) and getattr(node.func, "attr", None) in _BACKWARDS


class _Region:
    """The statements of a function or a loop that feed its loss, seen from the call at ``position``."""

    def __init__(
        self,
        node: ast.AST,
        position: Position,
        has_trained: bool = False,
        *,
        trains: Callable[[ast.AST], bool] = is_backward,
        matches: Callable[[ast.AST], bool] | None = None,
    ) -> None:
        """``trains`` tells a call that runs a backward pass. With ``matches``, its statements stand for the losses."""
        self._node, self._position, self._has_trained = node, position, has_trained
        statements = (part for part in ast.walk(node) if isinstance(part, ast.stmt))
        self._simple: list[ast.stmt | ast.expr] = [node.body] if isinstance(node, ast.Lambda) else []
        self._simple += [part for part in statements if not hasattr(part, "body") and not isinstance(part, ast.Match)]
        self.backwards = [each for each in self._simple if any(map(trains, ast.walk(each)))]
        returns = [each for each in self._simple if isinstance(each, ast.Return | ast.expr) and not _is_exit(each)]
        # A function that runs the backward pass returns only what is to be logged.
        self.ends = self.backwards or ([] if has_trained else returns)
        if matches is not None:
            self.ends = [each for each in self._simple if any(map(matches, ast.walk(each)))]
        self._behind_ends = self._with_sources(set(self.ends))
        others = (each for each in self._simple if contains(each, position) or _freezes(each))
        self._found = self._with_sources({*self._behind_ends, *others})

    def conditions(
        self, scope: Scope, changes: Changes, *, of_value: bool, calls: bool = True
    ) -> Iterator[tuple[ast.expr, Scope]]:
        """Yield the conditions that choose among these statements or their operands, each with its scope."""
        late_exits = {each for each in self._simple if _is_exit(each) and each.lineno > (self._position[1] or 0)}
        decided = self._found | (late_exits if len(self.ends) > 1 or self._position is _NOWHERE else set())
        for node in ast.walk(self._node):
            if isinstance(node, ast.If | ast.Match) and self._has_another_way(node, decided):
                yield node.test if isinstance(node, ast.If) else node.subject, scope
            elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) in _SWITCHES and not of_value:
                yield from ((each, scope) for each in (*node.args, *(keyword.value for keyword in node.keywords)))
        for node in (part for each in (*self._found, *self._headers(self._found)) for part in ast.walk(each)):
            if isinstance(node, ast.IfExp):
                yield node.test, scope
            elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):  # a choice among values
                choices = (part for part in ast.walk(node.slice) if _is_choice(part))
                yield from ((part, scope) for part in choices if isinstance(part, ast.expr))
            elif isinstance(node, ast.Call) and calls and self._is_given_the_result(node):
                callee = changes.callee_of(node, scope)
                if callee is not None and callee.function is not None and callee.function is not scope.function:
                    inner = _Region(callee.function, _NOWHERE)
                    yield from inner.conditions(callee, changes, of_value=of_value, calls=False)

    def _is_given_the_result(self, call: ast.Call) -> bool:
        """Return whether a call comes after the one at the position, and so may pick another value than its."""
        is_later = any(contains(each, self._position) for each in call.args) or call.lineno > (self._position[1] or 0)
        behind = (*self._behind_ends, *self._headers(self._behind_ends))
        return is_later and any(call in ast.walk(each) for each in behind)

    def _has_another_way(self, node: ast.If | ast.Match, decided: set[ast.AST]) -> bool:
        """Return whether training can go on by other statements if a condition turns, and does not merely pause."""
        if not isinstance(node, ast.If) or self._position is _NOWHERE:
            return not decided.isdisjoint(ast.walk(node))
        own, other = (node.body, node.orelse)
        if any(contains(each, self._position) for each in other):
            own, other = other, own
        inside = {part for each in own for part in ast.walk(each)}
        if (
            (self.backwards or self._has_trained)
            and inside.issuperset(self.backwards)
            and not decided.isdisjoint(inside)
        ):
            is_around = any(contains(each, self._position) for each in own)
            if is_around or inside.isdisjoint(decided - set(self.backwards)):
                return is_around and any(isinstance(part, ast.Call) for each in other for part in ast.walk(each))
        return not decided.isdisjoint(ast.walk(node))

    def _with_sources(self, found: set[ast.AST]) -> set[ast.AST]:
        """Return these statements, and all those that write what they read."""
        while True:
            read = {name for each in (*found, *self._headers(found)) for name in _names(each, ast.Load)}
            if not (more := {each for each in self._simple if not read.isdisjoint(_written(each))} - found):
                return found
            found |= more

    def _headers(self, statements: set[ast.AST]) -> Iterator[ast.expr]:
        """Yield the contexts of the `with` blocks around these statements, and what the loops inside iterate over."""
        for node in ast.walk(self._node):
            if isinstance(node, ast.With | ast.For) and not statements.isdisjoint(ast.walk(node)):
                if isinstance(node, ast.With):
                    yield from (item.context_expr for item in node.items)
                elif node is not self._node:
                    yield node.iter


def _scopes_of(frames: Sequence[Frame], stack: Stack, changes: Changes, has_own_loop: bool) -> list[Scope]:
    """Return each frame's scope, in which a parameter is as variable as what its caller has passed."""
    scopes: list[Scope] = []
    caller: tuple[Frame, Scope] | None = None
    runs_once = has_own_loop
    for frame in reversed(frames):
        function, variables = function_of(frame.code), stack.variables.get(frame.code, Variables())
        scope = Scope(frame.code.co_filename, function, variables, runs_once=runs_once)
        if caller is not None and function is not None and (call := _direct_call(caller[0], frame, stack)) is not None:
            bound = _is_method(frame.code, function)
            is_variable = functools.partial(changes.is_argument_variable, call, caller[1], function, bound)
            scope = dataclasses.replace(scope, is_argument_variable=is_variable)
        node = scope_of(frame)
        runs_once &= node is not None and not _loops_around(node, frame.position)
        scopes.insert(0, scope)
        caller = frame, scope
    # With no loop on the stack, a library's runs the step.
    return [dataclasses.replace(scope, runs_once=False) for scope in scopes] if runs_once else scopes


def _direct_call(caller: Frame, callee: Frame, stack: Stack) -> ast.Call | None:
    """Return the call by which one frame has entered another, if nothing but torch's own plumbing lies between."""
    between = stack.frames[stack.frames.index(callee) + 1 : stack.frames.index(caller)]
    if any(not in_package(each.code.co_filename, "torch") or each.code.co_name == "forward" for each in between):
        return None
    calls = [
        n for n in ast.walk(scope_of(caller) or ast.Pass()) if isinstance(n, ast.Call) and contains(n, caller.position)
    ]
    return calls[-1] if calls else None


def _is_method(code: CodeType, function: Function) -> bool:
    owner = code.co_qualname.split(".")[-2:-1]
    is_static = any(ast.unparse(each) == "staticmethod" for each in getattr(function, "decorator_list", ()))
    return owner not in ([], ["<locals>"]) and not is_static


def _without_launcher(frames: list[Frame]) -> list[Frame]:
    """Drop the `python -c` frames that start a spawned process. They have no source and do not affect a step."""
    if not frames or (frames[-1].code.co_filename, frames[-1].code.co_name) != (_COMMAND, "<module>"):
        return frames
    return list(itertools.dropwhile(lambda frame: frame.code.co_filename == _COMMAND, frames[::-1]))[::-1] or frames


def _loops_around(node: ast.AST, position: Position) -> list[ast.AST]:
    return [part for part in ast.walk(node) if isinstance(part, ast.For | ast.While) and contains(part, position)]


def _has_come_round(condition: ast.expr, scope: Scope, changes: Changes) -> bool:
    """Return whether a test like `count % 2 == 0` has been through a whole period since an earlier step was read."""
    match condition:
        case ast.Compare(ast.BinOp(count, ast.Mod(), period), _, [ast.Constant()]):
            (now, before), length = changes.read(count, scope), changes.value_of(period, scope)
            is_known = type(now) is int and type(before) is int and type(length) is int
            return is_known and now - before >= length > 0 and not changes.may_change(period, scope)  # type: ignore[operator]
    return False


def _is_optional_argument(condition: ast.expr, scope: Scope, position: Position) -> bool:
    """Return whether a condition after the position is like `labels is not None`, which the caller decides."""
    match condition, scope.function:
        case ast.Compare(ast.Name(name), [ast.Is() | ast.IsNot()], [ast.Constant(None)]), ast.FunctionDef() as function:
            is_argument = any(each.arg == name for each in (*function.args.args, *function.args.kwonlyargs))
            is_late = not contains(function, position) or condition.lineno > (position[1] or math.inf)
            return is_argument and name not in _names(function, ast.Store) and is_late
    return False


def _runs_backward(scope: Scope, changes: Changes, node: ast.AST) -> bool:
    """Return whether a node is a call of backward, or of a function of the user's that makes one."""
    callee = changes.callee_of(node, scope) if isinstance(node, ast.Call) else None
    return any(map(is_backward, [node] if callee is None or callee.function is None else ast.walk(callee.function)))


def _is_exit(node: ast.AST) -> bool:
    """Return whether a statement leaves the step without a loss."""
    return isinstance(node, ast.Continue) or (
        isinstance(node, ast.Return) and ast.unparse(node) in ("return", "return None")
    )


def _is_choice(node: ast.AST) -> bool:
    return isinstance(node, ast.Compare | ast.BoolOp) or (isinstance(node, ast.Attribute) and node.attr != "shape")


def _freezes(statement: ast.AST) -> bool:
    return any(getattr(part, "attr", "") in ("requires_grad", "requires_grad_") for part in ast.walk(statement))


def _written(statement: ast.AST) -> Iterator[str]:
    """Yield the variables and attributes that a statement assigns or adds an item to."""
    yield from _names(statement, ast.Store)
    for node in ast.walk(statement):
        is_store = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
        if isinstance(node, ast.Subscript | ast.Attribute) and (is_store or getattr(node, "attr", "") in _ADDING):
            yield from itertools.islice(_names(node.value, ast.Load), 1)


def _names(node: ast.AST, context: type[ast.expr_context]) -> Iterator[str]:
    for part in ast.walk(node):
        if isinstance(part, ast.Name | ast.Attribute) and isinstance(part.ctx, context):
            yield part.id if isinstance(part, ast.Name) else f".{part.attr}"
