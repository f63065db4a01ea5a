"""The session's view of a plain loop, and the replay of its step."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from operator import attrgetter
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lightning_gradguard.frontends.loop import rerun
from lightning_gradguard.frontends.loop.call import Call, LoopArguments
from lightning_gradguard.frontends.loop.interception import Interception
from lightning_gradguard.frontends.loop.libraries import Caller, advice_on
from lightning_gradguard.frontends.loop.members import own_variables
from lightning_gradguard.frontends.loop.parts import Given, Parts
from lightning_gradguard.monitor.draws import Draw
from lightning_gradguard.monitor.module_index import ModuleIndex
from lightning_gradguard.monitor.parallelism import Parallelism
from lightning_gradguard.monitor.saved_state import SavedState
from lightning_gradguard.replay.errors import ReplayFailed
from lightning_gradguard.replay.object_snapshot import ObjectSnapshot
from lightning_gradguard.replay.reachable import reachable
from lightning_gradguard.replay.replayable import Actions, Moment
from lightning_gradguard.source.stack import boundary
from lightning_gradguard.support import torch_private
from lightning_gradguard.support.patches import Patches, do_nothing


class _EndOfStep(BaseException):
    """Raised to end a replay after the step's last backward or update, since what follows logs, saves and evaluates."""


class _Source:
    """Holds the loop's code as a function, for the checks that read source. It is not searched for state."""

    def __init__(self, call: Call) -> None:
        if call.block is not None:
            cells = tuple(CellType() for _ in call.block.code.co_freevars)
            self.function = FunctionType(call.block.code, call.globals, closure=cells)


class _FindingIndex(ModuleIndex):
    """A `ModuleIndex` that looks for the model again whenever it is refreshed."""

    def __init__(self, parts: Parts, find: Callable[[], None]) -> None:
        self._find = weakref.WeakMethod(find)  # a cycle would keep the model until the next garbage collection
        super().__init__(parts.root)

    def refresh(self) -> None:
        if (find := self._find()) is not None:
            find()
        super().refresh()


