"""The statements that make up a step, and their compilation for a replay."""

from __future__ import annotations
import __future__

import ast
import copy
import itertools
from collections.abc import Sequence
from functools import cached_property
from types import CodeType
from typing import Any

from lightning_gradguard.frontends.loop import syntax
from lightning_gradguard.source.text import codes_in, nodes_in, text_of, was_edited
from lightning_gradguard.support.parsing import parse

_TRAINING_CALLS = frozenset({"backward", "step", "zero_grad"})


class NoSource(Exception):
    """Raised when the source that a running function was compiled from is not available."""


class Block:
    """The statements of one step in the running ``code``. ``path`` leads from the module to the node around them."""

    def __init__(
        self, code: CodeType, path: Sequence[ast.AST], statements: list[ast.stmt], batch: Sequence[str], text: str
    ) -> None:
        self.code, self._statements = code, statements
        self._class = next((node.name for node in reversed(path) if isinstance(node, ast.ClassDef)), None)
        start = max((at for at, node in enumerate(path) if isinstance(node, syntax.SCOPES)), default=0)
        self.in_function = isinstance(path[start], syntax.FUNCTIONS)
        loops = [node for node in path[start:] if isinstance(node, syntax.LOOPS)]
        nodes = list(syntax.in_scope(statements))
        self.lines = range(statements[0].lineno, (statements[-1].end_lineno or 0) + 1) if statements else range(0)
        self.suspends = any(isinstance(node, ast.Yield | ast.YieldFrom | ast.Await) for node in nodes)
        self.trains = any(getattr(node, "attr", None) in _TRAINING_CALLS for node in nodes)
        self.catches = any(isinstance(node, ast.Try) for node in syntax.in_scope(loops[-1:] or statements))
        self.expects_stop = "GradGuardError" in text
        self.calls_next = "next(" in text
        self.picks = _picks(statements)
        self.keeps_locals = self.in_function and _may_keep_locals(path[start])
        self.with_methods = {
            self._mangled(node.value.id)
            for node in nodes
            if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.attr != "__next__"
        }
        self.writes = self._all_mangled(syntax.stored(*statements))
        # What it leaves behind: variables that it assigns, and containers that it adds to.
        self.results = list(dict.fromkeys([*self.writes, *self._all_mangled(syntax.changed_in_place(nodes))]))
        self.assigned_from = syntax.assigned_from(nodes)
        self.is_in_loop = bool(loops)
        self.is_loop, self.is_with = (bool(statements) and type(statements[0]) is cls for cls in (ast.For, ast.With))
        sources = [loop.iter for loop in loops[-1:] if isinstance(loop, ast.For)]
        self.sources = self._all_mangled(syntax.loaded(*sources))  # what the loop iterates over
        targets = [syntax.stored(loop.target) if isinstance(loop, ast.For) else [] for loop in loops] or [[]]
        self.own_targets = self._all_mangled([*batch, *targets[-1]])
        self.outer_targets = self._all_mangled(list(itertools.chain(*targets[:-1])))
        reads = self._all_mangled(list(syntax.read_first(statements, set())))
        self.targets = list(dict.fromkeys([*self.own_targets, *(name for name in self.outer_targets if name in reads)]))
        # Functions that the block calls may read what it, or a loop around it, assigns.
        shared = {*code.co_cellvars, *code.co_freevars} if self.in_function else _named_by_functions(path[0])
        indirect = [name for name in (*self.writes, *self.outer_targets) if name in shared]
        self.locals = (*code.co_varnames, *code.co_cellvars, *code.co_freevars) if self.in_function else ()
        self.first_argument = code.co_varnames[0] if "__class__" in code.co_freevars and code.co_argcount else None
        implicit = ["__class__", self.first_argument] if self.first_argument else []
        self.inputs = list(dict.fromkeys([*self.targets, *reads, *indirect, *implicit]))

    @cached_property
    def compiled(self) -> CodeType:
        """The block's code: to `exec` at module level, or else for a function whose free variables are the frame's."""
        body = [_Standalone().visit(statement) for statement in copy.deepcopy(self._statements)]
        once = _parse("for _gradguard_once in (0,): pass")  # so that `break` and `continue` end the block
        once.body = body or once.body
        tree = self._in_function(once) if self.in_function else once
        module = ast.fix_missing_locations(ast.Module([tree], []))
        flags = self.code.co_flags & __future__.annotations.compiler_flag
        code: CodeType = compile(module, self.code.co_filename, "exec", flags, dont_inherit=True)
        if self.in_function:
            code = next(inner for inner in codes_in(code) if inner.co_name == "_gradguard_step")
        return code.replace(co_name=self.code.co_name, co_qualname=self.code.co_qualname)

    def _in_function(self, body: ast.stmt) -> ast.stmt:
        free = [name for name in dict.fromkeys(self.locals) if name.isidentifier()]
        free = [name for name in free if name not in (self.first_argument, "__class__")]
        shared = [name for name in self.writes if name not in self.locals]
        step = _parse(f"def _gradguard_step({self.first_argument or ''}): pass")
        step.body = [*([ast.Nonlocal(free)] if free else []), *([ast.Global(shared)] if shared else []), body]
        outer = _parse(f"def _gradguard_scope({', '.join(free)}): pass")
        outer.body = [step]
        if self._class is None:
            return outer  # type: ignore[no-any-return]
        owner = _parse(f"class {self._class}: pass")  # for `super()` and `self.__name`
        owner.body = [outer]
        return owner  # type: ignore[no-any-return]

    def _all_mangled(self, names: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(map(self._mangled, names)))

    def _mangled(self, name: str) -> str:
        is_private = self._class is not None and name.startswith("__") and not name.endswith("__")
        return f"_{(self._class or '').lstrip('_')}{name}" if is_private else name


