"""Running a step again under observers, and leaving nothing changed."""

from __future__ import annotations

import contextlib
import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.replay.collectives import Collectives, Gather
from lightning_gradguard.replay.deadline import Deadline, Expired
from lightning_gradguard.replay.object_snapshot import ObjectSnapshot, global_generators, holders_of
from lightning_gradguard.replay.reachable import Reachable, reachable
from lightning_gradguard.replay.replayable import Moment, Replayable
from lightning_gradguard.replay.snapshot import Step, copy_arguments
from lightning_gradguard.replay.stand_ins import StandIns
from lightning_gradguard.replay.undo import OldGraphDetacher, UndoLog
from lightning_gradguard.support.devices import device_rng_state, set_device_rng_state
from lightning_gradguard.support.nested import map_arrays
from lightning_gradguard.support.patches import Patches
from lightning_gradguard.support.tensors import floats_of, overwrite
from lightning_gradguard.support.torch_private import module_registries
from lightning_gradguard.trace.places import Places
from lightning_gradguard.trace.rows import Rows
from lightning_gradguard.trace.stack import boundary
from lightning_gradguard.trace.tracer import Observer, Tracer

_COPIED_FIELD = 2**20  # bytes; the undo log looks after larger ones


class Enough(BaseException):
    """Raised by an observer that has seen what it came for."""


def stop() -> None:
    raise Enough


class ReplayFailed(Exception):
    """The replay itself could not be finished, which says nothing about the program."""


class Stage:
    """A step, rewound and ready to run. Look at gradients and buffers before the sandbox closes."""

    def __init__(self, host: Replayable, step: Step, undo: UndoLog, deadline: Deadline, gather: Gather | None) -> None:
        self._host, self._deadline = host, deadline
        self.step = step
        self.arguments = copy_arguments(step.arguments, _COPIED_FIELD, [])
        self.collectives = Collectives(gather)
        # Sharded weights can only be gathered for real, so there all ranks replay together.
        self.tracer = Tracer(None if host.sharded else self.collectives.execute)
        self.detacher = OldGraphDetacher(self.tracer)
        self.tracer.observers += [deadline, undo, self.detacher]
        self.stand_ins = StandIns(host, self.tracer, self.detacher)
        self.scalers: list[Any] = []
        self.clock = step.moment
        self.finished = False
        self._dtype: torch.dtype | None = None

    @cached_property
    def attributes(self) -> Reachable:
        return reachable(self._host.stateful(), self._host.module_index.ownership)

    @cached_property
    def places(self) -> Places:
        return Places(self._host.module_index, self.arguments[0], self.attributes.tensors.values())

    def rows(self) -> Rows:
        rows = Rows(self.arguments[0])
        self.observe(rows)
        return rows

    def observe(self, *observers: Observer) -> None:
        self.tracer.observers += observers

    def run(self, *, hooks: bool = False, step: Step | None = None) -> Exception | None:
        """Run the step, or a later one after it; return the exception that the program raised, if any."""
        if step is not None:
            self.arguments, self.clock = copy_arguments(step.arguments, _COPIED_FIELD, []), step.moment
        replay_step = partial(
            self._host.replay_step, self.arguments, self.stand_ins, hooks=hooks, plain=bool(self._dtype)
        )
        return self._perform(replay_step, hooks)

    def widen(self, dtype: torch.dtype) -> dict[int, Tensor]:
        """Run in this type, with no autocast. Returns each tensor's stand-in, by the original's id.

        The modules get twins. Changing a parameter's own type would drop the hooks that DDP has put on it.
        """
        self._dtype, twins = dtype, dict[int, Tensor]()

        def widened(value: Any) -> Any:
            if not isinstance(value, Tensor) or floats_of(value) is None or value.is_complex():
                return value
            if id(value) not in twins:
                twin = value.detach().to(dtype)
                twins[id(value)] = nn.Parameter(twin, value.requires_grad) if isinstance(value, nn.Parameter) else twin
            return twins[id(value)]

        for _, module in self._host.module_index.modules:
            for slots in (vars(module), *(vars(module)[name] for name in module_registries())):
                slots.update({name: widened(value) for name, value in slots.items() if isinstance(value, Tensor)})
        self.arguments = tuple(map_arrays(argument, widened) for argument in self.arguments)
        return twins

    def run_hooks_between_batches(self) -> Exception | None:
        return self._perform(partial(self._host.replay_between_batches, self.arguments, self.clock), True)

    @staticmethod
    def finish(look: Callable[[], None]) -> None:
        """Let an observer take a last look, which may end in `Enough` like any other."""
        with contextlib.suppress(Enough):
            look()

    @boundary
    def _perform(self, action: Callable[[], None], hooks: bool) -> Exception | None:
        error: Exception | None = None
        with Patches() as patches, _quiet(), torch.compiler.set_stance("force_eager"):
            self._host.isolate(patches, self.stand_ins, self.clock, hooks=hooks)
            self.stand_ins.install(patches, self.scalers)
            patches.on_undo(partial(torch.set_default_dtype, torch.get_default_dtype()))
            torch.set_default_dtype(self._dtype or torch.get_default_dtype())
            try:
                with (
                    self._deadline.enforced(),
                    torch.autocast(self._host.device.type, enabled=False),  # a manual step may be under way
                    torch.set_grad_enabled(self.step.grad_enabled),
                    self.tracer.following(ops=True, functions=True),
                ):
                    action()
                self.finished = True
            except Enough:
                pass
            except Expired:
                raise ReplayFailed(f"the replay passed its time limit of {self._deadline.seconds:g} s") from None
            except Exception as raised:
                error = raised
        if self.tracer.failure is not None:
            raise self.tracer.failure
        if error is not None and is_out_of_memory(error):
            raise ReplayFailed("the replay ran out of memory")
        return error


