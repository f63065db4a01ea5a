"""The services of a guarded fit that checks may use."""

from __future__ import annotations

from dataclasses import dataclass

from lightning_gradguard.distributed.communicator import Communicator
from lightning_gradguard.gate.host import Host
from lightning_gradguard.monitor.history import History
from lightning_gradguard.monitor.in_flight import InFlight
from lightning_gradguard.monitor.module_index import ModuleIndex
from lightning_gradguard.monitor.weights import Weights
from lightning_gradguard.options import Policy
from lightning_gradguard.replay.follower import Follower
from lightning_gradguard.replay.replayer import Replayer
from lightning_gradguard.replay.step_buffer import StepBuffer
from lightning_gradguard.report.reporter import Reporter
from lightning_gradguard.source.assignments import Assignments
from lightning_gradguard.source.program import Program
from lightning_gradguard.source.stack import Locator, Stack


@dataclass(frozen=True)
class Context:
    """The services that every check is built with. It has no state of its own, and cannot decide on an update."""

    host: Host
    policy: Policy
    peers: Communicator
    module_index: ModuleIndex
    locator: Locator
    history: History
    weights: Weights
    step_buffer: StepBuffer
    replayer: Replayer
    follower: Follower
    reporter: Reporter
    in_flight: InFlight

    def program(self, *stacks: Stack | None) -> Program:
        """Return the user's functions: those of the modules and callbacks, and those on these stacks."""
        codes = [frame.code for stack in stacks if stack is not None for frame in stack.frames]
        return Program(self._owners(), self.module_index.ownership, codes)

    def assignments(self) -> Assignments:
        """Return the attributes that the user's modules and callbacks assign to while they train."""
        return Assignments(self._owners(), self.module_index.ownership)

    def _owners(self) -> list[object]:
        return [*(module for _, module in self.module_index.modules), *self.host.stateful().values()]