def loop_body(code: CodeType, text: str, line: int) -> Block:
    """Return the body of the loop that begins on a line."""
    path = syntax.path_to(_tree_of(text), line)
    end = max(at for at, node in enumerate(path) if isinstance(node, syntax.LOOPS) and node.lineno == line)
    return Block(code, path[: end + 1], path[end].body, (), text)  # type: ignore[attr-defined]


def rest_after(code: CodeType, line: int, method: str) -> Block:
    """Return the statements that follow the call of a method on a line, to the end of its loop or function."""
    text = text_of(code.co_filename)
    path = syntax.path_to(_tree_of(text), line)
    start = max((at for at, node in enumerate(path) if isinstance(node, syntax.SCOPES + syntax.LOOPS)), default=0)
    if start == len(path) - 1 or was_edited(code, line, line):
        raise NoSource("the step's source is not what is running")
    calls = [node for node in ast.walk(path[-1]) if isinstance(node, ast.Call)]
    call = next((call for call in calls if getattr(call.func, "attr", None) == method), next(iter(calls), None))
    rest: list[ast.stmt] = []
    for parent, child in reversed(list(itertools.pairwise(path[start:]))):
        for field, siblings in ast.iter_fields(parent):
            if isinstance(child, ast.stmt) and isinstance(siblings, list) and child in siblings:
                rest += siblings[siblings.index(child) + 1 :]
                if isinstance(parent, ast.Try) and field == "body" and rest:
                    rest = [ast.copy_location(ast.Try(rest, parent.handlers, parent.orelse, parent.finalbody), parent)]
                    rest[0].lineno = line + 1
    block = Block(code, path[:-1], rest, syntax.loaded(*call.args, *call.keywords) if call else (), text)
    if rest and was_edited(code, block.lines.start, block.lines.stop - 1):
        raise NoSource("the step's file has been edited since it was imported")
    return block


