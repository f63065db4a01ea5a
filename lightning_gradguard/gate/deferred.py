"""`sync="deferred"`: an update runs before its statistics are read, and a flag on the device can cancel it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard.distributed.communicator import Communicator
from lightning_gradguard.gate.device_veto import DeviceVeto, can_cancel, has_room_for_backup, restore_if
from lightning_gradguard.gate.host import Host
from lightning_gradguard.gate.update import Update
from lightning_gradguard.kinds import NONFINITE_KINDS
from lightning_gradguard.monitor.grad_stats import GradStats
from lightning_gradguard.monitor.late_norms import LateNorms
from lightning_gradguard.monitor.optimizers import gradient_limit
from lightning_gradguard.monitor.weights import Weights
from lightning_gradguard.options import Policy
from lightning_gradguard.replay.step_buffer import StepBuffer
from lightning_gradguard.support import torch_private

_FIRST_EAGER = 3  # updates
_EAGER_AFTER_TROUBLE = 50  # updates, in which a fault that returns may be followed live


class _Unread(NamedTuple):
    """An update that has been launched, and whose statistics have not been read yet."""

    update: Update
    read: Callable[[], GradStats]
    veto: DeviceVeto | None
    norms: LateNorms
    limit: float  # of a gradient's values


def suits(host: Host, policy: Policy) -> bool:
    """Return whether this fit asks for deferred reads, and a flag on the device can decide as Python would."""
    if not (policy.defers and host.may_defer) or host.sharded:
        return False
    if host.clipping == "value" or any(
        g.save_repro or g.audit or g.skip_spikes or g.hold_scheduler for g in policy.guards
    ):
        return False
    by_name = any(kind in NONFINITE_KINDS and glob for guard in policy.guards for kind, glob in guard.ignore)
    return not by_name and len({_action(policy, kind) for kind in NONFINITE_KINDS}) == 1


def _action(policy: Policy, kind: str) -> str:
    return policy.options(kind).action if policy.wants(kind) else "warn"


class Deferral:
    """Launches updates without reading them, and holds the one that is unread. It decides alike on every rank."""

    def __init__(
        self, host: Host, policy: Policy, weights: Weights, step_buffer: StepBuffer, peers: Communicator
    ) -> None:
        self._host, self._weights, self._step_buffer, self._is_alone = host, weights, step_buffer, peers.world_size == 1
        self._is_aborted: Tensor | None = None
        if not self._is_alone and host.device.type == "cuda":
            # The device copies pinned memory when its turn comes, so it sees an abort that frees its queue.
            self._is_aborted = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=True)
            peers.before_abort = partial(self._is_aborted.fill_, True)
        self._others: tuple[list[Tensor], object] = [], None  # buffers that are no statistics, and their versions
        self._action = _action(policy, NONFINITE_KINDS[0])
        self._eager_updates = _FIRST_EAGER
        self._gradients = 0  # of the update that was admitted
        self._has_room: bool | None = None
        self.unread: _Unread | None = None
        self.may_outlast_batch = False  # or else it is read before the next batch's forward pass

    def admits(self, update: Update) -> bool:
        """Return whether an update can be deferred: a flag on the device must decide on it as Python would."""
        if self._eager_updates:
            self._eager_updates, self._has_room = self._eager_updates - 1, None
            return False
        optimizer, needs_veto = update.optimizer, self._action != "warn"
        if update.evaluations != 1 or not update.steps or update.rollback is not None or update.model_parameters:
            return False
        if len(self._host.optimizers) > 1:
            return False  # a late verdict could not cancel the others' updates in the same step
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
        return not (needs_veto and self._is_alone and update.buffers) or self._any_bad_buffer_is_an_error(update)

    def _any_bad_buffer_is_an_error(self, update: Update) -> bool:
        """Return whether a non-finite value in any of the update's buffers would surely be a fault.

        Any buffer but a running statistic may turn non-finite on purpose, if the step writes to it.
        """
        others = [buffer for name, buffer in update.buffers if not self._host.module_index.tracks_statistics(name)]
        before, self._others = self._others, (others, torch_private.ids_and_versions(others))
        return not self._weights.known and (not others or before[1] == self._others[1])

    def launch(self, update: Update, others: Sequence[Tensor]) -> None:
        """Queue an update's statistics and its cancel flag. If its tensors do not allow that, read them at once."""
        norms, optimizer = LateNorms(), update.optimizer
        read = update.measure(update.steps, others, update.scaler, None, norms.launch)
        if norms.values is None:
            read()
            return
        # What is local to a rank must not cancel that rank's update alone.
        buffers, losses = len(others) * self._is_alone, 0
        for step in update.steps if self._is_alone and self._action == "skip" else ():
            losses += len(step.unread_losses)
        veto, is_scaled, limit = None, update.scaler is not None, math.inf
        if self._action != "warn" and (not is_scaled or buffers or losses):
            if self._has_room is None:
                self._has_room = has_room_for_backup(optimizer, self._host.device)
            if is_scaled and not self._has_room:
                read()
                return
            if not (is_scaled or self._host.clipping):  # either would come after these numbers
                limit = self._limit_of(optimizer, norms)
            bad = norms.any_bad(self._gradients, limit, buffers, losses)
            if self._is_aborted is not None:
                bad = torch.maximum(bad, self._is_aborted.to(bad.device, non_blocking=True))
            veto = DeviceVeto(optimizer, bad, update.until_over, under_scaler=is_scaled, has_room=self._has_room)
            if update.buffers and (state := update.steps[0].state) is not None:
                # At once, before a callback such as an average of the weights can take the spoiled ones in.
                names = {name for name, _, _ in state.buffer_slots} - self._weights.known.keys()
                # Gradients that overflow under a scaler are routine, and no reason to take a step back.
                spoiled = norms.any_bad(self._gradients, None, buffers, losses) if is_scaled else bad
                restore_if(spoiled, state.saved_buffers(names))
        self.unread = _Unread(update, read, veto, norms, limit)
        update.is_deferred = True
        # A run that goes on after the verdict must not have begun its next forward pass on spoiled buffers.
        goes_on = self._action == "skip" or (is_scaled and bool(update.buffers))
        self.may_outlast_batch = self._step_buffer.holds_previous = len(update.steps) == 1 and not goes_on

    def _limit_of(self, optimizer: Optimizer, norms: LateNorms) -> float:
        """Return the magnitude above which any gradient value is sure to overflow in the optimizer."""
        limit = 0.0
        for group, dtype in itertools.product(optimizer.param_groups, norms.dtypes):
            limit = max(limit, gradient_limit(optimizer, group, dtype))
        return limit

    def read(self) -> Update:
        """Read the deferred update's statistics, and return the update, marked with whether the device applied it."""
        assert self.unread is not None
        (update, read, veto, norms, limit), self.unread = self.unread, None
        stats = read()
        local = [*stats.other_norms, *(stats.losses if self._action == "skip" else ())] if self._is_alone else []
        is_spoiled = not math.isfinite(stats.norm)
        if not is_spoiled and max(norms.largest[: len(stats.parameters)]) > limit:
            update.too_large = [p for p, size in zip(stats.parameters, norms.largest, strict=False) if size > limit]
        cancelled = veto is not None and (is_spoiled or bool(update.too_large) or not all(map(math.isfinite, local)))
        if cancelled and veto is not None:
            veto.after_cancelled()
        if cancelled or is_spoiled:
            self._eager_updates = _EAGER_AFTER_TROUBLE
        update.can_cancel = cancelled or (is_spoiled and update.scaler is not None)
        update.was_applied = not update.can_cancel
        for step in update.steps:
            step.is_over = True
        return update
