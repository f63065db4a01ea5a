"""The dataset indices that a Trainer's loaders drew for the running batch."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from lightning_gradguard.frontends.lightning import lightning_private
from lightning_gradguard.monitor.draws import Draw, DrawLog
from lightning_gradguard.support.nested import label


class Loaders:
    """The data loaders of one of a Trainer's loops. ``name`` is the Trainer's attribute for them."""

    def __init__(self, loop: object, name: str, log: DrawLog, may_be_edited: bool) -> None:
        self._loop, self._name, self._log, self._may_be_edited = loop, name, log, may_be_edited
        self._combined: object = None
        self._paths: list[str] = []

    def draws(self) -> Sequence[Draw]:
        fetching = lightning_private.fetching(self._loop)
        if fetching is None:
            return ()
        loaders = fetching.combined.flattened
        if fetching.combined is not self._combined:
            self._combined, self._paths = fetching.combined, list(_paths_in(fetching.combined.iterables, loaders, ""))
        if len(self._paths) != len(loaders):
            return ()
        draws, is_alone = [], fetching.only is not None
        for number, iterator in enumerate(fetching.iterators, fetching.only or 0):
            path, ahead = self._paths[number], fetching.ahead
            indices = None if ahead is None else self._log.indices_of(iterator, ahead)
            part = "batch" if is_alone else f"batch{path}"
            draws.append(Draw(part, self._name + path, loaders[number], indices, self._may_be_edited))
        return draws

    def draw_of(self, iterator: object, number: int) -> Draw | None:
        """Return the indices of one of an iterator's batches, if it belongs to one of these loaders."""
        fetching = lightning_private.fetching(self._loop)
        for draw, each in zip(self.draws(), fetching.iterators if fetching else (), strict=False):
            if each is iterator:
                return draw._replace(drawn=self._log.indices_at(iterator, number))
        return None


def uses_argument(method: Any, position: int) -> bool:
    """Return whether a bound method may read its argument at this position."""
    code = getattr(inspect.unwrap(method), "__code__", None)
    if code is None or code.co_argcount <= position + 1:
        return True
    name = code.co_varnames[position + 1]
    loads = (op.argval for op in dis.get_instructions(code) if "LOAD_FAST" in op.opname)
    return name in code.co_cellvars or any(name in (load if isinstance(load, tuple) else (load,)) for load in loads)


def _paths_in(tree: Any, loaders: Sequence[object], path: str) -> Iterator[str]:
    if any(tree is loader for loader in loaders):
        yield path
    elif isinstance(tree, dict | list | tuple):
        names = getattr(tree, "_fields", None)
        for key, branch in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _paths_in(branch, loaders, f"{path}.{names[key]}" if names else f"{path}[{label(key)}]")
