"""One run of a rewound step under observers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_gradguard.monitor.layout import BatchLayout
from lightning_gradguard.monitor.partitioned import partitioned_among
from lightning_gradguard.replay.budget import Budget
from lightning_gradguard.replay.collectives import Collectives, Gather
from lightning_gradguard.replay.containment import Containment
from lightning_gradguard.replay.deadline import Deadline, Expired
from lightning_gradguard.replay.errors import ReplayFailed, ReplayRefused
from lightning_gradguard.replay.reachable import Reachable, reachable
from lightning_gradguard.replay.replayable import Replayable
from lightning_gradguard.replay.stand_ins import StandIns
from lightning_gradguard.replay.step import Step
from lightning_gradguard.replay.undo import OldGraphDetacher, UndoLog
from lightning_gradguard.source.stack import boundary
from lightning_gradguard.support import quiet, torch_private
from lightning_gradguard.support.frozen import map_arrays
from lightning_gradguard.support.patches import Patches
from lightning_gradguard.support.tensors import floats_of, tensors_in
from lightning_gradguard.trace import ranges
from lightning_gradguard.trace.observer import FunctionCall, Observer, OpCall
from lightning_gradguard.trace.places import Places
from lightning_gradguard.trace.rows import Rows
from lightning_gradguard.trace.tracer import Aborted, GraphTooLarge, Tracer


class Enough(BaseException):
    """Raised by an observer to end the replay early, once it has seen what it needs."""


def stop() -> None:
    raise Enough


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def _execute(collectives: Collectives, call: OpCall) -> Any:
    ranges.require_in_range(call)
    return collectives.execute(call)


class _WideFactories(Observer):
    """An observer that casts new tensors to a wider dtype. Changing the default dtype would affect other threads."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def after_function(self, call: FunctionCall) -> None:
        by_default = call.kwargs.get("dtype") is None and call.name != "from_numpy"
        if not (by_default and isinstance(call.result, Tensor) and call.result.dtype is torch.get_default_dtype()):
            return
        if not any(tensor.is_floating_point() for tensor in tensors_in((call.args, call.kwargs))):
            call.result = call.result.to(self._dtype)


