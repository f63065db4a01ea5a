"""Non-blocking access to the guard's keys in the job's key-value store."""

from __future__ import annotations

import socket
import time
import zlib
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

_TRUSTED = 0.3  # seconds after a request, for which the store's host is taken to be there
_PAUSES = 0.002, 0.25  # seconds between looks at the store: the first and the longest


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    """Poll until ``condition`` holds, and return False on timeout.

    The interval doubles, so that many ranks that wait long do not swamp the store.
    """
    end, (pause, longest) = time.monotonic() + seconds, _PAUSES
    while not condition():
        if time.monotonic() > end:
            return False
        time.sleep(pause)
        pause = min(2 * pause, longest)
    return True


class _Connection:
    """A handle on the job's store, valid until the guard closes it or the store's host exits."""

    def __init__(self, store: Any) -> None:
        self.store, self._last_used = store, time.monotonic()
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        self.address: tuple[str, int] | None = (store.host, store.port) if isinstance(store, dist.TCPStore) else None

    def get(self) -> Any:
        """Return the store, or raise `RuntimeError` if it is gone.

        After a pause, probe the port first: a request to a host that has exited makes torch print C++ stack traces.
        """
        before, self._last_used = self._last_used, time.monotonic()
        if self.store is not None and self.address is not None and self._last_used - before > _TRUSTED:
            try:
                socket.create_connection(self.address, timeout=1).close()
            except ConnectionRefusedError:
                self.store = None
            except OSError:
                pass  # torch knows better than this what to make of a slow network
        if (store := self.store) is None:
            raise RuntimeError("the job's store has gone")
        return store


class Board:
    """A view of the store's keys under one prefix.

    No request blocks on a missing key, and each raises `RuntimeError` once the store's host has gone. ``traffic``
    counts the requests, and the bytes of the values in them.
    """

    def __init__(self, store: Any, prefix: str = "lightning_gradguard", traffic: Counter[str] | None = None) -> None:
        self._connection, self.prefix = store if isinstance(store, _Connection) else _Connection(store), prefix
        self.traffic = Counter[str]() if traffic is None else traffic

    @property
    def store(self) -> Any:
        return self._connection.get()

    @property
    def host(self) -> str | None:
        """The host name of the store, or None if it is not a `TCPStore`."""
        return None if self._connection.address is None else self._connection.address[0]

    def close(self) -> None:
        """Release the store, for this board and all that share its connection."""
        self._connection.store = None

    def under(self, name: str) -> Board:
        return Board(self._connection, f"{self.prefix}/{name}", self.traffic)

    def has(self, key: str) -> bool:
        return bool(self.store.check([self._request(key)]))

    def add(self, key: str, amount: int = 1) -> int:
        return int(self.store.add(self._request(key), amount))

    def count(self, key: str) -> int:
        return self.add(key, 0)

    def delete(self, key: str) -> bool:
        """Delete a key, and return whether it existed."""
        return bool(self.store.delete_key(self._request(key)))

    def post(self, key: str, value: str | bytes = "") -> None:
        """Set a key, and return once every rank can read it."""
        self.store.set(self._request(key), self._packed(value))
        self.has(key)  # a `TCPStore` does not acknowledge `set`, but it answers one client's requests in order

    def post_first(self, key: str, value: str | bytes) -> bytes:
        """Set a key unless it is already set, and return the value that it then has."""
        return self._unpacked(self.store.compare_set(self._request(key), "", self._packed(value)))

    def read(self, key: str) -> bytes | None:
        """Return a key's value, or None if it is not set. No other rank may delete the key meanwhile."""
        return self._unpacked(self.store.get(self._request(key))) if self.has(key) else None

    def await_value(self, key: str, seconds: float) -> bytes | None:
        return self.read(key) if wait_until(lambda: self.has(key), seconds) else None

    def _request(self, key: str) -> str:
        self.traffic["store requests"] += 1
        return f"{self.prefix}/{key}"

    def _packed(self, value: str | bytes) -> bytes:
        packed = zlib.compress(value.encode() if isinstance(value, str) else value, 1)
        self.traffic["store bytes"] += len(packed)
        return packed

    def _unpacked(self, packed: bytes) -> bytes:
        self.traffic["store bytes"] += len(packed)
        return zlib.decompress(packed)
