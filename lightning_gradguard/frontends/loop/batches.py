"""Tracking which loader a batch came from, by the identity of its tensors, or else by their values."""

from __future__ import annotations

import itertools
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

from torch import Tensor

from lightning_gradguard.frontends.loop.copies import CopiedIndices, Drawn, Origin, samples_of
from lightning_gradguard.monitor.draws import Draw
from lightning_gradguard.support.nested import arrays_in
from lightning_gradguard.support.tensors import IdentityMap

_MOST_FIELDS = 16  # of one batch; a part that holds none of its first ones gets no index
_MOST_RECENT = 128  # batches, since a framework may fetch all of an update's before the first is used
_PLACE = attrgetter("shape", "device")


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
        self._recent: deque[Drawn] = deque(maxlen=_MOST_RECENT)
        self.is_sampling = True  # until a step's tensors have all been the loader's own

    def note_iterator(self, iterator: object, loader: object) -> None:
        self._loaders[iterator] = weakref.ref(loader), next(self._runs)

    def loader_of(self, iterator: object) -> Any:
        return None if (known := self._loaders.get(iterator)) is None else known[0]()

    def note_batch(self, iterator: object, batch: object, indices: Any) -> Origin | None:
        if (known := self._loaders.get(iterator)) is None:
            return None
        origin, tensors = Origin(known[0], indices, known[1]), list(_tensors(batch))
        for tensor in tensors:
            self._origins.set(tensor, origin)
        samples = samples_of(tensors) if self.is_sampling else ()
        self._recent.append(Drawn(origin, dict(map(_PLACE, tensors)), samples))
        return origin

    def origin_of(self, value: object) -> Origin | None:
        return next(filter(None, map(self._origins.get, _tensors(value))), None)

    def origins_of(self, parts: Mapping[str, object]) -> dict[str, Origin | None]:
        """Return the origin of each part of a step's batch. Parts that look like copies of a loader's share one."""
        found: dict[str, Origin | None] = {}
        for name, part in parts.items():
            found[name] = self._origins.get(part) if type(part) is Tensor else self.origin_of(part)
        if found and all(found.values()):
            self.is_sampling = False
        elif found and self._recent:
            unknown = {name: list(_tensors(parts[name])) for name in found if found[name] is None}
            found |= self._as_copies(unknown, only_if_moved=any(found.values()))
        return found

    def _as_copies(self, parts: dict[str, list[Tensor]], *, only_if_moved: bool) -> dict[str, Origin]:
        """Match parts by shape with the latest batch that fits. Their indices are settled later, by their values."""
        for origin, devices, _ in reversed(self._recent):
            copies: dict[str, list[Tensor]] = {}
            for name, tensors in parts.items():
                for tensor in tensors:
                    device = None if tensor.is_nested else devices.get(tensor.shape)
                    if device is not None and not (only_if_moved and device == tensor.device):
                        copies.setdefault(name, []).append(tensor)
            if copies:
                self.is_sampling = True
                indices = CopiedIndices(list(itertools.chain(*copies.values())), origin.loader, tuple(self._recent))
                return dict.fromkeys(copies, origin._replace(indices=indices))
        return {}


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
