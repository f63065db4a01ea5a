"""Walking the autograd graph, and recording which nodes each backward pass ran and freed."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_gradguard.source.stack import Stack
from lightning_gradguard.support import torch_private
from lightning_gradguard.trace.observer import Observer
from lightning_gradguard.trace.tracer import MOST_NODES, GraphTooLarge

_FIRST = itemgetter(0)
FREED_MESSAGE = "through the graph a second time"


def walk(nodes: Iterable[Any]) -> Iterator[Any]:
    """Yield the autograd nodes that can be reached from ``nodes``, breadth first."""
    queue = deque(node for node in nodes if node is not None)
    seen = set(queue)
    while queue:
        if len(seen) > MOST_NODES:
            raise GraphTooLarge
        node = queue.popleft()
        yield node
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                queue.append(following)


def nodes_of(roots: Iterable[Any]) -> Iterator[Any]:
    return walk(getattr(root, "grad_fn", None) for root in roots)


def leaves_of(roots: Iterable[Any]) -> list[Tensor]:
    return [node.variable for node in nodes_of(roots) if hasattr(node, "variable")]


def reaches_a_parameter(loss: Tensor) -> bool:
    """Return whether a backward pass from a loss would reach any parameter, or a checkpoint that may hide some."""
    # Depth first, which finds one of the last layer's within a few nodes.
    waiting: list[Any] = [loss.grad_fn]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            if isinstance(getattr(node, "variable", None), nn.Parameter) or "checkpoint" in node.name().lower():
                return True
            seen.add(node)
            waiting += map(_FIRST, node.next_functions)
    return False


def hides_leaves(roots: Iterable[Any]) -> bool:
    """Return whether the graph has a reentrant checkpoint, whose inner nodes do not exist until backward runs."""
    return any(map(is_checkpoint, nodes_of(roots)))


def is_checkpoint(node: Any) -> bool:
    return "checkpoint" in node.name().lower()


def saved_tensor_error(tensor: Tensor, message: str) -> str | None:
    """Return torch's error for a saved tensor in this tensor's graph, if there is one that contains ``message``."""
    errors = (error for node in nodes_of([tensor]) for _, error in torch_private.saved_tensor_errors(node))
    return next((error for error in errors if message in error), None)


@dataclass(eq=False)
class Pass:
    """One run of autograd's engine."""

    stack: Stack
    retains: bool
    roots: list[Any]
    ran: set[int] = field(default_factory=set)
    followed_by: list[Any] = field(default_factory=list)  # the optimizers that stepped after it


class Passes(Observer):
    """Records which nodes each backward pass ran."""

    def __init__(self) -> None:
        self.passes: list[Pass] = []
        self.node: Any = None  # the one that began last: the one that failed, if backward raised
        self._open: list[tuple[Pass, list[Any]]] = []

    @property
    def unfinished(self) -> Pass | None:
        return self._open[-1][0] if self._open else None

    def before_backward(self, roots: Sequence[Tensor], *, accumulates: bool, retains: bool) -> None:
        current = Pass(Stack.here(modules=True), retains, [getattr(root, "grad_fn", None) for root in roots])
        self.passes.append(current)
        inner = [node for node in nodes_of(roots) if not hasattr(node, "variable")]
        self._open.append((current, [node.register_prehook(partial(self._begin, current, node)) for node in inner]))

    def after_backward(self) -> None:
        for handle in self._open.pop()[1]:
            handle.remove()

    def on_optimizer_step(self, optimizer: Optimizer) -> None:
        for earlier in self.passes:
            earlier.followed_by.append(optimizer)

    def close(self) -> None:
        while self._open:
            self.after_backward()

    def freed_by(self) -> tuple[Pass, Any] | None:
        """Return the earlier pass that freed the failing node, and the node where the failing pass joined its graph."""
        failing, number = self.unfinished, torch_private.node_number(self.node)
        earlier = next((p for p in self.passes if p is not failing and not p.retains and number in p.ran), None)
        if failing is None or earlier is None:
            return None
        shared = (node for node in walk(failing.roots) if not hasattr(node, "variable"))
        entries = (node for node in shared if torch_private.node_number(node) in earlier.ran)
        return earlier, next(node for node in entries if any(below is self.node for below in walk([node])))

    def _begin(self, current: Pass, node: Any, _gradients: object) -> None:
        self.node = node
        current.ran.add(torch_private.node_number(node))
