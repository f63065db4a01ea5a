"""Loading a failed batch's records again, one by one, to learn what its collate function did with them."""

from __future__ import annotations

import contextlib
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lightning_gradguard.monitor.draws import Draw
from lightning_gradguard.monitor.layout import BatchLayout
from lightning_gradguard.monitor.shapes import Form, forms_in
from lightning_gradguard.replay.containment import Containment
from lightning_gradguard.replay.deadline import Deadline, Expired
from lightning_gradguard.replay.errors import ReplayFailed
from lightning_gradguard.replay.object_snapshot import ObjectSnapshot, global_generators, holders_of
from lightning_gradguard.replay.reachable import reachable
from lightning_gradguard.replay.sandbox import Sandbox
from lightning_gradguard.support import quiet
from lightning_gradguard.support.frozen import map_arrays
from lightning_gradguard.support.nested import arrays_in, label, namespace_of, tensor_fields
from lightning_gradguard.support.ownership import Ownership
from lightning_gradguard.support.patches import Patches

Fields = dict[str, Tensor]  # of one record, by their paths in a batch of that record alone

_MOST_DATASETS = 64  # wrapped in one another


class Reloaded(NamedTuple):
    """The result of loading a batch's indices again. Random transforms make it differ from the failed batch."""

    records: list[Fields]  # each collated alone
    dims: dict[str, int]  # by field, the one that counts the records
    keeps_order: bool


def reload(draw: Draw, sandbox: Sandbox, seconds: float) -> Reloaded | None:
    """Load a batch's records again, and collate them together and one by one. Return None if that fails.

    This runs in a worker if the loader has workers, and otherwise here. Random generators and state are restored.
    """
    loader, indices = draw.loader, list(draw.indices)
    if loader.batch_sampler is not None:
        options: dict[str, Any] = {"batch_sampler": [indices], "collate_fn": partial(_collate_apart, loader.collate_fn)}
    else:  # the dataset takes a list of indices
        groups = [indices, *([index] for index in indices)]
        options = {"sampler": groups, "batch_size": None, "collate_fn": partial(_collate_one, loader.collate_fn)}
    if not (made := _drain(partial(_loader_like, loader, seconds, options), loader, sandbox, seconds)):
        return None
    whole, *singles = (batch for parcel in made for batch in pickle.loads(parcel))
    records = [tensor_fields(single, draw.path) for single in singles]
    dims = dict(_batch_dims(dict(arrays_in(whole, draw.path)), records))
    layout, fields = BatchLayout(whole, [draw._replace(may_be_edited=True)], dims), tensor_fields(whole, draw.path)
    in_order = all(overlap(fields_of_row(fields, layout, draw, row), record) for row, record in enumerate(records))
    return Reloaded(records, dims, in_order)


def load_batch(draw: Draw, position: int, sandbox: Sandbox) -> Any:
    """Load one batch again, by its indices or else by iterating up to its position. Return None if that fails."""
    loader, seconds = draw.loader, sandbox.deadline.remaining
    if draw.indices is None:
        is_reusable = isinstance(loader, DataLoader | list) and not getattr(loader, "persistent_workers", False)
        source: Callable[[], Iterable[Any]] = partial(
            itertools.islice, loader if is_reusable else (), position, position + 1
        )
    else:
        options: dict[str, Any] = (
            {"batch_sampler": [draw.indices]}
            if loader.batch_sampler is not None
            else {"sampler": [draw.indices], "batch_size": None}
        )
        source = partial(_loader_like, loader, seconds, options | {"collate_fn": loader.collate_fn})
    return next(iter(_drain(source, loader, sandbox, seconds)), None)


def load_singly(draw: Draw, sandbox: Sandbox) -> list[dict[str, Form] | Exception]:
    """Load each of a batch's records alone. Return the forms of its fields, or the exception that it raises."""
    loader, seconds = draw.loader, sandbox.deadline.remaining
    keys = list(draw.indices) if draw.is_batched and loader.batch_sampler is not None else None
    options: dict[str, Any] = {"sampler": [draw.indices], "batch_size": None, "collate_fn": _forms_of}
    if keys is not None:
        options = {"batch_sampler": [[key] for key in keys], "collate_fn": _forms_of_first}

    def each() -> Iterator[dict[str, Form] | Exception]:
        records = iter(_loader_like(loader, seconds, options))
        for _ in keys or [None]:
            try:
                yield next(records)
            except ReplayFailed:
                raise
            except Exception as error:
                yield error.with_traceback(None)

    return _drain(each, loader, sandbox, seconds)


def _forms_of(record: object) -> dict[str, Form]:
    """Return the forms of a record's arrays, and of its own items that are None, text or a list."""
    items = record.items() if type(record) is dict else enumerate(record) if type(record) is tuple else ()
    others = {
        f"record[{label(key)}]": Form(type(item).__name__, (len(item),) if type(item) is list else ())
        for key, item in items
        if item is None or type(item) in (str, list)
    }
    return others | forms_in(record, "record")


