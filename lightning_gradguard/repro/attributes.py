"""A program's plain attributes, and which of them training changes.

A replay must put back a temperature that has cooled, yet must not undo a fix to an `eps`. The two are told apart by
whether the user's code writes to that name anywhere but where the model is built.
"""

from __future__ import annotations

import dis
import inspect
import itertools
from collections.abc import Iterable, Iterator
from types import CodeType, SimpleNamespace
from typing import Any

from torch import nn
from torch.utils.data import Dataset
from torchmetrics import Metric

from lightning_gradguard.frontends.lightning.packages import is_a, package_of
from lightning_gradguard.replay.replayable import Replayable
from lightning_gradguard.support.ownership import Ownership

_HELPER_DEPTH = 3
_BUILDERS = ("__init__", "__post_init__", "setup", "configure_model", "configure_optimizers")
_MUTATORS = {"append", "appendleft", "extend", "insert", "add", "update", "pop", "popleft", "clear", "setdefault"}


def owners_of(host: Replayable) -> dict[str, Any]:
    """The modules, the user's callbacks, and the user's helper objects inside those, by dotted name."""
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


def plain_attributes(owners: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Owner, name and value of each attribute that is not torch's or Lightning's own bookkeeping."""
    of_module, of_lightning = set(vars(nn.Module())), set(vars(package_of(owners[""]).LightningModule()))
    listed = set(map(id, owners.values()))
    for path, owner in owners.items():
        internal = of_lightning if is_a(owner, "LightningModule") else of_module if isinstance(owner, nn.Module) else ()
        for name, value in vars(owner).items():
            if not (name in internal or name.startswith("_hparams") or callable(value) or id(value) in listed):
                yield path, name, value


class Writes:
    """The names that the user's classes use outside the methods that build the model."""

    def __init__(self, owners: Iterable[object], ownership: Ownership) -> None:
        self.assigned: set[str] = set()
        self.mutated: set[str] = set()  # on a line that changes a container
        self.used: set[str] = set()
        self._sets_flag = False
        for cls in {base for owner in owners for base in type(owner).__mro__ if ownership.owns_type(base)}:
            for name, member in vars(cls).items():
                function = member.fset if isinstance(member, property) else getattr(member, "__func__", member)
                if name not in _BUILDERS and inspect.isfunction(function):
                    self._read(getattr(inspect.unwrap(function), "__code__", function.__code__))

    def _read(self, code: CodeType) -> None:
        self.used.update(code.co_names)
        for _, group in itertools.groupby(dis.get_instructions(code), lambda op: op.positions and op.positions.lineno):
            line = list(group)
            names = {op.argval for op in line if isinstance(op.argval, str)}
            self.assigned.update(
                names if "setattr" in names else (op.argval for op in line if op.opname == "STORE_ATTR")
            )
            if names & _MUTATORS or any(op.opname in ("STORE_SUBSCR", "STORE_SLICE") for op in line):
                self.mutated |= names
            # With no argument it is nearly always called on an activation, and not to unfreeze a layer.
            pairs = itertools.pairwise(line)
            self._sets_flag |= any(op.argval == "requires_grad_" and "CALL" not in then.opname for op, then in pairs)
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                self._read(inner)

    @property
    def freezes(self) -> bool:
        return "requires_grad" in self.assigned or self._sets_flag or any("freeze" in name for name in self.used)

    @property
    def switches_modes(self) -> bool:
        return self.freezes or bool({"train", "eval"} & self.used)
