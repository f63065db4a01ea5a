"""Starting and ending the fits of one thread."""

from __future__ import annotations

import weakref
from typing import Protocol

from torch.optim import Optimizer

from lightning_gradguard.distributed.connect import Late, connect_loop
from lightning_gradguard.frontends.loop.adapter import LoopAdapter
from lightning_gradguard.frontends.loop.call import Call
from lightning_gradguard.frontends.loop.clock import Clock
from lightning_gradguard.frontends.loop.fit import LoopFit, UpdateWatcher
from lightning_gradguard.frontends.loop.fits import Fits
from lightning_gradguard.frontends.loop.interception import Interception
from lightning_gradguard.options import Policy
from lightning_gradguard.report.publisher import Publisher, say

_MOST_HEAP_SEARCHES = 8  # only this many fits may search the heap for their model


class Owner(UpdateWatcher, Protocol):
    """The part of a thread's `Tracker` that `Lifecycle` needs."""

    fits: Fits
    interception: Interception

    def adapter_for(self, call: Call, *, thorough: bool = False) -> LoopAdapter: ...

    def forget_steps(self) -> None: ...


class Lifecycle:
    """Starts a fit at its model's first step, and ends it when nothing can train that model any more."""

    def __init__(self, tracker: Owner, policy: Policy, publisher: Publisher, *, has_one_fit: bool) -> None:
        self._tracker, self._fits, self._interception = tracker, tracker.fits, tracker.interception
        self._policy, self._publisher, self._has_one_fit = policy, publisher, has_one_fit
        # Where the fits that ended with their loop had got to, in case their optimizers train on.
        self._clocks: weakref.WeakKeyDictionary[Optimizer, Clock] = weakref.WeakKeyDictionary()
        self._started = 0

    def fit_for(self, call: Call) -> LoopFit:
        """Return the fit that a step belongs to, starting one if need be, and make it the current fit."""
        fits, shared = self._fits, self._fits.shared
        has_met_peers = shared is not None and shared.awaits_peers and shared.updates > 0
        if shared is not None and (has_met_peers or shared.session.peers.has_outlived_group):
            fits.end(shared, is_complete=False)
        fit: LoopFit | None = fits.current if self._has_one_fit or self._interception.built < 2 else fits.for_step(call)
        if fit is not None and fit.adapter.is_alone and self._interception.has_several_threads:
            if len(fit.adapter.optimizers) > 1:  # some may turn out to be the other threads'
                fits.end(fit, is_complete=False)
                fit = None
            else:
                fit.adapter.is_alone = False
        if fit is None:
            fit = self._start(call, announced=has_met_peers)
            fit.clock = shared.clock if shared is not None and has_met_peers else fit.clock
        elif fit is not fits.current:
            fits.turn_to(fit)
            fit.end_batch()
        return fit

    def end_current(self) -> None:
        """End the current fit without raising, unless it is shared with the other ranks."""
        fits = self._fits
        if (fit := fits.current) is not None and fit is not fits.shared:
            fit.session.reporter.may_raise = False
            fits.end(fit, is_complete=False)
        fits.turn_to(None)

    def end_training(self, built: int) -> None:
        """End the fits whose optimizers came after the first ``built``, since no running loop can train them.

        A fit that goes on even so is not ended here again, as a library may call the user's loop for every step.
        """
        for fit in self._fits:
            adapter, optimizers = fit.adapter, fit.adapter.optimizers
            if fit.has_peers or adapter.is_stopped or fit.session.has_skipped or not fit.call.updates:
                continue
            if any(each in self._clocks or self._interception.number_of(each) <= built for each in optimizers):
                continue
            if not adapter.module_index.unheld(optimizers):  # else another optimizer may be about to have its turn
                self._clocks.update(dict.fromkeys(optimizers, fit.clock))
                self._tracker.forget_steps()
                self._fits.end(fit, is_complete=True)

    def _start(self, call: Call, *, announced: bool) -> LoopFit:
        self._started += 1
        adapter = self._tracker.adapter_for(call, thorough=self._started <= _MOST_HEAP_SEARCHES)
        old = self._fits.shared
        # A fit beside the shared one, such as a probe, may be this rank's alone.
        is_new = old is None or (adapter.ddp is not None and adapter.ddp not in old.adapter.parts.ddps)
        with_peers = is_new and adapter.trains_with_peers
        if with_peers:
            self._fits.end(old, is_complete=False)
        peers, lost = connect_loop(self._policy, with_peers=with_peers, announced=announced)
        fit = LoopFit(adapter, self._policy, self._publisher, self._tracker, peers=peers, has_peers=with_peers)
        fit.clock = next(filter(None, map(self._clocks.get, adapter.optimizers)), fit.clock)
        fit.awaits_peers = isinstance(lost, Late)
        self._fits.add(fit)
        if self._started == 1 and peers.rank == 0:
            say(f"{fit.session.greeting(adapter.parallelism.unreplayable)}\n")
        if lost is not None and not fit.awaits_peers:
            fit.session.supervisor.note("connecting to the other ranks", lost)
        return fit
