"""Process-wide hooks on torch, for events with no instance to wrap. Each calls its thread's `Tracker`, if any."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from lightning_gradguard.frontends.listeners import Listeners
from lightning_gradguard.frontends.loop import no_grad
from lightning_gradguard.frontends.loop.batches import BatchOrigins
from lightning_gradguard.frontends.loop.copies import Origin
from lightning_gradguard.monitor import clipping
from lightning_gradguard.support import distributed_private, torch_private
from lightning_gradguard.support.nested import namespace_of
from lightning_gradguard.support.patches import Patches, is_wrapped
from lightning_gradguard.support.torch_private import transparent
from lightning_gradguard.support.uncompiled import uncompiled

Original = Callable[..., Any]


class Listener(Protocol):
    """The receiver of one thread's training events."""

    is_paused: bool  # it wants to hear of nothing for now
    is_evaluating: bool  # the last batch came from a loader that no step trains on
    running: int  # the id of the optimizer whose step is being checked already

    def pause(self) -> None: ...

    def resume(self) -> None: ...

    def on_new_optimizer(self, optimizer: Optimizer) -> None: ...

    def on_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def on_scale(self, scaler: GradScaler, outputs: object) -> bool | None: ...

    def before_loader_batch(self) -> None: ...

    def on_loader_batch(self, iterator: object, batch: object, origin: Origin | None) -> None: ...

    def on_end_of_loader(self) -> None: ...

    def on_loader_error(self, error: Exception) -> tuple[object] | None: ...

    def on_end_of_process_group(self) -> None: ...

    def before_backward(self, roots: tuple[Tensor, ...]) -> None: ...

    def after_backward(self, roots: tuple[Tensor, ...]) -> None: ...

    def on_backward_error(self, error: Exception) -> None: ...

    def clips(self) -> list[clipping.Clip] | None: ...

    def on_no_grad(self) -> contextlib.ExitStack | None: ...

    def on_save(self, saved: object, file: object) -> tuple[str, Callable[[], object]] | None: ...


