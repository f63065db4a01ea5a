"""Agreement among ranks, on a channel of the guard's own.

Numbers go over gloo links, whatever the training backend: on the training group they could pair up with a peer's
gradient bucket. Everything else goes through the job's key-value store, where no rank can be left waiting.
"""

from __future__ import annotations

import contextlib
import hashlib
import math
import operator
from collections.abc import Sequence

import torch.distributed as dist

from lightning_gradguard.distributed import roll_call, route, sharing
from lightning_gradguard.distributed.board import Board, wait_until
from lightning_gradguard.distributed.communicator import ChannelLost, Communicator, PeerFailed, PeerLeft
from lightning_gradguard.distributed.links import Combine, Links
from lightning_gradguard.distributed.watchdog import Watchdog
from lightning_gradguard.finding import Finding, cause_key
from lightning_gradguard.replay.collectives import Gather
from lightning_gradguard.replay.replayable import Moment
from lightning_gradguard.serialization import from_json, to_json
from lightning_gradguard.support import distributed_private, words

_OPENING = 30.0  # seconds
_UNANNOUNCED = 5.0  # seconds to wait for ranks that may not have the guard at all
_GRACE = 2.0  # seconds for peers to fail by themselves, or to collect the finding
_STALL = 1.0  # seconds without a collective, after which a rank asks whether a peer has given up
_CHOOSING, _POSTING, _SETTLING = -1, -2, -3  # exchange ids


