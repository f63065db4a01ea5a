"""`duplicate_data`: data-parallel ranks train on the same records in the same step."""

from __future__ import annotations

import contextlib
import json
import zlib

import torch

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.roles import Check, Findings
from lightning_gradguard.checks.wording import with_ignore_note
from lightning_gradguard.finding import Finding
from lightning_gradguard.finding.advice import Advice
from lightning_gradguard.monitor.fingerprints import fingerprints_of
from lightning_gradguard.replay.step import Step
from lightning_gradguard.support import devices

KIND = "duplicate_data"

_COMPARED = 3  # batches
_RANK_QUERIES = ("get_rank", "global_rank", "local_rank", "process_index")  # of torch, Lightning and Accelerate
_SHARDING = "deal an `IterableDataset` out by rank, and give any other loader a `DistributedSampler`"


class DuplicateDataCheck(Check):
    """Compares each rank's first batches with those of rank 0, through the store and with no wait."""

    name = "the comparison of the ranks' data"

    def __init__(self, context: Context) -> None:
        self._context, self._peers = context, context.peers
        self._batches: list[list[int]] = []
        self._first: Step | None = None
        self._loss: float | None = None
        self._draws = False  # random numbers, in the first step
        self._state = 0
        self._is_posted = self._is_judged = False

    @staticmethod
    def suits(context: Context) -> bool:
        """Return whether all ranks are replicas. Those that split a model between them do share their data."""
        wrapper = context.host.ddp or context.host.parallelism.fsdp1
        is_whole = wrapper is not None and wrapper.process_group.size() == context.peers.world_size
        is_whole |= any(engine.replicas == context.peers.world_size for engine in context.host.parallelism.engines)
        return context.peers.board is not None and is_whole

    def begin_step(self, step: Step) -> None:
        if len(self._batches) < _COMPARED:
            if not self._batches:
                self._first, self._state = step, self._random_state()
            # With no loader, the batch may be made up on the spot, as in a benchmark or a smoke test.
            batch = self._context.follower.batch if step.draws else None
            self._batches.append([each.whole for each in fingerprints_of(batch, step.draws)])
        self.watching = len(self._batches) < _COMPARED or self._first is not None

    def end_batch(self) -> Findings:
        if self._first is not None:
            self._draws |= len(self._batches) == 1 and self._random_state() != self._state
            if self._first.losses or len(self._batches) == _COMPARED:
                losses = self._first.losses or [float(loss) for loss in self._first.unread_losses]
                self._loss, self._first = next(iter(losses), None), None
        return None if self._is_posted else self.checkup(0)

    def checkup(self, batches: int) -> Findings:
        if self._is_judged or len(self._batches) < _COMPARED or (board := self._peers.board) is None:
            return None
        self._is_posted = True
        with contextlib.suppress(RuntimeError):  # the store's host has finished
            if self._peers.rank == 0:
                self._is_judged = True
                board.post("first batches", json.dumps([self._batches, self._loss, self._state]))
            elif (posted := board.read("first batches")) is not None:
                self._is_judged = True
                return self._judge(*json.loads(posted))
        return None

    def _judge(self, batches: list[list[int]], loss: float | None, state: int) -> Findings:
        if batches != self._batches or not all(batches) or len(set(map(tuple, batches))) == 1:
            return None
        # The step may take its own share of a common batch. The losses then differ, and no noise explains it.
        has_own_noise = self._draws and state != self._state
        if loss != self._loss and (not has_own_noise or self._context.program().mentions(*_RANK_QUERIES)):
            return None
        summary = f"ranks 0 and {self._peers.rank} train on the same records, so the second adds nothing"
        help = Advice(_SHARDING, f"{_SHARDING}, as Lightning does unless `use_distributed_sampler=False`")
        evidence = {"compared": f"their first {_COMPARED} batches are equal, row by row"}
        return [with_ignore_note(Finding(KIND, "warning", summary, help, "observed", evidence=evidence))]

    def _random_state(self) -> int:
        states = [torch.get_rng_state(), *(read() for read in devices.rng_readers(self._context.host.device).values())]
        return zlib.crc32(b"".join(state.numpy().tobytes() for state in states))
