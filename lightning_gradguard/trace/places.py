"""Names for the tensors that existed before a step began."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from torch import Tensor

from lightning_gradguard.monitor.module_index import ModuleIndex
from lightning_gradguard.support.nested import arrays_in
from lightning_gradguard.support.tensors import floats_of, values_of

Role = Literal["batch field", "parameter", "buffer", "attribute"]


@dataclass(frozen=True)
class Place:
    """The role and name of a tensor that existed before the step, such as a parameter or a batch field."""

    role: Role
    name: str

    def __str__(self) -> str:
        return f"{self.role} `{self.name}`"


class Places:
    """Finds a tensor's `Place` by memory address, which also covers views, detached aliases and `from_numpy`."""

    def __init__(self, module_index: ModuleIndex, batch: Any, attributes: Iterable[tuple[str, Tensor]] = ()) -> None:
        groups: list[tuple[Role, Iterable[tuple[str, Any]]]] = [
            ("batch field", arrays_in(batch)),
            ("parameter", module_index.parameters.items()),
            ("buffer", module_index.buffers().items()),
            ("attribute", attributes),
        ]
        # Each array is held, so that no new tensor can take its address.
        self._extents = [
            (extent, Place(role, name), array)
            for role, arrays in groups
            for name, array in arrays
            if (extent := byte_extent(array)) is not None
        ]

    def of(self, tensor: Tensor) -> Place | None:
        return self.at(byte_extent(tensor))

    def at(self, extent: range | None) -> Place | None:
        return self._find(extent)[0]

    def owner_of(self, tensor: Tensor) -> Tensor | None:
        """Return the float values of the named tensor that this tensor is a part of, or None."""
        owner = self._find(byte_extent(tensor))[1]
        return floats_of(owner) if isinstance(owner, Tensor) else None

    def _find(self, extent: range | None) -> tuple[Place | None, Any]:
        owners = [entry for entry in self._extents if extent is not None and extent.start in entry[0]]
        return min(owners, key=lambda entry: entry[0] != extent)[1:] if owners else (None, None)


def byte_extent(array: Any) -> range | None:
    """Return the range of addresses from an array's first element to its last, or None if it has no memory."""
    if isinstance(array, np.ndarray):
        return range(array.ctypes.data, array.ctypes.data + array.nbytes)
    values = values_of(array)
    if values is None or not values.numel():
        return None
    elements = 1 + sum((size - 1) * stride for size, stride in zip(values.shape, values.stride(), strict=True))
    return range(values.data_ptr(), values.data_ptr() + elements * values.element_size())
