"""The snapshot taken before each step, and the fuller survey of the program's state before an inspected step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_gradguard.gate.host import Host
from lightning_gradguard.monitor.draws import Draw
from lightning_gradguard.replay.step import Step
from lightning_gradguard.replay.step_buffer import StepBuffer
from lightning_gradguard.report.supervisor import Supervisor

SNAPSHOT = "its snapshot"  # the part, as an `internal_error` names it
_PARAMETERS = itemgetter("params")


class Inspector:
    """Takes each step's snapshot, and inspects the program's state when that is due or the optimizers changed."""

    def __init__(self, host: Host, step_buffer: StepBuffer, supervisor: Supervisor, has_peers: bool) -> None:
        self._host, self._recorder, self._supervisor, self._has_peers = (
            host,
            step_buffer.recorder,
            supervisor,
            has_peers,
        )
        self.is_inspecting = False  # whether the running step is inspected
        self.model_parameters: dict[int, list[Tensor]] = {}  # behind an optimizer's master copies, by its id
        self.unshared: list[Optimizer] = []  # the optimizers that this rank may step without the others
        self.on_scaler: Callable[[GradScaler], None] = lambda scaler: None  # called with the program's own scalers
        self._sizes: list[int] = []

    def snapshot(self, step: Step, arguments: tuple[Any, ...], draws: Sequence[Draw] | None, due: bool) -> None:
        """Save in ``step`` what a replay needs. The most needed part comes first: a failure loses the rest."""
        # A replaced optimizer, or more parameters, often come with new layers.
        before, self._sizes = self._sizes, []
        for optimizer in self._host.optimizers:
            self._sizes += id(optimizer), *map(len, map(_PARAMETERS, optimizer.param_groups))
        self.is_inspecting = due or before != self._sizes
        if self.is_inspecting:
            self._supervisor.attempt(SNAPSHOT, self._inspect)
        self._recorder.keep_state(step)
        try:
            step.draws = self._host.draws() if draws is None else draws
        except Exception as error:
            self._supervisor.note("noting the batch's indices", error)
        if self._host.unreplayable is None:
            self._recorder.keep_arguments(step, arguments)

    def find_unshared(self) -> None:
        """Refresh the list of optimizers that this rank may step without the other ranks."""
        if self._has_peers:
            host, optimizers = self._host, self._host.optimizers
            is_shared = partial(host.parallelism.is_shared, optimizers=optimizers, by_default=host.automatic)
            self.unshared = [optimizer for optimizer in optimizers if not is_shared(optimizer)]

    def _inspect(self) -> None:
        index, optimizers = self._host.module_index, self._host.optimizers
        index.refresh()
        self.model_parameters = {id(each): index.behind_master_copies(each, optimizers) for each in optimizers}
        self.find_unshared()
        found = self._recorder.survey()
        for scaler in found.scalers if not self._host.compiled else ():
            self.on_scaler(scaler)
        self._recorder.inspect(found)
