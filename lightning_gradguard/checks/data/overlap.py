"""`validation_overlap`: validation records are also trained on."""

from __future__ import annotations

import contextlib
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.evaluation import HeldOut
from lightning_gradguard.checks.roles import Check, Findings
from lightning_gradguard.checks.wording import with_ignore_note
from lightning_gradguard.finding import Finding
from lightning_gradguard.monitor.draws import Draw
from lightning_gradguard.monitor.fingerprints import fingerprints_of
from lightning_gradguard.records.datasets import address_of

KIND = "validation_overlap"

_FIRST_BATCHES, _MORE_BATCHES, _MOST_BATCHES = 32, 8, 96  # of training: at the start, after each checkup, and in all
_MOST_RECORDS, _MOST_LOADERS = 4096, 8  # for each loader; of validation
_COMPARED = 128  # records, and values of each, from which the chance of a repeat is estimated
_LEAST_RECORDS, _LEAST_SHARE = 4, 0.1  # public data sets repeat a few percent of their records
_BY_CHANCE = 1e-4  # the most that a validation record's chance of an equal among the training sample may be
_HELP = "split the data once, with the same seed on every rank, before it is repeated or augmented"


@dataclass
class _Sample:
    """The hashes of some of one loader's records."""

    contents: Counter[int] = field(default_factory=Counter)
    by_address: dict[tuple[int, int], tuple[int, ...]] = field(default_factory=dict)  # each record's fields
    values: list[list[float]] = field(default_factory=list)
    batches: int = 0
    length: int | None = None  # of its dataset
    name: str = "the validation loader"

    def add(self, batch: object, draws: Sequence[Draw]) -> None:
        self.batches += 1
        dataset = getattr(draws[0].loader, "dataset", None) if len(draws) == 1 else None
        if self.batches == 1 and isinstance(dataset, Sized) and draws[0].is_batched:
            self.length, self.name = len(dataset), f"`{draws[0].name}`"
        for each in fingerprints_of(batch, draws) if self.contents.total() < _MOST_RECORDS else ():
            self.contents[each.whole] += 1
            if len(self.values) < _COMPARED:
                self.values.append(each.values[:: max(len(each.values) // _COMPARED, 1)][:_COMPARED].tolist())
            if dataset is not None and (address := address_of("", dataset, each.key)) is not None:
                self.by_address[id(address.dataset), address.index] = each.fields

    @property
    def coverage(self) -> float:
        return min(self.contents.total() / self.length, 1) if self.length else 1

    def may_repeat_by_chance(self) -> bool:
        """Return whether so few records are possible that two sets which were drawn apart would share some."""
        chance, count = float(self.contents.total()), len(self.values)
        for column in zip(*self.values, strict=False):
            chance *= sum(times**2 for times in Counter(column).values()) / count**2
        seen_once = sum(times == 1 for times in self.contents.values())
        return chance > _BY_CHANCE or seen_once < 0.05 * self.contents.total()


class OverlapCheck(Check):
    """Compares a bounded sample of the training records with the first validation's, by address and by content."""

    name = "the check for overlapping data"

    def __init__(self, context: Context) -> None:
        self._context, self._peers = context, context.peers
        self._training, self._held_out = _Sample(), defaultdict[object, _Sample](_Sample)
        self._complete: set[object] = set()  # the loaders that have begun a second pass
        self._left = 0 if context.host.validates is False else _FIRST_BATCHES
        self.always_watches = bool(self._left)
        self._epoch: int | None = None
        self._judged = self._posted = self._has_read = self._is_done = False

    def end_batch(self) -> None:
        # One loop may serve both phases, so only a step with a backward pass is known to train.
        step = self._context.step_buffer.latest
        if self._left and step is not None and (step.losses or step.unread_losses):
            self._epoch = step.moment.epoch if self._epoch is None else self._epoch
            # In another epoch the same records would come again, and pass for repeats.
            self._left = self._left - 1 if step.moment.epoch == self._epoch else 0
            if step.moment.epoch == self._epoch:
                self._training.add(self._context.follower.batch if step.arguments is None else step.batch, step.draws)
                self._judged = False
        self.watching = bool(self._left)

    def checkup(self, batches: int) -> None:
        is_sampling = self._training.batches and self._epoch == self._context.host.moment().epoch
        if is_sampling and self._training.batches < _MOST_BATCHES and not (self._left or self._is_done):
            self._left, self.watching = _MORE_BATCHES, True

    def on_held_out(self, batch: HeldOut | None) -> Findings:
        if self._is_done or self._context.host.validates is False:
            return None
        if batch is None:  # a loop may have more loaders to come, of which this was the one for training scores
            for draw in step.draws if (step := self._context.step_buffer.latest) is not None else ():
                self._held_out.pop(id(getattr(draw.loader, "dataset", None)), None)  # it has turned out to train
            return self._judge() if self._context.host.is_lightning else None
        if batch.loader in self._held_out or len(self._held_out) < _MOST_LOADERS:
            sample = self._held_out[batch.loader]
            self._complete.update([batch.loader] * (batch.number < sample.batches))
            if batch.loader not in self._complete and sample.batches < _MOST_BATCHES:
                sample.add(batch.batch, batch.draws)
                self._judged = False
        return None

    def end_fit(self) -> Findings:
        return None if self._is_done else self._judge()

    def _judge(self) -> Findings:
        if self._training.batches < 2 or not (self._training.contents and self._held_out):
            return None
        others = self._exchange()
        if self._judged and others is None:
            return None
        self._judged = True
        overlaps = [next(self._overlaps(sample, others), None) for sample in self._held_out.values()]
        # Beside a loader that is held out, one over training records is there to show the gap.
        if None in overlaps:
            return None
        self._is_done, self._left = True, 0
        summary = "validation records are also trained on, so the validation's scores are too good"
        return [
            with_ignore_note(Finding(KIND, "warning", summary, _HELP, "observed", evidence={"sample": overlaps[0]}))
        ]

    def _overlaps(self, held_out: _Sample, others: Counter[int] | None) -> Iterator[str]:
        training, count = self._training, held_out.contents.total()
        pairs = [
            (fields, training.by_address[at]) for at, fields in held_out.by_address.items() if at in training.by_address
        ]
        if _is_enough(len(pairs), 0, count, training.coverage) and _is_same_record(pairs):
            yield f"{len(pairs)} of {count} records of {held_out.name} were drawn for training from the same dataset"
        if training.may_repeat_by_chance():
            return
        for contents, where in ((training.contents, ""), (others or Counter(), " on the next rank")):
            shared = [contents[whole] for whole in held_out.contents if whole in contents]
            if _is_enough(shared.count(1), len(shared) - shared.count(1), len(held_out.contents), training.coverage):
                equal = sum(times for whole, times in held_out.contents.items() if whole in contents)
                yield f"{equal} of {count} records of {held_out.name} are among {contents.total()} in training{where}"

    def _exchange(self) -> Counter[int] | None:
        """Post this rank's training hashes, and return the next rank's when they are first there. Neither waits."""
        if (board := self._peers.board) is None or self._has_read:
            return None
        with contextlib.suppress(RuntimeError):  # the store's host has finished
            if not self._posted:
                self._posted = True
                board.post(f"trained/{self._peers.rank}", json.dumps(list(self._training.contents.items())))
            if (posted := board.read(f"trained/{(self._peers.rank + 1) % self._peers.world_size}")) is not None:
                self._has_read = True
                return Counter(dict(json.loads(posted)))
        return None


def _is_enough(once: int, often: int, count: int, coverage: float) -> bool:
    """Return whether the matches show a large share. Only those seen once stand for others outside the sample."""
    least = max(once, (once - 2 * math.sqrt(once)) / coverage) + often
    return once + often >= _LEAST_RECORDS and least >= _LEAST_SHARE * count


def _is_same_record(pairs: Sequence[tuple[Any, Any]]) -> bool:
    """Return whether an index gives the same record twice, in some field. A dataset may make one up each time."""
    columns = zip(*(zip(*pair, strict=False) for pair in pairs), strict=False)
    return any(len(set(column)) > 1 and all(first == second for first, second in column) for column in columns)
