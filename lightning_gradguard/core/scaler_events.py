"""The calls of a scaler's `unscale_` and `update`, each handed to the checks with its place in the program."""

from __future__ import annotations

from collections.abc import Callable

from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_gradguard.core.adapter import Adapter
from lightning_gradguard.core.check import Check
from lightning_gradguard.core.dispatch import Checks
from lightning_gradguard.core.events import event
from lightning_gradguard.core.follower import Follower
from lightning_gradguard.core.update import PendingUpdate
from lightning_gradguard.monitor.module_index import raw_optimizer
from lightning_gradguard.trace.stack import Stack


class ScalerEvents:
    """Each ``update`` is the one under way, if there is one."""

    def __init__(
        self, adapter: Adapter, checks: Checks, follower: Follower, announce: Callable[[str, object], None]
    ) -> None:
        self._adapter, self._checks, self.follower, self._announce = adapter, checks, follower, announce
        self.unscaled: dict[int, GradScaler] = {}  # by the optimizer's id, until the scaler's update

    @event
    def before_unscale(self, scaler: GradScaler, handle: Optimizer, update: PendingUpdate | None) -> None:
        # Capturing a stack is dear, and an update has one already for the calls that the framework makes in it.
        caller = Stack.caller()
        if update is None or caller.user_frame(self._adapter.module_index.ownership) is not None:
            site = Stack.here()
        else:
            site = Stack(caller.frames + update.site.frames)
        self._checks.notify(Check.before_unscale, scaler, handle, site)

    @event
    def after_unscale(self, scaler: GradScaler, handle: Optimizer) -> None:
        self.unscaled[id(optimizer := raw_optimizer(handle))] = scaler
        self._announce("on_unscale", optimizer)
        self._checks.notify(Check.after_unscale, handle)

    @event
    def before_scale_update(self, update: PendingUpdate | None) -> Stack:
        site = Stack.here() if update is None else update.site
        self._checks.notify(Check.before_scale_update, site)
        return site

    @event
    def after_scale_update(self, scaler: GradScaler, site: Stack) -> None:
        self.unscaled = {key: other for key, other in self.unscaled.items() if other is not scaler}
        self._checks.notify(Check.after_scale_update, scaler, site)