class Stage:
    """A step, rewound and ready to run. Look at gradients and buffers before the sandbox closes."""

    def __init__(
        self,
        host: Replayable,
        step: Step,
        present: Reachable,
        undo: UndoLog,
        limits: tuple[Deadline, Budget],
        gather: Gather | None,
        contain: Callable[[Patches], Containment],
    ) -> None:
        self._host, self._present, (self._deadline, self._budget) = host, present, limits
        self._contain = contain
        self._take(step)
        self.collectives = Collectives(gather)
        self.tracer = Tracer(partial(_execute, self.collectives), aborts=True)
        self.detacher = OldGraphDetacher(self.tracer)
        self.tracer.observers += [self._deadline, undo, self.detacher]
        self.stand_ins = StandIns(host, self.tracer, self.detacher)
        self.has_begun = self.finished = False
        self._widened = False

    def _take(self, step: Step) -> None:
        if step.arguments is None or step.context is None:
            raise ReplayFailed("the step's batch was not kept")
        self.arguments = step.arguments.copy(self._budget.diagnosis // 8)
        self._replay = step.run or self._host.replay_step
        self._moment, self._grad_enabled = step.moment, step.context.grad_enabled

    @cached_property
    def attributes(self) -> Reachable:
        return reachable(self._host.stateful(), self._host.module_index.ownership)

    @cached_property
    def places(self) -> Places:
        return Places(self._host.module_index, self.arguments[0], self.attributes.tensors.values())

    def rows(self, layout: BatchLayout | None = None) -> Rows:
        """Attach and return an observer that traces values to batch rows, or only to fields if there is no layout."""
        rows = Rows(self.arguments[0], layout or BatchLayout(None))
        self.observe(rows)
        return rows

    def observe(self, *observers: Observer) -> None:
        self.tracer.observers += observers

    def run(self, *, hooks: bool = False, step: Step | None = None) -> Exception | None:
        """Run the step, or a later one after it; return the exception that the program raised, if any."""
        if step is not None:
            self._take(step)
        return self._perform(
            partial(self._replay, self.arguments, self.stand_ins, hooks=hooks, plain=self._widened), hooks
        )

    def run_hooks_between_batches(self) -> Exception | None:
        return self._perform(partial(self._host.replay_between_batches, self.arguments, self._moment), True)

    def call(self, action: Callable[[], None]) -> Exception | None:
        """Run other code of the user's in the step's place; return the exception that it raised, if any."""
        return self._perform(action, False)

    def widen(self, dtype: torch.dtype) -> dict[int, Tensor]:
        """Make the step run in ``dtype``, with no autocast. Return each tensor's cast copy, by the original's id.

        The modules get the copies, since changing a parameter's own dtype would drop the hooks that DDP has put on it.
        """
        self._widened, twins, room = True, dict[int, Tensor](), self._budget.diagnosis // 4
        self.observe(_WideFactories(dtype))

        def widened(value: Any) -> Any:
            nonlocal room
            if not isinstance(value, Tensor) or floats_of(value) is None or value.is_complex():
                return value
            if id(value) not in twins:
                if value.dtype is not dtype and (room := room - value.numel() * dtype.itemsize) < 0:
                    raise ReplayFailed("wider copies would take more memory than a diagnosis may")
                twin = value.detach().to(dtype)
                twins[id(value)] = nn.Parameter(twin, value.requires_grad) if isinstance(value, nn.Parameter) else twin
            return twins[id(value)]

        for _, module in self._host.module_index.modules:
            if isinstance(module, torch.jit.ScriptModule):
                raise ReplayFailed("a TorchScript module keeps its tensors where they cannot be swapped for a while")
            for slots in (vars(module), *(vars(module)[name] for name in torch_private.module_registries())):
                slots.update({name: widened(value) for name, value in slots.items() if isinstance(value, Tensor)})
        # Only the batch: a copy of anything else, such as a scaler, would escape its stand-in.
        self.arguments = map_arrays(self.arguments[0], widened), *self.arguments[1:]
        self.stand_ins.convert = widened
        return twins

    def finish(self, look: Callable[[], None]) -> None:
        """Call an observer's final check, which may raise `Enough` like its other callbacks."""
        with contextlib.suppress(Enough):
            look()

    @boundary
    def _perform(self, action: Callable[[], None], hooks: bool) -> Exception | None:
        host, error = self._host, None
        with Patches() as patches, _uncompiled():
            containment, self.has_begun = self._contain(patches), True
            quiet.ignore_warnings(patches)
            quiet.discard_output(patches)
            host.isolate(patches, self.stand_ins, self._moment, hooks=hooks)
            for optimizer in partitioned_among(host.optimizers):
                optimizer.isolate(patches, lambda each: self.stand_ins.step(each))  # which a front end may have wrapped
            scalers = [*self._present.scalers, *filter(None, [host.scaler])]
            self.stand_ins.install(patches, [*host.optimizers, *self._present.optimizers], scalers)
            with (
                torch.autocast(host.device.type, enabled=False),  # a manual step may be under way
                torch.set_grad_enabled(self._grad_enabled),
                self.tracer.following(ops=True, functions=True),
            ):
                try:
                    self._deadline.run(partial(containment.run, action))
                    self.finished = True
                except (Enough, Aborted):
                    pass
                except Expired:
                    raise self._deadline.failure() from None
                except ReplayRefused:
                    raise
                except Exception as raised:
                    error = raised
        if isinstance(self.tracer.failure, GraphTooLarge):
            raise ReplayFailed(f"the step cannot be traced: {self.tracer.failure}")
        if self.tracer.failure is not None:
            raise self.tracer.failure
        if error is not None and is_out_of_memory(error):
            raise ReplayFailed("the replay ran out of memory")
        return error


@contextlib.contextmanager
def _uncompiled() -> Iterator[None]:
    """Run compiled code eagerly: on this thread alone, where torch allows."""
    if (stance := torch_private.compiler_stance()) is None:
        with torch.compiler.set_stance("force_eager"):
            yield
    else:
        with Patches() as patches:
            patches.set_for_thread(*stance)
            yield
