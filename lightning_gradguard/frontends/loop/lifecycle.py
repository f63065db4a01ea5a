"""When a thread's sessions begin, and when they end."""

from __future__ import annotations

import weakref
from typing import Protocol

from torch.optim import Optimizer

from lightning_gradguard.distributed.connect import Late, connect_loop
from lightning_gradguard.frontends.loop.adapter import LoopAdapter
from lightning_gradguard.frontends.loop.call import Call
from lightning_gradguard.frontends.loop.clock import Clock
from lightning_gradguard.frontends.loop.fits import Fits
from lightning_gradguard.frontends.loop.interception import Interception
from lightning_gradguard.frontends.loop.session import Session, UpdateWatcher
from lightning_gradguard.options import Policy
from lightning_gradguard.report.publisher import Publisher

_MOST_HEAP_SEARCHES = 8  # fits


class Owner(UpdateWatcher, Protocol):
    """The tracker of a thread, as far as its sessions' lives depend on it."""

    fits: Fits
    interception: Interception

    def adapter_for(self, call: Call, *, thorough: bool = False) -> LoopAdapter: ...

    def forget_steps(self) -> None: ...


class Lifecycle:
    """A session begins with its model's first step, and ends when nothing can train that model any more."""

    def __init__(self, tracker: Owner, policy: Policy, publisher: Publisher, *, has_one_session: bool) -> None:
        self._tracker, self._fits, self._interception = tracker, tracker.fits, tracker.interception
        self._policy, self._publisher, self._has_one_session = policy, publisher, has_one_session
        # Where the sessions that ended with their loop had got to, in case their optimizers train on.
        self._clocks: weakref.WeakKeyDictionary[Optimizer, Clock] = weakref.WeakKeyDictionary()
        self._started = 0

    def session_for(self, call: Call) -> Session:
        """The one that a step belongs to, which becomes the current one."""
        fits, shared = self._fits, self._fits.shared
        has_met_peers = shared is not None and shared.awaits_peers and shared.updates > 0
        if shared is not None and (has_met_peers or shared.engine.peers.has_outlived_group):
            fits.end(shared, is_complete=False)
        session: Session | None = (
            fits.current if self._has_one_session or self._interception.built < 2 else fits.for_step(call)
        )
        if session is not None and session.adapter.is_alone and self._interception.has_several_threads:
            if len(session.adapter.optimizers) > 1:  # some may turn out to be the other threads'
                fits.end(session, is_complete=False)
                session = None
            else:
                session.adapter.is_alone = False
        if session is None:
            session = self._start(call, announced=has_met_peers)
            session.clock = shared.clock if shared is not None and has_met_peers else session.clock
        elif session is not fits.current:
            fits.turn_to(session)
            session.end_batch()
        return session

    def end_current(self) -> None:
        """End the current one quietly, unless it is shared with the other ranks."""
        fits = self._fits
        if (session := fits.current) is not None and session is not fits.shared:
            session.engine.responder.may_raise = False
            fits.end(session, is_complete=False)
        fits.turn_to(None)

    def end_training(self, built: int) -> None:
        """No running loop can train the optimizers that came after the first ``built``, so their fits are over.

        One that goes on all the same is not ended here again, as a library may call the user's loop for every step.
        """
        for session in self._fits:
            adapter, optimizers = session.adapter, session.adapter.optimizers
            if session.has_peers or adapter.is_stopped or not session.call.updates:
                continue
            if any(each in self._clocks or self._interception.number_of(each) <= built for each in optimizers):
                continue
            if not adapter.module_index.unheld(optimizers):  # else another optimizer may be about to have its turn
                self._clocks.update(dict.fromkeys(optimizers, session.clock))
                self._tracker.forget_steps()
                self._fits.end(session, is_complete=True)

    def _start(self, call: Call, *, announced: bool) -> Session:
        self._started += 1
        adapter = self._tracker.adapter_for(call, thorough=self._started <= _MOST_HEAP_SEARCHES)
        old = self._fits.shared
        # A fit beside the shared one, such as a probe, may be this rank's alone.
        is_new = old is None or (adapter.ddp is not None and adapter.ddp not in old.adapter.parts.ddps)
        with_peers = is_new and adapter.trains_with_peers
        if with_peers:
            self._fits.end(old, is_complete=False)
        peers, lost = connect_loop(self._policy, with_peers=with_peers, announced=announced)
        session = Session(adapter, self._policy, self._publisher, self._tracker, peers=peers, has_peers=with_peers)
        session.clock = next(filter(None, map(self._clocks.get, adapter.optimizers)), session.clock)
        session.awaits_peers = isinstance(lost, Late)
        self._fits.add(session)
        if lost is not None and not session.awaits_peers:
            session.engine.supervisor.note("opening its channel to the other ranks", lost)
        return session
