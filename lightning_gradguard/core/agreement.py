"""The job's numbers for an update: summed over the ranks, or else known to be the same on all of them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from lightning_gradguard.core.adapter import Adapter
from lightning_gradguard.core.check import Check
from lightning_gradguard.core.responder import Responder
from lightning_gradguard.core.symptoms import Symptoms
from lightning_gradguard.distributed.communicator import ChannelLost, Communicator, PeerFailed, PeerLeft
from lightning_gradguard.replay.step_buffer import StepBuffer
from lightning_gradguard.support import optim_private

Sums = dict[Check, Sequence[float]]

_WIDTH = len(Symptoms._fields)
_SPREAD = 1e-10  # of the ranks' gradient norms, as a relative variance, that still counts as none


class Agreement:
    """Under DDP the reduced gradients are the same everywhere, so ranks that see them healthy need not talk.

    Each exchange tests that premise. Whether there is one must follow from facts that all ranks share.
    """

    def __init__(self, adapter: Adapter, peers: Communicator, responder: Responder, kept: StepBuffer) -> None:
        self._adapter, self._peers, self._responder, self._kept = adapter, peers, responder, kept
        self._members: float = 0
        self.is_implied = peers.world_size == 1  # by the gradients

    def needs_exchange(self, local: Symptoms, sums: Sums, *, was_read: bool) -> bool:
        if not self.is_implied or local.gradients or local.overflow or local.masked:
            return True
        return (was_read and local.members != self._members) or any(n for c, n in sums.items() if not c.is_local)

    def exchange(self, local: Symptoms, sums: Sums, occasion: int) -> tuple[Symptoms, Sums]:
        premise = math.sqrt(local.square_norm), not self._leaves_gradients_to_ddp()
        numbers = iter(self.total([*local, *premise, *itertools.chain(*sums.values())], occasion))
        total, (norms, objections) = Symptoms(*itertools.islice(numbers, _WIDTH)), itertools.islice(numbers, 2)
        is_same = norms > 0 and total.square_norm * total.ranks <= norms * norms * (1 + _SPREAD)
        self.is_implied, self._members = is_same and not objections and self._peers.in_agreement, local.members
        return total, {check: list(itertools.islice(numbers, len(own))) for check, own in sums.items()}

    def implied(self, local: Symptoms, sums: Sums) -> tuple[Symptoms, Sums]:
        """What an exchange would give if no rank had trouble of its own, and all had this rank's loss."""
        shared = local._replace(loss=0, learning_rate=0)
        total = Symptoms(*(number * self._peers.world_size for number in shared))
        return total, {check: [0.0] * len(own) for check, own in sums.items()}

    def total(self, values: list[float], occasion: int) -> Sequence[float]:
        try:
            return self._peers.total(values, occasion)
        except PeerFailed as failure:
            self._responder.supervisor.attempt("putting buffers back", self._kept.restore_buffers)
            self._responder.stop_with(failure.finding)
        except PeerLeft:
            return values
        except ChannelLost as error:
            self._responder.supervisor.note("agreeing with the other ranks", error)
            return values

    def _leaves_gradients_to_ddp(self) -> bool:
        adapter = self._adapter
        if adapter.ddp is None or not adapter.automatic or adapter.handles_gradients:
            return False
        return not (adapter.ddp.parameters_to_ignore or optim_private.has_comm_hook(adapter.ddp))
