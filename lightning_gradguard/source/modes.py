"""The layers that eval mode changes, the user's statements that leave a module in it, and what follows those."""

from __future__ import annotations

import ast
import builtins
import inspect
import re
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import NamedTuple

from torch import nn

from lightning_gradguard.finding import Span
from lightning_gradguard.source.program import Program, is_call_of, last_name, nodes_of

# Lightning's hooks for evaluation, after which it puts the modes back.
_UNDONE_BY_LIGHTNING = re.compile(r"(on_)?(validation|test|predict)_(step|(epoch_|batch_|model_)?(start|end|eval))")
_STEPS = ("training_step", "forward")  # what these return is the loss, or leads to it
_FRAMEWORKS = ("torch.", "lightning.", "pytorch_lightning.", "lightning_fabric.", "builtins")
_DEEPEST = 3  # calls


class Switch(NamedTuple):
    """A call that puts a module in eval mode, and that the function around it does not undo."""

    span: Span
    code: CodeType
    receiver: ast.expr
    statement: ast.stmt


def depends_on_mode(module: nn.Module) -> bool:
    """Return whether eval mode changes a module: dropout with a rate above 0, or a norm with running statistics."""
    held = vars(module)
    rates = [held.get("dropout"), *(held.values() if _is_random(module) else ())]  # the first is torch's own name
    return bool(held.get("track_running_stats")) or any(isinstance(rate, float) and 0 < rate < 1 for rate in rates)


def switches_in(program: Program, *, builders: bool = False) -> Iterator[Switch]:
    """Yield the calls that leave a module in eval mode. With ``builders``, also search `__init__`, `setup`, etc."""
    for code, statement, span in program.matching(_is_switch, builders=builders):
        call = next(node for node in ast.walk(statement) if _is_switch(node))
        assert isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute)
        around = [node for node in nodes_of(code) if statement in ast.walk(node)]
        items = {last_name(node.target) for node in around if isinstance(node, ast.For)}
        is_one_of_many = isinstance(call.func.value, ast.Name) and call.func.value.id in items
        if not (is_one_of_many or _stays_undone(program, code, statement)):
            yield Switch(span, code, call.func.value, statement)


def is_followed_by_scoring(switch: Switch, program: Program, modules: Mapping[str, nn.Module]) -> bool:
    """Return whether the first forward pass after a switch is one that no gradient is taken of."""
    runs = _Runs(program, modules, last_name(switch.receiver))

    def after(code: CodeType, statement: ast.stmt, depth: int) -> bool:
        later = (node for node in _statements_of(code) if node.lineno >= statement.lineno)
        if (forward := next((node for node in later if runs.a_module(node, code)), None)) is not None:
            return not _feeds_a_loss(program, code, forward, depth) or runs.without_gradients(forward)
        return depth < _DEEPEST and any(after(c, s, depth + 1) for c, s in _callers(program, code))

    return after(switch.code, switch.statement, 0)


class _Runs:
    """Tells which statements run one of the model's modules, by following the calls among the user's functions."""

    def __init__(self, program: Program, modules: Mapping[str, nn.Module], receiver: str | None) -> None:
        self._program, self._receiver = program, receiver
        self._names = {name.rpartition(".")[2] for name in modules} | {receiver, "forward"}
        # Such as `generate`, of a library's model.
        own = {code.co_name for code in program.codes}
        classes = {cls for module in modules.values() for cls in type(module).__mro__}
        foreign = (cls for cls in classes if not cls.__module__.startswith(_FRAMEWORKS))
        self._names |= (
            {name for cls in foreign for name, v in vars(cls).items() if callable(v)} - own - set(dir(nn.Module))
        )

    def a_module(self, statement: ast.stmt, code: CodeType, depth: int = 0) -> bool:
        selves = code.co_varnames[: code.co_argcount]
        for call in (node for node in ast.walk(statement) if isinstance(node, ast.Call)):
            name, callees = last_name(call.func), self._callees(call)
            if name in self._names or (isinstance(call.func, ast.Name) and name in selves):
                return True
            if depth < _DEEPEST and any(self.a_module(s, c, depth + 1) for c in callees for s in _statements_of(c)):
                return True
            is_given = any(
                isinstance(a, ast.Name | ast.Attribute) and last_name(a) == self._receiver for a in call.args
            )
            if is_given and not callees and not hasattr(builtins, name or ""):  # as `torch.onnx.export` is
                return True
        return False

    def without_gradients(self, statement: ast.stmt) -> bool:
        """Return whether a statement runs the module through a function that turns gradients off for that."""
        callees = [code for node in ast.walk(statement) if isinstance(node, ast.Call) for code in self._callees(node)]
        first = [(code, next((s for s in _statements_of(code) if self.a_module(s, code)), None)) for code in callees]
        return bool(running := [(c, s) for c, s in first if s]) and all(_is_without_gradients(c, s) for c, s in running)

    def _callees(self, call: ast.Call) -> list[CodeType]:
        name = last_name(call.func)
        return [
            code for code in self._program.codes if code.co_name == name or code in self._program.aliases.get(name, ())
        ]


