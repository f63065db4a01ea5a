"""What a process can ask of the job's other ranks. On its own, it answers for itself."""

from __future__ import annotations

from collections.abc import Sequence

from lightning_gradguard.distributed.board import Board
from lightning_gradguard.finding import Finding
from lightning_gradguard.replay.collectives import Gather
from lightning_gradguard.replay.replayable import Moment


class ChannelLost(Exception):
    """The ranks can no longer agree. Each goes on by itself."""


class PeerLeft(ChannelLost):
    """Another rank has closed its guard while this one trains on, which is no fault."""


class PeerFailed(Exception):
    """Another rank has stopped on its own, for this reason."""

    def __init__(self, finding: Finding) -> None:
        self.finding = finding


class Communicator:
    """The channel to the other ranks. This one has none, and answers for itself."""

    def __init__(self, rank: int = 0, world_size: int = 1) -> None:
        self.rank, self.world_size = rank, world_size
        self.board: Board | None = None  # this fit's keys in the job's store, if every rank has the guard

    @property
    def in_agreement(self) -> bool:
        """Whether a decision taken here is the whole job's."""
        return self.world_size == 1

    @property
    def is_exchanging(self) -> bool:
        """Whether this rank waits for its peers' numbers. Any thread may ask."""
        return False

    @property
    def exchanges(self) -> int:
        """How many times this rank has begun to exchange numbers. Any thread may ask."""
        return 0

    @property
    def has_outlived_group(self) -> bool:
        """Whether the program has destroyed the process group that this channel was opened beside."""
        return False

    def collectives_begun(self) -> int:
        """How many this rank has begun on that group. Any thread may ask."""
        return 0

    def give_up(self, why: str) -> None:
        """From any thread: have every rank that waits for numbers, now or later, raise `ChannelLost`."""

    def from_first(self, text: str) -> str:
        """Rank 0's text, or without a channel this rank's own. All ranks call this, once."""
        return text

    def total(self, values: Sequence[float], exchange_id: int) -> Sequence[float]:
        """Sum over all ranks, which must all call this for the same ``exchange_id``."""
        return values

    def begin_round(self) -> None:
        """All ranks have agreed on a fault, and begin to look into it."""

    def gather_for(self, moment: Moment) -> Gather | None:
        """Between `begin_round` and `choose`: how a replay of this batch gets its peers' share of a collective."""
        return None

    def choose(self, finding: Finding | None) -> Finding | None:
        """The best of all ranks' explanations of a fault that they have agreed on."""
        return finding

    def settle(self) -> None:
        """Wait until every rank has the chosen finding on disk."""

    def claim(self, finding: Finding) -> bool:
        """Whether this rank is the first to report something that others may see too."""
        return True

    def all_say(self, statement: str, seconds: float | None) -> bool:
        """Whether every rank makes this statement in time. None is as long as a rank ever waits."""
        return True

    def begin_failure(self) -> None:
        """This rank has met an exception, and is looking into it."""

    def cancel_failure(self) -> None:
        """This rank goes on after all."""

    def end_failure(self, finding: Finding | None) -> Finding | None:
        """Offer an explanation of why this rank stops; return the job's, which is the first one offered."""
        return finding

    def release(self, *, abort: bool) -> None:
        """Just before raising. With ``abort``, free the peers that would wait for this rank for ever."""

    def abort(self) -> None:
        """From any thread: make the training group's collectives raise, those under way too."""

    def leave(self) -> None:
        """Tell the other ranks that this one's fit has ended well."""

    def close(self) -> None: ...
