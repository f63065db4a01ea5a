"""The evaluation batches whose kernels may still be running, and so may be the ones that fail."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lightning_gradguard.monitor.draws import Draw

_MOST_BATCHES = 64  # a device's queue holds about a thousand kernels


class EvaluationBatch(NamedTuple):
    """A batch of a validation loop: its number, and the dataset indices that it was made from."""

    number: int
    draws: Sequence[Draw]


class InFlight:
    """Follows evaluation batches through a GPU's queue by events, with no wait. Training steps are known by reads."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.queued: deque[tuple[EvaluationBatch, Any]] = deque(maxlen=_MOST_BATCHES)
        self.running: EvaluationBatch | None = None

    @property
    def batches(self) -> list[EvaluationBatch]:
        return [*(batch for batch, _ in self.queued), *filter(None, [self.running])]

    def turn_to(self, batch: EvaluationBatch | None) -> None:
        """Note that the running batch has queued all its kernels, and that this one begins."""
        if self.running is not None and self._device.type == "cuda":
            self.queued.append((self.running, torch.cuda.current_stream(self._device).record_event()))
        self.running = None
        self.forget_finished()
        self.running = batch

    def forget_finished(self) -> None:
        while self.queued and self.queued[0][1].query():
            self.queued.popleft()
