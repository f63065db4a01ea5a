"""Answering a live program's calls of `next`, and adding each result to the tapes of the open steps."""

from __future__ import annotations

from typing import Any, Protocol

import torch

from lightning_gradguard.frontends.loop import tape
from lightning_gradguard.frontends.loop.call import Taped
from lightning_gradguard.frontends.loop.fit import LoopFit
from lightning_gradguard.frontends.loop.interception import Interception
from lightning_gradguard.frontends.loop.supervision import supervised
from lightning_gradguard.replay.budget import budget_for
from lightning_gradguard.replay.step import Step
from lightning_gradguard.report.supervisor import Supervisor
from lightning_gradguard.support.patches import Patches
from lightning_gradguard.support.torch_private import transparent


class _Tracker(Protocol):
    """The part of a thread's `Tracker` that `Taping` needs."""

    interception: Interception
    patches: Patches
    supervisor: Supervisor

    @property
    def fit(self) -> LoopFit | None: ...

    @property
    def is_idle(self) -> bool: ...

    def open_steps(self) -> list[Step]: ...


class Taping:
    """One thread's handler of `next`."""

    def __init__(self, tracker: _Tracker) -> None:
        self.tracker = tracker

    def shadow_next(self, namespace: dict[str, Any]) -> None:
        """Have the calls of `next` in a module come here."""
        tape.shadow_next(namespace, self.tracker.patches)
        tape.set_handler(self._next)

    @transparent
    def _next(self, *args: Any) -> Any:
        if self.tracker.is_idle or not (steps := self._open_steps()):
            return next(*args)
        try:
            value = next(*args)
        except Exception as error:
            self._tape(steps, args[0], None, type(error))
            raise
        self._tape(steps, args[0], value, None)
        return value

    @supervised
    def _open_steps(self) -> list[Step]:
        return self.tracker.open_steps()

    @supervised
    def _tape(self, steps: list[Step], iterator: object, value: object, error: type[Exception] | None) -> None:
        fit = self.tracker.fit
        room = budget_for(fit.adapter.device if fit else torch.device("cpu")).healthy // 3
        for step in steps:
            origin = self.tracker.interception.origins.origins_of({"next": value})["next"]
            tape.add_result(step, iterator, Taped(error=error) if error else value, origin, room)
