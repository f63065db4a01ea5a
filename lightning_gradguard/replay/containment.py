"""Keeping a replay inside its own thread and memory. File writes are discarded, and other outside effects end it."""

from __future__ import annotations

import contextlib
import functools
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any, NoReturn

from lightning_gradguard.replay.databases import authorize_writes
from lightning_gradguard.replay.errors import ReplayRefused
from lightning_gradguard.replay.null_files import Original, discard_writes
from lightning_gradguard.support import torch_private
from lightning_gradguard.support.patches import Patches, do_nothing
from lightning_gradguard.support.private import find

_WRITES, _MOVES = "changes a file or a database", "renames, links or removes a file"
_CONNECTS, _SPAWNS, _DELEGATES = "uses a socket or a pipe", "starts a process", "works with another thread or process"

_AUDIT_EVENTS = {
    **dict.fromkeys(("open", "os.truncate", "sqlite3.connect"), _WRITES),
    **dict.fromkeys(("os.rename", "os.remove", "os.rmdir", "os.link", "os.symlink", "shutil.rmtree"), _MOVES),
    **dict.fromkeys((f"socket.{name}" for name in ("connect", "bind", "sendto", "sendmsg", "getaddrinfo")), _CONNECTS),
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.fork", "os.forkpty"), _SPAWNS),
    "os.chdir": "changes the working directory",
}
# What raises no audit event: each module's or class's methods, and what they do. Only imported ones are patched.
_ENDS_REPLAY = {
    "socket:socket": ("send sendall recv recv_into", _CONNECTS),
    "ssl:SSLSocket": ("send sendall recv recv_into", _CONNECTS),
    "multiprocessing.connection:Connection": ("send send_bytes recv recv_bytes", _CONNECTS),
    "multiprocessing.process:BaseProcess": ("start", _SPAWNS),
    "multiprocessing.queues:Queue": ("put get", _DELEGATES),
    "multiprocessing.pool:Pool": ("apply_async map map_async starmap starmap_async imap imap_unordered", _DELEGATES),
    "concurrent.futures.thread:ThreadPoolExecutor": ("submit", _DELEGATES),
    "concurrent.futures.process:ProcessPoolExecutor": ("submit", _DELEGATES),
    "asyncio:BaseEventLoop": ("call_soon_threadsafe", _DELEGATES),
    "threading:Thread": ("start", _DELEGATES),
    "threading:Event": ("set clear", _DELEGATES),
    "threading:Condition": ("notify", _DELEGATES),
    "threading:Barrier": ("wait", _DELEGATES),
    "threading:Semaphore": ("acquire __enter__ release", _DELEGATES),
    "queue:Queue": ("get", _DELEGATES),
    "h5py:Group": ("__setitem__ __delitem__ create_dataset create_group", _WRITES),
    "h5py:Dataset": ("__setitem__ resize", _WRITES),
    "pyarrow.parquet:ParquetWriter": ("__init__ write_table", _WRITES),
    "pyarrow.feather:": ("write_feather", _WRITES),
    "pyarrow.csv:": ("write_csv", _WRITES),
    "pandas:DataFrame": ("to_parquet to_feather to_orc to_hdf", _WRITES),
    "polars:DataFrame": ("write_parquet write_csv write_ipc write_json write_ndjson", _WRITES),
}
# Writers in compiled code, and the queues through which loggers feed their threads.
_MUTED = {
    "queue:Queue": "put",
    "torch.jit:RecursiveScriptModule": "save",
    "safetensors.torch:": "serialize_file",
    "safetensors.numpy:": "serialize_file",
    "cv2:": "imwrite",
    "soundfile:": "write",
}

_running: dict[int, Containment] = {}  # by thread


class _Escape(BaseException):
    """The exception that ends a replay. It is no `Exception`, which the step might catch."""


