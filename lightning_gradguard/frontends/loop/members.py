"""Finding the optimizers in a step's variables, which tell which of several models the step trains."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lightning_gradguard.frontends.loop.call import Call
from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.support.nested import namespace_of


def own_variables(call: Call) -> dict[str, Any]:
    """Return a step's variables. If it picks its optimizer from a list, replace each list with the picked item."""
    variables, picked = call.variables, dict[str, tuple[str, Any]]()
    for name, index in call.block.picks.items() if call.block is not None else ():
        items, key = variables.get(name), variables.get(index)
        is_in_range = type(items) in (list, tuple) and type(key) is int and 0 <= key < len(items)  # type: ignore[arg-type]
        if is_in_range or (type(items) is dict and type(key) in (int, str) and key in items):
            picked[name] = f"{name}[{key!r}]", items[key]  # type: ignore[index]
    if not any(optimizers_in(item for _, item in picked.values())):
        return variables
    return dict(picked.get(name, (name, value)) for name, value in variables.items())


def likely_variables(optimizers: Sequence[Optimizer]) -> dict[str, object]:
    """Guess a step's variables: the newest optimizer, and the main module's names for what it trains."""
    held = {id(parameter) for optimizer in optimizers[-1:] for parameter in parameters_of(optimizer)}
    variables: dict[str, object] = {"optimizers": optimizers[-1:]}
    for name, value in list(vars(sys.modules["__main__"]).items()):
        parts = value.parameters() if issubclass(type(value), nn.Module) else [value]
        variables |= {} if held.isdisjoint(map(id, parts)) else {name: value}
    return variables


def optimizers_in(values: Iterable[Any]) -> Iterator[Optimizer]:
    """Yield the optimizers among these values and their attributes, such as an agent's or one inside a wrapper."""
    for value in values:
        for each in (value, *list(dict.values(namespace_of(value)))):
            if issubclass(type(each), Optimizer):
                yield each
