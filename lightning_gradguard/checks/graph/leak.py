"""`graph_leak`: autograd graphs outlive their steps, and pile up."""

from __future__ import annotations

import ast
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.roles import Check
from lightning_gradguard.checks.wording import with_ignore_note, with_statement
from lightning_gradguard.finding import Finding, Span
from lightning_gradguard.replay.reachable import Limits, reachable
from lightning_gradguard.source.program import Program, is_call_of, last_name, stores_to
from lightning_gradguard.support import torch_private
from lightning_gradguard.trace.graph import nodes_of

KIND = "graph_leak"

_LIMITS = Limits(objects=50_000, width=50_000, largest=0, total=0)
_MOST_NODES = 4000  # that are counted for one holder
# Batches of growth, and epochs: a queue or a window that the source trims or resets grows too, until it is full.
_LASTING, _LASTING_IF_TRIMMED = 40, 300
_EPOCHS_IF_RESET = 2


@dataclass
class _Growth:
    """The growth of the graphs that one attribute holds, since they began to pile up."""

    batches: int
    epoch: int
    first_node: int  # the number that the next node would have got then
    first_size: int
    size: int


class GraphLeakCheck(Check):
    """Counts the graph nodes behind each attribute at every checkup. A graph that is cut now and then is no leak."""

    name = "the check for leaking graphs"

    def __init__(self, context: Context) -> None:
        self._context, self._host = context, context.host
        self._growing: dict[str, _Growth] = {}
        self._is_reported = False

    def checkup(self, batches: int) -> Iterator[Finding]:
        if self._is_reported:
            return
        holders: defaultdict[str, list[Tensor]] = defaultdict(list)
        for path, tensor in reachable(
            self._host.stateful(), self._context.module_index.ownership, _LIMITS
        ).tensors.values():
            if tensor.grad_fn is not None:
                holders[path.partition("[")[0]].append(tensor)
        before, self._growing, epoch = self._growing, {}, self._host.moment().epoch
        for name, tensors in holders.items():
            nodes = itertools.islice(nodes_of(tensors[:_MOST_NODES]), _MOST_NODES)
            numbers = [torch_private.node_number(node) for node in nodes if not hasattr(node, "variable")]
            size, growth, is_full = len(numbers), before.get(name), len(numbers) > _MOST_NODES // 2
            # A chain that is too long to walk does not show its oldest node.
            keeps_old = growth is not None and (min(numbers, default=0) < growth.first_node or is_full)
            if growth is None or not keeps_old or not (size > growth.size or (is_full and growth.first_size < size)):
                growth = _Growth(batches, epoch, torch_private.next_node_number(), size, size)
            growth.size, self._growing[name] = size, growth
        leaks = {
            name: g
            for name, g in self._growing.items()
            if batches - g.batches >= _LASTING and g.size > 2 * g.first_size
        }
        program = self._context.program() if leaks else None
        names = [
            name
            for name, g in leaks.items()
            if program and self._is_unbounded(program, name, batches - g.batches, epoch - g.epoch)
        ]
        if names and program is not None:
            self._is_reported = True
            yield _finding_for(names, leaks[names[0]], batches, program)

    def _is_unbounded(self, program: Program, name: str, batches: int, epochs: int) -> bool:
        """Return whether an attribute has grown for longer than any trimming or reset in the source explains."""
        parts = set(re.findall(r"\w+", name))

        def is_on_it(node: ast.AST, *methods: str) -> bool:
            return (
                is_call_of(node, *methods) and last_name(getattr(getattr(node, "func", None), "value", node)) in parts
            )

        def trims(node: ast.AST) -> bool:
            if isinstance(node, ast.Compare):  # of its length with a capacity
                lengths = [part for part in ast.walk(node) if isinstance(part, ast.Call) and is_call_of(part, "len")]
                return any(last_name(argument) in parts for length in lengths for argument in length.args)
            if isinstance(node, ast.Assign) and isinstance(node.value, ast.Subscript):
                return last_name(node.targets[0]) == last_name(node.value) == name.rpartition(".")[2]
            if isinstance(node, ast.Delete):
                return any(last_name(target) in parts for target in node.targets)
            return is_on_it(node, "pop", "popleft", "popitem")

        def resets(node: ast.AST) -> bool:
            if isinstance(node, ast.Assign) and any(
                last_name(p) in parts for t in node.targets for p in getattr(t, "elts", [t])
            ):
                return not any(last_name(part) in parts for part in ast.walk(node.value)) or "detach" in ast.unparse(
                    node
                )
            return is_on_it(node, "clear", "reset", "detach_")

        is_ring = bool(program.statements(_is_bounded_queue(name), builders=True))
        least = _LASTING_IF_TRIMMED if is_ring or any(map(trims, program.nodes())) else _LASTING
        return batches >= least and (epochs >= _EPOCHS_IF_RESET or not program.statements(resets))


def _is_bounded_queue(name: str) -> Callable[[ast.AST], bool]:
    """Return a predicate for syntax nodes that assign ``name`` a `deque` whose `maxlen` may be small."""

    def matches(node: ast.AST) -> bool:
        if not (isinstance(node, ast.Assign) and stores_to(name.rpartition(".")[2])(node)):
            return False
        limits = [
            k.value for call in ast.walk(node) if isinstance(call, ast.Call) for k in call.keywords if k.arg == "maxlen"
        ]
        return any(not isinstance(limit, ast.Constant) or limit.value in range(1000) for limit in limits)

    return matches


def _finding_for(names: list[str], growth: _Growth, batches: int, program: Program) -> Finding:
    more = " or more" * (growth.size > _MOST_NODES // 2)
    finding = Finding(
        KIND,
        "warning",
        f"`{names[0]}` keeps the graph of every step, so memory grows without bound",
        "store `x.detach()`, or `x.item()` for a number; update running statistics under `torch.no_grad()`",
        "observed",
        parameters=tuple(names),
        evidence={
            "nodes": f"{growth.first_size} nodes at batch {growth.batches}, and {growth.size}{more} at batch {batches}"
        },
    )
    attributes = re.findall(r"\w+", names[0])
    writers = program.statements(stores_to(attributes[-1]))
    writers = writers or program.statements(_adds_to_variable(names[0]))
    if len(writers) > 1:
        writers = [span for span in writers if _may_keep_a_graph(span)] or writers
    return with_ignore_note(with_statement(finding, writers, "this keeps the graph"))


def _adds_to_variable(name: str) -> Callable[[ast.AST], bool]:
    """Return a predicate for statements like `total += loss` and `total = total + loss`, as in a plain loop."""

    def matches(node: ast.AST) -> bool:
        uses = [part for part in ast.walk(node) if isinstance(part, ast.Name) and part.id == name]
        is_stored = isinstance(node, ast.Assign | ast.AugAssign) and any(isinstance(u.ctx, ast.Store) for u in uses)
        return is_stored and (isinstance(node, ast.AugAssign) or len(uses) > 1)

    return matches


def _may_keep_a_graph(span: Span) -> bool:
    text = span.source[(span.line or 0) - (span.source_start or 0)] if span.source else ""
    return not re.search(
        r"\.detach\(\)\)?$|\.item\(\)|= *(\[\]|torch\.(zeros|ones|tensor)\()", text.partition("  #")[0]
    )
