"""Settings that keep the ranks of a job on this machine's loopback interface."""

from __future__ import annotations

import socket
import sys

ADDRESS = "127.0.0.1"
GLOO_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((ADDRESS, 0))
        return int(probe.getsockname()[1])


def torchrun(ranks: int) -> list[str]:
    options = [f"--nproc-per-node={ranks}", f"--master-addr={ADDRESS}", f"--master-port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", *options]
