"""Tracking which loader a batch came from, by the identity of the tensors that the loader returned."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lightning_gradguard.monitor.draws import Draw
from lightning_gradguard.support.nested import arrays_in
from lightning_gradguard.support.tensors import IdentityMap

_MOST_FIELDS = 16  # of one batch; a part that holds none of its first ones gets no index


class Origin(NamedTuple):
    """The loader and dataset indices of one batch. ``run`` numbers the passes over all loaders."""

    loader: weakref.ref[Any]
    indices: Any
    run: int


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        return iter((value,))
    if (type(value) is list or type(value) is tuple) and set(map(type, value)) == {Tensor}:
        return iter(value[:_MOST_FIELDS])
    return itertools.islice((array for _, array in arrays_in(value) if isinstance(array, Tensor)), _MOST_FIELDS)


class BatchOrigins:
    """Maps a batch's tensors to their `Origin`. It keeps no batch, loader or iterator alive."""

    def __init__(self) -> None:
        self._loaders: weakref.WeakKeyDictionary[Any, tuple[weakref.ref[Any], int]] = weakref.WeakKeyDictionary()
        self._origins: IdentityMap[Origin] = IdentityMap()
        self._runs = itertools.count()
        self.of_tensor = self._origins.get

    def note_iterator(self, iterator: object, loader: object) -> None:
        self._loaders[iterator] = weakref.ref(loader), next(self._runs)

    def note_batch(self, iterator: object, batch: object, indices: Any) -> None:
        if (known := self._loaders.get(iterator)) is not None:
            origin = Origin(known[0], indices, known[1])
            for tensor in _tensors(batch):
                self._origins.set(tensor, origin)

    def origin_of(self, value: object) -> Origin | None:
        return next(filter(None, map(self._origins.get, _tensors(value))), None)


def draws_of(parts: Mapping[str, Origin | None], names: Mapping[int, str], *, by_position: bool) -> Sequence[Draw]:
    """Return a `Draw` for each part of a batch with a known origin. ``names`` are the loaders' variables, by id."""
    origins = list(parts.values())
    if not any(origins):
        return ()
    if len(set(map(id, origins))) == 1:
        parts = {"batch": origins[0]}
    else:
        parts = {f"batch[{at if by_position else repr(name)}]": parts[name] for at, name in enumerate(parts)}
    return [
        Draw(path, names.get(id(loader), "loader"), loader, origin.indices, False)
        for path, origin in parts.items()
        if origin is not None and (loader := origin.loader()) is not None
    ]
