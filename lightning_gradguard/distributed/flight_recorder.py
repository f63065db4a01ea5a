"""This rank's unfinished collectives, from torch's flight recorder, wherever its training thread may be.

Under NCCL a collective returns at once, and the thread waits later, in some read of the device.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from lightning_gradguard.support import distributed_private

# Backends have several names for each. The first match counts: NCCL's barrier is an `all_reduce`.
_OPERATIONS = ("reduce_scatter", "all_reduce", "all_gather", "all_to_all", "broadcast", "barrier", "gather", "scatter")
_OF_ONE_SIZE = ("all_reduce", "broadcast")


class Unfinished(NamedTuple):
    """A collective that this rank has begun. Its ``key`` names the same one on every rank of its group."""

    key: str
    operation: str
    signature: str  # what must be equal on those ranks
    lines: list[tuple[str, str, int]]  # the file, function and line of each frame that began it, innermost first


class FlightRecorder:
    """Reads the oldest unfinished collective of each group. A torch that keeps no record gives none."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[object, list[Unfinished]]] = {}  # by backend, with the counts they were read at

    def unfinished(self) -> list[Unfinished]:
        """Return each backend's in the order in which they were begun. Safe from any thread."""
        for backend in ("gloo", "nccl"):
            with contextlib.suppress(LookupError, TypeError):  # another release's record may have other fields
                self._read(backend)
        return [each for _, collectives in self._known.values() for each in collectives]

    def _read(self, backend: str) -> None:
        counts = distributed_private.flight_record(backend, entries=False).get("pg_status", {})
        if backend not in self._known or self._known[backend][0] != counts:
            self._known[backend] = counts, []
            if any(each["last_enqueued_collective"] != each["last_completed_collective"] for each in counts.values()):
                self._known[backend][1].extend(
                    _oldest_in(backend, distributed_private.flight_record(backend, entries=True))
                )


def _oldest_in(backend: str, record: dict[str, Any]) -> Iterator[Unfinished]:
    entries = record.get("entries", ())
    # Point-to-point calls may be counted among a group's collectives, on some of its ranks only.
    done = {entry["pg_id"] for entry in entries if entry["is_p2p"] or entry["p2p_seq_id"]}
    for entry in entries:
        if entry["retired"] or entry["state"] == "completed" or entry["pg_id"] in done:
            continue
        done.add(entry["pg_id"])
        name = entry["profiling_name"].replace("_", "")
        if operation := next((each for each in _OPERATIONS if each.replace("_", "") in name), None):
            size = sum(map(math.prod, entry["input_sizes"])) if operation in _OF_ONE_SIZE else ""
            lines = [(frame["filename"], frame["name"], frame["line"]) for frame in entry.get("frames", ())]
            key = f"{backend} {entry['process_group'][0]} {entry['collective_seq_id']}"
            yield Unfinished(key, operation, f"{operation} {size}", lines)
