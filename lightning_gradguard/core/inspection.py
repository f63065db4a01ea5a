"""The snapshot of each step, and the survey of the program's state that comes before an inspected one."""

from __future__ import annotations

from collections.abc import Callable
from operator import itemgetter
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_gradguard.core.adapter import Adapter
from lightning_gradguard.core.dispatch import Checks
from lightning_gradguard.core.supervisor import Supervisor
from lightning_gradguard.replay.step import Step
from lightning_gradguard.replay.step_buffer import StepBuffer

SNAPSHOT = "its snapshot"  # the part, as an `internal_error` names it
_PARAMETERS = itemgetter("params")


class Inspector:
    """A step is inspected when it is due, and when the optimizers have changed."""

    def __init__(
        self, adapter: Adapter, checks: Checks, kept: StepBuffer, supervisor: Supervisor, has_peers: bool
    ) -> None:
        self._has_peers = has_peers
        self._adapter, self._checks, self._kept, self._supervisor = adapter, checks, kept, supervisor
        self.is_inspecting = False  # the running step
        self.borrowed: dict[int, list[Tensor]] = {}  # the parameters behind an optimizer's master copies, by its id
        self.unshared: list[Optimizer] = []  # those that this rank may step without the others
        self.on_scaler: Callable[[GradScaler], None] = lambda scaler: None  # told of those that the program owns
        self._sizes: list[int] = []

    def snapshot(self, step: Step, arguments: tuple[Any, ...], due: bool) -> None:
        """The most needed part comes first, since a failure costs those after it."""
        recorder = self._kept.recorder
        # A replaced optimizer, or more parameters, often come with new layers.
        before, self._sizes = self._sizes, []
        for optimizer in self._adapter.optimizers:
            self._sizes += id(optimizer), *map(len, map(_PARAMETERS, optimizer.param_groups))
        if (inspecting := due or before != self._sizes) != self.is_inspecting:
            self.is_inspecting = inspecting
            self._checks.inspect(inspecting)
        if inspecting:
            self._supervisor.attempt(SNAPSHOT, self._inspect)
        recorder.keep_state(step)
        try:
            step.draws = self._adapter.draws()
        except Exception as error:
            self._supervisor.note("noting the batch's indices", error)
        if self._adapter.unreplayable is None:
            recorder.keep_arguments(step, arguments)

    def find_unshared(self) -> None:
        if self._has_peers:
            self.unshared = [optimizer for optimizer in self._adapter.optimizers if not self._adapter.shares(optimizer)]

    def _inspect(self) -> None:
        index, optimizers, recorder = self._adapter.module_index, self._adapter.optimizers, self._kept.recorder
        index.refresh()
        self.borrowed = {id(optimizer): index.borrowed_by(optimizer, optimizers) for optimizer in optimizers}
        self.find_unshared()
        found = recorder.survey()
        for scaler in found.scalers if not self._adapter.compiled else ():
            self.on_scaler(scaler)
        recorder.inspect(found)
