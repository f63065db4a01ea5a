"""The state of DDP's communication hooks, which keeps a NaN that a skip has dropped from the gradients."""

from __future__ import annotations

from collections.abc import Iterator

from lightning_gradguard.core.adapter import Adapter
from lightning_gradguard.core.check import Check
from lightning_gradguard.core.symptoms import Symptoms
from lightning_gradguard.core.update import PendingUpdate
from lightning_gradguard.finding import Finding
from lightning_gradguard.support import distributed_private
from lightning_gradguard.support.nested import nonfinite_fields
from lightning_gradguard.support.ownership import is_a

_POWER_SGD = ("error_dict", "p_memory_dict", "q_memory_dict")  # it fills these afresh when they are empty


class CommHookCheck(Check):
    """Resets PowerSGD's error feedback after a dropped step, and names any other hook whose state is poisoned."""

    name = "the check of DDP's communication hook"

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter

    def settle(self, update: PendingUpdate, total: Symptoms, finding: Finding | None, undo: bool) -> list[str]:
        return list(self._reset()) if undo and (total.gradients or total.overflow or total.masked) else []

    def _reset(self) -> Iterator[str]:
        assert self._adapter.ddp is not None
        for state in distributed_private.comm_hook_states(self._adapter.ddp):
            if is_a(state, "PowerSGDState"):
                for name in _POWER_SGD:
                    getattr(state, name).clear()
                yield "the error feedback of the PowerSGD hook was reset"
            elif nonfinite_fields(state):
                yield f"`{type(state).__name__}`, the state of DDP's communication hook, stays poisoned"
