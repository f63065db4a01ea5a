"""The steps whose gradients have not all been applied yet, and the one before them, within the memory budget."""

from __future__ import annotations

from collections.abc import Sequence

from torch.optim import Optimizer

from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.replay.budget import budget_for
from lightning_gradguard.replay.recorder import Recorder
from lightning_gradguard.replay.replayable import Moment, Replayable
from lightning_gradguard.replay.step import State, Step
from lightning_gradguard.support.tensors import is_nonfinite

_MOST_STEPS = 1024
_MOST_MANUAL_STEPS = 64  # manual optimization need never step
_MOST_WAITING_STEPS = 16  # for a second optimizer that steps less often
_MOST_BATCHES = 256  # Python objects in a batch are not measured, so each counts as this share of the budget
_MOST_UNMEASURED_BATCHES = 8  # likewise, of those that were too large to look through


class StepBuffer:
    """Holds the snapshots of recent steps.

    Over budget, it drops the previous step, then the state of all steps but the first, then the oldest batches.
    """

    def __init__(self, host: Replayable) -> None:
        self._host = host
        self.budget = budget_for(host.device)
        self.recorder = Recorder(host, self.budget.healthy)
        self._room = self.budget.healthy * 15 // 16  # the rest is for what is not measured, such as random states
        self.steps: list[Step] = []
        self.previous: Step | None = None
        self.holds_previous = False  # the latest step's update is unread, so it and the one before must outlast it
        self.stepped: set[int] = set()  # the optimizers that stepped during the latest step
        self._earlier: Step | None = None
        self._present: tuple[list[Step], Step | None] | None = None
        self._since: dict[int, Step] = {}  # by optimizer: the last step in which it stepped
        self._sizes: dict[Step, int] = {}  # of the steps that still hold a batch, or a state of their own

    @property
    def latest(self) -> Step | None:
        return self.steps[-1] if self.steps else None

    @property
    def held(self) -> list[Step]:
        return [step for step in (self._earlier, self.previous, *self.steps) if step is not None]

    def before(self, step: Step) -> Step | None:
        position = self.steps.index(step)
        return self.steps[position - 1] if position else self.previous

    def take_for(self, index: int) -> list[Step]:
        """Note that an optimizer is about to step, and return the steps whose gradients it applies."""
        steps, since = self.steps, self._since.get(index)
        self.stepped.add(index)
        if steps and not self._host.automatic:
            self._since[index] = steps[-1]
        return steps[steps.index(since) + 1 :] or steps[-1:] if since in steps else steps[:]

    def begin(self, moment: Moment) -> Step:
        """Add an empty step, after making room for one as large as the last."""
        expected = 0
        if self.steps:
            expected = self._sizes[self.steps[-1]] = self._size_of(self.steps[-1])
        if self.holds_previous and self.steps:
            self._earlier, self.previous = self.previous, self.steps.pop()
        elif self.stepped and len(self.steps) == 1 and (self._host.automatic or len(self._host.optimizers) == 1):
            self._drop(self.previous)
            self.previous = self.steps.pop()
        elif self.stepped and (self._host.automatic or not self._others_are_waiting()):
            self._retire(len(self.steps))
        elif not self._host.automatic:
            self._retire(len(self.steps) + 1 - (_MOST_WAITING_STEPS if self.stepped else _MOST_MANUAL_STEPS))
        elif len(self.steps) >= _MOST_STEPS:
            self._sizes.pop(self.steps.pop(1), None)  # the first has the buffers that a skip goes back to
        if (excess := sum(self._sizes.values()) + expected - self._room) > 0 and not self.holds_previous:
            self._evict(excess)
        self.stepped = set()
        self.steps.append(Step(moment))
        return self.steps[-1]

    def turn_back_to(self, steps: Sequence[Step]) -> None:
        """Make these steps of a deferred update the latest again, until `stop_holding`."""
        if self.previous in steps:
            self._present = self.steps, self.previous
            self.steps, self.previous = list(steps), self._earlier

    def stop_holding(self) -> None:
        """Release the step that was kept for a deferred update, and undo `turn_back_to`."""
        if self._present is not None:
            (self.steps, self.previous), self._present = self._present, None
        earlier, self._earlier, self.holds_previous = self._earlier, None, False
        self._drop(earlier)

    def restore_buffers(self, steps: Sequence[Step] | None = None, optimizer: Optimizer | None = None) -> None:
        """Restore the buffers to before these steps; by default, to before all that are waiting for an update.

        If only one ``optimizer`` drops the steps, the others' layers keep what those have applied or still will.
        """
        steps = self.steps if steps is None else steps
        if not steps or steps[0].state is None:
            return
        others = self._buffers_of_others(optimizer) if optimizer and len(self._host.optimizers) > 1 else {}
        steps[0].state.restore_buffers({name for name, _, _ in steps[0].state.buffer_slots} - others.keys())
        if others and (last := steps[-1]).state is not None:
            buffers = self._host.module_index.buffers()
            # The rest of a skipped batch goes with it, so a model that has not had its update loses that batch.
            lost = {n for n, index in others.items() if index not in last.updates or is_nonfinite(buffers[n])}
            last.state.restore_buffers(lost)

    def clear(self) -> None:
        self.steps, self.previous, self._since, self._sizes = [], None, {}, {}
        self._earlier, self.holds_previous = None, False

    def _buffers_of_others(self, optimizer: Optimizer) -> dict[str, int]:
        """Return the buffers of the modules that only other optimizers train, each with the index of one of those."""
        index, trainers = self._host.module_index, dict[str, set[int]]()  # by the path of a module
        for number, each in enumerate(self._host.optimizers):
            for name in index.names_of(parameters_of(each)):
                while name:
                    trainers.setdefault(name := name.rpartition(".")[0], set()).add(number)
        own, others = self._host.optimizers.index(optimizer), {}
        for name in index.buffers():
            path = name.rpartition(".")[0]
            while path and path not in trainers:
                path = path.rpartition(".")[0]
            if own not in trainers.get(path, {own}):
                others[name] = min(trainers[path])
        return others

    def _size_of(self, step: Step) -> int:
        batch, budget = step.arguments, self.budget.healthy
        own_state = step.state is not None and (step is self.steps[0] or step.state is not self.steps[0].state)
        size = step.state.size if step.state is not None and own_state else 0
        if batch is not None:
            size += max(batch.size, budget // (_MOST_BATCHES if batch.is_complete else _MOST_UNMEASURED_BATCHES))
        return size

    def _evict(self, excess: int) -> None:
        if self.previous is not None:
            excess -= self._sizes.get(self.previous, 0)
            self._drop(self.previous)
            self.previous = None
        first = self.steps[0].state if self.steps else None
        for step in [step for step in self._sizes if step.state is not first]:
            if excess > 0:
                self._release(step, first)
                excess -= self._resize(step)
        for step in list(self._sizes):
            if excess > 0 and step.arguments is not None:
                step.arguments, step.context, step.evicted = None, None, True
                excess -= self._resize(step)

    def _resize(self, step: Step) -> int:
        """Measure a step again, and return how many bytes it has freed."""
        before, self._sizes[step] = self._sizes[step], self._size_of(step)
        return before - (self._sizes[step] or self._sizes.pop(step))

    def _release(self, step: Step, replacement: State | None) -> None:
        state, step.state = step.state, replacement
        if state is not None and not (self.steps and self.steps[0].state is state):
            self.recorder.spare = state.copies

    def _drop(self, step: Step | None) -> None:
        if step is not None:
            state, step.state, step.arguments = step.state, None, None
            self._sizes.pop(step, None)
            if state is not None and not (self.steps and self.steps[0].state is state):
                self.recorder.spare = state.copies

    def _others_are_waiting(self) -> bool:
        if len(self.stepped) >= len(self._host.optimizers) or self._host.may_hold_another_threads:
            return False
        return any(
            index not in self.stepped and any(parameter.grad is not None for parameter in parameters_of(optimizer))
            for index, optimizer in enumerate(self._host.optimizers)
        )

    def _retire(self, count: int) -> None:
        for _ in range(count):
            self._drop(self.previous)
            self.previous = self.steps.pop(0)
        if self._since and not self.steps:
            self._since = {}
        elif self._since:
            self._since = {index: step for index, step in self._since.items() if step in self.steps}
