"""Deadlock detection through the store: every rank is waiting, and two of them wait for different things."""

from __future__ import annotations

import json
import time

from lightning_gradguard.distributed.board import Board
from lightning_gradguard.distributed.waits import Wait, are_mismatched, block_each_other

_CONFIRMATION = 1.5  # seconds for which a rank must go on waiting, once it has seen that all do
_PROOFS = {"calls": block_each_other, "records": are_mismatched}


class DeadlockVote:
    """One rank's part in the vote on whether the job is deadlocked.

    Votes are counted by round, and a rank that makes progress begins a new round. So a deadlock needs a time at which
    all ranks were waiting, and a rank that has no collective under way, or has left, never votes. Each call makes a few
    store requests, whatever the world size.
    """

    def __init__(self, board: Board, size: int) -> None:
        self._board, self._size = board.under("waits"), size
        self._round: int | None = None  # in which this rank is counted
        self._group = ""  # of its wait in that round
        self._all_since: float | None = None
        self.has_confirmed = False

    def cast(self, wait: Wait) -> tuple[Wait, Wait] | None:
        """Vote that this rank is waiting, and return two conflicting waits once a deadlock is certain.

        Call this repeatedly for as long as the rank waits.
        """
        board = self._board
        if self.has_confirmed and (outcome := self.outcome()) is not None:
            return outcome
        number = board.count("round")
        for key in {"first", f"first on {wait.group}"}:
            first = _load(board.post_first(f"{number}/{key}", _dump(wait)))
            for proof, holds in _PROOFS.items():
                if holds(first, wait):
                    board.post_first(f"{number}/{proof}", json.dumps(sorted([first, wait])))
        if number != self._round:
            self._round, self._group, self._all_since, self.has_confirmed = number, wait.group, None, False
            board.add(f"{number}/blocked", int(wait.is_blocked))
            board.add(f"{number}/waiting")
        if board.count(f"{number}/waiting") < self._size or (pair := self._proven(number)) is None:
            return None
        self._all_since = self._all_since or time.monotonic()
        if not self.has_confirmed and time.monotonic() - self._all_since >= _CONFIRMATION:
            self.has_confirmed = True
            board.add(f"{number}/confirmed")
        if self.has_confirmed and board.count(f"{number}/confirmed") >= self._size:
            board.post_first(f"{number}/outcome", pair)
            return self.outcome()
        return None

    def _proven(self, number: int) -> bytes | None:
        """Return the two waits that prove a deadlock, given that all ranks wait; or None."""
        # A rank that only has a collective under way may be at work, and yet free those that are blocked.
        all_blocked = self._board.count(f"{number}/blocked") >= self._size
        return (self._board.read(f"{number}/calls") if all_blocked else None) or self._board.read(f"{number}/records")

    def outcome(self) -> tuple[Wait, Wait] | None:
        """Return the conflicting waits of the round that this rank has confirmed, or None if it is undecided.

        A peer may have learnt the result first, and acted on it.
        """
        text = self._board.read(f"{self._round}/outcome") if self.has_confirmed else None
        if text is None:
            return None
        one, other = json.loads(text)
        return Wait(*one), Wait(*other)

    def withdraw(self) -> None:
        """Withdraw this rank's vote because it has made progress, which begins a new round."""
        if self._round is not None:
            number, self._round, self.has_confirmed = self._round, None, False
            self._board.add("round")
            for key in ("first", f"first on {self._group}", "blocked", "waiting"):
                self._board.delete(f"{number}/{key}")

    def first_to_leave(self) -> Wait | None:
        text = self._board.read("first to leave")
        return None if text is None else _load(text)

    def leave(self, wait: Wait) -> bool:
        """Record that this rank's fit is over, and return whether it is the first rank to finish."""
        self.withdraw()
        return _load(self._board.post_first("first to leave", _dump(wait))) == wait


def _dump(wait: Wait) -> str:
    return json.dumps(wait)


def _load(text: bytes) -> Wait:
    return Wait(*json.loads(text))
