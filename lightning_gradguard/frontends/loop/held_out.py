"""Recognising a plain loop's evaluations, by batches from a loader that no step trains on."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

import torch
from torch import nn

from lightning_gradguard.finding import Finding
from lightning_gradguard.frontends.loop.adapter import LoopAdapter
from lightning_gradguard.frontends.loop.passes import Passes
from lightning_gradguard.frontends.reloaded_evaluation import Scored
from lightning_gradguard.monitor.draws import Draw
from lightning_gradguard.session.evaluations import Evaluations, HeldOut
from lightning_gradguard.support import devices, torch_private
from lightning_gradguard.support.patches import Patches
from lightning_gradguard.support.uncompiled import uncompiled

_MOST_WATCHED, _MOST_FOLLOWED = 8, 2  # batches


class HeldOutBatches:
    """Watches what happens between two batches of such a loader, and follows one if training mode may be on.

    Nothing is hooked until a batch has used up random numbers or changed a buffer.
    """

    def __init__(self, adapter: LoopAdapter, evaluations: Evaluations, passes: Passes) -> None:
        self._adapter, self._evaluations, self._passes = adapter, evaluations, passes
        self.is_open = False  # such a batch has come, and no backward pass since
        self._iterator: weakref.ref[Any] | None = None
        self._number = self._watched = self._followed = 0
        self._before: list[object] | None = None
        self._is_suspected = self._is_following = False
        self._hooks, self._running = Patches(), list[contextlib.ExitStack]()
        self._found: list[Finding] = []
        self._found_in: int | None = None  # the id of their loader

    def begin(self, iterator: object, batch: object, draw: Draw) -> None:
        is_first = self._iterator is None or self._iterator() is not iterator
        self._iterator, self._number = weakref.ref(iterator), 0 if is_first else self._number + 1
        if is_first and id(draw.loader) == self._found_in:
            self._found = []  # another pass with no training between: it samples the dropout on purpose
        self.is_open = True
        self._passes.note_batch(Scored(self._number, draw))
        self._evaluations.note_batch(HeldOut(batch, [draw], self._number, id(getattr(draw.loader, "dataset", None))))
        if self._is_suspected and self._followed < _MOST_FOLLOWED:
            self._is_suspected, self._followed, self._found_in = False, self._followed + 1, id(draw.loader)
            self._follow(batch)
        elif is_first and self._watched < _MOST_WATCHED:
            self._watched, self._before = self._watched + 1, self._traces()

    def end(self, *, is_evaluation: bool = True) -> None:
        """End the running batch. It was no evaluation if a backward pass has come of it."""
        before, self._before = self._before, None
        self._is_suspected |= is_evaluation and before is not None and before != self._traces()
        self._hooks.undo()
        if self._is_following:
            self._is_following = False
            self._found += self._evaluations.end_pass() * is_evaluation

    def finish(self) -> None:
        """Report what was found, now that training goes on or the fit ends."""
        self.end(is_evaluation=False)
        found, self._found, self.is_open = self._found, [], False
        self._evaluations.note_batch(None)
        for finding in found:
            self._evaluations.report(finding)

    def _traces(self) -> list[object]:
        states = [torch.get_rng_state(), *(read() for read in devices.rng_readers(self._adapter.device).values())]
        buffers = self._adapter.module_index.buffers().values()
        return [*(state.numpy().tobytes() for state in states), *map(torch_private.version, buffers)]

    def _follow(self, batch: object) -> None:
        self._is_following = self._evaluations.begin_pass(batch, is_declared=True, is_whole=False)
        for model in self._adapter.parts.root.children() if self._is_following else ():
            if not isinstance(model, torch.jit.ScriptModule):
                self._hooks.on_undo(model.register_forward_pre_hook(self._enter).remove)
                self._hooks.on_undo(model.register_forward_hook(self._leave, always_call=True).remove)

    @uncompiled
    def _enter(self, model: nn.Module, arguments: object) -> None:
        self._running.append(stack := contextlib.ExitStack())
        if len(self._running) == 1:
            stack.enter_context(self._evaluations.following())

    @uncompiled
    def _leave(self, model: nn.Module, arguments: object, output: object) -> None:
        if self._running:
            self._running.pop().close()
