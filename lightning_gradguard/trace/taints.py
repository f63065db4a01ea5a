"""Labels that tie each non-finite element to its cause. They are stored per storage, so that views share them."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_gradguard.support.tensors import IdentityMap, storage_of
from lightning_gradguard.trace.observer import Op


@dataclass
class Taint:
    """The labels of one storage: a single label until there is a second cause, and then one for each element."""

    label: int
    writer: Op | None
    labels: Tensor | None = None
    unfilled: bool = False  # `label` is that of an allocation, and no op has computed with it in place

    def split(self, tensor: Tensor, elements: Tensor) -> dict[int, Tensor]:
        """Split the mask ``elements`` of a tensor on this storage into one mask for each label."""
        labels = self.labels_like(tensor)
        if labels is None:
            return {self.label: elements}
        return {label: elements & (labels == label) for label in labels[elements].unique().tolist()}

    def labels_like(self, tensor: Tensor) -> Tensor | None:
        """Return a view of the per-element labels with the tensor's shape and strides, or None if there is none."""
        storage = storage_of(tensor)
        if self.labels is None or storage is None or len(self.labels) != storage.nbytes() // tensor.element_size():
            return None  # one label for all, or the memory is being read as another type
        return self.labels.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class Taints:
    """The `Taint` of each storage that holds non-finite values."""

    def __init__(self) -> None:
        self._by_storage: IdentityMap[Taint] = IdentityMap()

    def of(self, tensor: Tensor) -> Taint | None:
        return self._by_storage.get(storage_of(tensor))

    def replace(self, tensor: Tensor, taint: Taint) -> None:
        self._by_storage.set(storage_of(tensor), taint)

    def write(self, values: Tensor, labelled: list[tuple[int, Tensor]], writer: Op) -> None:
        """Give each label to its elements of ``values``. The rest of the storage keeps what it had."""
        taint = self.of(values)
        only = labelled[0][0] if len(labelled) == 1 else None
        if taint is not None and any(label == taint.label for label, _ in labelled):
            taint.unfilled = False
        if taint is not None and taint.labels is None and taint.label == only:
            return
        if taint is None or covers_storage(values):
            taint = Taint(labelled[0][0], writer)
            self.replace(values, taint)
            if only is not None:
                return
        if taint.labels is None:
            size = values.untyped_storage().nbytes() // values.element_size()
            taint.labels = torch.full((size,), taint.label, dtype=torch.int16, device=values.device)
        if (labels := taint.labels_like(values)) is not None and 0 not in labels.stride():
            for label, elements in labelled:
                labels.masked_fill_(elements, label)


def covers_storage(tensor: Tensor) -> bool:
    """Return whether a tensor has as many bytes as its whole storage."""
    return tensor.numel() * tensor.element_size() >= tensor.untyped_storage().nbytes()
