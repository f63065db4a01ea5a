"""Rewinding the program to before a step, and leaving nothing changed afterwards."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.replay.budget import Budget
from lightning_gradguard.replay.collectives import Gather
from lightning_gradguard.replay.deadline import Deadline, has_signals
from lightning_gradguard.replay.object_snapshot import ObjectSnapshot, global_generators, holders_of
from lightning_gradguard.replay.reachable import THOROUGH, Reachable, reachable
from lightning_gradguard.replay.replayable import Moment, Replayable
from lightning_gradguard.replay.stage import Stage
from lightning_gradguard.replay.step import Context, State, Step
from lightning_gradguard.replay.threads import shared_with_other_threads
from lightning_gradguard.replay.undo import ReplayFailed, UndoLog
from lightning_gradguard.support import signals
from lightning_gradguard.support.devices import device_rng_state, set_device_rng_state
from lightning_gradguard.support.tensors import overwrite

_TURN = threading.RLock()  # replays share the process's random streams
_LOCK_PATIENCE = 0.5  # seconds


class Sandbox:
    """Opens stages, one at a time in the process, with signal handlers held back."""

    def __init__(self, host: Replayable, budget: Budget, gather_for: Callable[[Moment], Gather | None]) -> None:
        self._host, self._budget, self._gather_for = host, budget, gather_for
        self.deadline = Deadline(0)
        self.was_interrupted = False  # the last replay ended before the end of its step
        self.not_put_back: dict[str, None] = {}  # what replays could reach, and may have left changed

    @contextlib.contextmanager
    def open(self, step: Step, *, alone: bool = False) -> Iterator[Stage]:
        """``alone`` is for an experiment, whose values are not to be mixed with those of the peers' replays."""
        host, state, context = self._host, step.state, step.context
        self.was_interrupted = True
        if state is None or context is None:
            raise ReplayFailed("no snapshot of the step was kept")
        with contextlib.ExitStack() as restore:
            restore.enter_context(signals.held())
            if not _TURN.acquire(timeout=max(self.deadline.remaining, 1)):
                raise ReplayFailed("another thread's diagnosis took all of this one's time")
            restore.callback(_TURN.release)
            present = reachable(host.stateful(), host.module_index.ownership, THOROUGH)
            _require_free_locks(present)
            spared = self._save_objects(present, state, restore)
            undo = self._save_tensors(present, state, restore)
            self._rewind(state, context, spared, undo)
            gather = None if alone else self._gather_for(step.moment)
            stage = Stage(host, step, present, undo, (self.deadline, self._budget), gather)
            try:
                yield stage
            finally:
                self.was_interrupted = not stage.finished

    def _save_objects(self, present: Reachable, state: State, restore: contextlib.ExitStack) -> set[object]:
        """Returns the keys of those that must be left alone."""
        host = self._host
        optimizers = *host.optimizers, *present.optimizers
        groups = [part for optimizer in optimizers for part in (vars(optimizer), *optimizer.param_groups)]
        streams = [*global_generators(), *holders_of([torch.default_generator])]
        now = ObjectSnapshot([*present.holders, *streams, *holders_of(groups), *state.objects.holders()])
        spared = shared_with_other_threads(host.module_index.ownership)

        def put_back() -> None:
            now.restore(spared)
            changed = (present.names.get(holder.key) for holder, _ in now.differences() if holder.key in spared)
            self.not_put_back |= dict.fromkeys([*filter(None, changed), *present.streams, *present.too_large])

        restore.callback(put_back)
        restore.callback(set_device_rng_state, host.device, device_rng_state(host.device))
        return spared

    def _save_tensors(self, present: Reachable, state: State, restore: contextlib.ExitStack) -> UndoLog:
        optimized = [parameter for optimizer in self._host.optimizers for parameter in parameters_of(optimizer)]
        tensors = {id(t): t for t in (*(tensor for _, tensor in present.tensors.values()), *optimized)}
        # Autocast's cached casts belong to the live graph, and the replay's must not outlive it.
        torch.clear_autocast_cache()
        restore.callback(torch.clear_autocast_cache)
        restore.callback(_set_buffers, state, [slots.get(key) for _, slots, key in state.buffer_slots])
        undo = UndoLog(tensors.values(), self._budget.diagnosis // 2)
        for tensor in tensors.values():
            if tensor.is_leaf and (tensor.requires_grad or isinstance(tensor, nn.Parameter)):
                restore.callback(setattr, tensor, "grad", tensor.grad)
                tensor.grad = None
        restore.callback(undo.restore)
        return undo

    def _rewind(self, state: State, context: Context, spared: set[object], undo: UndoLog) -> None:
        context.global_rng_state.restore(spared)
        state.objects.restore(spared)
        torch.default_generator.set_state(context.rng_state)
        set_device_rng_state(self._host.device, context.device_rng_state)
        _set_buffers(state, state.buffers)
        for tensor, copy in state.copies.pairs():
            undo.save(tensor)
            overwrite(tensor, copy)
        for parameter, trainable in context.trainable:
            if not nn.parameter.is_lazy(parameter):
                parameter.requires_grad_(trainable)


def _require_free_locks(present: Reachable) -> None:
    """Without signals, nothing could end a replay's wait for a lock that the live step holds."""
    end = time.monotonic() + _LOCK_PATIENCE
    for name, lock in () if has_signals() else present.locks.items():
        while lock.locked():
            if time.monotonic() > end:
                raise ReplayFailed(f"the lock `{name}` is held, and a replay on this thread could wait for it for ever")
            time.sleep(0.001)


def _set_buffers(state: State, buffers: Sequence[Tensor | None]) -> None:
    for (_, slots, key), buffer in zip(state.buffer_slots, buffers, strict=True):
        slots[key] = buffer
