"""`odd_batch`, where a loader raises: a record cannot be read, or cannot be collated with the others."""

from __future__ import annotations

import dataclasses
import itertools
import traceback
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.data.odd_batch import KIND
from lightning_gradguard.checks.roles import Check, Explainer
from lightning_gradguard.finding import Finding, with_notes
from lightning_gradguard.monitor.draws import Draw
from lightning_gradguard.monitor.shapes import Form
from lightning_gradguard.records.lookup import all_records, with_candidates
from lightning_gradguard.replay.reload import load_batch, load_singly
from lightning_gradguard.replay.replayer import NotRun
from lightning_gradguard.support import torch_private, words

_REPAIR = 'repair or remove it; `action="skip"` passes over records that cannot be read, and lists them'
_RECENT = 100  # batches, over which the share of those with unreadable records is taken


class _Failure(NamedTuple):
    """A batch that a loader could not make."""

    iterator: object
    number: int
    draw: Draw
    is_training: bool


class UnreadableRecord(Check, Explainer):
    """Loads a failed batch's records one by one, to name those to blame or to make the batch without them."""

    name = "the search for unreadable records"

    def __init__(self, context: Context) -> None:
        self._context, self._replayer = context, context.replayer
        self._passed_over: deque[int] = deque(maxlen=_RECENT)  # batch numbers, of the latest pass over a loader

    def explain(self, error: Exception, step: object) -> Finding | None:
        if (failure := self._failure_behind(error)) is None:
            return None
        draw, loaded = failure.draw, self._load(failure.draw)
        unreadable = [row for row, each in enumerate(loaded) if isinstance(each, Exception)]
        if len(unreadable) == len(loaded) > 1 and not failure.number:
            return None  # nothing can be read, so no record is to blame
        if rows := unreadable or _row_in_traceback(error, draw):
            return self._finding(failure, rows, f"{words.counted(len(rows), 'record')} cannot be read", _REPAIR)
        if (odd := _odd_rows([each for each in loaded if not isinstance(each, Exception)])) is not None:
            help = "make the dataset give all records one shape and dtype, or pad them in a `collate_fn`"
            return self._finding(failure, odd[0], f"a batch cannot be collated: {odd[1]}", help)
        finding = self._finding(failure, [], "a batch could not be loaded", "load each of its records, and look at it")
        return with_candidates(dataclasses.replace(finding, certainty="unlocated"), [draw])

    def substitute(self, error: Exception) -> tuple[object] | None:
        context, options = self._context, self._context.policy.options(KIND)
        if options.action != "skip" or (failure := self._failure_behind(error)) is None or not failure.draw.is_batched:
            return None
        draw = failure.draw
        rows = [row for row, each in enumerate(self._load(draw)) if isinstance(each, Exception)]
        sound = [index for row, index in enumerate(draw.indices) if row not in rows]
        if not rows or not self._is_within_budget(failure.number):
            return None
        if not sound and failure.is_training and (step := context.step_buffer.latest) is not None:
            sound = [
                key for each in step.draws if each.loader is draw.loader and each.is_batched for key in each.indices
            ]
        # Others stand in, so that shapes stay as they are and the ranks in step. A score must count none twice.
        spare = itertools.cycle(sound)
        indices = [next(spare) if row in rows else key for row, key in enumerate(draw.indices) if sound]
        other = draw._replace(drawn=indices if failure.is_training else sound)
        batch = self._replayer.search(KIND, load_batch, other, 0, self._replayer.sandbox) if sound else None
        if batch is None or not isinstance(draw.indices, list) or isinstance(batch, NotRun):
            return None
        finding = self._finding(failure, rows, f"{words.counted(len(rows), 'record')} cannot be read", "repair it")
        finding = with_notes(finding, f"it raised {type(error).__name__}; it is passed over, as any other will be")
        context.reporter.list_skipped(finding)
        context.reporter.report(dataclasses.replace(finding, severity="warning"))
        draw.indices[:] = other.indices
        torch_private.count_batch(failure.iterator)
        return (batch,)

    def _is_within_budget(self, number: int) -> bool:
        options, numbers = self._context.policy.options(KIND), self._passed_over
        if numbers and number <= numbers[-1]:
            numbers.clear()
        numbers.append(number)
        in_a_row = sum(each == number - back for back, each in enumerate(reversed(numbers)))
        recent = sum(each > number - _RECENT for each in numbers)
        return in_a_row <= options.max_consecutive_skips and recent <= options.max_skip_share * _RECENT

    def _failure_behind(self, error: Exception) -> _Failure | None:
        if (failed := torch_private.failed_fetch(error)) is None:
            return None
        iterator, number = failed
        found = self._context.host.draw_of(iterator, number)
        return None if found is None or found[0].indices is None else _Failure(iterator, number, *found)

    def _load(self, draw: Draw) -> list[dict[str, Form] | Exception]:
        replayer = self._replayer
        return (replayer.search(KIND, load_singly, draw, replayer.sandbox) or []) if replayer.policy.replays else []

    def _finding(self, failure: _Failure, rows: Sequence[int], summary: str, help: str) -> Finding:
        draw, host = failure.draw, self._context.host
        chosen = draw._replace(drawn=[draw.indices[row] for row in rows]) if draw.is_batched else draw
        records = all_records([chosen] if rows else [], self._context.policy.options(KIND).record_fields)
        for record, row in zip(records, rows, strict=False):
            record["row"] = row if draw.is_batched else None
        samples = tuple(rows) if draw.is_batched else ()
        finding = Finding(KIND, "error", summary, help, "reproduced", samples=samples, records=records)
        return host.moment()._replace(batch_idx=failure.number).stamp(finding)


def _row_in_traceback(error: Exception, draw: Draw) -> list[int]:
    """Return the row whose `__getitem__` has raised in this process, for a failure that does not recur."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name == "__getitem__" and frame.f_code.co_argcount == 2 and draw.is_batched:
            owner, key = map(frame.f_locals.get, frame.f_code.co_varnames[:2])
            is_asked = owner is draw.loader.dataset and isinstance(key, int)
            return [row for row, index in enumerate(draw.indices) if is_asked and index == key]
    return []


def _odd_rows(records: Sequence[dict[str, Form]]) -> tuple[list[int], str] | None:
    """Return the rows in which a field is not as it is in most records, with words for that."""
    for path in dict.fromkeys(itertools.chain(*records)):
        forms: list[Any] = [record.get(path, "a number or missing") for record in records]
        usual, count = Counter(forms).most_common(1)[0]
        if len(forms) > count > len(forms) / 2:
            rows = [row for row, form in enumerate(forms) if form != usual]
            return rows, f"`{path}` is {forms[rows[0]]} in {words.rows(rows)}, and {usual} in the others"
    return None
