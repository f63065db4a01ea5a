"""Finding the variables of a step that keep a file open, which Python would close when their function returns."""

from __future__ import annotations

import gc
import io
import sys
from collections import deque
from types import FunctionType, ModuleType

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lightning_gradguard.support import nested

_MOST_OBJECTS = 128  # for one variable
_NOT_ENTERED = (*nested.ATOMS, type, ModuleType, FunctionType, Tensor, DataLoader)


def keepers_of_file(value: object) -> set[int]:
    """Return the ids of a value and its parts if it leads to a file that is open for writing, and else none.

    A value that leads to a model or an optimizer counts as none, since it lasts as long as training does.
    """
    seen, queue, has_file = set[int](), deque([value]), False
    while queue and len(seen) < _MOST_OBJECTS:
        part = queue.popleft()
        cls = type(part)
        if issubclass(cls, nn.Module | Optimizer):
            return set()
        if id(part) in seen or issubclass(cls, _NOT_ENTERED) or part is sys.stdout or part is sys.stderr:
            continue
        seen.add(id(part))
        if cls is io.BufferedWriter or cls is io.BufferedRandom:
            has_file |= not part.closed  # type: ignore[attr-defined]
        else:
            queue += gc.get_referents(part)[:_MOST_OBJECTS]
    return seen if has_file else set()
