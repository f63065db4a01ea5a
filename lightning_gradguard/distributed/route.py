"""Choosing the network interface of the guard's links.

Left to itself, gloo takes whatever the host's name resolves to, which is often the loopback interface.
"""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
from typing import Any

import torch.distributed as dist

from lightning_gradguard.distributed.board import Board, wait_until


def device_for(address: str | None) -> Any:
    """Create a gloo device on the interface that `GLOO_SOCKET_IFNAME` names, or else at ``address``."""
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        return dist.ProcessGroupGloo.create_device(interface=interface)
    if address is None:
        return dist.ProcessGroupGloo.create_default_device()
    return dist.ProcessGroupGloo.create_device(hostname=address)


class Route:
    """The network route from this host to the job's store, which every rank can reach."""

    def __init__(self, board: Board) -> None:
        self._ends = None if board.host is None else _ends_of_route(board.host)

    @property
    def own_address(self) -> str | None:
        return None if self._ends is None else self._ends[0]

    @property
    def is_loopback(self) -> bool:
        """Whether the route uses a loopback address, as it may on the store's own host. Other hosts cannot use it."""
        return self._ends is not None and ipaddress.ip_address(self._ends[0]).is_loopback

    def agree(self, session: Board, size: int, seconds: float) -> str | None:
        """Return the address on which this rank should listen. All ranks must call this."""
        if self._ends is not None and not self.is_loopback:
            session.post_first("store address", self._ends[1])
        session.add("routed")
        if self.is_loopback:
            wait_until(lambda: session.has("store address") or session.count("routed") >= size, seconds)
            if (public := session.read("store address")) is not None:
                self._ends = _ends_of_route(public.decode()) or self._ends
        return self.own_address


def _ends_of_route(host: str) -> tuple[str, str] | None:
    """Return the local and remote addresses of the route to ``host``. Connecting a datagram socket sends nothing."""
    with contextlib.suppress(OSError):
        # gloo cannot pair ranks of two address families, so all prefer the same one.
        for family, kind, _, _, target in sorted(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                return probe.getsockname()[0], probe.getpeername()[0]
    return None