class Containment:
    """A runner of the user's code that allows no effect outside memory."""

    def __init__(self, patches: Patches, *, files_only: bool = False) -> None:
        """Install ``patches`` that act only inside `run`.

        With ``files_only`` they act at once, but only discard writes and never end anything.
        """
        self._patches = patches
        self._root: FrameType | None = None
        self._attempt: str | None = None
        discard_writes(patches, self._divert)
        self._divert(*torch_private.zip_writer(), _write_no_archive)
        for path, name in _MUTED.items():
            self._divert(_imported(path), name, do_nothing)
        if files_only:
            self._root = sys._getframe()
        else:
            self._close_exits()

    def run(self, action: Callable[[], object]) -> None:
        """Run ``action``. Raise `ReplayRefused` if it attempted an outside effect, even if it went on after that."""
        self._root, _running[threading.get_ident()] = sys._getframe(), self
        try:
            with contextlib.suppress(_Escape):
                action()
        finally:
            self._root = None
            del _running[threading.get_ident()]
            if self._attempt is not None:
                raise ReplayRefused(f"the replay was ended where the step {self._attempt}, which cannot be taken back")

    def on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            path, _, flags = arguments
            if isinstance(path, int) or path == os.devnull or not flags & (os.O_WRONLY | os.O_RDWR):
                return
        if not self._is_exempt():
            self._end(_AUDIT_EVENTS[event])

    def _close_exits(self) -> None:
        _add_audit_hook()
        for path, (names, what) in _ENDS_REPLAY.items():
            for name in names.split():
                self._divert(_imported(path), name, partial(self._end, what))
        authorize_writes(self._patches, self._may_write)
        self._divert(os, "write", self._write)
        self._divert(_imported("h5py:File"), "__init__", self._open_hdf5)
        self._divert(_imported("torch.utils.data:DataLoader"), "__iter__", self._iterate)

    def _divert(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        if owner is not None and (original := getattr(owner, name, None)) is not None:

            def diverted(*args: Any, **kwargs: Any) -> Any:
                return original(*args, **kwargs) if self._is_exempt() else around(original, *args, **kwargs)

            self._patches.set_for_thread(owner, name, diverted)

    def _is_exempt(self) -> bool:
        """Return whether the current call may have its real effect: it is outside `run`, or inside an import.

        An import happens once in any case, and one that is cut short leaves its module half made.
        """
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame is not self._root:
            if frame.f_code.co_filename.startswith("<frozen importlib"):
                return True
            frame = frame.f_back
        return self._root is None

    def _end(self, what: str, *args: object, **kwargs: object) -> NoReturn:
        self._attempt = self._attempt or what
        raise _Escape

    def _may_write(self) -> bool:
        """Return whether SQLite may write, and record a refusal. C code calls this, so it cannot raise."""
        if _running.get(threading.get_ident()) is not self or self._is_exempt():
            return True
        self._attempt = self._attempt or _WRITES
        return False

    def _write(self, write: Original, descriptor: int, data: Any) -> int:
        mode = os.fstat(descriptor).st_mode
        return self._end(_CONNECTS) if stat.S_ISSOCK(mode) or (stat.S_ISFIFO(mode) and descriptor > 2) else len(data)

    def _open_hdf5(self, build: Original, file: object, name: object, mode: str = "r", *args: Any, **more: Any) -> Any:
        return build(file, name, mode, *args, **more) if mode == "r" else self._end(_WRITES)

    def _iterate(self, iterate: Original, loader: Any) -> Any:
        """Iterate over a `DataLoader`, or end the replay if it has workers.

        Persistent workers would be reset before any other patched call could end the replay.
        """
        return self._end(_DELEGATES) if loader.num_workers else iterate(loader)


@contextlib.contextmanager
def lifted() -> Iterator[None]:
    """Suspend this thread's containment, for the guard's own work or a debugger's prompt."""
    containment = _running[threading.get_ident()]
    root, containment._root = containment._root, None
    try:
        yield
    finally:
        containment._root = root


def end_replay(what: str) -> NoReturn:
    """End this thread's replay, because its step does ``what``."""
    _running[threading.get_ident()]._end(what)


def _write_no_archive(writer: Original, target: object, *args: Any) -> Any:
    """Point the writer of `torch.save` at the null device. It opens a path in C++, where no other patch reaches."""
    return writer(os.devnull if isinstance(target, str) else target, *args)


def _imported(path: str) -> object:
    return find(path) if path.partition(":")[0] in sys.modules else None


@functools.cache
def _add_audit_hook() -> None:
    """Add the audit hook, on the first replay only. Python cannot remove one, so it stays idle between replays."""
    running = _running  # the hook outlives this module's globals, which Python sets to None as it exits

    @torch_private.transparent
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if running and event in _AUDIT_EVENTS and (containment := running.get(threading.get_ident())) is not None:
            containment.on_audit_event(event, arguments)

    sys.addaudithook(hook)
