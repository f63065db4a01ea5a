"""Tracing a live step with observers, which tests a suspicion without running anything twice."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_gradguard.replay.reachable import reachable
from lightning_gradguard.replay.replayable import Replayable
from lightning_gradguard.support import torch_private
from lightning_gradguard.support.patches import Patches
from lightning_gradguard.support.uncompiled import uncompiled
from lightning_gradguard.trace.observer import FunctionCall
from lightning_gradguard.trace.tracer import Tracer

_FAST_PATHS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


# It is given the roots of a backward pass, and may return a function to be called after it.
BackwardListener = Callable[[Sequence[Any]], Callable[[], None] | None]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _quietly(actions: Sequence[Callable[[], Any]]) -> list[Any]:
    """Call each action, and return the results of those that did not raise. A failure never counts as evidence."""
    results = []
    for action in actions:
        with contextlib.suppress(Exception), torch_private.without_modes():
            results.append(action())
    return results


@uncompiled
def _unobserved(tracer: Tracer, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    was_paused, tracer.paused = tracer.paused, True
    try:
        return method(*args, **kwargs)
    finally:
        tracer.paused = was_paused


class Follower:
    """Traces a live batch. A check requests the tracer in its `begin_step` and adds observers, for that batch only."""

    def __init__(self, host: Replayable) -> None:
        self._host = host
        self.tracer: Tracer | None = None
        self.batch: object = None  # the batch of the running step
        self.is_active = self.through_backward = False  # `is_active`: something has been asked for in this batch
        self._ops = self._functions = self._following = False
        self._on_backward: list[BackwardListener] = []
        self._patches = Patches()
        self._hidden: list[tuple[object, Sequence[str]]] = []
        self._hiding = Patches()
        weakref.finalize(self, self._patches.undo)  # a plain loop's last step may never be told that it has ended

    @property
    def has_followed(self) -> bool:
        """Whether the observers have seen all of this batch so far."""
        return self.tracer is not None and self.tracer.failure is None

    def leaves_no_mark(self, *, ops: bool = False) -> bool:
        """Return whether tracing is harmless. Modes force recompilation, and one for ops may end a fast path."""
        modules = [module for _, module in self._host.module_index.modules if ops]
        fast = any(isinstance(module, _FAST_PATHS) and not module.training for module in modules)
        return not (fast or self.meets_compiled_code())

    def meets_compiled_code(self) -> bool:
        if self._host.compiled or torch_private.anything_compiled():
            return True
        return reachable(self._host.stateful(), self._host.module_index.ownership).has_compiled

    def hide(self, owner: object, names: Sequence[str]) -> None:
        """Hide these methods of the guard's from the observers, in every batch that is traced."""
        self._hidden.append((owner, names))

    def request(self, *, ops: bool = False, through_backward: bool = False) -> Tracer | None:
        """Return a tracer of this batch's ops, or else its function calls; or None if tracing could change it."""
        if (ops or self.tracer is None) and not self.leaves_no_mark(ops=ops):
            return None
        if self.tracer is None:
            tracer = Tracer()
            with tracer.following(ops=ops, functions=not ops):  # if a mode cannot be had, fail here and not in the step
                self.tracer, self.is_active = tracer, True
            for owner, names in self._hidden:
                for name in names:
                    self._hiding.wrap(owner, name, partial(_unobserved, tracer))
        if self.tracer is not None:
            self._ops, self._functions = self._ops or ops, self._functions or not ops
            self.through_backward |= ops or through_backward
        return self.tracer

    def watch_backward(self, listener: BackwardListener) -> None:
        """Call a listener on each backward pass of this batch. This needs no torch mode, so it suits compiled code."""
        if not self._on_backward:
            if (entry := getattr(torch.autograd, torch_private.ENGINE_ENTRY, None)) is None:
                return  # the listener sees nothing; the first replay will say what this torch lacks
            watched = partial(Follower._backward, weakref.proxy(self), entry)  # which must not keep the model alive
            self._patches.set_for_thread(torch.autograd, torch_private.ENGINE_ENTRY, watched)
        self._on_backward.append(listener)
        self.is_active = True

    @torch_private.transparent
    def _backward(self, entry: Callable[..., Any], roots: Sequence[Any], *args: Any, **flags: Any) -> Any:
        listeners = self._on_backward
        if not flags.get("accumulate_grad") or self._host.may_hold_another_threads:
            return entry(roots, *args, **flags)
        self._on_backward = []  # a reentrant checkpoint's passes are part of this one
        try:
            endings = _quietly([partial(listener, roots) for listener in listeners])
            result = entry(roots, *args, **flags)
            if not self._host.may_hold_another_threads:
                _quietly([ending for ending in endings if ending is not None])
            return result
        finally:
            self._on_backward = listeners

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        if self.tracer is None or self._following:
            yield
            return
        self._following = True
        try:
            with self.tracer.following(ops=self._ops, functions=self._functions):
                yield
        finally:
            self._following = False

    def announce(self, event: str, *args: object) -> None:
        if self.tracer is not None:
            self.tracer.announce(event, *args)

    def note_output(self, output: object) -> None:
        """Tell the observers of an automatic step's loss, which the framework divides unseen before backward."""
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if self._host.automatic and isinstance(loss, Tensor):
            self.announce("before_function", FunctionCall("backward", (loss,), {}))
            self.announce("on_loss", loss)

    def end_batch(self) -> None:
        if self._on_backward:
            self._on_backward = []
            self._patches.undo()
        if self.tracer is not None:
            self._hiding.undo()
        self.tracer = self.batch = None
        self.is_active = self.through_backward = self._ops = self._functions = False
