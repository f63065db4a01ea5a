"""A program's plain attributes, and which of them training changes.

A replay must put back a temperature that has cooled, yet must not undo a fix to an `eps`. The two are told apart by
whether the user's code writes to that name anywhere but where the model is built.
"""

from __future__ import annotations

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from torch import nn
from torch.utils.data import Dataset
from torchmetrics import Metric

from lightning_gradguard.replay.replayable import Replayable
from lightning_gradguard.support.ownership import Ownership, is_a

_HELPER_DEPTH = 3


def owners_of(host: Replayable) -> dict[str, Any]:
    """Return the modules, the user's callbacks, and the user's helper objects inside them, by dotted name."""
    owners: dict[str, Any] = {
        name: module for name, module in host.module_index.modules if not isinstance(module, Metric)
    }
    owners |= {name: owner for name, owner in host.stateful().items() if is_a(owner, "Callback")}
    seen, level = set(map(id, owners.values())), dict(owners)
    for _ in range(_HELPER_DEPTH):
        level = {
            f"{path}.{name}".lstrip("."): value
            for path, owner in level.items()
            for name, value in vars(owner).items()
            if id(value) not in seen and _is_helper(value, host.module_index.ownership)
        }
        seen.update(map(id, level.values()))
        owners |= level
    return owners


def _is_helper(value: object, ownership: Ownership) -> bool:
    if isinstance(value, nn.Module | Dataset | dict | list | tuple | type) or is_a(
        value, "Optimizer", "Enum", "Trainer"
    ):
        return False
    return hasattr(value, "__dict__") and (isinstance(value, SimpleNamespace) or ownership.owns_type(type(value)))


def plain_attributes(owners: dict[str, Any], of_framework: set[str]) -> Iterator[tuple[str, str, Any]]:
    """Yield the owner, name and value of each attribute that is not torch's or Lightning's own bookkeeping."""
    of_module, listed = set(vars(nn.Module())), set(map(id, owners.values()))
    for path, owner in owners.items():
        internal = of_framework if is_a(owner, "LightningModule") else of_module if isinstance(owner, nn.Module) else ()
        for name, value in vars(owner).items():
            if not (name in internal or name.startswith("_hparams") or callable(value) or id(value) in listed):
                yield path, name, value
