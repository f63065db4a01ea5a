"""The fits of one thread, one for each model that it trains. Each lives only as long as its optimizers do."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from operator import methodcaller

from torch import nn
from torch.optim import Optimizer

from lightning_gradguard.frontends.loop.call import Call
from lightning_gradguard.frontends.loop.fit import LoopFit
from lightning_gradguard.frontends.loop.members import optimizers_in, own_variables

Reference = Callable[[], LoopFit | None]


_none: Reference = type(None)  # returns None, with no Python frame


class Fits:
    """One thread's fits, held weakly: the wrapper on an optimizer's `step` is what keeps its fit alive.

    So a model that the program drops is freed with its fit, whether or not the guard is closed.
    """

    # Read many times a step, so with no Python frame.
    current = property(methodcaller("_current"))
    shared = property(methodcaller("_shared"))  # the fit that the other ranks have too

    def __init__(self) -> None:
        self._current: Reference = _none
        self._shared: Reference = _none
        self._all: weakref.WeakKeyDictionary[LoopFit, None] = weakref.WeakKeyDictionary()
        self._by_optimizer: weakref.WeakKeyDictionary[Optimizer, Reference] = weakref.WeakKeyDictionary()
        self.held: LoopFit | None = None  # kept alive: it has no optimizer yet, or must report when it ends

    def __iter__(self) -> Iterator[LoopFit]:
        return iter(list(self._all))

    def add(self, fit: LoopFit) -> None:
        self._all[fit], self.held = None, fit
        self._shared = weakref.ref(fit) if fit.has_peers else self._shared
        self.turn_to(fit)

    def turn_to(self, fit: LoopFit | None) -> None:
        if (before := self.current) is not fit:
            self._current = _none if fit is None else weakref.ref(fit)
            if before is not None:
                before.pause()

    def claim(self, fit: LoopFit, optimizer: Optimizer) -> None:
        """Assign an optimizer to a fit, and end any other that had it: models that train together share one fit."""
        if (other := self.of(optimizer)) is not None and other is not fit:
            self.end(other, is_complete=False)
        self._by_optimizer[optimizer] = weakref.ref(fit)

    def of(self, optimizer: Optimizer) -> LoopFit | None:
        fit = self._by_optimizer.get(optimizer, _none)()
        return fit if fit in self._all else None

    def end(self, fit: LoopFit | None, *, is_complete: bool) -> None:
        if fit is not None and fit in self._all:
            del self._all[fit]
            self._current = _none if self.current is fit else self._current
            self._shared = _none if self.shared is fit else self._shared
            self.held = None if self.held is fit else self.held
            fit.close(is_complete=is_complete)

    def for_step(self, call: Call) -> LoopFit | None:
        """Return the fit that a step belongs to, or None if the step is the first for its model."""
        current: LoopFit | None = self.current
        own = set(map(id, current.adapter.optimizers[:2])) if current is not None else set()
        if not own.isdisjoint(map(id, call.variables.values())):
            return current
        values = own_variables(call).values()
        named = list(optimizers_in(values))
        known = [fit for fit in map(self.of, named) if fit is not None]
        shared: LoopFit | None = self.shared
        if known:
            return current if current in known else known[0]
        if shared is not None and (any(map(shared.adapter.shares, named)) if named else shared.has_run(call.block)):
            return shared
        if current is None or not named:
            return current
        parts, modules = current.adapter.parts, [value for value in values if issubclass(type(value), nn.Module)]
        is_related = any(map(parts.overlaps, named)) or any(map(parts.trains, modules)) or not parts.optimizers
        return current if is_related and current is not shared else None