class GlooCommunicator(Communicator):
    """A communicator over gloo links and the job's store.

    ``patience`` is how long, in seconds, a rank waits for the others before it goes on alone.
    """

    def __init__(self, patience: float) -> None:
        super().__init__(dist.get_rank(), dist.get_world_size())
        self._patience = patience
        self._group: object = dist.group.WORLD
        self._backends: list[object] | None = None
        self._board = Board(distributed_private.default_store())
        self.traffic = self._board.traffic
        self._claims: Board | None = None
        self._links: Links | None = None
        self._closed: Links | None = None  # kept for the sake of their buffers
        self._round = self._exchanges = 0
        self._sharing: sharing.Sharing | None = None
        self._won: str | None = None  # the key of this rank's finding, if that was the last one chosen
        self._watchdog: Watchdog | None = None

    def open(self, *, announced: bool = False) -> None:
        """Connect to the other ranks, or raise `ChannelLost`.

        ``announced`` says that the ranks have called `roll_call.announce`, and passed a barrier since.
        """
        excuse = None
        try:
            way = route.Route(self._board)
            route.device_for(way.own_address)
        except Exception as error:
            excuse = f"rank {self.rank} could not listen ({words.first_line(error)})"
        seconds = max(_OPENING, self._patience) if announced else _UNANNOUNCED
        board = self._board.under(roll_call.ANNOUNCED) if announced else self._board
        try:
            session = roll_call.call_roll(
                board, self.rank, self.world_size, seconds, announced=announced, excuse=excuse
            )
        except roll_call.Refused as refusal:
            self._claims = refusal.session
            raise
        except RuntimeError as error:
            raise ChannelLost(f"the job's store did not answer ({words.first_line(error)})") from error
        self.board = self._board = self._claims = session
        # NCCL raises nothing when a peer leaves: the next wait for the GPU lasts until this rank aborts too.
        self._watchdog = Watchdog.for_methods(self.collectives_begun, _STALL, self._abort_if_abandoned)
        try:
            links = Links(session, self.rank, self.world_size, self._patience, self._look_up)
            links.open(route.device_for(way.agree(session, self.world_size, _OPENING)), _OPENING)
        except Exception as error:
            self._lose()
            raise ChannelLost(f"no gloo link could be opened ({words.first_line(error)})") from error
        self._links = links

    @property
    def in_agreement(self) -> bool:
        return self._links is not None

    @property
    def is_exchanging(self) -> bool:
        return (links := self._links) is not None and links.is_waiting

    @property
    def exchanges(self) -> int:
        return self._exchanges

    @property
    def has_outlived_group(self) -> bool:
        return dist.group.WORLD is not self._group

    def collectives_begun(self) -> int:
        if self._backends is None:
            self._backends = distributed_private.backends_of(self._group)
        return sum(map(distributed_private.collectives_begun, self._backends))

    def total(self, values: Sequence[float], exchange_id: int) -> Sequence[float]:
        return values if self._links is None else self._reduce(values, exchange_id, _sum)

    def _reduce(self, values: Sequence[float], exchange_id: int, combine: Combine) -> list[float]:
        assert self._links is not None
        self._exchanges += 1
        try:
            return self._links.reduce(values, exchange_id, combine)
        except ChannelLost as error:
            self._lose()
            with contextlib.suppress(RuntimeError):
                if self._board.has("left"):
                    raise PeerLeft from error
            raise

    def _look_up(self) -> None:
        """Raise if the store says that another rank has failed or given up, or if the store is gone."""
        try:
            failure, why = self._board.read("failure"), self._board.read("lost")
        except RuntimeError:
            failure, why = None, b""
        if failure is not None:
            self._close_links()
            raise PeerFailed(from_json(failure))
        if why is not None:
            raise ChannelLost(why.decode() or "another rank did not answer")

    def give_up(self, why: str) -> None:
        with contextlib.suppress(RuntimeError):
            self._board.post_first("lost", why)

    def from_first(self, text: str) -> str:
        with contextlib.suppress(RuntimeError):
            if self.board is not None and self.rank == 0:
                self.board.post("from first", text)
            elif self.board is not None and (first := self.board.await_value("from first", _OPENING)) is not None:
                return first.decode()
        return text

    def begin_round(self) -> None:
        self._round += 1
        if self.in_agreement and self.world_size <= sharing.MOST_RANKS:
            self._sharing = sharing.Sharing(self._board, self._round, self.rank, self._patience)

    def gather_for(self, moment: Moment) -> Gather | None:
        return self._sharing.gather_for(moment) if self._sharing is not None and self.in_agreement else None

    def choose(self, finding: Finding | None) -> Finding | None:
        shared, self._sharing = self._sharing, None
        if not self.in_agreement:
            return finding
        if shared is not None:
            shared.finish()
        try:
            return self._best_of(finding, shared)
        except (PeerFailed, RuntimeError) as error:
            self._lose()
            raise ChannelLost("another rank did not finish its diagnosis") from error

    def _best_of(self, finding: Finding | None, shared: sharing.Sharing | None) -> Finding | None:
        has_none, *_, winner = self._reduce([finding is None, *_sort_key(finding), self.rank], _CHOOSING, _least)
        # Every rank has now left the last round and this one's replays, so their keys can go.
        if shared is not None:
            shared.clear()
        if self._won is not None:
            self._board.delete(self._won)
        key, self._won = f"finding/{self._round}", None
        if has_none:
            return None
        if finding is not None and winner == self.rank:
            self._board.post(key, to_json(finding))
            self._won = key
        self._reduce((), _POSTING, _sum)  # which spares the store every rank's polling
        return from_json(self._board.read(key) or b"")

    def settle(self) -> None:
        if self.in_agreement:
            try:
                self._reduce((), _SETTLING, _sum)
            except PeerFailed as error:
                raise ChannelLost("another rank has stopped") from error

    def claim(self, finding: Finding) -> bool:
        digest = hashlib.sha256(repr(cause_key(finding)).encode()).hexdigest()
        try:
            return self._claims is None or self._claims.add(f"claim/{digest}") == 1
        except RuntimeError:
            return True

    def all_say(self, statement: str, seconds: float | None) -> bool:
        if (board := self.board) is None:  # nobody can be asked, and a doubt is no reason to stop
            return True
        board.add(statement)
        return wait_until(lambda: board.count(statement) >= self.world_size, seconds or self._patience)

    def begin_failure(self) -> None:
        self._count_looking(1)

    def cancel_failure(self) -> None:
        self._count_looking(-1)

    def _count_looking(self, change: int) -> None:
        with contextlib.suppress(RuntimeError):
            if self.board is not None:
                self.board.add("looking", change)

    def end_failure(self, finding: Finding | None) -> Finding | None:
        if (board := self.board) is None:
            return finding
        try:
            if finding is not None and finding.certainty != "unlocated":
                board.post_first("failure", to_json(finding))
            board.add("looking", -1)
            wait_until(lambda: board.has("failure") or board.count("looking") <= 0, self._patience)
            if finding is not None:
                return from_json(board.post_first("failure", to_json(finding)))
            posted = board.await_value("failure", 0.2)
        except RuntimeError:
            return finding
        return None if posted is None else from_json(posted)

    def release(self, *, abort: bool) -> None:
        if (board := self.board) is None:
            return

        def all_released() -> bool:
            return board.count("released") >= self.world_size

        with contextlib.suppress(RuntimeError):
            board.add("released")
            if not abort or wait_until(all_released, _GRACE):
                return
            # The peers go first: NCCL's watchdog kills a process whose connection is broken for it, and each must
            # know of the abort before its collective ends.
            self._stop_watching()
            board.post("abandoned")
            wait_until(all_released, 2 * _GRACE)
            self.abort()
            wait_until(all_released, _GRACE)  # this process may be the store's host

    def abort(self) -> None:
        self.is_aborted = True
        self.before_abort()
        with contextlib.suppress(RuntimeError):
            distributed_private.abort_gloo_groups()
        with contextlib.suppress(RuntimeError):
            distributed_private.abort_nccl_groups()

    def _abort_if_abandoned(self, stalled: float) -> bool:
        if abandoned := self._board.has("abandoned"):
            self.abort()
        return abandoned

    def leave(self) -> None:
        with contextlib.suppress(RuntimeError):
            if self.board is not None:
                self.board.post("left")
        self._stop_watching()  # the store's host may end before this rank does
        self._close_links()

    def close(self) -> None:
        self._stop_watching()
        self._close_links()
        # The process group and its store must be free to go.
        self._group, self._backends = None, []
        self._board.close()

    def _stop_watching(self) -> None:
        if self._watchdog is not None:
            self._watchdog.stop()

    def _close_links(self) -> None:
        if self._links is not None:
            self._closed, self._links = self._links, None
            self._closed.close()

    def _lose(self) -> None:
        self.give_up("")
        self._close_links()


def _sum(mine: Sequence[float], theirs: Sequence[float]) -> list[float]:
    return list(map(operator.add, mine, theirs))


def _least(mine: Sequence[float], theirs: Sequence[float]) -> list[float]:
    return min(list(mine), list(theirs))


def _sort_key(finding: Finding | None) -> tuple[float, ...]:
    """Return a sort key under which the best finding is lowest: located, from real data, early, and upstream."""
    if finding is None:
        return (0,) * 8
    loss = finding.evidence.get("loss")
    return (
        bool(finding.evidence.get("received")),
        finding.certainty == "unlocated",
        bool(finding.evidence.get("guessed")),
        ("error", "warning", "info").index(finding.severity),
        finding.epoch or 0,
        finding.batch_idx or 0,
        finding.kind == "nonfinite_backward",
        -abs(loss) if isinstance(loss, float) and math.isfinite(loss) else 0,
    )
