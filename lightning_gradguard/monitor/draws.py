"""A record of the dataset indices that a `DataLoader` drew for each batch."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from lightning_gradguard.support import torch_private
from lightning_gradguard.support.patches import Patches

_KEPT = 3  # batches that have left the loader, since a framework may fetch ahead


class LateIndices:
    """Indices that are searched for only when a finding needs them."""

    def find(self) -> Any:
        raise NotImplementedError


class Draw(NamedTuple):
    """One loader's part of a batch, with the dataset indices that it was made from."""

    path: str  # of that part, such as `batch['images']`
    name: str  # of the loader, such as `train_dataloader['images']`
    loader: Any
    drawn: Any  # the indices, or a `LateIndices`
    may_be_edited: bool  # a hook has had the batch since

    @property
    def indices(self) -> Any:
        """The indices as the sampler gave them, or None where they are not known."""
        return self.drawn.find() if isinstance(self.drawn, LateIndices) else self.drawn

    @property
    def is_batched(self) -> bool:
        """Whether there is an index for each row, and not one for a batch that the dataset holds ready."""
        is_array = isinstance(self.indices, Tensor | np.ndarray) and self.indices.ndim == 1
        return is_array or type(self.indices) in (list, range)

    @property
    def is_stacked(self) -> bool:
        """Whether the rows are known to lie along the first dimension, in the order of the indices."""
        loader = self.loader
        if self.may_be_edited or not isinstance(loader, DataLoader) or loader.collate_fn is not default_collate:
            return False
        return type(loader).__iter__ is DataLoader.__iter__

    @property
    def most_rows(self) -> int | None:
        """The number of records in this part of the batch; if that is unknown, the loader's batch size, or None."""
        if self.is_batched:
            return len(self.indices)
        return self.loader.batch_size if isinstance(self.loader, DataLoader) else None


class DrawLog:
    """Records the indices that loaders draw on this thread. It draws none itself, and touches no loader or sampler."""

    def __init__(self) -> None:
        self._drawn: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()

    def install(self, patches: Patches) -> None:
        """Start recording. Call this before iterators are made, since workers get their first indices at once."""
        cls, name = torch_private.index_drawer()
        draw: Callable[[Any], Any] = getattr(cls, name)

        @torch_private.transparent
        def noting(iterator: Any) -> Any:
            indices = draw(iterator)
            if (numbers := torch_private.batch_numbers(iterator)) is not None:
                drawn = self._drawn.setdefault(iterator, {})
                if not numbers[0]:
                    drawn.clear()  # persistent workers begin another epoch
                # A sampler may fill one list again and again.
                drawn[numbers[0]] = list(indices) if type(indices) is list else indices
                while (oldest := next(iter(drawn))) < numbers[1] - _KEPT:
                    del drawn[oldest]
            return indices

        patches.set_for_thread(cls, name, noting)

    def indices_at(self, iterator: object, number: int) -> Any:
        """Return the indices of an iterator's batch with this number, or None."""
        return self._drawn.get(iterator, {}).get(number)

    def indices_of(self, iterator: object, before: int = 0) -> Any:
        """Return the indices of an iterator's last batch, or of the one ``before`` batches earlier; or None."""
        numbers = torch_private.batch_numbers(iterator)
        return None if numbers is None else self._drawn.get(iterator, {}).get(numbers[1] - 1 - before)
