"""`LoopGuard`: the guard for a loop that marks each of its steps with `begin_step`."""

from __future__ import annotations

import atexit
import contextlib
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from types import CodeType, FrameType, TracebackType
from typing import Any, ClassVar, Self, TypeVar

from torch import nn
from torch.amp import GradScaler
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from lightning_gradguard.finding import Finding, GradGuardError
from lightning_gradguard.frontends.loop.block import Block, NoSource, rest_after
from lightning_gradguard.frontends.loop.call import Call
from lightning_gradguard.frontends.loop.escaped_errors import say_note
from lightning_gradguard.frontends.loop.members import likely_variables
from lightning_gradguard.frontends.loop.parts import Given
from lightning_gradguard.frontends.loop.supervision import supervised
from lightning_gradguard.frontends.loop.tracker import Tracker
from lightning_gradguard.frontends.transformers.hooks import TrainerHooks, is_event, running_trainer
from lightning_gradguard.kinds import KINDS
from lightning_gradguard.options import parse_options
from lightning_gradguard.report.publisher import say
from lightning_gradguard.support import async_exceptions
from lightning_gradguard.support.ownership import claim
from lightning_gradguard.support.patches import Patches, do_nothing
from lightning_gradguard.support.torch_private import transparent

_T = TypeVar("_T")


