"""Guarding a whole program from outside, as `gradguard run` does. It imports torch only once the program has."""

from __future__ import annotations

import contextlib
import functools
import os
import random
import threading
from collections.abc import Callable, Mapping
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any

from lightning_gradguard.finding import Finding
from lightning_gradguard.frontends.loop.call_graph import CallGraph
from lightning_gradguard.frontends.loop.imports import ImportHook
from lightning_gradguard.frontends.loop.marking import IDLE, Marker
from lightning_gradguard.options import Options

if TYPE_CHECKING:
    from lightning_gradguard.frontends.loop.interception import Interception
    from lightning_gradguard.frontends.loop.marked_loops import MarkedLoops
    from lightning_gradguard.frontends.loop.tracker import Tracker


class Program:
    """Guards a whole program. ``environment`` enables the Lightning callback with the same options, in workers too."""

    def __init__(self, options: Options, environment: Mapping[str, str]) -> None:
        self._options, self._environment = options, environment
        self.findings: list[Finding] = []
        self.call_graph = CallGraph()
        self._interception: Interception | None = None
        self._loops: dict[int, MarkedLoops] = {}  # by thread
        self._trackers: list[Tracker] = []
        self._undo = contextlib.ExitStack()
        self._in_lightning = self._has_handed_over = False
        self._process = os.getpid()
        self.is_compiling: Callable[[], bool]  # these two are torch's, once it is imported
        self._is_tracing: Callable[[], bool]

    def install(self) -> None:
        lightning = dict.fromkeys(
            ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer"), self._on_lightning
        )
        actions = {"torch": self._on_torch, "transformers.trainer": self._on_transformers, **lightning}
        hook = ImportHook(actions, self.call_graph)
        self._undo.callback(hook.remove)
        hook.install()

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._process

    @property
    def has_guarded(self) -> bool:
        has_own_guard = self._interception is not None and self._interception.trackers > len(self._trackers)
        return (
            self._has_handed_over
            or has_own_guard
            or any(each.updates or each.has_stepped_by_hand for each in self._trackers)
        )

    def explain(self, error: BaseException) -> None:
        """Add a diagnosis to an error that ends the program outside any step. Another rank may know the cause."""
        for tracker in self._trackers:
            tracker.supervisor.attempt("the explanation of errors", tracker.explain, error, in_step=False)

    def close(self, *, is_complete: bool) -> None:
        for tracker in self._trackers:
            self._undo.callback(tracker.close, is_complete=is_complete)
        self._undo.close()

    def _on_torch(self, torch: ModuleType) -> None:
        from lightning_gradguard.frontends.loop.interception import Interception
        from lightning_gradguard.support.torch_private import transparent

        self._interception = interception = Interception.acquire()
        interception.make_listener = self._new_tracker
        self._undo.callback(interception.release)
        self._undo.callback(setattr, Marker, "listener", None)
        for function in (Marker._loop, Marker._iteration, Marker._stops, Program.loop, Program.iteration, Program._own):
            transparent(function)
        self.is_compiling, self._is_tracing = torch.compiler.is_dynamo_compiling, torch.jit.is_tracing
        Marker.listener = self

    def loop(self) -> contextlib.AbstractContextManager[Any]:
        return IDLE if (loops := self._own()) is None else loops.whole_loop

    def iteration(self, marker: Marker, line: int, frame: FrameType) -> contextlib.AbstractContextManager[Any]:
        return IDLE if (loops := self._own()) is None else loops.iteration(marker, line, frame)

    def _own(self) -> MarkedLoops | None:
        """Return the calling thread's `MarkedLoops`, or None if it has none or they are to get no events now."""
        loops = self._loops.get(threading.get_ident())
        if loops is None and self._interception is not None:
            self._interception.listener(create=True)  # there is no optimizer, or another thread has built it
            loops = self._loops.get(threading.get_ident())
        return None if loops is None or loops.tracker.is_idle or self._is_tracing() else loops

    def _new_tracker(self) -> Tracker | None:
        if self._in_lightning:
            return None
        state = random.getstate()  # the program has seeded it by now, and an import may draw from it
        from lightning_gradguard.frontends.loop.marked_loops import MarkedLoops
        from lightning_gradguard.frontends.loop.parts import Given
        from lightning_gradguard.frontends.loop.tracker import Tracker

        if random.getstate() != state and threading.active_count() == 1:
            random.setstate(state)
        self._trackers.append(tracker := Tracker(self._options, Given(), self.findings.append))
        self._loops[threading.get_ident()] = MarkedLoops(tracker)
        return tracker

    def _on_lightning(self, module: ModuleType) -> None:
        def fit(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with contextlib.ExitStack() as restore:
                restore.callback(setattr, self, "_in_lightning", self._in_lightning)
                self._in_lightning = self._has_handed_over = True
                if self._interception is not None and (listener := self._interception.listener()) is not None:
                    restore.callback(listener.resume)
                    listener.pause()
                return original(*args, **kwargs)

        os.environ.update(self._environment)
        self._wrap(module.Trainer, "fit", fit)

    def _on_transformers(self, module: ModuleType) -> None:
        def train(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
            from lightning_gradguard.frontends.transformers.hooks import TrainerHooks
            from lightning_gradguard.support.patches import Patches

            with Patches() as patches:
                tracker = self._interception and self._interception.listener(create=True)
                for own in (each for each in self._trackers if each is tracker):
                    TrainerHooks(trainer, own).install(patches)
                return original(trainer, *args, **kwargs)

        self._wrap(module.Trainer, "train", train)

    def _wrap(self, cls: type, name: str, around: Callable[..., Any]) -> None:
        original = getattr(cls, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        setattr(cls, name, wrapper)
        self._undo.callback(setattr, cls, name, original)