def statement_at(code: CodeType, line: int) -> Block:
    """Return the statement that runs on a line. Take the loop around it too, if it is fed by that loop's targets."""
    text = text_of(code.co_filename)
    path = syntax.path_to(_tree_of(text), line)
    if not isinstance(path[-1], ast.stmt) or isinstance(path[-1], syntax.SCOPES) or was_edited(code, line, line):
        raise NoSource("the statement's source is not what is running")
    if len(path) > 2 and isinstance(loop := path[-2], ast.For) and isinstance(path[-1], ast.With):
        calls = [node for node in ast.walk(path[-1]) if isinstance(node, ast.Call)]
        is_fed = set(syntax.stored(loop.target)) & set(syntax.loaded(*(each for c in calls for each in c.args)))
        path = path[:-1] if is_fed and getattr(getattr(loop.iter, "func", None), "id", None) != "range" else path
    block = Block(code, path[:-1], [path[-1]], (), text)  # type: ignore[list-item]
    if isinstance(loop := path[-1], ast.For):  # of what a loop assigns, only its sums tell of all its batches
        carried = set(syntax.read_first(loop.body, set(syntax.stored(loop.target))))
        block.results = [name for name in block.results if name in carried]
    return block


def _tree_of(text: str) -> ast.AST:
    if not text or not (nodes := nodes_in(text)):
        raise NoSource("the step's source could not be read")
    return nodes[0]


def _parse(statement: str) -> Any:
    return parse(statement).body[0]


def _named_by_functions(module: ast.AST) -> set[str]:
    names: set[str] = set()
    for node in ast.walk(module):
        if isinstance(node, syntax.FUNCTIONS):
            body = node.body if isinstance(node.body, list) else [node.body]
            own = {*syntax.stored(*body), *(each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg))}
            names.update(name for name in syntax.loaded(*body) if name not in own)
        elif isinstance(node, ast.Global):
            names.update(node.names)
    return names


def _may_keep_locals(function: ast.AST) -> bool:
    """Return whether a function calls `locals()`, other than to copy the result or to look into it at once."""
    calls, used_up = set[ast.AST](), set[object]()
    for node in ast.walk(function):
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("locals", "vars") and not node.args:
            calls.add(node)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) == "dict":
            used_up.update(node.args)
        elif isinstance(node, ast.Attribute | ast.Subscript | ast.Compare | ast.BinOp) or (
            isinstance(node, ast.keyword) and node.arg is None
        ):
            used_up.update(ast.iter_child_nodes(node))
    return not calls <= used_up


def _picks(statements: list[ast.stmt]) -> dict[str, str]:
    """Map each variable that is only ever read as ``name[index]`` to that index, if the index is not assigned."""
    nodes, written = [node for statement in statements for node in ast.walk(statement)], syntax.stored(*statements)
    indices = {
        node.value: node.slice.id
        for node in nodes
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load)
        if isinstance(node.slice, ast.Name) and node.slice.id not in written
    }
    uses: dict[str, set[str | None]] = {}
    for node in nodes:
        if isinstance(node, ast.Name):
            uses.setdefault(node.id, set()).add(indices.get(node))
    return {name: index for name, found in uses.items() if len(found) == 1 and (index := found.pop()) is not None}


class _Standalone(ast.NodeTransformer):
    """Removes what cannot run outside the block's own function: `yield`, `await`, declarations and annotations."""

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, syntax.SCOPES):
            return node
        node = self.generic_visit(node)
        if isinstance(node, ast.Global | ast.Nonlocal) or (isinstance(node, ast.AnnAssign) and node.value is None):
            return ast.copy_location(ast.Pass(), node)
        if isinstance(node, ast.AnnAssign) and node.value is not None:
            return ast.copy_location(ast.Assign([node.target], node.value), node)
        if isinstance(node, ast.Yield | ast.YieldFrom):
            return ast.copy_location(ast.Constant(None), node)
        if isinstance(node, ast.Await):
            return node.value
        return node
