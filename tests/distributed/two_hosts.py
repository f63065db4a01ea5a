"""Two ranks on two hosts, which are network namespaces joined by a cable: ``unshare -rn python two_hosts.py``.

The first hosts the store and knows it as localhost. Only the training group is told which interface to use, as it is
under NCCL.
"""

import ctypes
import os
import subprocess

import torch.distributed as dist

from lightning_gradguard.distributed.gloo import GlooCommunicator

NEW_NETWORK = 0x40000000
ADDRESSES = ["10.9.0.1", "10.9.0.2"]


def ip(*commands):
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)


def run(rank):
    ip("link set lo up", f"address add {ADDRESSES[rank]}/24 dev cable{rank}", f"link set cable{rank} up")
    os.environ |= {"MASTER_ADDR": ADDRESSES[0] if rank else "localhost", "MASTER_PORT": "29500"}
    os.environ["GLOO_SOCKET_IFNAME"] = f"cable{rank}"
    dist.init_process_group("gloo", rank=rank, world_size=2)
    del os.environ["GLOO_SOCKET_IFNAME"]
    peers = GlooCommunicator(patience=20)
    peers.open()
    os.write(1, f"rank {rank}: {peers.total([rank + 1], 0)}\n".encode())
    dist.barrier()


if __name__ == "__main__":
    moved, plugged = os.pipe(), os.pipe()
    if (child := os.fork()) == 0:
        os.close(plugged[1])
        assert ctypes.CDLL(None).unshare(NEW_NETWORK) == 0
        os.write(moved[1], b".")
        assert os.read(plugged[0], 1)
        run(1)
        os._exit(0)
    os.close(moved[1])
    assert os.read(moved[0], 1)
    ip(f"link add cable0 type veth peer name cable1 netns {child}")
    os.write(plugged[1], b".")
    run(0)
    os.waitpid(child, 0)
