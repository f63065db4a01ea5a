"""Finding the dataset record behind each batch row that a finding names. An uncertain record gets no index."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from lightning_gradguard.finding import Finding, Record, with_evidence, with_notes
from lightning_gradguard.monitor.draws import Draw
from lightning_gradguard.monitor.layout import Axis, BatchLayout
from lightning_gradguard.records.datasets import address_of, fields_at
from lightning_gradguard.records.identifiers import Field, fields_in_row, identifiers_among
from lightning_gradguard.records.positions import position_in
from lightning_gradguard.replay.reload import Fields, Reloaded, fields_of_row, overlap
from lightning_gradguard.replay.replayer import NotRun, Replayer
from lightning_gradguard.replay.step import Step
from lightning_gradguard.support import words
from lightning_gradguard.support.nested import tensor_fields
from lightning_gradguard.support.tensors import is_nonfinite

_MOST_RECORDS = 256  # of one finding
_LEAST_ORDERED = 5  # records, which a collate function that sorts or shuffles does not leave in order by chance


def with_records(
    replayer: Replayer,
    step: Step,
    finding: Finding,
    is_suspect: Callable[[Tensor], Tensor] | None = None,
    *,
    has_failed: bool = True,
) -> Finding:
    """Return the finding with the dataset records of its rows, or with a note if the lookup fails.

    ``is_suspect`` returns a mask of the bad values in the finding's field. Records are reloaded only if ``has_failed``.
    """
    result = replayer.attempt(_with_records, replayer, step, finding, is_suspect, has_failed)
    return (
        with_notes(finding, f"its records could not be looked up: {result.reason}")
        if isinstance(result, NotRun)
        else result
    )


def _with_records(
    replayer: Replayer, step: Step, finding: Finding, is_suspect: Callable[[Tensor], Tensor] | None, has_failed: bool
) -> Finding:
    batch, layout, field = step.batch, replayer.layout_of(step, reloading=has_failed), finding.evidence.get("field")
    names = [field] if field is not None else finding.evidence.get("fields") or layout.axes
    axes = {axis.draw.path: axis for name in names if (axis := layout.axes.get(name)) is not None}
    rows, fields = finding.samples[:_MOST_RECORDS], tensor_fields(batch)
    if not rows or len(axes) != 1:  # with several loaders, the rows could be any one's
        return with_candidates(finding, step.draws) if field is not None or rows else finding
    (axis,) = axes.values()
    if field is None and len(finding.samples) == axis.size > 2:
        return finding  # the fault is not in the data
    reloaded = replayer.reloaded(step, axis.draw) if has_failed else None
    keys = _keys_of(rows, axis, layout, fields, reloaded)
    requested, records = replayer.policy.options(finding.kind).record_fields, []
    for row, key in zip(rows, keys, strict=True):
        record = _record(row, axis.draw, key, requested, fields_in_row(batch, layout, axis.draw, row, axis.size))
        if is_suspect is not None:
            record["position"] = _position(row, fields, layout, field, is_suspect)
        records.append(record)
    finding = dataclasses.replace(finding, records=tuple(records))
    if any(other.unit for other in layout.axes.values() if other.draw is axis.draw):
        finding = with_evidence(finding, rows_are="graphs")
    return with_candidates(finding, [axis.draw]) if any(key is None for key in keys) else finding


def all_records(draws: Sequence[Draw], requested: Sequence[str], most: int | None = None) -> tuple[Record, ...]:
    """Return the records of whole batches, from the sampler's indices alone. A row is given only if it is certain."""
    records = (
        _record(row if draw.is_stacked else None, draw, key, requested)
        for draw in draws
        for row, key in enumerate(draw.indices if draw.is_batched else [draw.indices])
        if key is not None
    )
    return tuple(itertools.islice(records, most))


def _record(
    row: int | None, draw: Draw, key: object, requested: Sequence[str], in_batch: Iterable[Field] = ()
) -> Record:
    address = None if key is None else address_of(f"{draw.name}.dataset", draw.loader.dataset, key)
    if address is None:
        return Record(row=row, index=None, dataset=None, fields=identifiers_among(in_batch, requested), position=None)
    fields = identifiers_among(itertools.chain(in_batch, fields_at(address.dataset, address.index)), requested)
    return Record(row=row, index=address.index, dataset=address.way, fields=fields, position=None)


def _position(
    row: int, fields: Fields, layout: BatchLayout, field: str | None, is_suspect: Callable[[Tensor], Tensor]
) -> str | None:
    """Describe where a row's bad values lie in ``field``, or in the row's own item if the field is a list item."""
    name = layout.axes[field].name if field in layout.axes else None
    own = ((path, axis) for path, axis in layout.axes.items() if axis.name == name and row in axis.rows)
    return next((position_in(is_suspect(fields[path]), axis, row) for path, axis in own if path in fields), None)


def _keys_of(
    rows: Sequence[int], axis: Axis, layout: BatchLayout, fields: Fields, reloaded: Reloaded | None
) -> list[object]:
    """Return the sampler's index for each row, or None for a row whose index is uncertain."""
    draw = axis.draw
    if draw.indices is None or not draw.is_batched:
        return [None if draw.may_be_edited else draw.indices] * len(rows)
    is_whole = axis.size == len(draw.indices)
    if draw.is_stacked or reloaded is None:
        return [draw.indices[row] if draw.is_stacked and is_whole else None for row in rows]
    live = [fields_of_row(fields, layout, draw, row) for row in range(axis.size)]
    bad_rows, bad_records = _nonfinite_positions(live), _nonfinite_positions(reloaded.records)

    def place_of(row: int) -> int | None:
        overlaps = [overlap(live[row], record) for record in reloaded.records]
        if (best := max(overlaps)) > 0:
            places = [place for place, size in enumerate(overlaps) if size == best]
            if is_whole and reloaded.keeps_order and row in places:
                return row
            return places[0] if len({repr(draw.indices[place]) for place in places}) == 1 else None
        # The dataset, the collate function or a hook changes the values.
        if row in bad_rows and len(bad_rows) == len(bad_records) == 1:
            return bad_records[0]
        in_order = reloaded.keeps_order and not draw.may_be_edited and axis.size >= _LEAST_ORDERED
        return row if is_whole and (in_order or (row in bad_rows and bad_rows == bad_records)) else None

    return [None if (place := place_of(row)) is None else draw.indices[place] for row in rows]


def _nonfinite_positions(records: Iterable[Fields]) -> list[int]:
    """Return the positions of the records that contain a non-finite value."""
    return [place for place, fields in enumerate(records) if any(map(is_nonfinite, fields.values()))]


def with_candidates(finding: Finding, draws: Sequence[Draw]) -> Finding:
    """Add the indices of the whole batch to a finding's evidence, for when a row's own index is unknown."""
    drawn = {f"{d.name}.dataset": [_plain(key) for key in d.indices] for d in draws if d.is_batched}
    if not drawn or not all(isinstance(key, int) for keys in drawn.values() for key in keys):
        return finding
    text = "; ".join(f"`{way}` at {words.listing(keys, most=8)}" for way, keys in drawn.items())
    return with_evidence(finding, drawn={"text": f"the batch was made of {text}", "indices": drawn})


def _plain(key: object) -> int | None:
    address = address_of("", None, key)
    return None if address is None else address.index
