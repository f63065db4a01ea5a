"""Opening the ranks' channel."""

from __future__ import annotations

import torch

from lightning_gradguard.distributed.communicator import ChannelLost, Communicator
from lightning_gradguard.options import Policy
from lightning_gradguard.support.private import MissingName

_SLACK = 5.0  # seconds that a rank waits for its peers, beyond two diagnoses


def connect(policy: Policy, rank: int, world_size: int) -> tuple[Communicator, Exception | None]:
    """The channel, and why it leads nowhere if it could not be opened."""
    peers = Communicator(rank, world_size)
    if world_size > 1 and torch.distributed.is_available() and torch.distributed.is_initialized():
        from lightning_gradguard.distributed.gloo import GlooCommunicator

        try:
            peers = gloo = GlooCommunicator(2 * max(guard.time_limit for guard in policy.guards) + _SLACK)
            gloo.open()
        except (ChannelLost, MissingName) as error:
            return peers, error
    return peers, None
