"""Recognising a plain loop's evaluations by where they run: without gradients, or over a held-out loader."""

from __future__ import annotations

import contextlib
import sys
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from torch import nn

from lightning_gradguard.frontends.loop.adapter import LoopAdapter
from lightning_gradguard.frontends.loop.block import Block, NoSource, statement_at
from lightning_gradguard.frontends.loop.scores import Statement, report_scores
from lightning_gradguard.frontends.reloaded_evaluation import MOST_BATCHES, Scored
from lightning_gradguard.session import Session
from lightning_gradguard.support.patches import Patches
from lightning_gradguard.support.torch_private import transparent

_Place = tuple[CodeType, int]  # a function's code, and an offset in it

_MOST_FRAMES, _MOST_SITES = 4, 32
_EXPRESSIONS = ("listcomp", "setcomp", "dictcomp", "genexpr", "lambda")  # whose frames run no statement
_MOST_FOLLOWED = 8  # passes in a fit, and two of one site
_ALWAYS_READ, _READ_EVERY = 8, 20  # a site's first passes; then, steps between reads, which may wait for the device


@dataclass
class _Site:
    """What is known of the passes that begin at one place, with the same callers."""

    blocks: list[Block | None]  # the running statement of each of the user's frames, innermost first
    runs_model: bool | None = None  # None if that could not be watched
    passes: int = 0
    read_at: int = 0  # a step


class Passes:
    """Notes the statements that evaluate the model, and has their scores checked when the next step begins."""

    def __init__(self, adapter: LoopAdapter, session: Session) -> None:
        self._adapter, self._session = adapter, session
        self._sites: dict[tuple[_Place, ...], _Site] = {}
        self._training = set(map(_place_of, self._own_frames()))  # the statements that hold the whole loop
        self.unread: dict[Block, FrameType] = {}
        self._batches: list[Scored] = []
        self._followed = 0
        self.watching: contextlib.ExitStack | None = None  # of the last pass that was watched

    def begin_without_gradients(self, *, may_follow: bool, may_serve_step: bool) -> contextlib.ExitStack | None:
        """Note a pass that begins. Return what must be closed at its end, if it is watched."""
        site, frames = self._site()
        if site is None or site.runs_model is False:
            return None
        if may_serve_step and not any(block and _names_a_loss(block) for block in site.blocks):
            return None  # such as a teacher's
        session = self._session
        is_due = site.passes < 2 and self._followed < _MOST_FOLLOWED and session.follower.leaves_no_mark()
        self._note(site, frames, is_watched=is_due)
        if not is_due:
            return None
        self.stop_watching()
        self._followed, self.watching = self._followed + 1, (watching := contextlib.ExitStack())
        if site.runs_model is None:
            self._watch_model(site, watching)
        if may_follow and session.follower.tracer is None:
            watching.enter_context(session.evaluations.followed(None, is_declared=False))
        return watching

    def note_batch(self, batch: Scored) -> None:
        """Note a batch from a loader that no step trains on."""
        if not batch.number and (found := self._site())[0] is not None:
            found[0].runs_model = True
            self._note(found[0], found[1])
        if self.unread and len(self._batches) < MOST_BATCHES:
            self._batches.append(batch)

    def stop_watching(self) -> None:
        """End the watch on a pass. It may still be running, with training or the end of the fit inside it."""
        watching, self.watching = self.watching, None
        if watching is not None:
            watching.close()

    def finish(self) -> None:
        """Check the scores of the statements that have run since the last step."""
        self.stop_watching()
        unread, batches, self.unread, self._batches = self.unread, self._batches, {}, []
        running = {id(frame): frame.f_lineno for frame in self._own_frames()}
        step = self._adapter.call.block
        statements = [
            Statement(block, frame)
            for block, frame in unread.items()
            if running.get(id(frame)) not in block.lines  # or it is the loop that trains
            if step is None or step.code is not block.code or step.lines.start not in block.lines[1:]
        ]
        report_scores(self._session, self._adapter, statements, batches)

    def _note(self, site: _Site, frames: list[FrameType], *, is_watched: bool = False) -> None:
        site.passes, step = site.passes + 1, self._session.updates.step_number
        if site.passes <= _ALWAYS_READ or step >= site.read_at + _READ_EVERY:
            site.read_at = step
            for block, frame in reversed(list(zip(site.blocks, frames, strict=True))):
                if block is not None and (site.runs_model or is_watched or _names_a_loss(block)):
                    self.unread[block] = frame

    def _site(self) -> tuple[_Site | None, list[FrameType]]:
        frames = self._own_frames()[:_MOST_FRAMES]
        key = tuple(map(_place_of, frames))
        if key not in self._sites and frames and len(self._sites) < _MOST_SITES:
            self._sites[key] = _Site([None if _place_of(f) in self._training else _block_of(f) for f in frames])
        return self._sites.get(key), frames

    def _watch_model(self, site: _Site, watching: contextlib.ExitStack) -> None:
        """Find out whether this pass runs the model. One that only reads or averages weights scores nothing."""

        patches, call = watching.enter_context(Patches()), nn.Module.__call__
        own = {id(module) for _, module in self._adapter.module_index.modules}

        # On the class, since a hook on the model would go into any copy or pickle that the pass makes of it.
        @transparent
        def watched(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if id(module) in own:
                site.runs_model = True
                patches.undo()
            return call(module, *args, **kwargs)

        def conclude() -> None:
            if not site.runs_model:
                site.runs_model = False
                for block in filter(None, site.blocks):
                    self.unread.pop(block, None)

        watching.callback(conclude)
        patches.set_for_thread(nn.Module, "__call__", watched)

    def _own_frames(self) -> list[FrameType]:
        frames, owns = [], self._adapter.module_index.ownership.owns_file
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            frames += [frame] * (owns(frame.f_code.co_filename) and frame.f_code.co_name[1:-1] not in _EXPRESSIONS)
            frame = frame.f_back
        return frames


def _place_of(frame: FrameType) -> _Place:
    return frame.f_code, frame.f_lasti


def _names_a_loss(block: Block) -> bool:
    return any("loss" in name.lower() for name in block.results)


def _block_of(frame: FrameType) -> Block | None:
    try:
        block = statement_at(frame.f_code, frame.f_lineno)
    except NoSource:
        return None
    return None if block.trains or block.suspends or block.keeps_locals or not block.results else block