class LoopGuard:
    """The checks of `GradGuard`, for a plain PyTorch loop, Fabric, Accelerate or transformers' `Trainer`.

    >>> guard = LoopGuard()  # doctest: +SKIP
    >>> for x, y in loader:  # doctest: +SKIP
    ...     guard.begin_step(x, y)
    ...     ...

    For transformers, pass it among the Trainer's ``callbacks``.
    """

    _open: ClassVar[dict[int, LoopGuard]] = {}  # by thread

    def __init__(
        self,
        action: str = "raise",
        *,
        models: nn.Module | Iterable[nn.Module] | Mapping[str, nn.Module] = (),
        optimizers: Optimizer | Iterable[Optimizer] = (),
        scalers: GradScaler | Iterable[GradScaler] = (),
        **options: Any,
    ) -> None:
        """
        Args:
            action: On an error: ``"raise"`` before the update, ``"skip"`` the update, ``"stop"`` all updates and set
                `should_stop`, or only ``"warn"``.
            models: Those that the step's variables do not lead to. A mapping gives them their names in findings.
            optimizers: Likewise. Their order is that of the numbers in findings.
            scalers: Likewise.
            **options: Those of `GradGuard`, but for ``save_repro``.

        Raises:
            TypeError: For an unknown option, or a part of the wrong type.
            ValueError: For a value that an option cannot take.
        """
        self._options = parse_options(type(self).__name__, tuple(KINDS), options | {"action": action})
        if self._options.save_repro:
            raise ValueError("save_repro=True needs a LightningModule to replay, so LoopGuard cannot take it.")
        modules = _all_of("models", models.values() if isinstance(models, Mapping) else models, nn.Module)
        names = models if isinstance(models, Mapping) else [f"models[{at}]" for at in range(len(modules))]
        named = dict(zip(["model"] if isinstance(models, nn.Module) else names, modules, strict=True))
        self._given = Given(
            named, _all_of("optimizers", optimizers, Optimizer), _all_of("scalers", scalers, GradScaler)
        )
        self.findings: list[Finding] = []
        self._steps: _AnnouncedSteps | None = None
        self._trainer_hooks = Patches()
        self._has_stopped = False
        self._start()

    @property
    def should_stop(self) -> bool:
        """Whether ``action="stop"`` has ended training. No update is applied after that, so leave the loop."""
        if self._steps is None:
            return self._has_stopped
        fit = self._steps.tracker.fit
        return self._steps.tracker.is_stopped or (fit is not None and fit.adapter.is_stopped)

    @transparent
    def begin_step(self, *batch: object, **fields: object) -> None:
        """Say that the statements from here to the end of the loop's body, or of the function, are one step.

        Args:
            *batch: The variables that hold the batch. The loop's own targets count in any case.
            **fields: Likewise.
        """
        if not is_dynamo_compiling():
            steps = self._steps if self._open.get(threading.get_ident()) is self else None
            steps = steps or self._start()
            if steps.tracker.has_failed:
                steps.tracker.has_failed = steps.tracker.is_paused = False
            steps.begin(sys._getframe(1), (*batch, *fields.values()))

    def metrics(self) -> dict[str, float]:
        """The number of skipped steps and, with ``log_statistics=True``, gradient norms since the last call."""
        return {} if self._steps is None else self._steps.tracker.metrics()

    def close(self) -> None:
        """Make the last checks, and take every hook off. A later `begin_step` puts them on again."""
        self._close(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, cls: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is not None and self._steps is not None:
            say_note(self._steps.tracker, error, is_printed=False)
        self._close(error)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_steps", "_given", "_trainer_hooks")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _steps=None, _given=Given({}), _trainer_hooks=Patches())

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        """Called by transformers' `Trainer`."""
        steps = self._steps if self._open.get(threading.get_ident()) is self else None
        steps = None if steps is None or steps.tracker.has_failed else steps
        self._trainer_hooks.undo()
        self.findings = self.findings if steps else []
        TrainerHooks(running_trainer(), (steps or self._start()).tracker).install(self._trainer_hooks)

    def on_train_end(self, *args: object, **kwargs: object) -> None:
        """Called by transformers' `Trainer`."""
        self.close()

    def __getattr__(self, name: str) -> Callable[..., None]:
        if is_event(name):
            return do_nothing
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _start(self) -> _AnnouncedSteps:
        """Start guarding this thread, and close its previous guard, as when a notebook's cell is run again."""
        for guard in (self, self._open.get(threading.get_ident())):
            if guard is not None:
                guard._close(None, quietly=True)
        tracker = Tracker(self._options, self._given, self.findings.append)
        self._steps, self._has_stopped = _AnnouncedSteps(tracker), False
        self._open[threading.get_ident()] = self
        atexit.register(self._at_exit)
        if (shell := sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None) is not None:
            shell.events.register("post_run_cell", self._after_cell)
            tracker.patches.on_undo(lambda: shell.events.unregister("post_run_cell", self._after_cell))
        return self._steps

    def _close(self, error: BaseException | None, *, quietly: bool = False) -> None:
        self._has_stopped = self.should_stop
        steps, self._steps = self._steps, None
        if steps is None:
            return
        atexit.unregister(self._at_exit)
        self._trainer_hooks.undo()
        for thread in [thread for thread, guard in self._open.items() if guard is self]:
            del self._open[thread]
        steps.stop_following()
        for fit in steps.tracker.fits if quietly else ():
            fit.session.reporter.may_raise = False
        steps.tracker.close(is_complete=error is None and not quietly)
        if not (steps.tracker.updates or steps.tracker.has_stepped_by_hand or error or quietly or self.findings):
            say("gradguard: no update was checked, since no optimizer stepped on this guard's thread\n")

    def _at_exit(self) -> None:
        if self._steps is not None and self._steps.tracker.interception.is_in_its_process:
            if (error := getattr(sys, "last_value", None)) is not None:
                say_note(self._steps.tracker, error, is_printed=True)
            for fit in self._steps.tracker.fits:
                fit.session.reporter.may_raise = False
            with contextlib.suppress(GradGuardError):  # it has been printed
                self._close(error)

    def _after_cell(self, result: Any) -> None:
        if self._steps is not None and (fit := self._steps.tracker.fit) is not None:
            fit.session.reporter.last_error = None
            if (error := getattr(result, "error_in_exec", None)) is not None:
                say_note(self._steps.tracker, error, is_printed=True)
                self._close(error, quietly=True)  # the cell has not reached its `close`, and the next may be any loop


class _AnnouncedSteps:
    """Turns the user's calls of `begin_step` into steps of a `Tracker`."""

    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker
        self._blocks: dict[tuple[int, int], tuple[CodeType, Block | str]] = {}  # or why there is none
        self._tracing, self._is_tracing = Patches(), False

    @supervised
    def begin(self, frame: FrameType, batch: tuple[object, ...]) -> None:
        tracker, known = self.tracker, self._blocks.get((id(frame.f_code), frame.f_lasti))
        block = self._read_block_at(frame) if known is None else known[1]
        if self._is_tracing:
            self.stop_following()
        if tracker.fit is None:
            tracker.interception.find_older_optimizers()
        else:
            if tracker.fit.call.block is block and isinstance(block, Block) and block.catches:
                tracker.raise_swallowed()
            tracker.fit.end_batch()
        if isinstance(block, str):
            call = Call(block)
            call.variables = likely_variables(tracker.interception.optimizers) if tracker.fit is None else {}
            call.note_origins(tracker.interception.origins.origins_of({"batch": batch}))
            tracker.begin_step(call, batch, sees_errors=False).follow(is_possible=False)
            return
        call = Call()
        fit = tracker.begin_step(call, call.read_frame(block, frame, tracker.interception.origins), sees_errors=False)
        is_wanted = fit.session.follower.tracer is not None
        if is_wanted and fit.follow(is_possible=sys.gettrace() is None and not (block.suspends or call.refusal)):
            self._follow_to_end(frame, block)

    def stop_following(self) -> None:
        self._is_tracing = False
        self._tracing.undo()

    def _read_block_at(self, frame: FrameType) -> Block | str:
        claim(frame.f_code.co_filename)
        try:
            block: Block | str = rest_after(frame.f_code, frame.f_lineno, "begin_step")
        except NoSource as reason:
            block = str(reason)
        self._blocks[id(frame.f_code), frame.f_lasti] = frame.f_code, block
        return block

    def _follow_to_end(self, frame: FrameType, block: Block) -> None:
        """Trace this step line by line, to remove the observers when it ends. No call marks the end of a step."""

        def on_event(frame: FrameType, event: str, argument: object) -> Any:
            if event == "return" or (event == "line" and frame.f_lineno not in block.lines):
                self.stop_following()
                return None
            return on_event

        assert self.tracker.fit is not None
        self._tracing.on_undo(self.tracker.fit.stop_following)
        self._tracing.on_undo(lambda: sys.settrace(None) if sys.gettrace() is do_nothing else None)
        self._tracing.on_undo(lambda: setattr(frame, "f_trace", None))
        frame.f_trace, self._is_tracing = on_event, True
        async_exceptions.drain()  # a library may have taken one back
        sys.settrace(do_nothing)


def _all_of(name: str, given: Any, cls: type[_T]) -> list[_T]:
    parts = list(given) if isinstance(given, Iterable) and not isinstance(given, cls | str) else [given]
    for part in parts:
        if not isinstance(part, cls):
            raise TypeError(f"{name} takes one {cls.__name__} or several, not {type(part).__name__}.")
    return parts
