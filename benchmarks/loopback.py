"""Settings that keep the ranks of a job on this machine's loopback interface."""

from __future__ import annotations

import os
import socket
import sys

import torch

ADDRESS = "127.0.0.1"
GLOO_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((ADDRESS, 0))
        return int(probe.getsockname()[1])


def rank_environment(rank: int, ranks: int, port: int, device: str) -> dict[str, str]:
    """What torchrun would set for one rank. Where GPUs are too few, each rank is a node of its own on the first."""
    layout: dict[str, object] = {"LOCAL_RANK": rank, "GROUP_RANK": 0, "LOCAL_WORLD_SIZE": ranks}
    if device == "cuda" and torch.cuda.device_count() < ranks:
        # NCCL refuses two ranks on one GPU of one host.
        layout = {"LOCAL_RANK": 0, "GROUP_RANK": rank, "LOCAL_WORLD_SIZE": 1, "NCCL_HOSTID": f"node{rank}"}
        layout |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}
    layout |= {"RANK": rank, "WORLD_SIZE": ranks, "MASTER_ADDR": ADDRESS, "MASTER_PORT": port}
    return {name: str(value) for name, value in layout.items()} | GLOO_ENVIRONMENT | {"TORCHELASTIC_RUN_ID": "loopback"}


def placement() -> dict[str, int]:
    """The Trainer's options for the layout in this process's environment."""
    ranks, local_ranks = (int(os.environ.get(name, 1)) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    return {"devices": local_ranks, "num_nodes": ranks // local_ranks}


def torchrun(ranks: int) -> list[str]:
    options = [f"--nproc-per-node={ranks}", f"--master-addr={ADDRESS}", f"--master-port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", *options]
