"""Recognising a plain loop's evaluations by where they run: without gradients, or over a held-out loader."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import nn

from lightning_gradguard.frontends.loop.adapter import LoopAdapter
from lightning_gradguard.frontends.loop.block import Block, NoSource, statement_at
from lightning_gradguard.frontends.loop.scores import Spoiled, read_scores, report_scores
from lightning_gradguard.frontends.reloaded_evaluation import MOST_BATCHES, Scored
from lightning_gradguard.session import Session
from lightning_gradguard.support.patches import Patches
from lightning_gradguard.support.torch_private import transparent

_Place = tuple[CodeType, int]  # a function's code, and an offset in it

READING = "reading an evaluation's scores"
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


class _Unread(NamedTuple):
    """Where a statement has run. Its frame is not held, since that would keep its function's files and tensors."""

    frame_id: int
    globals: dict[str, Any]
    spoiled: Spoiled | None = None  # what it had left when it ended


class Passes:
    """Notes the statements that evaluate the model, and has their scores checked when the next step begins."""

    def __init__(self, adapter: LoopAdapter, session: Session) -> None:
        self._adapter, self._session = adapter, session
        self._sites: dict[tuple[_Place, ...], _Site] = {}
        self._training = set(map(_place_of, self._own_frames()))  # the statements that hold the whole loop
        self.unread: dict[Block, _Unread] = {}
        self._batches: list[Scored] = []
        self._in_eval_mode: list[nn.Module] = []  # when the last pass that is to be read began
        self._followed = 0
        self.watching: contextlib.ExitStack | None = None  # of the last pass that was watched

    def begin_without_gradients(self, *, may_follow: bool, may_serve_step: bool) -> contextlib.ExitStack | None:
        """Note a pass that begins. Return what must be closed at its end, if anything."""
        site, frames = self._site()
        if site is None or site.runs_model is False:
            return None
        if may_serve_step and not any(block and _names_a_loss(block) for block in site.blocks):
            return None  # such as a teacher's
        session = self._session
        is_due = site.passes < 2 and self._followed < _MOST_FOLLOWED and session.follower.leaves_no_mark()
        if not (self._note(site, frames, is_watched=is_due) or is_due):
            return None
        at_end = contextlib.ExitStack()
        if (block := site.blocks[0]) is not None and (block.is_with or block.is_loop):
            at_end.callback(session.attempt, READING, self._read_now, [block])
        if is_due:
            self.stop_watching()
            self._followed, self.watching = self._followed + 1, at_end.enter_context(contextlib.ExitStack())
            if site.runs_model is None:
                self._watch_model(site, self.watching)
            if may_follow and session.follower.tracer is None:
                self.watching.enter_context(session.evaluations.followed(None, is_declared=False))
        return at_end

    def note_batch(self, batch: Scored) -> None:
        """Note a batch from a loader that no step trains on."""
        if not batch.number and (found := self._site())[0] is not None:
            found[0].runs_model = True
            self._note(found[0], found[1])
        if self.unread and len(self._batches) < MOST_BATCHES:
            self._batches.append(batch)

    def note_last_batch(self) -> None:
        """Read the sums of the loops over a loader that has just run out."""
        self._read_now([block for block in self.unread if block.is_loop])

    def stop_watching(self) -> None:
        """End the watch on a pass. It may still be running, with training or the end of the fit inside it."""
        if self.watching is not None and not self._session.evaluations.is_inside_call:
            watching, self.watching = self.watching, None
            watching.close()

    def finish(self) -> None:
        """Check the scores of the statements that have run since the last step, outermost first."""
        self.stop_watching()
        unread, batches, self.unread, self._batches = self.unread, self._batches, {}, []
        running, step = {(id(frame), frame.f_code): frame for frame in self._own_frames()}, self._adapter.call.block
        for block, (frame_id, namespace, spoiled) in unread.items():
            frame = running.get((frame_id, block.code))
            is_around_step = step is not None and step.code is block.code and step.lines.start in block.lines[1:]
            if is_around_step or (frame is not None and frame.f_lineno in block.lines):
                continue
            # A frame that has yet to reach the statement is that of a later call, at the same address.
            is_same = frame is not None and (block.is_in_loop or frame.f_lineno >= block.lines.stop)
            if (found := read_scores(block, namespace, frame) if is_same or not block.in_function else spoiled) is None:
                continue
            report_scores(self._session, self._adapter, found, batches, self._in_eval_mode)
            return

    def _read_now(self, blocks: Sequence[Block]) -> None:
        """Read the scores of these running statements, since their function may return before the next step."""
        wanted = [block for block in blocks if block.in_function and block in self.unread]
        for frame in self._own_frames() if wanted else ():
            for block in wanted:
                unread = self.unread[block]
                if unread.spoiled is None and unread.frame_id == id(frame) and frame.f_code is block.code:
                    self.unread[block] = unread._replace(spoiled=read_scores(block, unread.globals, frame))

    def _note(self, site: _Site, frames: list[FrameType], *, is_watched: bool = False) -> bool:
        """Count a pass, and return whether its scores are due to be read."""
        site.passes, step = site.passes + 1, self._session.updates.step_number
        if site.passes > _ALWAYS_READ and step < site.read_at + _READ_EVERY:
            return False
        site.read_at = step
        modules = [each for _, each in self._adapter.module_index.modules if vars(each).get("training") is False]
        if modules or not self.unread:  # an evaluation that is still unread keeps its modes
            self._in_eval_mode = modules
        for block, frame in reversed(list(zip(site.blocks, frames, strict=True))):
            is_spoiled = block in self.unread and self.unread[block].spoiled is not None
            if block is not None and not is_spoiled and (site.runs_model or is_watched or _names_a_loss(block)):
                self.unread[block] = _Unread(id(frame), frame.f_globals)
        return True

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
