"""The handling of a long wait that is not proven to be a deadlock. It never ends the job."""

from __future__ import annotations

import json
from collections.abc import Collection

from lightning_gradguard.distributed import waits
from lightning_gradguard.distributed.communicator import Communicator
from lightning_gradguard.distributed.deadlock import DeadlockVote
from lightning_gradguard.finding import text
from lightning_gradguard.report.publisher import say
from lightning_gradguard.source.stack import Frame, Locator

_MOST_SPEAKERS = 8  # of the ranks that wait, and of those that are busy
_OUT_OF_STEP = "the ranks do not step their optimizers at the same points"


class Stalls:
    """Ends a wait that the guard itself causes. After ``patience`` seconds of any other, prints where the rank is."""

    def __init__(self, peers: Communicator, vote: DeadlockVote, locator: Locator, patience: float) -> None:
        assert peers.board is not None
        self._peers, self._vote, self._locator, self._patience = peers, vote, locator, patience
        self._board, self._has_spoken = peers.board.under("stalls"), False
        self.has_ended = False  # this rank's training, so that the store's host may have gone

    def on_stall(self, thread: int, callers: Collection[Frame], seconds: float, *, is_behind: bool) -> None:
        """Handle a stall of the training ``thread``. The watchdog's thread calls this for as long as it lasts.

        The rank ``is_behind`` if it has a collective that has not finished.
        """
        peers, board = self._peers, self._board
        position = [peers.exchanges, peers.collectives_begun()]
        if is_waiting := peers.is_exchanging:
            board.post("exchange", json.dumps(position))
        elif (is_waiting := is_behind or waits.is_communicating(thread)) and (
            posted := board.read("exchange")
        ) is not None:
            exchanges, collectives = json.loads(posted)
            if position[0] < exchanges and position[1] > collectives:  # that rank waits for us, and we for it
                peers.give_up(_OUT_OF_STEP)
        if self._has_spoken or seconds < self._patience:
            return
        if is_waiting or (not self.has_ended and board.has("waiting")):
            self._has_spoken = True
            if board.add("waiting" if is_waiting else "busy") <= _MOST_SPEAKERS:
                self._speak(thread, callers, f"has {'waited' if is_waiting else 'been busy'} for {seconds:.0f} s")

    def _speak(self, thread: int, callers: Collection[Frame], state: str) -> None:
        stack = waits.stack_of(thread, callers)
        span = self._locator.span(stack, "")
        place = f" in `{stack.frames[0].code.co_name}`" if stack.frames else ""
        place += f", at {text.location(span)}" if span is not None and span.line else ""
        left = self._vote.first_to_leave()
        others = "" if left is None else f", and rank {left.rank} has ended its fit"
        say(
            text.printable(f"gradguard: rank {self._peers.rank} {state}{place}{others}; the job is left to go on")
            + "\n"
        )
