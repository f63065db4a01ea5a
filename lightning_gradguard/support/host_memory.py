"""How much of the host's memory this process may take."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def share_of_host_memory() -> float:
    """Return half of the bytes that are free, divided among the ranks on this host."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("WORLD_SIZE") or 1)
    return float(min([psutil.virtual_memory().available, *_free_in_control_groups()])) / 2 / ranks


def _free_in_control_groups() -> Iterator[int]:
    """Yield what is left under each limit that a container or a job scheduler has set, which psutil does not see."""
    with contextlib.suppress(OSError):
        own = Path(_MEMBERSHIP.read_text().rpartition("::/")[2].strip())
        for group in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # "max" means no limit
                used = (_GROUPS / group / "memory.stat").read_text().split()
                yield int((_GROUPS / group / "memory.max").read_text()) - int(used[used.index("anon") + 1])
