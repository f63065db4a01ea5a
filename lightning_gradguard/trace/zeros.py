"""Finding the op at which the gradient of some parameters becomes exactly zero, with hooks on one backward pass."""

from __future__ import annotations

import bisect
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from lightning_gradguard.source.stack import Stack
from lightning_gradguard.support import torch_private
from lightning_gradguard.support.tensors import values_of
from lightning_gradguard.trace.graph import nodes_of
from lightning_gradguard.trace.observer import FunctionCall, Observer

# The ops that combine the terms of a loss.
_REDUCING = re.compile(
    r"Mean|Sum|Amax|Max$|LinalgVectorNorm|Add$|Mul$|Div$|Neg|"
    r"Stack|Cat|ToCopy|.*View|.*queeze|Reshape|Select|Slice|Clone|Alias"
)


@dataclass
class Zeroing:
    """An op whose backward received a nonzero gradient and passed on zeros."""

    name: str  # of its derivative, such as `Relu`
    stack: Stack | None
    parameters: set[int]  # the ids of the suspects behind it
    is_loss_term: bool  # nothing lies between it and the loss but sums and factors
    is_floor: bool  # it is flat where a margin is met, or where another value is chosen
    is_on_parameter: bool  # its one input with a gradient is a parameter


class Zeros(Observer):
    """Finds the ops that zero the gradients of the ``suspects``. If it also observes forward, it knows their lines."""

    def __init__(self, suspects: Sequence[Tensor]) -> None:
        self._suspects = {id(parameter) for parameter in suspects}
        self._numbers: list[int] = []
        self._stacks: list[Stack] = []
        self.found: list[Zeroing] = []
        self.reached: set[int] = set()  # the suspects that were sent a nonzero gradient, which others then cancelled
        self.passes = 0  # the backward passes that reached a suspect

    def before_function(self, call: FunctionCall) -> None:
        self._next = torch_private.next_node_number()

    def after_function(self, call: FunctionCall) -> None:
        if torch_private.next_node_number() > self._next:
            self._numbers.append(self._next)
            self._stacks.append(Stack.here(modules=True))

    def listen(self, roots: Sequence[Any]) -> Callable[[], None]:
        """Hook each node between the ``roots`` and a suspect, and return a function that removes the hooks."""
        nodes, parents = list(nodes_of(roots)), defaultdict[Any, list[Any]](list)
        for node in nodes:
            for child, _ in node.next_functions:
                parents[child].append(node)
        behind: defaultdict[Any, set[int]] = defaultdict(set)
        inner = sorted((node for node in nodes if not hasattr(node, "variable")), key=torch_private.node_number)
        for node in nodes:
            behind[node] = {id(getattr(node, "variable", None))} & self._suspects
        for node in inner:
            behind[node] = set().union(*(behind[child] for child, _ in node.next_functions))
        last: set[Any] = set()
        for node in reversed(inner):
            if all(parent in last and _REDUCING.match(_name_of(parent)) for parent in parents[node]):
                last.add(node)
        handles = []
        for node in (node for node in inner if behind[node]):
            edges = [behind[child] for child, _ in node.next_functions]
            stack = self._stack_of(torch_private.node_number(node))
            leaves = [hasattr(child, "variable") for child, _ in node.next_functions if child is not None]
            known = Zeroing(_name_of(node), stack, set(), node in last, _is_floor(node), leaves == [True])
            direct = [id(getattr(child, "variable", None)) for child, _ in node.next_functions]
            handles.append(node.register_hook(partial(self._compare, known, edges, direct)))
        self.passes += bool(handles)

        def remove() -> None:
            for handle in handles:
                handle.remove()

        return remove

    def _stack_of(self, number: int) -> Stack | None:
        position = bisect.bisect_right(self._numbers, number)
        return self._stacks[position - 1] if position else None

    def _compare(self, known: Zeroing, edges: list[set[int]], direct: list[int], given: Any, got: Any) -> None:
        """Record a `Zeroing` if a node ``got`` a nonzero gradient, but has ``given`` zeros toward a suspect."""
        with torch_private.without_modes():
            sent = zip(direct, given, strict=False)
            self.reached.update(key for key, gradient in sent if key in self._suspects and _is_zero(gradient) is False)
            if any(_is_zero(gradient) is False for gradient in got):
                lost = [behind for behind, gradient in zip(edges, given, strict=False) if behind and _is_zero(gradient)]
                self.found += [replace(known, parameters=set().union(*lost))] if lost else []


def _name_of(node: Any) -> str:
    return re.sub(r"Backward\d*$", "", node.name().rpartition("::")[2])


def _is_floor(node: Any) -> bool:
    """Return whether a node's op is flat on one side of a threshold, as ReLU and `maximum` are."""
    if node.name() == "ClampBackward1":  # its bounds are numbers, so reading one unpacks no saved tensor
        return getattr(node, "_saved_max", 0) is None
    return _name_of(node) in ("Relu", "Threshold", "ClampMin", "Softplus", "Maximum", "Minimum")


def _is_zero(gradient: Tensor | None) -> bool | None:
    values = None if gradient is None else values_of(gradient)
    return None if values is None else not values.detach().ne(0).any()
