"""The sessions of one thread, one for each model that it trains. Each lives only as long as its optimizers do."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from operator import methodcaller

from torch import nn
from torch.optim import Optimizer

from lightning_gradguard.frontends.loop.call import Call
from lightning_gradguard.frontends.loop.members import optimizers_in, own_variables
from lightning_gradguard.frontends.loop.session import Session

Reference = Callable[[], Session | None]


def _none() -> None:
    return None


class Fits:
    """It holds sessions weakly, since the wrapper on an optimizer's `step` holds its own.

    So a model that the program drops is freed with its session, whether or not the guard is closed.
    """

    # Read many times a step, so with no Python frame.
    current = property(methodcaller("_current"))
    shared = property(methodcaller("_shared"))  # the one that the other ranks have too

    def __init__(self) -> None:
        self._current: Reference = _none
        self._shared: Reference = _none
        self._all: weakref.WeakKeyDictionary[Session, None] = weakref.WeakKeyDictionary()
        self._by_optimizer: weakref.WeakKeyDictionary[Optimizer, Reference] = weakref.WeakKeyDictionary()
        self.held: Session | None = None  # one that has no optimizer to hold it, or has more to say when it ends

    def __iter__(self) -> Iterator[Session]:
        return iter(list(self._all))

    def add(self, session: Session) -> None:
        self._all[session], self.held = None, session
        self._shared = weakref.ref(session) if session.has_peers else self._shared
        self.turn_to(session)

    def turn_to(self, session: Session | None) -> None:
        if (before := self.current) is not session:
            self._current = _none if session is None else weakref.ref(session)
            if before is not None:
                before.pause()

    def claim(self, session: Session, optimizer: Optimizer) -> None:
        """An optimizer has one session. Two models that turn out to train together end up in one."""
        if (other := self.of(optimizer)) is not None and other is not session:
            self.end(other, is_complete=False)
        self._by_optimizer[optimizer] = weakref.ref(session)

    def of(self, optimizer: Optimizer) -> Session | None:
        session = self._by_optimizer.get(optimizer, _none)()
        return session if session in self._all else None

    def end(self, session: Session | None, *, is_complete: bool) -> None:
        if session is not None and session in self._all:
            del self._all[session]
            self._current = _none if self.current is session else self._current
            self._shared = _none if self.shared is session else self._shared
            self.held = None if self.held is session else self.held
            session.close(is_complete=is_complete)

    def for_step(self, call: Call) -> Session | None:
        """The session that a step belongs to; None if it is the first for its model."""
        current: Session | None = self.current
        if current is not None and any(
            each is value for each in current.adapter.optimizers[:2] for value in call.variables.values()
        ):
            return current
        values = own_variables(call).values()
        named = list(optimizers_in(values))
        known = [session for session in map(self.of, named) if session is not None]
        shared: Session | None = self.shared
        if known:
            return current if current in known else known[0]
        if shared is not None and (any(map(shared.adapter.shares, named)) if named else shared.has_run(call.block)):
            return shared
        if current is None or not named:
            return current
        parts, modules = current.adapter.parts, [value for value in values if issubclass(type(value), nn.Module)]
        is_related = any(map(parts.overlaps, named)) or any(map(parts.trains, modules)) or not parts.optimizers
        return current if is_related and current is not shared else None
