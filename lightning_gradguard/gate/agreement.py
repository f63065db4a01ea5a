"""An update's statistics for the whole job: summed over the ranks, or known to be the same on all of them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from lightning_gradguard.distributed.communicator import ChannelLost, Communicator, PeerFailed, PeerLeft
from lightning_gradguard.gate.host import Host
from lightning_gradguard.gate.numbers import Numbers
from lightning_gradguard.gate.roles import Rule
from lightning_gradguard.replay.step_buffer import StepBuffer
from lightning_gradguard.report.reporter import Reporter
from lightning_gradguard.support import distributed_private

Sums = dict[Rule, Sequence[float]]

_WIDTH = len(Numbers._fields)
_SPREAD = 1e-10  # of the ranks' gradient norms, as a relative variance, that still counts as none


class Agreement:
    """Sums an update's statistics over the ranks, unless DDP has made them equal.

    Under DDP the reduced gradients are the same everywhere, so ranks that find them healthy need not communicate. Each
    exchange tests that assumption. Whether an exchange happens must follow from facts that all ranks share.
    """

    def __init__(self, host: Host, peers: Communicator, reporter: Reporter, step_buffer: StepBuffer) -> None:
        self._host, self._peers, self._reporter, self._step_buffer = host, peers, reporter, step_buffer
        self._params_with_grad: float = 0
        self.is_implied = peers.world_size == 1  # the ranks have equal gradients, and so need no exchange

    def needs_exchange(self, own: Numbers, sums: Sums, *, was_read: bool) -> bool:
        """Return whether the ranks must exchange an update's statistics. All ranks give the same answer."""
        if not self.is_implied or own.gradients or own.overflow or own.masked or own.too_large:
            return True
        for rule, numbers in sums.items():
            if numbers and not rule.is_local:
                return True
        return was_read and own.params_with_grad != self._params_with_grad

    def exchange(self, own: Numbers, sums: Sums, exchange_id: int) -> tuple[Numbers, Sums]:
        """Sum the statistics over the ranks, and record whether the next ones can be assumed equal on all."""
        premise = math.sqrt(own.square_norm), not self._leaves_gradients_to_ddp()
        numbers = iter(self.total([*own, *premise, *itertools.chain(*sums.values())], exchange_id))
        total, (norms, objections) = Numbers(*itertools.islice(numbers, _WIDTH)), itertools.islice(numbers, 2)
        is_same = norms > 0 and total.square_norm * total.ranks <= norms * norms * (1 + _SPREAD)
        self.is_implied = is_same and not objections and self._peers.in_agreement
        self._params_with_grad = own.params_with_grad
        return total, {rule: list(itertools.islice(numbers, len(each))) for rule, each in sums.items()}

    def implied(self, own: Numbers) -> Numbers:
        """Return what an exchange would give if no rank had a local fault, and all had this rank's loss."""
        return Numbers(*map(float(self._peers.world_size).__mul__, own._replace(loss=0, learning_rate=0)))

    def total(self, values: Sequence[float], exchange_id: int) -> Sequence[float]:
        """Sum values over the ranks, or return this rank's if the channel is lost. If a rank has failed, stop too."""
        try:
            return self._peers.total(values, exchange_id)
        except PeerFailed as failure:
            self._reporter.supervisor.attempt("putting buffers back", self._step_buffer.restore_buffers)
            self._reporter.stop_with(failure.finding)
        except PeerLeft:
            return values
        except ChannelLost as error:
            self._reporter.supervisor.note("agreeing with the other ranks", error)
            return values

    def _leaves_gradients_to_ddp(self) -> bool:
        host = self._host
        if host.ddp is None or not host.automatic or host.handles_gradients:
            return False
        return not (host.ddp.parameters_to_ignore or distributed_private.has_comm_hook(host.ddp))