class Sandbox:
    def __init__(self, host: Replayable) -> None:
        self.host = host
        self.deadline = Deadline(0)
        self.was_interrupted = False  # the last replay ended before the end of its step
        self.gather_for: Callable[[Moment], Gather | None] = lambda moment: None

    @contextlib.contextmanager
    def open(self, step: Step, *, alone: bool = False) -> Iterator[Stage]:
        """``alone`` is for an experiment, whose values are not to be mixed with those of the peers' replays."""
        host = self.host
        present = reachable(host.stateful(), host.module_index.ownership)
        optimized = [parameter for optimizer in host.optimizers for parameter in parameters_of(optimizer)]
        tensors = {id(t): t for t in (*(tensor for _, tensor in present.tensors.values()), *optimized)}
        with contextlib.ExitStack() as restore:
            # Autocast's cached casts belong to the live graph, and the replay's must not outlive it.
            torch.clear_autocast_cache()
            restore.callback(torch.clear_autocast_cache)
            groups = [group for optimizer in host.optimizers for group in optimizer.param_groups]
            streams = [*global_generators(), *holders_of([torch.default_generator])]
            holders = [*present.holders, *streams, *holders_of(groups), *step.state.holders()]
            restore.callback(ObjectSnapshot(holders).restore)
            restore.callback(set_device_rng_state, host.device, device_rng_state(host.device))
            restore.callback(_set_buffers, step, [slots.get(key) for _, slots, key in step.buffer_slots])
            undo = UndoLog(tensors.values())
            _set_gradients_aside(list(tensors.values()), restore)
            restore.callback(undo.restore)
            self._rewind(step, undo)
            stage = Stage(host, step, undo, self.deadline, None if alone else self.gather_for(step.moment))
            stage.scalers = [*present.scalers, *([host.scaler] if host.scaler is not None else [])]
            try:
                yield stage
            finally:
                self.was_interrupted = not stage.finished

    def _rewind(self, step: Step, undo: UndoLog) -> None:
        step.global_rng_state.restore()  # from the last watch: still right for a stream that nothing has used since
        step.state.restore()
        set_device_rng_state(self.host.device, step.device_rng_state)
        _set_buffers(step, step.buffers)
        for tensor, copy in step.copies.pairs():
            undo.save(tensor)
            overwrite(tensor, copy)
        for parameter, trainable in step.trainable:
            if not nn.parameter.is_lazy(parameter):
                parameter.requires_grad_(trainable)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def _set_buffers(step: Step, buffers: Sequence[Tensor | None]) -> None:
    for (_, slots, key), buffer in zip(step.buffer_slots, buffers, strict=True):
        slots[key] = buffer


def _set_gradients_aside(tensors: list[Tensor], restore: contextlib.ExitStack) -> None:
    for tensor in tensors:
        if tensor.is_leaf and (tensor.requires_grad or isinstance(tensor, nn.Parameter)):
            restore.callback(setattr, tensor, "grad", tensor.grad)
            tensor.grad = None


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        yield
