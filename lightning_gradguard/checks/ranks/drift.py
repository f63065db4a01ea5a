"""`replica_drift`: weights that DDP should keep equal on all ranks have come apart."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.ranks.drift_findings import KIND, Drift, finding_for
from lightning_gradguard.checks.roles import Check, Findings
from lightning_gradguard.finding import Finding
from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.replay.step import Step
from lightning_gradguard.source.stack import Stack
from lightning_gradguard.support import distributed_private
from lightning_gradguard.trace.graph import leaves_of

_TOLERANCE = 1e-6  # between two norms, relative to the larger: unlike hardware rounds an update differently
_MOST_PENDING = 4  # checkups that a neighbour has yet to answer


class _Reading(NamedTuple):
    """One rank's weight digests and learning rates after a number of batches."""

    position: list[int]  # epoch and batch
    updates: int
    digests: dict[str, Sequence[float]]  # by name: the norm, and the sum of the bits
    rates: Sequence[tuple[int, int, float]]  # of the recent updates: global step, optimizer, and its groups' mean


class ReplicaDriftCheck(Check):
    """Compares weight digests with the two neighbouring ranks at each checkup, through the store, with no waiting."""

    name = "the comparison of the replicas"

    def __init__(self, context: Context) -> None:
        assert context.peers.board is not None
        self._policy, self._context, self._follower, self._digests = (
            context.policy,
            context,
            context.follower,
            context.weights.digests,
        )
        self._board, self._rank, self._index = (
            context.peers.board.under("digests"),
            context.peers.rank,
            context.module_index,
        )
        self._history, self._peers = context.history, context.peers
        neighbours = [
            rank for rank in (context.peers.rank - 1, context.peers.rank + 1) if 0 <= rank < context.peers.world_size
        ]
        self._pending: dict[int, dict[int, _Reading]] = {rank: {} for rank in neighbours}
        self._once_equal: dict[int, dict[str, int]] = {rank: {} for rank in neighbours}  # after so many batches
        self._frozen_at_first: set[str] | None = None
        self._unreduced: dict[str, Stack] = {}  # by parameter: a plain backward that reached it and sent nothing
        self._reduced: set[str] = set()
        self._reported: set[str] = set()

    @staticmethod
    def suits(context: Context) -> bool:
        """Return whether all ranks are DDP replicas of one model, and the guard can communicate between them."""
        ddp, peers = context.host.ddp, context.peers
        return peers.board is not None and ddp is not None and ddp.process_group.size() == peers.world_size

    def begin_step(self, step: Step) -> None:
        if self._frozen_at_first is None:
            self._frozen_at_first = {name for name, p in self._index.parameters.items() if not p.requires_grad}
            for equal in self._once_equal.values():  # DDP has broadcast them, and they have no digest
                equal |= dict.fromkeys(self._frozen_at_first, 0)
            self._post(0)
        if not self._context.host.automatic and not self._context.host.compiled:
            self._follower.watch_backward(self._note_backward)

    def _note_backward(self, roots: Sequence[Any]) -> Callable[[], None]:
        stack, names, before = Stack.here(), self._index.names_of(leaves_of(roots)), self._peers.collectives_begun()

        def after() -> None:
            if self._peers.collectives_begun() != before:
                self._reduced.update(names)
            elif stack.depth_of(lambda code: code.co_name == "manual_backward") is None:
                self._unreduced |= dict.fromkeys(names, stack)

        return after

    def checkup(self, batches: int) -> Findings:
        self._post(batches)
        if batches == 1:  # the next steps may yet show the cause
            return None
        findings = []
        with contextlib.suppress(RuntimeError):  # the store's host has ended its fit first
            for neighbour, pending in self._pending.items():
                for count in list(pending):
                    if (text := self._board.read(key := f"{count}/{neighbour}/{self._rank}")) is not None:
                        self._board.delete(key)
                        findings.append(
                            self._compare(neighbour, count, pending.pop(count), _Reading(*json.loads(text)))
                        )
        return filter(None, findings)

    def _post(self, batches: int) -> None:
        host = self._context.host
        held = self._index.names_of(p for optimizer in host.optimizers for p in parameters_of(optimizer))
        digests, (epoch, batch_idx, updates) = self._digests(batches), host.moment()
        rates = [(e.global_step, e.optimizer, sum(e.rates) / len(e.rates)) for e in self._history.entries if e.rates]
        # Before the first step all count, since an optimizer may be given them later.
        names = digests.keys() if not batches else digests.keys() & set(held)
        reading = _Reading([epoch, batch_idx], updates, {n: d for n, d in digests.items() if n in names}, rates)
        for neighbour, pending in self._pending.items():
            pending[batches] = reading
            if len(pending) > _MOST_PENDING:
                del pending[list(pending)[1]]
            with contextlib.suppress(RuntimeError):
                self._board.post(f"{batches}/{self._rank}/{neighbour}", json.dumps(reading))

    def _compare(self, neighbour: int, batches: int, mine: _Reading, theirs: _Reading) -> Finding | None:
        ddp, equal, gaps = self._context.host.ddp, self._once_equal[neighbour], {}
        if ddp is None or mine.position != theirs.position:  # as with uneven inputs under `Join`
            return None
        for name, (norm, bits) in mine.digests.items():
            if name not in theirs.digests or name in ddp.parameters_to_ignore or name in self._reported:
                continue
            other, other_bits = theirs.digests[name]
            if (norm, bits) == (other, other_bits):
                equal[name] = batches
            elif name in equal and math.isfinite(norm + other) and abs(norm - other) > _TOLERANCE * max(norm, other):
                gaps[name] = abs(norm - other) / max(norm, other)
        gaps = {name: gap for name, gap in gaps.items() if not self._policy.ignores_name(KIND, name)}
        if not gaps:
            return None
        self._reported |= mine.digests.keys()  # one cause spreads to all that it feeds
        readings = [mine, theirs] if self._rank < neighbour else [theirs, mine]
        drift = Drift(
            ranks=sorted((self._rank, neighbour)),
            gaps=gaps,
            between=(max(equal[name] for name in gaps), batches),
            updates=[reading.updates for reading in readings],
            rates=[reading.rates for reading in readings],
            thawed=self._were_thawed(list(gaps), len(mine.digests)),
            unreduced=next((self._unreduced[n] for n in gaps if n in self._unreduced and n not in self._reduced), None),
        )
        return finding_for(drift, self._context)

    def _were_thawed(self, names: list[str], trainable: int) -> bool:
        """Return whether these parameters were frozen when DDP wrapped the model, so that it never reduces them.

        They may have been unfrozen before the first step, so the number that DDP reduces is compared too.
        """
        ddp = self._context.host.ddp
        assert ddp is not None and self._frozen_at_first is not None
        reduced = distributed_private.reduced_parameter_count(ddp)
        return self._frozen_at_first.issuperset(names) or (reduced is not None and len(names) <= trainable - reduced)