class Interception:
    """The process-wide hooks on torch. All guards share one instance, which lasts until the last one releases it."""

    _shared: ClassVar[Interception | None] = None
    _lock: ClassVar[threading.RLock] = threading.RLock()

    def __init__(self) -> None:
        self.listeners, self.origins = Listeners(), BatchOrigins()
        self._by_thread: dict[int, Listener] = {}
        self.make_listener: Callable[[], Listener | None] = lambda: None  # for a thread that begins to train
        self.built = self.trackers = 0  # optimizers and listeners, so far
        self._numbers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._patches, self._users = Patches(), 0
        self.is_in_its_process = True  # False in a forked child, such as a loader's worker
        self.has_several_threads = False  # more than one has built an optimizer or trained
        self._threads_with_backward: set[int] = set()
        self.replaying: set[int] = set()  # the threads on which a step is being run again
        self._has_searched = False

    @classmethod
    def acquire(cls) -> Interception:
        with cls._lock:
            shared = cls._shared
            if shared is None or not shared.is_in_its_process:
                shared = cls._shared = cls()
                shared._install()
            shared._users += 1
            return shared

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._patches.undo()
                self.listeners.remove()
                if Interception._shared is self:
                    Interception._shared = None

    @classmethod
    def after_fork(cls) -> None:
        """Disable the hooks in a forked child."""
        if cls._shared is not None:
            cls._shared.is_in_its_process = False

    @property
    def optimizers(self) -> list[Optimizer]:
        """The known optimizers that are still alive, oldest first."""
        return [each for reference in self._numbers.keyrefs() if (each := reference()) is not None]

    @transparent
    def is_training_thread(self) -> bool:
        """Return whether the calling thread runs backward passes, and does not only step optimizers for another."""
        return threading.get_ident() in self._threads_with_backward

    def number_of(self, optimizer: Optimizer) -> int:
        """Return an optimizer's number in the order of construction, from 1, or 0 if it is unknown."""
        return self._numbers.get(optimizer, 0)

    def add_listener(self, listener: Listener) -> Listener | None:
        """Set the calling thread's listener. Pause and return the one that it replaces, if any."""
        before, self._by_thread[threading.get_ident()] = self._by_thread.get(threading.get_ident()), listener
        self.trackers += 1
        self._count_threads()
        if before is not None:
            before.pause()
        return before

    def remove_listener(self, thread: int, listener: Listener, before: Listener | None) -> None:
        if self._by_thread.get(thread) is listener:
            del self._by_thread[thread]
            self._count_threads()
            if before is not None:
                self._by_thread[thread] = before
                before.resume()
                self._count_threads()

    def note_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer not in self._numbers:
            self.built += 1
            self._numbers[optimizer] = self.built

    def find_older_optimizers(self) -> None:
        """Search the heap, once, for optimizers that were built before the hooks were installed."""
        has_searched, self._has_searched = self._has_searched, True
        for candidate in () if has_searched else gc.get_objects():
            if issubclass(type(candidate), Optimizer) and "param_groups" in namespace_of(candidate):
                self.note_optimizer(candidate)

    @transparent
    def listener(self, *, create: bool = False) -> Listener | None:
        listener = self._by_thread.get(threading.get_ident())
        # On a GPU, the hooks of a backward pass run on threads that must get no listener of their own.
        if listener is None and create and torch_private.running_node() is None and self.is_in_its_process:
            listener = self.make_listener()
        is_idle = listener is None or listener.is_paused or threading.get_ident() in self.replaying
        return listener if self.is_in_its_process and not is_idle else None

    def _count_threads(self) -> None:
        self.has_several_threads = len(self._by_thread.keys() | self._threads_with_backward) > 1

    def _install(self) -> None:
        self.listeners.install()
        self._patches.on_undo(register_optimizer_step_pre_hook(self._before_step).remove)
        self._wrap(Optimizer, "__init__", self._build_optimizer)
        self._wrap(GradScaler, "scale", self._scale)
        self._wrap(DataLoader, "__iter__", self._iterate)
        try:
            self._wrap(torch.autograd, torch_private.ENGINE_ENTRY, self._backward)
            self._wrap(torch_private.index_drawer()[0], "__next__", self._next_batch)
        except AttributeError as error:  # updates are checked all the same
            self.listeners.failure = error
        self._wrap(torch.serialization, "save", self._save)
        self._patches.set(torch, "save", torch.serialization.save)  # one object, or it could not be pickled
        for context in (torch.no_grad, torch.inference_mode):
            no_grad.listen(context, self._patches, self._on_no_grad)
        clipping.listen(self._patches, self._clips)
        if (setter := distributed_private.default_group_setter()) is not None:
            self._wrap(*setter, self._set_default_group)

    def _wrap(self, owner: object, name: str, around: Original) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        @transparent
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return original(*args, **kwargs)
            return around(original, *args, **kwargs)

        self._patches.set(owner, name, wrapper)

    @transparent
    def _build_optimizer(self, original: Original, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if (listener := self.listener(create=True)) is not None:
            self.note_optimizer(optimizer)
            listener.on_new_optimizer(optimizer)

    @uncompiled
    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if threading.get_ident() not in self._threads_with_backward and is_wrapped(optimizer, "step"):
            return None  # this thread steps for another, whose fit has checked the update
        if (listener := self._by_thread.get(threading.get_ident())) is not None and listener.running == id(optimizer):
            return None
        listener = self.listener(create=True)
        return None if listener is None else listener.on_step(optimizer, args, kwargs)

    @transparent
    def _set_default_group(self, original: Original, group: object) -> None:
        if group is None and (listener := self.listener()) is not None:
            listener.on_end_of_process_group()
        original(group)

    @transparent
    def _scale(self, original: Original, scaler: GradScaler, /, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        listener = self.listener() if scaler.is_enabled() else None
        if listener is not None and listener.on_scale(scaler, outputs):
            return scaler.scale(outputs, *args, **kwargs)  # through the wrapper that it has just been given
        return original(scaler, outputs, *args, **kwargs)

    @transparent
    def _backward(self, original: Original, roots: Any, /, *args: Any, **flags: Any) -> Any:
        if torch_private.running_node() is not None:
            return original(roots, *args, **flags)
        if threading.get_ident() not in self._threads_with_backward:
            self._threads_with_backward.add(threading.get_ident())
            self._count_threads()
        if (listener := self.listener(create=True)) is None:
            return original(roots, *args, **flags)
        tensors = tuple(filter(torch.is_tensor, roots))
        if counts := bool(flags.get("accumulate_grad") and tensors):
            listener.before_backward(tensors)
        try:
            result = original(roots, *args, **flags)
        except Exception as error:
            listener.on_backward_error(error)
            raise
        if counts:
            listener.after_backward(tensors)
        return result

    @transparent
    def _save(self, original: Original, /, obj: object, f: object, *args: Any, **kwargs: Any) -> None:
        if (listener := self.listener()) is None or (checkpoint := listener.on_save(obj, f)) is None:
            original(obj, f, *args, **kwargs)
        else:
            original(obj, checkpoint[0], *args, **kwargs)
            checkpoint[1]()

    @transparent
    def _on_no_grad(self) -> contextlib.ExitStack | None:
        return None if (listener := self.listener()) is None else listener.on_no_grad()

    @transparent
    def _clips(self) -> list[clipping.Clip] | None:
        return None if (listener := self.listener()) is None else listener.clips()

    @transparent
    def _iterate(self, original: Original, loader: DataLoader[Any]) -> Any:
        iterator = original(loader)
        with contextlib.suppress(Exception):  # it costs an index in a finding, and must not cost the batch
            self.origins.note_iterator(iterator, loader)
        return iterator

    @transparent
    def _next_batch(self, original: Original, iterator: object) -> Any:
        listener, origin = self.listener(), None
        if listener is not None and listener.is_evaluating:
            listener.before_loader_batch()
        try:
            batch = original(iterator)
        except StopIteration:
            if listener is not None:
                listener.on_end_of_loader()
            raise
        except Exception as error:
            if listener is None or not (other := listener.on_loader_error(error)):
                raise
            (batch,) = other
        if self.is_in_its_process:
            with contextlib.suppress(Exception):
                origin = self.origins.note_batch(iterator, batch, self.listeners.draws.indices_of(iterator))
            if listener is not None:
                listener.on_loader_batch(iterator, batch, origin)
        return batch


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Interception.after_fork)
