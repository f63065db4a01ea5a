"""Finding the optimizers in a step's variables, which tell which of several models the step trains."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch.optim import Optimizer

from lightning_gradguard.frontends.loop.call import Call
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


def optimizers_in(values: Iterable[Any]) -> Iterator[Optimizer]:
    """Yield the optimizers among these values and their attributes, such as an agent's or one inside a wrapper."""
    for value in values:
        for each in (value, *list(dict.values(namespace_of(value)))):
            if issubclass(type(each), Optimizer):
                yield each
