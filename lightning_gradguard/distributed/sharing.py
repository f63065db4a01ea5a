"""Passing the tensors of replayed collectives among the ranks, through the store."""

from __future__ import annotations

import contextlib
from collections import Counter
from functools import partial

import torch
from torch import Tensor

from lightning_gradguard.distributed.board import Board, wait_until
from lightning_gradguard.replay.collectives import Gather
from lightning_gradguard.replay.replayable import Moment

MOST_RANKS = 16  # each rank reads every other's tensor, so in larger jobs it uses its own in their place
_LARGEST, _MOST = 2**22, 2**26  # bytes of one tensor, and of all that a rank shares in one diagnosis
_DONE = 2**62


class Sharing:
    """The tensors that the ranks share during one diagnosis, stored under the keys of its ``round``.

    A wait for a peer's tensor ends once the ``session`` has been lost or a rank has failed.
    """

    def __init__(self, session: Board, round: int, rank: int, patience: float) -> None:
        self._session, self._board = session, session.under(f"shared/{round}")
        self._rank, self._patience = rank, patience
        self._parts: dict[tuple[str, int], Tensor | None] = {}
        self._keys: set[str] = set()
        self._room = _MOST

    def gather_for(self, moment: Moment) -> Gather:
        # Every rank replays its batches in order, so one that has reached a later batch will not come back to ours.
        self._post(f"at/{self._rank}", f"{moment.epoch},{moment.batch_idx}")
        return partial(self._gather, moment, Counter[str]())

    def finish(self) -> None:
        """Tell the peers that this rank will share no more tensors."""
        self._parts = {}
        with contextlib.suppress(RuntimeError):
            self._post(f"at/{self._rank}", str(_DONE))

    def clear(self) -> None:
        """Delete this rank's keys from the store. Call this only after every rank has finished."""
        for key in self._keys:
            self._board.delete(key)

    def _gather(self, moment: Moment, calls: Counter[str], tensor: Tensor, ranks: list[int]) -> list[Tensor] | None:
        group = "-".join(map(str, ranks))
        calls[group] += 1
        name = f"{moment.epoch},{moment.batch_idx}/{group}/{calls[group]}"
        if not 0 < tensor.nbytes <= _LARGEST:
            return None
        if (key := f"{name}/{self._rank}") not in self._keys:
            if (room := self._room - tensor.nbytes) < 0:
                return None
            self._room = room
            self._post(key, tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
        parts = []
        for rank in ranks:
            if rank == self._rank:
                parts.append(tensor.clone())
            elif (part := self._part(name, rank, moment)) is not None and part.numel() == tensor.nbytes:
                parts.append(part.view(tensor.dtype).view(tensor.shape).to(tensor.device))
            else:
                return None
        return parts

    def _part(self, name: str, rank: int, moment: Moment) -> Tensor | None:
        def has_moved_on() -> bool:
            at = self._board.read(f"at/{rank}") or b"-1"
            is_later = tuple(map(int, at.split(b","))) > (moment.epoch, moment.batch_idx)
            return is_later or self._session.has("lost") or self._session.has("failure")

        if (name, rank) not in self._parts:
            self._parts[name, rank] = None
            with contextlib.suppress(RuntimeError):
                if not wait_until(lambda: self._board.has(f"{name}/{rank}") or has_moved_on(), self._patience):
                    self._patience = 0
                if (data := self._board.read(f"{name}/{rank}")) is not None:
                    self._parts[name, rank] = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        return self._parts[name, rank]

    def _post(self, key: str, value: str | bytes) -> None:
        self._keys.add(key)
        self._board.post(key, value)