def _forms_of_first(records: Any) -> dict[str, Form]:
    return _forms_of(records[0] if isinstance(records, list) else records)


def _loader_like(loader: Any, seconds: float, options: dict[str, Any]) -> Iterable[Any]:
    if loader.num_workers:
        options = options | {
            "num_workers": 1,
            "timeout": seconds,
            "worker_init_fn": partial(_start_worker, loader.worker_init_fn),
            "multiprocessing_context": loader.multiprocessing_context,
        }
    return DataLoader(loader.dataset, generator=torch.Generator(), **options)


def _start_worker(initialise: Callable[[int], None] | None, worker: int) -> None:
    Containment(Patches(), files_only=True)
    if initialise is not None:
        initialise(worker)


def _drain(source: Callable[[], Iterable[Any]], loader: Any, sandbox: Sandbox, seconds: float) -> list[Any]:
    made: list[Any] = []

    def load() -> None:
        made.extend(source())

    try:
        with sandbox.taking_turn() as spared, _restoring(loader, sandbox.ownership, spared), Patches() as patches:
            has_workers = getattr(loader, "num_workers", 0)  # the user's code then runs in one that is started here
            Deadline(seconds).run(load if has_workers else partial(Containment(patches).run, load))
    except (Exception, Expired):
        return []
    return made


def fields_of_row(fields: Mapping[str, Tensor], layout: BatchLayout, draw: Draw, row: int) -> Fields:
    """Return one row of each field of a batch, except a graph's node indices, which depend on the graphs before it."""
    return {
        axis.name: axis.part_of(fields[path], row)
        for path, axis in layout.axes.items()
        if path in fields and axis.draw.path == draw.path and row in axis.rows
        if axis.unit is None or fields[path].is_floating_point()
    }


def overlap(row: Fields, record: Fields) -> int:
    """Return how many values a row shares with a record, if it equals that record apart from padding; otherwise 0."""
    pairs = [(row[name].cpu(), record[name].cpu()) for name in row.keys() & record.keys()]
    return sum(alone.numel() for _, alone in pairs) if all(_equal_but_for_padding(*pair) for pair in pairs) else 0


def _equal_but_for_padding(padded: Tensor, alone: Tensor) -> bool:
    if padded.ndim != alone.ndim or any(map(int.__lt__, padded.shape, alone.shape)):
        return False
    starts = tuple(slice(size) for size in alone.shape)
    ends = tuple(slice(whole - size, None) for whole, size in zip(padded.shape, alone.shape, strict=True))
    alone = alone.to(padded.dtype)  # as a precision plugin does
    return any(((padded[part] == alone) | (padded[part].isnan() & alone.isnan())).all() for part in (starts, ends))


def _batch_dims(whole: Mapping[str, Any], records: list[Fields]) -> Iterator[tuple[str, int]]:
    for path, array in whole.items() if len(records) > 1 else ():
        shapes = [record[path].shape for record in records if path in record and record[path].ndim == array.ndim]
        dims = [dim for dim, size in enumerate(array.shape) if size > 1 and {s[dim] for s in shapes} == {1}]
        if dims:
            yield path, dims[0]


def _collate_apart(collate: Callable[[Any], Any], items: list[Any]) -> bytes:
    """Collate all items together, then each alone. Pickle the batches, or a worker would open a file per tensor."""
    batches = [collate(list(map(_copy, items)))]
    for item in items:
        try:
            batches.append(collate([_copy(item)]))
        except Exception:  # such as for a record that it drops
            batches.append(None)
    return pickle.dumps(batches)


def _collate_one(collate: Callable[[Any], Any], item: Any) -> bytes:
    return pickle.dumps([collate(_copy(item))])


def _copy(item: Any) -> Any:
    """Copy an item's arrays. Collate functions write to their input, and a view would be pickled with all its base."""
    return map_arrays(item, lambda array: array.copy() if isinstance(array, np.ndarray) else array.detach().clone())


@contextlib.contextmanager
def _restoring(loader: Any, ownership: Ownership, spared: set[object]) -> Iterator[None]:
    roots, datasets = [getattr(loader, "collate_fn", None)], [getattr(loader, "dataset", None)]
    for dataset in datasets:
        held = list(dict.values(namespace_of(dataset)))
        roots += [dataset, *held]
        inner = [each for value in held for each in (value[:_MOST_DATASETS] if type(value) is list else [value])]
        datasets += [each for each in inner if isinstance(each, Dataset)][: _MOST_DATASETS - len(datasets)]
    found = reachable({str(number): root for number, root in enumerate(roots)}, ownership)
    before = ObjectSnapshot([*found.holders, *global_generators(), *holders_of([torch.default_generator])])
    with Patches() as patches:
        patches.on_undo(partial(before.restore, spared))
        quiet.ignore_warnings(patches)
        quiet.discard_output(patches)
        yield
