"""Finding the layers that behave differently in eval mode, and the user's statements that leave a module in it."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from torch import nn

from lightning_gradguard.finding import Span
from lightning_gradguard.source.program import Program, is_call_of, last_name, nodes_of

# Lightning's hooks for evaluation, after which it puts the modes back.
_UNDONE_BY_LIGHTNING = re.compile(r"(on_)?(validation|test|predict)_(step|(epoch_|batch_|model_)?(start|end|eval))")


class Switch(NamedTuple):
    """A call that puts a module in eval mode, and that the function around it does not undo."""

    span: Span
    code: CodeType
    receiver: ast.expr
    without_grad: bool  # its function, or a block around it, turns gradients off


def depends_on_mode(module: nn.Module) -> bool:
    """Return whether eval mode changes a module: dropout with a rate above 0, or a norm with running statistics."""
    held = vars(module)
    rates = [held.get("dropout")] + [held.get(name) for name in ("p", "drop_prob") if _is_random(module)]
    return bool(held.get("track_running_stats")) or any(isinstance(rate, float) and rate > 0 for rate in rates)


def switches_in(program: Program, *, builders: bool = False) -> Iterator[Switch]:
    """Yield the calls that leave a module in eval mode. With ``builders``, also search `__init__`, `setup`, etc."""
    for code, statement, span in program.matching(_is_switch, builders=builders):
        call = next(node for node in ast.walk(statement) if _is_switch(node))
        assert isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute)
        around = [node for node in nodes_of(code) if statement in ast.walk(node)]
        items = {last_name(node.target) for node in around if isinstance(node, ast.For)}
        is_one_of_many = isinstance(call.func.value, ast.Name) and call.func.value.id in items
        if not (is_one_of_many or _UNDONE_BY_LIGHTNING.fullmatch(code.co_name) or _is_undone(statement, around)):
            contexts = [getattr(node, "decorator_list", None) or getattr(node, "items", ()) for node in around]
            names = {last_name(part) for each in contexts for context in each for part in ast.walk(context)}
            yield Switch(span, code, call.func.value, not names.isdisjoint(("no_grad", "inference_mode")))


def _is_random(module: nn.Module) -> bool:
    return any(word in type(module).__name__ for word in ("Drop", "StochasticDepth"))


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
