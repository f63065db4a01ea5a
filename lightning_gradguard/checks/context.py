"""The services of a guarded fit that checks may use."""

from __future__ import annotations

import ast
import gc
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_gradguard.distributed.communicator import Communicator
from lightning_gradguard.gate.host import Host
from lightning_gradguard.monitor.history import History
from lightning_gradguard.monitor.in_flight import InFlight
from lightning_gradguard.monitor.module_index import ModuleIndex
from lightning_gradguard.monitor.weights import Weights
from lightning_gradguard.options import Policy
from lightning_gradguard.replay.follower import Follower
from lightning_gradguard.replay.reachable import reachable
from lightning_gradguard.replay.replayer import Replayer
from lightning_gradguard.replay.step_buffer import StepBuffer
from lightning_gradguard.report.reporter import Reporter
from lightning_gradguard.source.assignments import Assignments
from lightning_gradguard.source.changes import Changes
from lightning_gradguard.source.conditions import Variability, may_come_later, variability
from lightning_gradguard.source.program import Program
from lightning_gradguard.source.scopes import variables_for
from lightning_gradguard.source.stack import Locator, Stack

_LONGEST_PHASE = 1000  # updates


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

    def schedulers_of(self, optimizer: Optimizer) -> list[LRScheduler]:
        """Return an optimizer's schedulers. One that a loop steps outside its step is searched for on the heap."""
        found: list[Any] = []
        if any("initial_lr" in group for group in optimizer.param_groups):  # which every scheduler sets
            found = reachable(self.host.stateful(), self.module_index.ownership).schedulers
            if not any(each.optimizer is optimizer for each in found):
                found = gc.get_referrers(optimizer)
                found += gc.get_referrers(*(each for each in found if type(each) is dict and "last_epoch" in each))
        own = (each for each in found if issubclass(type(each), LRScheduler) and each.optimizer is optimizer)
        return [each for each in own if hasattr(each, "last_epoch")]

    def phase_limit(self) -> float:
        """Return after how many updates something that may be a phase is told: half of the run, if its end is known."""
        planned = self.host.planned_updates()
        return _LONGEST_PHASE if planned is None else planned / 2

    def changes(self, *stacks: Stack | None) -> Changes:
        """Return the judge of what may change in the user's program, which includes the files on these stacks."""
        files = {frame.code.co_filename for stack in stacks if stack is not None for frame in stack.frames}
        files |= {getattr(sys.modules.get("__main__"), "__file__", None) or ""}
        return Changes(
            self.assignments(), self.module_index.ownership, files | {c.co_filename for c in self.program().codes}
        )

    def variability(self, stack: Stack, changes: Changes | None = None, *, of_value: bool = False) -> Variability:
        """Return whether the conditions that have led to a call may turn in later steps."""
        ownership, has_own_loop = self.module_index.ownership, not self.host.is_lightning
        changes = changes or self.changes(stack)
        return variability(stack, ownership, changes, has_own_loop=has_own_loop, of_value=of_value)

    def may_come_later(self, matches: Callable[[ast.AST], bool] | None = None, stack: Stack | None = None) -> bool:
        """Return whether a condition that may turn controls a matching statement, or by default one behind a loss."""
        changes, owners = self.changes(stack), self._owners()
        return any(
            may_come_later(code, variables_for(code, owners), changes, matches) for code in self.program(stack).codes
        )

    def _owners(self) -> list[object]:
        return [*(module for _, module in self.module_index.modules), *self.host.stateful().values()]