def _statements_of(code: CodeType) -> list[ast.stmt]:
    """Return a function's simple statements in their order, with the test of each `if` as one."""
    nodes = list(nodes_of(code))
    simple = [node for node in nodes if isinstance(node, ast.stmt) and not hasattr(node, "body")]
    tests = [ast.copy_location(ast.Expr(node.test), node.test) for node in nodes if isinstance(node, ast.If)]
    return sorted([*simple, *tests], key=lambda node: node.lineno)


def _callers(program: Program, code: CodeType) -> list[tuple[CodeType, ast.stmt]]:
    found = program.matching(lambda node: is_call_of(node, code.co_name), builders=False)
    return [(caller, statement) for caller, statement, _ in found if caller is not code]


def _is_without_gradients(code: CodeType, statement: ast.stmt) -> bool:
    around = [n for n in nodes_of(code) if n.lineno <= statement.lineno <= (n.end_lineno or 0)]  # type: ignore[attr-defined]
    contexts = [getattr(node, "decorator_list", None) or getattr(node, "items", ()) for node in around]
    names = {last_name(part) for each in contexts for context in each for part in ast.walk(context)}
    return not names.isdisjoint(("no_grad", "inference_mode"))


def _feeds_a_loss(program: Program, code: CodeType, statement: ast.stmt, depth: int) -> bool:
    """Return whether what a statement computes can reach a backward pass, through variables and returns."""
    if _is_without_gradients(code, statement):
        return False
    names: set[str | None] = set()
    for each in (node for node in _statements_of(code) if node.lineno >= statement.lineno):
        parts = [node for node in ast.walk(each) if isinstance(node, ast.Name | ast.Attribute)]
        if each.lineno == statement.lineno or any(last_name(p) in names for p in parts if type(p.ctx) is ast.Load):
            if any(is_call_of(node, "backward", "manual_backward") for node in ast.walk(each)):
                return True
            if isinstance(each, ast.Return):
                callers = _callers(program, code) if depth < _DEEPEST else []
                if code.co_name in _STEPS or any(_feeds_a_loss(program, c, s, depth + 1) for c, s in callers):
                    return True
            names |= {last_name(part) for part in parts if type(part.ctx) is ast.Store}
    return False


def _stays_undone(program: Program, code: CodeType, statement: ast.stmt, depth: int = 0) -> bool:
    """Return whether a switch is always undone: by its function, by all that call that, or by Lightning."""
    around = [node for node in nodes_of(code) if statement in ast.walk(node)]
    if _UNDONE_BY_LIGHTNING.fullmatch(code.co_name) or _is_undone(statement, around):
        return True
    callers = _callers(program, code) if depth < _DEEPEST else []
    return bool(callers) and all(_stays_undone(program, c, s, depth + 1) for c, s in callers)


def _is_random(module: nn.Module) -> bool:
    """Return whether a module has no parts, and a `forward` that asks which mode it is in."""
    code = getattr(inspect.getattr_static(type(module), "forward", None), "__code__", None)
    has_parts = next(module.children(), None) is not None or next(module.parameters(), None) is not None
    return code is not None and "training" in code.co_names and not has_parts


def _is_switch(node: ast.AST) -> bool:
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
        return False
    given = [*node.args, *(keyword.value for keyword in node.keywords)]
    if node.func.attr == "train":
        return any(isinstance(mode, ast.Constant) and not mode.value for mode in given)
    return node.func.attr in ("eval", "freeze") and not given


def _is_undone(statement: ast.stmt, around: list[ast.AST]) -> bool:
    """Return whether a call of `train()` is sure to follow a statement, in its function or on a loop's next pass."""
    for node in reversed(around):
        for block in (getattr(node, name, None) for name in ("body", "orelse")):
            at = [at for at, each in enumerate(block) if statement in ast.walk(each)] if type(block) is list else []
            if not (block and at):
                continue
            again = block[: at[0]] if isinstance(node, ast.For | ast.While) else []
            for later in (*getattr(node, "finalbody", ()), *block[at[0] + 1 :], *again):
                if any(map(_switches_back, (later, *getattr(later, "finalbody", ())))):
                    return True
                if any(isinstance(part, ast.Return) for part in ast.walk(later)):
                    return False
    return False


def _switches_back(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and is_call_of(statement.value, "train") and not _is_switch(statement.value)
