"""The search for the line at which one rank skipped its backward, or entered a collective without the others."""

from __future__ import annotations

import ast
import dataclasses
import re
import sys
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType

from torch import Tensor

from lightning_gradguard.checks.context import Context
from lightning_gradguard.finding import Span
from lightning_gradguard.replay.stage import stop
from lightning_gradguard.replay.step import Step
from lightning_gradguard.source.program import is_call_of, names_in
from lightning_gradguard.source.stack import Stack, source_span
from lightning_gradguard.source.text import nodes_in, text_of, was_edited
from lightning_gradguard.support.ownership import Ownership
from lightning_gradguard.trace.observer import FunctionCall, Observer

RANK_ZERO = "rank_zero.py"  # holds the wrapper of `@rank_zero_only`
_BACKWARDS = ("backward", "manual_backward")
_RANK = re.compile(r"(?<![a-z])rank(?![a-z])|is_global_zero|is_(main|master)")


class _Frames(Observer):
    """Keeps the frames of the functions that can run a backward. Once it has ended, a frame tells where it returned.

    A profile function would tell too, but after a replay one makes Python 3.11 spin for ever.
    """

    def __init__(self, codes: list[CodeType]) -> None:
        self._codes = set(map(id, codes))
        self._live = {frame for frame, _ in traceback.walk_stack(sys._getframe())}  # a loop's own, around the replay
        self.frames: dict[FrameType, None] = {}  # innermost first

    def before_function(self, call: FunctionCall) -> None:
        self.frames |= {
            frame: None
            for frame, _ in traceback.walk_stack(sys._getframe())
            if id(frame.f_code) in self._codes and frame not in self._live
        }

    def on_loss(self, loss: Tensor) -> None:
        stop()  # this time it goes on to a backward


def way_round_backward(context: Context, step: Step) -> Span | None:
    """Replay a step that ran no backward, and return the `return` or the condition that skipped it, if known."""
    codes = [code for code in context.program().codes if not names_in(code).isdisjoint(_BACKWARDS)]
    with context.replayer.open(step, alone=True) as stage:
        stage.observe(seen := _Frames(codes))
        stage.run()
    # A function that returns before its first op leaves no frame, and then the source must allow only one way.
    ends: list[tuple[CodeType, int | None]] = [(frame.f_code, frame.f_lineno) for frame in seen.frames]
    spans = {span for code, line in ends or [(code, None) for code in codes] for span in _detours(code, line)}
    return spans.pop() if stage.finished and len(spans) == 1 else None


def _detours(code: CodeType, line: int | None) -> Iterator[Span]:
    """Yield a function's early returns on ``line`` (any, if None), and the conditions around all its backwards."""
    nodes = _nodes_of(code)
    calls = [node.lineno for node in nodes if isinstance(node, ast.Call) and is_call_of(node, *_BACKWARDS)]
    early = [node for node in nodes if isinstance(node, ast.Return) and node.lineno < min(calls, default=0)]
    found: list[ast.stmt | ast.expr] = [node for node in early if line is None or _spans(node, line)]
    if calls and (line is None or not found):
        found += [node.test for node in nodes if isinstance(node, ast.If) and all(_spans(node, at) for at in calls)]
    for node in found:
        if not was_edited(code, node.lineno, node.end_lineno):
            position = node.lineno, node.end_lineno, node.col_offset, node.end_col_offset
            span = source_span(code.co_filename, code.co_name, *position)
            yield dataclasses.replace(span, label="this rank went round its backward here")


def conditions_on(stack: Stack, ownership: Ownership) -> Iterator[str]:
    """Yield the source of the `if` conditions that decided whether the user's code got to the calls on this stack."""
    for frame in stack.frames:
        if frame.code.co_filename.endswith(RANK_ZERO):
            yield "rank"
        if ownership.owns_file(frame.code.co_filename) and (line := frame.position[0]) is not None:
            for node in _nodes_of(frame.code):
                if isinstance(node, ast.If) and node.body[0].lineno <= line:
                    leaves_early = isinstance(node.body[-1], ast.Return | ast.Continue)
                    yield from [ast.unparse(node.test)] * (leaves_early or _spans(node, line))


def names_a_rank(condition: str) -> bool:
    return _RANK.search(condition.lower()) is not None


def _spans(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)


def _nodes_of(code: CodeType) -> list[ast.AST]:
    last = max(line or 0 for *_, line in code.co_lines())
    return [n for n in nodes_in(text_of(code.co_filename)) if code.co_firstlineno <= getattr(n, "lineno", 0) <= last]
