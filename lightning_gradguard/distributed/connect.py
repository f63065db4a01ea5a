"""Opening the guard's channel between the ranks."""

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
    """Record in the store that this rank has the guard, and return whether that worked.

    A barrier must follow before `connect`.
    """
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
    """Open the channel to the other ranks. Return the communicator, and the error if it could not be connected."""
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
    """Open the channel as `connect` does, for a plain loop, which has no barrier before its first step."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return Communicator(), None
    rank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    if not with_peers:
        return Communicator(rank, world_size), None
    peers, lost = connect(policy, rank, world_size, announced=announced)
    if isinstance(lost, roll_call.TimedOut) and not announced and announce(world_size):
        return peers, Late(str(lost))
    return peers, lost
