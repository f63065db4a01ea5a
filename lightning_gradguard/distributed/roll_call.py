"""Finding out whether every rank has the guard, and agreeing on keys that no earlier fit or attempt has used.

It needs no collective, since a rank without the guard would not join one. A restarted job keeps its store, so the
name of the session is drawn afresh by rank 0.
"""

from __future__ import annotations

import uuid

from lightning_gradguard.distributed.board import Board, wait_until
from lightning_gradguard.distributed.communicator import ChannelLost

ANNOUNCED = "announced"  # key prefix of an announced roll call, so that a late rank cannot mistake it for another

_ALL = b"all"
_SILENT = "some ranks did not answer"
_UNGUARDED = "only some ranks have the guard, so each of them decides alone"


class Refused(ChannelLost):
    """Some rank cannot join the channel. The ranks that can may still have a ``session`` in common."""

    def __init__(self, why: str, session: Board | None) -> None:
        super().__init__(why)
        self.session = session


class TimedOut(Refused):
    """Some rank has not answered, and may only be slow."""


def announce(board: Board, rank: int) -> None:
    """Record that this rank has the guard. All ranks must pass a barrier between this and `call_roll`."""
    board.post(f"present/{rank}")
    if rank == 0:
        board.post("session", uuid.uuid4().hex)


def call_roll(board: Board, rank: int, size: int, seconds: float, *, announced: bool, excuse: str | None) -> Board:
    """Check that all ranks have the guard, and return a board with fresh keys for this session.

    Either all ranks get the board or all raise `Refused`, as they do if one passes an ``excuse``. Unless the ranks have
    ``announced`` themselves, a missing one is noticed only after ``seconds``.
    """
    # Each announcement has one reader, which removes it so that a later fit cannot take it for its own.
    if announced and not board.delete(f"present/{(rank + 1) % size}"):
        excuse = _UNGUARDED
    if rank == 0 and not announced:
        board.post("session", uuid.uuid4().hex)
    session: Board | None = None

    def join() -> None:
        nonlocal session
        name = board.read("session")
        newest = None if name is None else board.under(name.decode())
        if newest is None or (session is not None and newest.prefix == session.prefix):
            return
        # A session that is complete without this rank is an earlier fit's. An announced one may be refused already.
        if (verdict := newest.read("verdict")) is None or (announced and verdict != _ALL):
            session = newest
            if excuse is not None or session.add("present") == size:
                session.post_first("verdict", excuse or _ALL)

    def is_decided() -> bool:
        if not (announced or (session is not None and session.has("verdict"))):
            join()
        return announced if session is None else session.has("verdict")

    join()
    wait_until(is_decided, seconds)
    if session is None:
        raise (Refused if excuse else TimedOut)(excuse or _UNGUARDED, None)
    if (verdict := session.post_first("verdict", f"{_SILENT} in {seconds:g} s")) != _ALL:
        raise (TimedOut if verdict.decode().startswith(_SILENT) else Refused)(verdict.decode(), session)
    return session
