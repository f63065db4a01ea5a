"""Rewinding the program to before a step, and leaving nothing changed afterwards."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.replay.budget import Budget
from lightning_gradguard.replay.collectives import Gather
from lightning_gradguard.replay.containment import Containment
from lightning_gradguard.replay.deadline import Deadline, has_signals
from lightning_gradguard.replay.errors import ReplayFailed, ReplayRefused
from lightning_gradguard.replay.irreversible import why_irreversible
from lightning_gradguard.replay.object_snapshot import ObjectSnapshot, global_generators, holder_of, holders_of
from lightning_gradguard.replay.reachable import THOROUGH, Reachable, reachable
from lightning_gradguard.replay.replayable import Moment, Replayable
from lightning_gradguard.replay.stage import Stage
from lightning_gradguard.replay.step import Context, State, Step
from lightning_gradguard.replay.threads import busy_threads, shared_with_other_threads
from lightning_gradguard.replay.undo import UndoLog
from lightning_gradguard.support import signals, words
from lightning_gradguard.support.devices import rng_states, set_rng_states
from lightning_gradguard.support.patches import Patches
from lightning_gradguard.support.tensors import overwrite

_TURN = threading.RLock()  # replays share the process's random streams
_LOCK_PATIENCE = 0.5  # seconds


class Sandbox:
    """The place where steps are replayed, one at a time in the process, with signal handlers deferred.

    If the run may go on afterwards, it refuses a replay that could change state that it cannot restore.
    """

    def __init__(self, host: Replayable, budget: Budget, gather_for: Callable[[Moment], Gather | None]) -> None:
        self._host, self._budget, self._gather_for = host, budget, gather_for
        self.ownership = host.module_index.ownership
        self.deadline = Deadline(0)
        self.was_interrupted = False  # the last replay ended before the end of its step
        self.run_ends = False  # with the fault that is being explained

    @contextlib.contextmanager
    def open(self, step: Step, *, alone: bool = False) -> Iterator[Stage]:
        """Rewind the program to before ``step``, yield a `Stage` to run it on, and restore everything afterwards.

        Pass ``alone`` for an experiment, whose values must not be mixed with those of the other ranks' replays.
        """
        host, state, context = self._host, step.state, step.context
        self.was_interrupted = False
        if state is None or context is None:
            raise ReplayFailed("no snapshot of the step was kept")
        with contextlib.ExitStack() as restore:
            spared = restore.enter_context(self.taking_turn())
            present = reachable(host.stateful(), host.module_index.ownership, THOROUGH)
            _require_free_locks(present)
            self._save_objects(present, state, spared, restore)
            restore.callback(set_rng_states, rng_states(context.device_rng_states))
            undo = self._save_tensors(present, state, restore)
            self._rewind(state, context, spared, undo)
            gather = None if alone else self._gather_for(step.moment)
            contain = partial(self._contain_step, present)
            stage = Stage(host, step, present, undo, (self.deadline, self._budget), gather, contain)
            try:
                yield stage
            finally:
                self.was_interrupted = stage.has_begun and not stage.finished

    @contextlib.contextmanager
    def taking_turn(self) -> Iterator[set[object]]:
        """Take the lock for rewinding the process's random generators.

        Yield the ids of the objects that other threads may be writing to.
        """
        with signals.held():
            if signals.is_interrupted():
                raise self.deadline.failure()
            if not _await_turn(max(self.deadline.remaining, 1)):
                raise ReplayFailed("another thread's diagnosis took all of this one's time")
            try:
                # An error on any other thread ends only that one.
                if self.run_ends and threading.current_thread() is threading.main_thread():
                    yield shared_with_other_threads(self.ownership)
                elif busy := self._busy_threads():
                    raise ReplayRefused(f"there was no replay, since it could undo the work of {_named(busy)}")
                else:
                    yield set()
            finally:
                _TURN.release()

    def _busy_threads(self) -> list[str]:
        return busy_threads(self.ownership, _await_turn.__code__)

    def _contain_step(self, present: Reachable, patches: Patches) -> Containment:
        if not self.run_ends and (why := why_irreversible(self._host, present)) is not None:
            raise ReplayRefused(f"there was no replay, since the run goes on and {why}")
        # A write to one of these then raises. Views come first, since they can be unlocked only after their base.
        for array in sorted(present.unsaved_arrays, key=lambda array: array.base is None):
            is_mapped = holder_of(array) is None
            if array.flags.writeable and (not self.run_ends or (is_mapped and not self._busy_threads())):
                patches.on_undo(partial(setattr, array.flags, "writeable", True))
                array.flags.writeable = False
        return Containment(patches)

    def _save_objects(
        self, present: Reachable, state: State, spared: set[object], restore: contextlib.ExitStack
    ) -> None:
        host = self._host
        optimizers = *host.optimizers, *present.optimizers
        groups = [part for optimizer in optimizers for part in (vars(optimizer), *optimizer.param_groups)]
        streams = [*global_generators(), *holders_of([torch.default_generator])]
        now = ObjectSnapshot([*present.holders, *streams, *holders_of(groups), *state.objects.holders()])
        restore.callback(now.restore, spared)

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
        set_rng_states(context.device_rng_states)
        _set_buffers(state, state.buffers)
        for tensor, copy in state.copies.pairs():
            undo.save(tensor)
            overwrite(tensor, copy)
        for parameter, trainable in context.trainable:
            if not nn.parameter.is_lazy(parameter):
                parameter.requires_grad_(trainable)


def _await_turn(seconds: float) -> bool:
    return _TURN.acquire(timeout=seconds)


def _named(threads: list[str]) -> str:
    return f"the thread{'s' * (len(threads) > 1)} {words.names(threads)}"


def _require_free_locks(present: Reachable) -> None:
    """Raise `ReplayFailed` if a reachable lock stays held and signals cannot interrupt this thread.

    Nothing could then end a replay's wait for a lock that the live step holds.
    """
    end = time.monotonic() + _LOCK_PATIENCE
    for name, lock in () if has_signals() else present.locks.items():
        while lock.locked():
            if time.monotonic() > end:
                raise ReplayFailed(f"the lock `{name}` is held, and a replay on this thread could wait for it for ever")
            time.sleep(0.001)


def _set_buffers(state: State, buffers: Sequence[Tensor | None]) -> None:
    for (_, slots, key), buffer in zip(state.buffer_slots, buffers, strict=True):
        slots[key] = buffer
