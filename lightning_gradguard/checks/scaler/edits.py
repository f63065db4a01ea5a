"""The search for what changed gradients while they carried the loss scale: an unscaled backward, or a clip."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.graph.idle_optimizer import handling_of
from lightning_gradguard.checks.graph.missing_grads import LASTING
from lightning_gradguard.checks.scaler.misuse_findings import Misuse
from lightning_gradguard.finding import Finding
from lightning_gradguard.gate.update import Update
from lightning_gradguard.replay.replayable import Moment
from lightning_gradguard.replay.replayer import NotRun
from lightning_gradguard.trace.gradients import Clip, Gradients

KIND = "scaler_misuse"

_SMALLEST_LIMIT = 1e-3  # that anyone would mean for unscaled gradients
_FOLLOWED_AFTER = (1, 64, 4096)  # edited updates
_MOST_BATCHES = 32  # followed each time
_ENOUGH = 2  # edited updates among them


@dataclass
class _Suspicion:
    """The state of the search for one optimizer, whose gradients were edited while they were scaled."""

    update: Update  # the last of them
    misuse: Misuse
    began: Moment
    count: int = 0
    batches_left: int = 0
    seen: int = 0  # edited updates among the traced steps
    edited_now: bool = False
    observer: Gradients | None = None
    clip: Clip | None = None  # whose limit may or may not allow for the scale
    is_open: bool = True  # no traced step has settled it
    reported: bool = False


class ScaledEdits:
    """Finds out how scaled gradients were edited, by tracing the next steps or, with `audit`, by a final replay."""

    def __init__(self, context: Context) -> None:
        self._context, self._follower = context, context.follower
        self.suspicions: dict[int, _Suspicion] = {}

    def note(self, update: Update, misuse: Misuse) -> None:
        moment = update.steps[-1].moment
        suspicion = self.suspicions.setdefault(update.index, _Suspicion(update, misuse, moment))
        suspicion.update, suspicion.misuse, suspicion.edited_now = update, misuse, True
        suspicion.count += 1
        if suspicion.count in _FOLLOWED_AFTER and not suspicion.reported:
            suspicion.began, suspicion.batches_left, suspicion.seen = moment, _MOST_BATCHES, 0

    def begin_step(self) -> None:
        for suspicion in self.suspicions.values():
            suspicion.observer, suspicion.edited_now = None, False
            if suspicion.batches_left:
                suspicion.batches_left -= 1
                if (tracer := self._follower.request(through_backward=True)) is not None:
                    suspicion.observer = Gradients(suspicion.update.optimizer)
                    tracer.observers.append(suspicion.observer)

    def end_batch(self) -> Iterator[Finding]:
        for suspicion in self.suspicions.values():
            if suspicion.observer is None or not self._follower.has_followed:
                continue
            handling, finding = suspicion.observer.handling, None
            if suspicion.edited_now and handling.plain_backward is not None:
                finding = suspicion.misuse.bypassed_scaling(handling.plain_backward, "warning")
                finding = dataclasses.replace(finding, certainty="observed")
            elif (clip := handling.clip_while_scaled) is not None:
                finding = self._clip_finding(clip, suspicion)
                suspicion.clip = clip
            suspicion.seen += suspicion.edited_now
            suspicion.is_open = suspicion.clip is not None or not suspicion.seen
            if finding is not None or suspicion.seen >= _ENOUGH:
                suspicion.batches_left = 0
            if finding is not None:
                suspicion.reported = True
                yield suspicion.began.stamp(finding)

    def end_fit(self) -> Iterator[Finding]:
        for suspicion in self.suspicions.values():
            has_lasted = suspicion.count >= LASTING or suspicion.clip is not None
            if suspicion.is_open and has_lasted and not suspicion.reported:
                yield from filter(None, [self._context.replayer.search(KIND, self._replay, suspicion)])

    def _clip_finding(self, clip: Clip, suspicion: _Suspicion) -> Finding | None:
        """Return the finding on a clip of scaled gradients, or None if its limit may allow for the loss scale."""
        finding, stats = suspicion.misuse.clipped_while_scaled(clip), suspicion.update.stats
        if self._is_fixed(clip, suspicion.clip):
            return dataclasses.replace(finding, certainty="observed")
        is_tiny = stats is not None and clip.limit < _SMALLEST_LIMIT * (stats.scale or 0)
        return dataclasses.replace(finding, certainty="suspected") if is_tiny else None

    def _is_fixed(self, clip: Clip, earlier: Clip | None) -> bool:
        """Return whether the clip's limit is a constant: a literal in the source, or the same object as before.

        A limit that is multiplied by the scale on purpose is a new number each time.
        """
        owns = self._context.module_index.ownership.owns_file
        literals = [c for frame in clip.stack.frames if owns(frame.code.co_filename) for c in frame.code.co_consts]
        is_literal = any(clip.given is literal for literal in literals)
        return is_literal or (earlier is not None and earlier.given is clip.given and type(clip.given) in (int, float))

    def _replay(self, suspicion: _Suspicion) -> Finding | None:
        context, optimizer, misuse = self._context, suspicion.update.optimizer, suspicion.misuse
        for step in filter(partial(context.replayer.may_audit, KIND), suspicion.update.steps):
            if isinstance(handling := handling_of(context, step, optimizer), NotRun):
                continue
            if handling.plain_backward is not None:
                return step.moment.stamp(misuse.bypassed_scaling(handling.plain_backward, "warning"))
            if (clip := handling.clip_while_scaled) is not None:
                doubled = handling_of(context, step, optimizer, scale=2.0)
                if doubled and (doubled.clip_while_scaled or clip).limit == clip.limit:
                    return step.moment.stamp(misuse.clipped_while_scaled(clip))
        return None
