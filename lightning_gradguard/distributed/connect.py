"""Opening the ranks' channel."""

from __future__ import annotations

import contextlib

import torch

from lightning_gradguard.distributed import roll_call
from lightning_gradguard.distributed.board import Board
from lightning_gradguard.distributed.communicator import ChannelLost, Communicator
from lightning_gradguard.options import Policy
from lightning_gradguard.support import distributed_private
from lightning_gradguard.support.private import MissingName

_SLACK = 5.0  # seconds that a rank waits for its peers, beyond two diagnoses


class Late(ChannelLost):
    """Some rank is slow to start. The ranks try again once they have taken a step together."""


def _has_peers(world_size: int) -> bool:
    return world_size > 1 and torch.distributed.is_available() and torch.distributed.is_initialized()


def announce(world_size: int) -> bool:
    """Say that this rank has the guard, where a barrier will follow before `connect`. Returns whether it could."""
    with contextlib.suppress(RuntimeError, MissingName):
        if _has_peers(world_size):
            roll_call.announce(
                Board(distributed_private.default_store()).under(roll_call.ANNOUNCED), torch.distributed.get_rank()
            )
            return True
    return False


def connect(
    policy: Policy, rank: int, world_size: int, *, announced: bool = False
) -> tuple[Communicator, Exception | None]:
    """The channel, and why it leads nowhere if it could not be opened."""
    peers = Communicator(rank, world_size)
    if _has_peers(world_size):
        from lightning_gradguard.distributed.gloo import GlooCommunicator

        try:
            peers = gloo = GlooCommunicator(2 * max(guard.time_limit for guard in policy.guards) + _SLACK)
            gloo.open(announced=announced)
        except (ChannelLost, MissingName) as error:
            return peers, error
    return peers, None


def connect_loop(policy: Policy, *, with_peers: bool, announced: bool) -> tuple[Communicator, Exception | None]:
    """Like `connect`, for a plain loop, which has no barrier before its first step."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return Communicator(), None
    rank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    if not with_peers:
        return Communicator(rank, world_size), None
    peers, lost = connect(policy, rank, world_size, announced=announced)
    if isinstance(lost, roll_call.TimedOut) and not announced and announce(world_size):
        return peers, Late(str(lost))
    return peers, lost
