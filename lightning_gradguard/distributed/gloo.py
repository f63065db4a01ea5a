"""Agreement among ranks, on a channel of the guard's own.

The per-step sum uses a gloo group, whatever the training backend: on the training group it could pair up with a
peer's gradient bucket. Everything else goes through the job's key-value store, where no rank can be left waiting.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import time
from array import array
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_gradguard.distributed.communicator import ChannelLost, Communicator, PeerFailed
from lightning_gradguard.distributed.watchdog import AbortWatchdog
from lightning_gradguard.finding import Finding, cause_key
from lightning_gradguard.replay.collectives import Gather
from lightning_gradguard.replay.replayable import Moment
from lightning_gradguard.serialization import from_json, to_json
from lightning_gradguard.support import torch_private

_OPENING = timedelta(seconds=30)
_POLL = 0.005  # seconds between looks at the store
_SLICE = timedelta(seconds=0.5)  # of waiting for the sum, between looks at the store
_GRACE = 2.0  # seconds for peers to fail by themselves, or to collect the finding
_STALL = 1.0  # seconds without a step, after which a rank on NCCL asks whether a peer has given up
_LARGEST_SHARED = 2**22  # bytes of one tensor passed through the store
_fits = itertools.count()


class _Rows:
    """One row of numbers for each rank, as an array and as a tensor over the same memory."""

    def __init__(self, length: int) -> None:
        self.values = array("d", [0.0] * length)
        self.tensor = torch.frombuffer(self.values, dtype=torch.float64)


class GlooCommunicator(Communicator):
    """``patience`` is how long, in seconds, a rank waits for the others before it goes on alone."""

    def __init__(self, patience: float) -> None:
        super().__init__(dist.get_rank(), dist.get_world_size())
        self._patience = patience
        self._store = dist.PrefixStore(f"lightning_gradguard/{next(_fits)}", torch_private.default_store())
        self._others = [rank for rank in range(self.world_size) if rank != self.rank]
        self._group: Any = None
        # Kept past the group's end. If gloo's thread were left to free them it would need the GIL, which torch 2.6
        # holds while it waits for that thread.
        self._rows: dict[int, tuple[_Rows, _Rows]] = {}
        self._options = dist.AllToAllOptions()
        self._options.timeout = timedelta(seconds=patience)
        self._lost = False
        self._round = 0
        self._sharing = False
        self._shared: dict[str, list[Tensor] | None] = {}
        self._keys: list[str] = []
        self._watchdog: AbortWatchdog | None = None

    def open(self) -> None:
        if "nccl" in str(dist.get_backend()):
            # NCCL raises nothing when a peer leaves: the next wait for the GPU lasts until this rank aborts too.
            self._watchdog = AbortWatchdog(self._store, "abandoned", torch_private.abort_nccl_groups, _STALL)
        try:
            self._group = dist.new_group(backend="gloo", timeout=_OPENING)
        except Exception as error:
            self._lose()
            raise ChannelLost(f"no gloo group could be opened ({error})") from error

    @property
    def in_agreement(self) -> bool:
        return self._group is not None and not self._lost

    def total(self, values: Sequence[float], occasion: int) -> Sequence[float]:
        if self._watchdog is not None:
            self._watchdog.progressed = True
        if not self.in_agreement:
            return values
        # Each rank sends to every other, in one hop. gloo's all-reduce is a ring, with two hops for each rank.
        row = array("d", [*values, occasion, occasion**2])
        length = len(row) * self.world_size
        sent, received = self._rows.get(length) or self._rows.setdefault(length, (_Rows(length), _Rows(length)))
        sent.values[:] = row * self.world_size
        self._complete(self._group.alltoall_base(received.tensor, sent.tensor, [], [], self._options))
        *totals, first, second = [sum(received.values[column :: len(row)]) for column in range(len(row))]
        if (first, second) != (occasion * self.world_size, occasion**2 * self.world_size):
            self._lose()
            raise ChannelLost("the ranks do not step their optimizers at the same points")
        return totals

    def _complete(self, work: Any) -> None:
        while True:
            try:
                work.wait(_SLICE)
                return
            except RuntimeError as error:
                if (finding := self._posted_failure()) is not None:
                    raise PeerFailed(finding) from None
                if work.is_completed():
                    with contextlib.suppress(RuntimeError):
                        work.wait()  # it finished just as the slice ran out
                        return
                if work.is_completed() or self._has("lost"):
                    self._lose()
                    raise ChannelLost("another rank did not answer") from error

    def begin_round(self) -> None:
        self._sharing = True

    def gather_for(self, moment: Moment) -> Gather | None:
        if not (self._sharing and self.in_agreement):
            return None
        # Every rank replays its batches in order, so one that has reached a later batch will not come back to ours.
        self._post(f"at/{self.rank}", f"{moment.epoch},{moment.batch_idx}")
        return partial(self._gather, moment, itertools.count())

    def _gather(self, moment: Moment, calls: itertools.count[int], tensor: Tensor) -> list[Tensor] | None:
        name = f"{moment.epoch},{moment.batch_idx}/{next(calls)}"
        if name not in self._shared:
            self._shared[name] = self._exchange(name, moment, tensor) if tensor.nbytes <= _LARGEST_SHARED else None
        parts = self._shared[name]
        if parts is None or any(part.numel() != tensor.nbytes for part in parts):
            return None
        theirs = [part.view(tensor.dtype).view(tensor.shape).to(tensor.device) for part in parts]
        return [*theirs[: self.rank], tensor.clone(), *theirs[self.rank :]]

    def _exchange(self, name: str, moment: Moment, tensor: Tensor) -> list[Tensor] | None:
        if not tensor.numel():
            return None
        self._post(f"{name}/{self.rank}", tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
        keys = {rank: f"{self._round}/{name}/{rank}" for rank in self._others}

        def moved_on(rank: int) -> bool:
            if self._has(f"{self._round}/finding/{rank}", "lost", "failure"):
                return True
            at = self._store.get(f"{self._round}/at/{rank}") if self._has(f"{self._round}/at/{rank}") else b"-1,-1"
            return tuple(map(int, at.split(b","))) > (moment.epoch, moment.batch_idx)

        self._wait(lambda: all(self._has(key) or moved_on(rank) for rank, key in keys.items()), self._patience)
        if not all(self._has(key) for key in keys.values()):
            return None
        return [torch.frombuffer(bytearray(self._store.get(key)), dtype=torch.uint8) for key in keys.values()]

    def choose(self, finding: Finding | None) -> Finding | None:
        self._sharing, self._shared = False, {}
        if not self.in_agreement:
            return finding
        offers = self._collect("finding", "-" if finding is None else to_json(finding))
        findings = [from_json(offer) for offer in offers if offer != b"-"]
        return min(findings, key=_merit, default=None)

    def settle(self) -> None:
        if not self.in_agreement:
            return
        earlier = [key for key in self._keys if not key.startswith(f"{self._round}/")]
        try:
            self._collect("settled", "-")
        finally:
            self._round += 1
        # Every rank has now left the last round, so its keys can go.
        with contextlib.suppress(RuntimeError):
            for key in earlier:
                self._keys.remove(key)
                self._store.delete_key(key)

    def _collect(self, topic: str, mine: str) -> list[bytes]:
        keys = [f"{self._round}/{topic}/{rank}" for rank in range(self.world_size)]
        try:
            self._post(f"{topic}/{self.rank}", mine)
            self._wait(lambda: self._store.check(keys) or self._has("lost", "failure"), self._patience)
            if self._store.check(keys):
                return [bytes(value) for value in self._store.multi_get(keys)] if topic == "finding" else []
        except RuntimeError:
            if topic == "settled":
                return []  # the store's host has passed this point, and raised
        self._lose()
        raise ChannelLost("another rank did not finish its diagnosis")

    def claim(self, finding: Finding) -> bool:
        digest = hashlib.sha256(repr(cause_key(finding)).encode()).hexdigest()
        try:
            return bool(self._store.add(f"claim/{digest}", 1) == 1)
        except RuntimeError:
            return True

    def all_say(self, statement: str, seconds: float | None) -> bool:
        self._store.add(statement, 1)
        return self._wait(lambda: self._store.add(statement, 0) >= self.world_size, seconds or self._patience)

    def begin_failure(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._store.add("looking", 1)

    def cancel_failure(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._store.add("looking", -1)

    def end_failure(self, finding: Finding | None) -> Finding | None:
        try:
            if finding is not None and finding.certainty != "unlocated":
                self._store.compare_set("failure", "", to_json(finding))
            self._store.add("looking", -1)
            self._wait(lambda: self._has("failure") or self._store.add("looking", 0) <= 0, self._patience)
            if finding is not None:
                self._store.compare_set("failure", "", to_json(finding))
            else:
                self._wait(lambda: self._has("failure"), 0.2)
        except RuntimeError:
            return finding
        return self._posted_failure() or finding

    def release(self, *, abort: bool) -> None:
        def all_released() -> bool:
            return bool(self._store.add("released", 0) >= self.world_size)

        with contextlib.suppress(RuntimeError):
            self._store.add("released", 1)
            if not abort or self._wait(all_released, _GRACE):
                return
            if self._watchdog is None:
                torch_private.abort_gloo_group(dist.group.WORLD)
                self._wait(all_released, _GRACE)  # this process may be the store's host
            else:
                # The peers go first, since NCCL's watchdog kills a process whose connection is broken for it.
                self._watchdog.stop()
                self._store.set("abandoned", "-")
                self._wait(all_released, 3 * _GRACE)
                torch_private.abort_nccl_groups()

    def close(self) -> None:
        if self._watchdog is not None:
            self._watchdog.stop()
        group, self._group = self._group, None
        if group is not None and not self._lost and dist.is_initialized():
            with contextlib.suppress(RuntimeError, ValueError):
                dist.destroy_process_group(group)

    def _posted_failure(self) -> Finding | None:
        return from_json(self._store.get("failure")) if self._has("failure") else None

    def _post(self, key: str, value: str | bytes) -> None:
        if (full := f"{self._round}/{key}") not in self._keys:
            self._keys.append(full)
        self._store.set(full, value)  # type: ignore[arg-type]

    def _has(self, *keys: str) -> bool:
        try:
            return any(self._store.check([key]) for key in keys)
        except RuntimeError:
            return "lost" in keys

    def _lose(self) -> None:
        self._lost = True
        with contextlib.suppress(RuntimeError):
            self._store.set("lost", "-")

    @staticmethod
    def _wait(condition: Callable[[], bool], seconds: float) -> bool:
        end = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > end:
                return False
            time.sleep(_POLL)
        return True


def _merit(finding: Finding) -> tuple[object, ...]:
    """Lower is better: located, from real data, early, and upstream."""
    return (
        bool(finding.evidence.get("received")),
        finding.certainty == "unlocated",
        bool(finding.evidence.get("guessed")),
        ("error", "warning", "info").index(finding.severity),
        finding.epoch or 0,
        finding.batch_idx or 0,
        finding.kind == "nonfinite_backward",
        -abs(loss) if isinstance(loss := finding.evidence.get("loss"), float) else 0,
        finding.rank,
    )