class LoopAdapter:
    """The `Host` of a plain loop, which the session treats as manual optimization with the program's own scalers."""

    is_lightning = automatic = edits_before_step = has_gradient_hooks = False
    user_steps = edits_scaled_gradients = handles_gradients = may_defer = True
    clipping: str | None = None
    scaler: GradScaler | None = None  # no framework has one of its own
    training_at_setup: Collection[int] = ()
    validates: bool | None = None
    saved_state: SavedState | None = None
    # Read in every step, so with no Python frame.
    optimizers = property(attrgetter("parts.optimizers"))
    unreplayable = property(attrgetter("call.refusal"))

    def __init__(
        self, call: Call, given: Given, interception: Interception, taken: Sequence[Optimizer] = (), *, thorough: bool
    ) -> None:
        """Find the model, on the heap too if ``thorough``. The ``taken`` optimizers belong to another fit."""
        self.call, self.parts, self.position = call, Parts(), Moment(0, 0, 0)
        self._given, self._interception, self._taken, self._thorough = given, interception, taken, thorough
        self.is_stopped = False
        self.is_alone = not interception.has_several_threads
        self.module_index: ModuleIndex = _FindingIndex(self.parts, self._find_parts)
        self.device = self.parts.device
        self.replacements = interception.listeners.replacements
        self.parallelism = Parallelism(self.module_index, self.parts.wrappers, self.optimizers)
        self.replays_together = self.parallelism.replays_together
        self.sharded, self.ddp = self.parallelism.is_sharded, self.parallelism.ddp
        self._lead_in: tuple[Actions, dict[str, Any]] | None = None  # what the step before left, in this stage
        self.beside_step: dict[str, object] = {}  # the variables of other code that is being replayed
        self.library_callers: list[Caller] = []  # of an update for which no step was found
        self.at_batch_end: list[Callable[[], object]] = []

    @property
    def may_hold_another_threads(self) -> bool:
        """Whether a second thread has begun to train, and no step has yet sorted out whose optimizers are whose."""
        return self.is_alone and self._interception.has_several_threads

    @property
    def compiled(self) -> bool:
        return self.parts.has_compiled

    @property
    def trains_with_peers(self) -> bool:
        """Whether the model is one that all the ranks of a job train together."""
        if self.ddp is None and not self.sharded:
            return False
        is_job = torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
        return is_job and (not self.optimizers or any(map(self.shares, self.optimizers)))

    def shares(self, optimizer: Optimizer) -> bool:
        """Return whether every rank of the job takes each of an optimizer's steps."""
        return self.parallelism.is_shared(optimizer, self.optimizers, by_default=False)

    def moment(self) -> Moment:
        return self.position

    def draws(self) -> Sequence[Draw]:
        return self.call.draws

    def draw_of(self, iterator: object, number: int) -> tuple[Draw, bool] | None:
        if (loader := self._interception.origins.loader_of(iterator)) is None:
            return None
        indices = self._interception.listeners.draws.indices_at(iterator, number)
        names = {id(draw.loader): draw.name for draw in self.call.draws}
        return Draw("batch", names.get(id(loader), "loader"), loader, indices, False), id(loader) in names or not names

    def logs_this_batch(self) -> bool:
        return True

    def logged_metrics(self) -> list[Any]:
        return []

    def averagers(self) -> dict[str, Mapping[str, object]]:
        return {"": self._variables()}

    def planned_updates(self) -> int | None:
        return None

    def synced_logs(self) -> dict[str, object]:
        return {}

    def before_batch_is_logged(self, action: Callable[[], object]) -> None:
        self.at_batch_end = [action]

    def help_for_line(self) -> str | None:
        return advice_on(self.library_callers) if self.call.is_stand_in else None

    def end_fit(self) -> None:
        self.is_stopped = True

    def hold_schedulers(self, patches: Patches) -> None:
        for scheduler in self.parts.schedulers:
            patches.set(scheduler, "step", do_nothing)

    def stateful(self) -> dict[str, object]:
        own = {"the scalers": self.parts.scalers, "the source": _Source(self.call)}
        return {"": self.parts.root, **self._variables(), **own, **self.beside_step}

    def stands_in_for(self, stream: object) -> bool:
        return id(stream) in self.call.taped_iterators

    def framework_attributes(self) -> set[str]:
        return set(vars(torch.nn.Module()))

    def isolate(self, patches: Patches, actions: Actions, moment: Moment, *, hooks: bool) -> None:
        self._interception.replaying.add(thread := threading.get_ident())
        patches.on_undo(partial(self._interception.replaying.discard, thread))
        for ddp in self.parts.ddps:
            patches.set(ddp, "forward", ddp.module)

    @boundary
    def replay_step(self, arguments: tuple[Any, ...], actions: Actions, *, hooks: bool, plain: bool) -> None:
        batch, kept = arguments
        call, (lead_in, self._lead_in) = kept.call, (self._lead_in, None)
        if call.refusal is not None:
            raise ReplayFailed(call.refusal)
        if plain and next(self.parts.root.parameters(recurse=False), None) is not None:
            raise ReplayFailed("tensors outside any module cannot be given another type")
        carried = lead_in[1] if lead_in is not None and lead_in[0] is actions else None
        written: dict[str, Any] = {}
        with contextlib.ExitStack() as stack, contextlib.suppress(_EndOfStep):
            patches = stack.enter_context(Patches())
            _Events(call, actions, patches, to_the_end=call.runs_tail and hooks)
            for kind, dtype in () if plain else call.autocast:
                stack.enter_context(torch.autocast(kind, dtype))
            if not call.drew_batches:  # the tape answers for a new iterator, and live workers must not be reset
                patches.set_for_thread(DataLoader, "__iter__", lambda _: rerun.Withheld("iter(loader)"))
            if plain:
                patches.set_for_thread(torch.autocast, "__enter__", do_nothing)
                patches.set_for_thread(torch.autocast, "__exit__", do_nothing)
            if call.containers is not None and carried is None:
                if not call.runs_tail:  # otherwise they are the latest step's too, which the sandbox puts back
                    stack.callback(ObjectSnapshot(call.containers.holders()).restore)
                call.containers.restore()
            if call.function is not None:
                call.function(batch)
            else:
                self._run_block(kept, batch, carried or {}, written, actions)
        self._lead_in = (actions, written) if call.runs_tail else None

    def replay_between_batches(self, arguments: tuple[Any, ...], moment: Moment) -> None:
        """Do nothing: the code between two batches is replayed as the end of the first one's step."""

    def _run_block(
        self, kept: LoopArguments, batch: Any, carried: dict[str, Any], written: dict[str, Any], actions: Actions
    ) -> None:
        call = kept.call
        assert call.block is not None
        variables = rerun.with_streams_withheld(call.variables, call.block)
        variables = dict(zip(variables, map(actions.convert, variables.values()), strict=True))
        variables |= {name: value for name, value in carried.items() if name not in call.block.targets}
        variables |= call.unpack(batch, kept.names)
        with torch_private.without_modes():
            functions = reachable(call.variables, self.module_index.ownership).functions if call.block.locals else []
        rerun.run_block(call, variables, functions, written)

    def _variables(self) -> dict[str, object]:
        variables = rerun.with_streams_withheld(own_variables(self.call), self.call.block)
        return {name: value for name, value in variables.items() if type(value) is not rerun.Withheld}

    def _find_parts(self) -> None:
        if threading.get_ident() not in self._interception.replaying:
            given = self._given
            roots = {**self._variables(), **given.modules, "optimizers": given.optimizers, "scalers": given.scalers}
            alive = [each for each in self._interception.optimizers if each not in self._taken]
            self.parts.find(dict(given.modules) | roots, alive, thorough=self._thorough, is_alone=self.is_alone)


class _Events:
    """Reports a replay's losses, and ends the replay after as many backward passes and updates as the live step had."""

    def __init__(self, call: Call, actions: Actions, patches: Patches, *, to_the_end: bool) -> None:
        self._actions, self._depth, self._is_scaled = actions, 0, False
        self._left = -1 if to_the_end else call.events + call.ends_after_events
        engine = getattr(torch.autograd, torch_private.ENGINE_ENTRY)
        patches.set_for_thread(torch.autograd, torch_private.ENGINE_ENTRY, partial(self._backward, engine))
        patches.wrap(actions, "step", self._counted)
        patches.wrap(actions, "scale", self._scale)

    def _scale(self, original: Callable[..., Any], loss: Tensor) -> Any:
        self._is_scaled = True  # and the stand-in has announced it
        return original(loss)

    def _backward(self, original: Callable[..., Any], roots: Any, *args: Any, **flags: Any) -> Any:
        if not flags.get("accumulate_grad") or torch_private.running_node() is not None:
            return original(roots, *args, **flags)
        for root in () if self._is_scaled else roots:
            if isinstance(root, Tensor) and root.numel() == 1:
                self._actions.note_loss(root)
        self._is_scaled = False
        return self._counted(original, roots, *args, **flags)

    def _counted(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._depth += 1
        try:
            result = original(*args, **kwargs)
        finally:
            self._depth -= 1
        if not self._depth:
            self._left -= 1
            if not self._left:
                raise _EndOfStep
        return result
