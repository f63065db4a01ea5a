"""Reducing a row of numbers over all ranks by recursive doubling, on gloo groups of two ranks each.

gloo's own all-reduce is a ring, with two hops for each rank, and one group of all ranks connects each to every other.
"""

from __future__ import annotations

import contextlib
from array import array
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lightning_gradguard.distributed.board import Board
from lightning_gradguard.distributed.communicator import ChannelLost
from lightning_gradguard.support import distributed_private

# It must give the same on both ranks of a link, which pass it their rows in opposite orders.
Combine = Callable[[Sequence[float], Sequence[float]], Sequence[float]]

# gloo aborts the process when two ranks send different sizes, so the first message always has this many numbers.
_FRAME = 32
_HEAD = 3  # leading numbers: the exchange_id, the row's length, and a mismatch that some rank has met
_MISMATCHES = {
    1: "the ranks' numbers differ in length, as they do when their modules or their guards' options differ",
    2: "the ranks do not step their optimizers at the same points",
}
_SLICES = timedelta(seconds=0.5), timedelta(seconds=2)  # of a wait: the first and the longest


def partners(rank: int, size: int) -> list[int]:
    """Return the ranks that ``rank`` has a link to.

    A rank beyond the largest power of two has a single partner, which takes part in the reduction on its behalf.
    """
    core = 1 << (size.bit_length() - 1)
    if rank >= core:
        return [rank - core]
    return [rank + core] * (rank + core < size) + [rank ^ (1 << bit) for bit in range(core.bit_length() - 1)]


class _Buffers:
    """The send and receive buffers of one hop, as arrays and as tensors over the same memory."""

    def __init__(self, length: int) -> None:
        self.sent, self.received = array("d", [0.0] * 2 * length), array("d", [0.0] * 2 * length)
        self.tensors = [torch.frombuffer(values, dtype=torch.float64) for values in (self.received, self.sent)]


class Links:
    """One rank's gloo connections to its partners.

    ``look_up`` is called while a partner is late, and raises if there is no point in waiting.
    """

    def __init__(self, board: Board, rank: int, size: int, patience: float, look_up: Callable[[], None]) -> None:
        self._board, self._rank, self._size, self._look_up = board, rank, size, look_up
        self._core = 1 << (size.bit_length() - 1)
        self._groups: dict[int, Any] = {}
        # Kept past the groups' end. If gloo's thread were left to free them it would need the GIL, which torch 2.6
        # holds while it waits for that thread.
        self._buffers: dict[int, _Buffers] = {}
        self._options = dist.AllToAllOptions()
        self._options.timeout = timedelta(seconds=patience)
        self.is_waiting = False

    def open(self, device: Any, seconds: float) -> None:
        # Not through `new_group`, which every rank must call for every group, and which debug settings wrap.
        for peer in partners(self._rank, self._size):
            low, high = sorted((self._rank, peer))
            store = dist.PrefixStore(f"{self._board.prefix}/link/{low}-{high}", self._board.store)
            self._groups[peer] = distributed_private.gloo_pair(store, int(self._rank == high), device, seconds)

    def reduce(self, values: Sequence[float], exchange_id: int, combine: Combine) -> list[float]:
        """Combine ``values`` over all ranks, and return a result that is the same on each, bit for bit.

        All ranks raise `ChannelLost` if their exchange ids or lengths differ.
        """
        room = _FRAME - _HEAD

        def checked(mine: Sequence[float], theirs: Sequence[float]) -> Sequence[float]:
            mismatch = max(mine[2], theirs[2], mine[1] != theirs[1], 2 * (mine[0] != theirs[0]))
            return [mine[0], mine[1], mismatch, *combine(mine[_HEAD:], theirs[_HEAD:])]

        frame = [exchange_id, len(values), 0, *values[:room], *[0.0] * (room - len(values))]
        _, _, mismatch, *first = self._spread(frame, checked)
        if mismatch:
            raise ChannelLost(_MISMATCHES[int(mismatch)])
        return first[: len(values)] if len(values) <= room else [*first, *self._spread(values[room:], combine)]

    def close(self) -> None:
        """Drop the groups. Break their connections first if an exchange is pending, or they would wait for it."""
        groups, self._groups = self._groups, {}
        for group in groups.values() if self.is_waiting else ():
            distributed_private.break_connections(group)
        self.is_waiting = False

    def _spread(self, row: Sequence[float], combine: Combine) -> Sequence[float]:
        if self._rank >= self._core:
            self._swap(self._rank - self._core, row)
            return self._swap(self._rank - self._core, row)
        for peer in self._groups:
            row = combine(row, self._swap(peer, row))
        if self._rank + self._core < self._size:
            self._swap(self._rank + self._core, row)
        return row

    def _swap(self, peer: int, row: Sequence[float]) -> Sequence[float]:
        length, traffic = len(row), self._board.traffic
        buffers = self._buffers.get(length) or self._buffers.setdefault(length, _Buffers(length))
        buffers.sent[:] = array("d", row) * 2  # one half stays here
        traffic["messages"] += 1
        traffic["bytes"] += length * buffers.sent.itemsize
        self.is_waiting = True
        self._complete(self._groups[peer].alltoall_base(*buffers.tensors, [], [], self._options))
        self.is_waiting = False
        return buffers.received[length:] if peer > self._rank else buffers.received[:length]

    def _complete(self, work: Any) -> None:
        pause, longest = _SLICES
        while True:
            with contextlib.suppress(RuntimeError):
                work.wait(pause)
                return
            if has_ended := work.is_completed():
                with contextlib.suppress(RuntimeError):
                    work.wait()  # it may have finished just as the slice ran out
                    return
            self._look_up()
            if has_ended:
                raise ChannelLost("another rank did not answer")
            pause = min(2 * pause, longest)
