"""The cleanup of DDP's communication hooks, whose state would keep the NaN of a skipped update."""

from __future__ import annotations

from collections.abc import Iterator

from lightning_gradguard.checks.context import Context
from lightning_gradguard.gate.roles import Restorer, Undoing
from lightning_gradguard.support import distributed_private
from lightning_gradguard.support.nested import nonfinite_fields
from lightning_gradguard.support.ownership import is_a

_POWER_SGD = ("error_dict", "p_memory_dict", "q_memory_dict")  # it fills these afresh when they are empty


class CommHookState(Restorer):
    """Resets PowerSGD's error feedback after a dropped step, and names any other hook whose state is not finite."""

    name = "the check of DDP's communication hook"

    def __init__(self, context: Context) -> None:
        self._host = context.host

    def restore(self, undoing: Undoing) -> list[str]:
        return list(self._reset()) if undoing.spoiled_gradients else []

    def _reset(self) -> Iterator[str]:
        assert self._host.ddp is not None
        for state in distributed_private.comm_hook_states(self._host.ddp):
            if is_a(state, "PowerSGDState"):
                for name in _POWER_SGD:
                    getattr(state, name).clear()
                yield "the error feedback of the PowerSGD hook was reset"
            elif nonfinite_fields(state):
                yield f"`{type(state).__name__}`, the state of DDP's communication hook, stays poisoned"
