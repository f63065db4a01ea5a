"""One guarded fit of a plain loop: its `Session`, and the handling of each step from beginning to end."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from functools import partial
from operator import attrgetter
from typing import Protocol

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_gradguard.distributed.communicator import Communicator
from lightning_gradguard.frontends.loop.adapter import LoopAdapter
from lightning_gradguard.frontends.loop.call import Call, LoopArguments
from lightning_gradguard.frontends.loop.clock import Clock
from lightning_gradguard.frontends.loop.held_out import HeldOutBatches
from lightning_gradguard.frontends.loop.open_files import keepers_of_file
from lightning_gradguard.frontends.loop.passes import READING, Passes
from lightning_gradguard.frontends.loop.saves import Saves
from lightning_gradguard.frontends.optimizer_hooks import OptimizerHooks, UpdateListener
from lightning_gradguard.options import Policy
from lightning_gradguard.replay.budget import budget_for
from lightning_gradguard.replay.recorder import Recorder
from lightning_gradguard.replay.replayable import Moment
from lightning_gradguard.replay.step import State, Step
from lightning_gradguard.report.publisher import Publisher
from lightning_gradguard.session import Session
from lightning_gradguard.support import torch_private
from lightning_gradguard.support.patches import do_nothing

_FIRST_STEPS = 3  # with a backward pass


class UpdateWatcher(Protocol):
    """The callbacks that a fit makes for each update that is not nested in another."""

    def before_update(self, fit: LoopFit, optimizer: Optimizer) -> bool | None: ...

    def after_update(self, fit: LoopFit) -> None: ...

    def on_update_error(self, error: Exception) -> None: ...

    def on_wrap(self, fit: LoopFit, optimizer: Optimizer) -> None: ...


def snapshot_before(adapter: LoopAdapter, batch: object) -> Step:
    """Return all that a replay would need of a loop iteration that may yet turn out to be a training step."""
    step, recorder = Step(adapter.position), Recorder(adapter, budget_for(adapter.device).healthy)
    recorder.inspect(recorder.survey())
    recorder.keep_state(step)
    recorder.keep_arguments(step, (batch,))
    assert step.arguments is not None
    step.arguments, step.draws = LoopArguments(step.arguments, adapter.call), adapter.call.draws
    return step


class LoopFit:
    """Builds the `Session` for a plain loop's adapter, and installs and removes its hooks.

    A step's batch ends once an update has followed it, or when the next step begins.
    """

    call = property(attrgetter("adapter.call"))  # the latest; read many times a step, so with no Python frame

    def __init__(
        self,
        adapter: LoopAdapter,
        policy: Policy,
        publisher: Publisher,
        watcher: UpdateWatcher,
        *,
        peers: Communicator,
        has_peers: bool,
    ) -> None:
        self.adapter, self.session = adapter, Session(adapter, policy, peers, publisher)
        self.has_peers, self.clock = has_peers, Clock()
        self.awaits_peers = False  # some had not come when it began, so it has no channel to them
        self.updates = 0  # with peers, only those that all ranks take
        self.step_buffer, self.saves = self.session.step_buffer, Saves(self.session)
        self.passes = Passes(adapter, self.session)
        self.held_out = HeldOutBatches(adapter, self.session.evaluations, self.passes)
        listener = UpdateListener(partial(watcher.before_update, self), partial(watcher.after_update, self))
        self.hooks = OptimizerHooks(self.session, watcher.on_update_error, listener)
        self.is_in_step, self._steps, self._updates_before = False, 0, 0
        self.is_in_batch = self._is_scaled = self._has_compared = False
        self._watcher = watcher
        self._following: contextlib.ExitStack | None = None
        self._follows_on = 0  # a thread
        self._blocks: set[object] = set()  # whose variables have been searched for the model
        self.session.inspector.on_scaler = self.adopt_scaler if adapter.is_alone else do_nothing

    @property
    def global_step(self) -> int:
        """The number of steps that have updated the weights so far."""
        return self.adapter.position.global_step + self.clock.step_has_updated

    def has_run(self, block: object) -> bool:
        return block is not None and block in self._blocks

    def begin_step(self, call: Call, batch: object, moment: Moment, *, snapshot: Step | None = None) -> None:
        """Begin a step; `end_batch` must have been called. Pass a ``snapshot`` if the step is already under way."""
        assert not self.is_in_batch
        adapter, session = self.adapter, self.session
        if self.passes.unread or self.passes.watching:
            session.attempt(READING, self.passes.finish)
        is_elsewhere = call.block is not None and call.block is not adapter.call.block
        adapter.call, adapter.position = call, moment
        call.refusal = adapter.parallelism.unreplayable or call.refusal
        if is_elsewhere and call.block not in self._blocks:
            session.attempt("finding the model", adapter.module_index.refresh)
        self._blocks.add(call.block)
        self.is_in_batch = self.is_in_step = True
        self._is_scaled = self._has_compared = False
        session.reporter.last_error, self._steps, self._updates_before = None, self._steps + 1, self.updates
        if snapshot is None or snapshot.state is None:
            session.begin_step((batch,), moment, call.draws)
        else:
            with _buffers_as_in(snapshot.state):
                session.begin_step((batch,), moment, call.draws)
        for step in self.step_buffer.steps[-1:]:
            if snapshot is not None:
                _take_over(step, snapshot)
            elif step.arguments is not None:
                step.arguments = LoopArguments(step.arguments, call)
        if adapter.is_stopped:
            session.drop_step()
        if not self.hooks.are_wrapped():
            self.wrap_optimizers()

    def widen_step(self, call: Call, snapshot: Step, count: int) -> None:
        """Replace the last ``count`` steps with this one, of which they were only parts."""
        earlier, parts = self.step_buffer.steps[:-count], self.step_buffer.steps[-count:]
        snapshot.moment = parts[0].moment if parts else self.adapter.position
        for part in parts:
            snapshot.losses += part.losses
            snapshot.unread_losses += part.unread_losses
            snapshot.updates += part.updates
        self.step_buffer.clear()
        self.step_buffer.steps += [*earlier, snapshot]
        self._blocks.add(call.block)
        self.adapter.call = call
        self.is_in_batch = self.is_in_step = True
        self.adapter.module_index.refresh()

    def follow(self, *, is_possible: bool) -> bool:
        """Enable the observers that the checks have requested, until the step ends. Return whether any are on."""
        follower = self.session.follower
        if follower.tracer is None:
            return False
        if is_possible:
            self.stop_following()
            self._following, self._follows_on = contextlib.ExitStack(), threading.get_ident()
            self._following.enter_context(follower.following())
        else:
            follower.tracer.failure = RuntimeError("this step cannot be followed")
        return follower.has_followed

    def stop_following(self) -> None:
        # A mode belongs to its thread, and an update on another one may be what ends the step.
        if (following := self._following) is not None and threading.get_ident() == self._follows_on:
            self._following = None
            following.close()

    def end_step(self) -> None:
        if self._following is not None:
            self.stop_following()
        if self.is_in_step:
            self.is_in_step = False
            self.session.end_step(None)

    def end_batch(self) -> None:
        if self._following is not None:
            self.stop_following()
        if self.is_in_step:
            self.is_in_step = False
            self.session.end_step(None)
        if self.is_in_batch:
            self.is_in_batch, call = False, self.call
            while self.adapter.at_batch_end:
                self.adapter.at_batch_end.pop()()
            try:
                self.session.end_batch()
            finally:
                # Such as a validation batch, or a turn of an environment. Only its buffers could matter later.
                moved_buffers = self.adapter.module_index.buffer_slots and self._has_graph(call)
                is_unshared = call.updates and self.updates == self._updates_before
                if is_unshared or not (call.events or call.ends_after_events or moved_buffers):
                    self.session.discard_step()

    def pause(self) -> None:
        """End the batch for another fit's turn, and release the scalers and a finished step's memory for it."""
        self.end_batch()
        self.hooks.release_scalers()
        if self.call.updates:
            self.step_buffer.clear()

    def after_loop(self) -> None:
        """Let go of the files that the last steps' locals keep open, or they would not be flushed on return."""
        own = self.call.block.locals if self.call.block is not None else ()
        ids = set[int]().union(*(keepers_of_file(value) for name, value in self.call.variables.items() if name in own))
        if ids:
            self.end_step()
            self.call.forget(ids)
            self.step_buffer.recorder.forget(ids)
            for step in self.step_buffer.held:
                if isinstance(step.arguments, LoopArguments):
                    step.arguments.call.forget(ids)
                if step.state is not None:
                    step.state.objects.forget(ids)

    def adopt_scaler(self, scaler: GradScaler) -> None:
        if not self.hooks.covers(scaler):
            self.adapter.parts.scalers += [] if scaler in self.adapter.parts.scalers else [scaler]
            self.hooks.adopt_scaler(scaler)

    def adopt_optimizer(self, optimizer: Optimizer) -> None:
        self.adapter.parts.join(optimizer)
        self.wrap_optimizers()  # first, since the veto must not depend on the rest
        self.adapter.module_index.refresh()
        self.session.inspector.find_unshared()
        self.wrap_optimizers()

    def note_scale(self) -> None:
        self._is_scaled = True  # the scaler's wrapper notes that loss

    def before_backward(self, roots: tuple[Tensor, ...]) -> None:
        if self.held_out.is_open:
            self.held_out.finish()
        self.call.events += self.session.updates.current is None
        for engine in self.adapter.parts.engines:
            if engine.loss is not None or engine.loss_scale is not None:
                roots = () if engine.loss is None else (engine.loss,)
        for root in () if self._is_scaled else roots:
            if root.numel() == 1:
                self.session.note_loss(root)
        self._is_scaled = False
        recorder = self.step_buffer.recorder
        if (
            not self._has_compared
            and recorder.is_comparing
            and self._steps <= _FIRST_STEPS
            and (step := self.step_buffer.latest) is not None
        ):
            # By the end of the step, a list that it has filled may be empty again.
            self._has_compared = True
            recorder.end(step)
            recorder.inspect(recorder.survey())

    def explain(self, error: Exception, *, in_step: bool, can_resume: bool = False) -> bool:
        """Add the diagnosis to an error. Return True if its step has been skipped instead."""
        step = self.step_buffer.latest
        before = None if step is None else self.step_buffer.before(step)
        lead_in = before.arguments.call if before and isinstance(before.arguments, LoopArguments) else Call()
        lead_in.runs_tail = True
        try:
            is_alone = can_resume and self.session.peers.world_size == 1
            catches = self.call.block is not None and self.call.block.catches
            goes_on = self.session.errors.explain(
                error, in_step=in_step, can_resume=lambda: is_alone, may_be_caught=catches
            )
        finally:
            lead_in.runs_tail = False
        if goes_on:
            self.session.errors.skip_failed_step()
        return goes_on

    def close(self, *, is_complete: bool) -> None:
        """End the fit and remove its hooks. If training ``is_complete`` and has not failed, run the final checks."""
        try:
            self.held_out.end(is_evaluation=False)
            self.passes.stop_watching()
            self.end_batch()
            if is_complete:
                self.held_out.finish()
                self.session.attempt(READING, self.passes.finish)
                self.session.end_fit()
        finally:
            self.passes.unread = {}
            self.hooks.remove()
            self.session.close()
            self.saves.close()
            self.session.leave_job()
            self.session.dismantle()

    def wrap_optimizers(self) -> None:
        """Wrap the optimizers that are not wrapped yet, and register them all as this fit's."""
        for optimizer in self.adapter.optimizers:
            self._watcher.on_wrap(self, optimizer)
        self.hooks.wrap_optimizers()

    @staticmethod
    def _has_graph(call: Call) -> bool:
        return torch_private.next_node_number() > call.first_node


def _take_over(step: Step, snapshot: Step) -> None:
    step.arguments, step.state, step.context = snapshot.arguments, snapshot.state, snapshot.context
    step.draws = snapshot.draws


@contextlib.contextmanager
def _buffers_as_in(state: State) -> Iterator[None]:
    """Swap in a snapshot's buffers, so that the first scan does not take a forward pass's writes for initial state."""
    copies = {id(tensor): copy for tensor, copy in state.copies.pairs()}
    with contextlib.ExitStack() as restore:
        for (_, slots, key), buffer in zip(state.buffer_slots, state.buffers, strict=True):
            restore.callback(slots.__setitem__, key, slots.get(key))
            slots[key] = copies.get(id(buffer), buffer)
        yield
