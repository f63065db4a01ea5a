"""The interface to the job's other ranks, with defaults for a process that runs alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lightning_gradguard.distributed.board import Board
from lightning_gradguard.finding import Finding
from lightning_gradguard.replay.collectives import Gather
from lightning_gradguard.replay.replayable import Moment


class ChannelLost(Exception):
    """The guards of the ranks can no longer communicate, so each goes on by itself."""


class PeerLeft(ChannelLost):
    """Another rank has closed its guard while this one trains on, which is not an error."""


class PeerFailed(Exception):
    """Another rank has stopped on its own, for the reason given in ``finding``."""

    def __init__(self, finding: Finding) -> None:
        self.finding = finding


# For a rank that was freed by an abort, and could not learn the finding behind it.
ABORTED = Finding(
    "rank_desync",
    "error",
    "another rank has stopped, and the process group was aborted",
    "see that rank's output",
    "unlocated",
)


class Communicator:
    """The channel to the other ranks. This base class has no connection, and decides everything locally."""

    def __init__(self, rank: int = 0, world_size: int = 1) -> None:
        self.rank, self.world_size = rank, world_size
        self.board: Board | None = None  # this fit's keys in the job's store, if every rank has the guard
        self.is_aborted = False  # set before the abort, since NCCL's collectives then end with no error
        self.before_abort: Callable[[], object] = lambda: None

    @property
    def in_agreement(self) -> bool:
        """Whether decisions taken on this rank hold for the whole job."""
        return self.world_size == 1

    @property
    def is_exchanging(self) -> bool:
        """Whether this rank is waiting for its peers' numbers. Safe to read from any thread."""
        return False

    @property
    def exchanges(self) -> int:
        """The number of exchanges that this rank has begun. Safe to read from any thread."""
        return 0

    @property
    def has_outlived_group(self) -> bool:
        """Whether the program has destroyed the default process group that existed when this channel was opened."""
        return False

    def collectives_begun(self) -> int:
        """Return how many collectives this rank has begun on the default process group. Safe from any thread."""
        return 0

    def give_up(self, why: str) -> None:
        """Make every rank that waits for an exchange, now or later, raise `ChannelLost`. Safe from any thread."""

    def from_first(self, text: str) -> str:
        """Return rank 0's ``text``, or this rank's own if there is no channel. All ranks must call this, once."""
        return text

    def total(self, values: Sequence[float], exchange_id: int) -> Sequence[float]:
        """Return the sums of ``values`` over all ranks, which must all call this with the same ``exchange_id``."""
        return values

    def begin_round(self) -> None:
        """Start the joint diagnosis of a fault that all ranks have agreed on."""

    def gather_for(self, moment: Moment) -> Gather | None:
        """Return the function by which a replay of this batch gets the peers' inputs to a collective, or None.

        It is available only between `begin_round` and `choose`.
        """
        return None

    def choose(self, finding: Finding | None) -> Finding | None:
        """Return the best of all ranks' findings for a fault that they have agreed on."""
        return finding

    def settle(self) -> None:
        """Wait until every rank has the chosen finding on disk."""

    def claim(self, finding: Finding) -> bool:
        """Claim a finding that other ranks may see too, and return whether this rank is the first to do so."""
        return True

    def all_say(self, statement: str, seconds: float | None) -> bool:
        """Post ``statement``, and return whether every rank posts it in time. None means the channel's own timeout."""
        return True

    def begin_failure(self) -> None:
        """Tell the other ranks that this one has caught an exception and is diagnosing it."""

    def cancel_failure(self) -> None:
        """Withdraw `begin_failure`, because this rank goes on after all."""

    def end_failure(self, finding: Finding | None) -> Finding | None:
        """Post this rank's reason for stopping, and return the job's, which is the first one that was posted."""
        return finding

    def release(self, *, abort: bool) -> None:
        """Announce that this rank is about to raise. With ``abort``, free the peers that would wait for it for ever."""

    def abort(self) -> None:
        """Make the training group's collectives raise, including those under way. Safe from any thread."""

    def leave(self) -> None:
        """Tell the other ranks that this one's fit has ended well. No numbers are exchanged after that."""

    def close(self) -> None: ...
