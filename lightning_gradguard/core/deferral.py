"""`sync="deferred"`: an update goes ahead unread, under a veto on the device, and is judged a step later."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from lightning_gradguard.core.adapter import Adapter
from lightning_gradguard.core.check import Check
from lightning_gradguard.core.device_veto import DeviceVeto, can_cancel, has_room_for_backup
from lightning_gradguard.core.dispatch import Checks
from lightning_gradguard.core.update import PendingUpdate
from lightning_gradguard.kinds import VALUE_KINDS
from lightning_gradguard.monitor.grad_stats import GradStats
from lightning_gradguard.monitor.late_norms import LateNorms
from lightning_gradguard.options import Policy
from lightning_gradguard.replay.step_buffer import StepBuffer
from lightning_gradguard.support import torch_private

_VETOED_KINDS = (*VALUE_KINDS, "nonfinite_state")
_FIRST_EAGER = 3  # updates
_EAGER_AFTER_TROUBLE = 50  # updates, in which a fault that returns may be followed live


class _Unread(NamedTuple):
    """An update that has been launched."""

    update: PendingUpdate
    read: Callable[[], GradStats]
    veto: DeviceVeto | None


def suits(adapter: Adapter, policy: Policy) -> bool:
    """Whether a flag can decide as the host would, in this fit."""
    if not (policy.defers and adapter.automatic) or adapter.handles_gradients or adapter.sharded:
        return False
    if adapter.clips_by_value or any(
        g.save_repro or g.audit or g.skip_spikes or g.hold_scheduler for g in policy.guards
    ):
        return False
    by_name = any(kind in _VETOED_KINDS and glob for guard in policy.guards for kind, glob in guard.ignore)
    return not by_name and len({_action(policy, kind) for kind in _VETOED_KINDS}) == 1


def _action(policy: Policy, kind: str) -> str:
    return policy.options(kind).action if policy.wants(kind) else "warn"


class Deferral:
    """Holds the one update that is unread. All that it decides by is the same on every rank."""

    def __init__(self, adapter: Adapter, policy: Policy, checks: Checks, kept: StepBuffer, world_size: int) -> None:
        self._adapter, self._checks, self._kept, self._is_alone = adapter, checks, kept, world_size == 1
        self._action = _action(policy, _VETOED_KINDS[0])
        self._eager_updates = _FIRST_EAGER
        self._gradients = 0  # of the update that was admitted
        self._has_room: bool | None = None
        self._unread: _Unread | None = None
        self.may_outlast_batch = False  # or else it is read before the next batch's forward pass

    @property
    def is_waiting(self) -> bool:
        return self._unread is not None

    def admits(self, update: PendingUpdate) -> bool:
        if self._eager_updates:
            self._eager_updates, self._has_room = self._eager_updates - 1, None
            return False
        optimizer, needs_veto = update.optimizer, self._action != "warn"
        if any(check.due for check in self._checks.gradient_readers):
            return False
        if update.evaluations != 1 or update.rollback is not None or update.borrowed:
            return False
        if update.scaler is not None and not torch_private.unscales_itself(optimizer):
            return False  # the scaler waits anyway
        self._gradients = 0
        for group in optimizer.param_groups:
            if needs_veto and not (isinstance(rate := group.get("lr"), int | float) and math.isfinite(rate)):
                return False
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._gradients += 1
                elif parameter.requires_grad:
                    return False
        if not self._gradients or (needs_veto and not can_cancel(optimizer)):
            return False
        has_buffers = needs_veto and self._is_alone and bool(update.included)
        return not has_buffers or all(self._checks.ask(Check.suits_a_flag, update))

    def launch(self, update: PendingUpdate) -> None:
        """Leaves the update settled, unless its tensors are such that it had to be read."""
        norms = LateNorms()
        read = update.launch(norms.launch)
        if not norms.is_queued:
            update.take(read())
            return
        # What is local to a rank must not cancel that rank's update alone.
        buffers = len(update.included) * self._is_alone
        losses = sum(len(step.unread_losses) for step in update.steps) * (self._is_alone and self._action == "skip")
        veto, is_scaled = None, update.scaler is not None
        if self._action != "warn" and (not is_scaled or buffers or losses):
            if self._has_room is None:
                self._has_room = has_room_for_backup(update.optimizer, self._adapter.device)
            if is_scaled and not self._has_room:
                update.take(read())
                return
            bad = norms.any_nonfinite(self._gradients + buffers, losses)
            veto = DeviceVeto(update.optimizer, bad, under_scaler=is_scaled, has_room=self._has_room)
            update.after_step = veto.after_step
        self._unread, update.is_settled = _Unread(update, read, veto), True
        # A run that goes on after the verdict must not have begun its next forward pass on spoiled buffers.
        goes_on = self._action == "skip" or (is_scaled and bool(update.included))
        self.may_outlast_batch = self._kept.holds_previous = len(update.steps) == 1 and not goes_on

    def read(self) -> PendingUpdate:
        """The unread update, with its statistics and with what became of it."""
        assert self._unread is not None
        (update, read, veto), self._unread = self._unread, None
        update.take(stats := read())
        local = [*stats.other_norms, *(stats.losses if self._action == "skip" else ())] if self._is_alone else []
        is_spoiled = not math.isfinite(stats.norm)
        cancelled = veto is not None and (is_spoiled or not all(map(math.isfinite, local)))
        if cancelled and veto is not None:
            veto.after_cancelled()
        if cancelled or is_spoiled:
            self._eager_updates = _EAGER_AFTER_TROUBLE
        update.can_veto = cancelled or (is_spoiled and update.scaler is not None)
        update.was_applied = not update.can_veto
        for step in update.steps:
            step.is_over = True
        return update
