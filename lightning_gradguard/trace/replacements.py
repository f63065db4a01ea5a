"""Recording where a module's parameters were replaced, through torch's parameter and module registration hooks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_gradguard.source.stack import Stack
from lightning_gradguard.support import torch_private
from lightning_gradguard.support.patches import Patches
from lightning_gradguard.support.tensors import IdentityMap, storage_of


class _Calls:
    """A stack for each parameter, keyed by storage, since torch cannot swap a tensor that has a weak reference."""

    def __init__(self) -> None:
        self._by_storage: IdentityMap[dict[int, Stack]] = IdentityMap()

    def get(self, parameter: Tensor) -> Stack | None:
        return (self._by_storage.get(storage_of(parameter)) or {}).get(id(parameter))

    def set(self, parameter: object, stack: Stack) -> None:
        if isinstance(parameter, Tensor):
            storage = storage_of(parameter)
            self._by_storage.set(storage, (self._by_storage.get(storage) or {}) | {id(parameter): stack})


class Replacements:
    """Remembers the stack of each assignment that removed or added a parameter, while that parameter is alive."""

    def __init__(self) -> None:
        self._removed, self._added = _Calls(), _Calls()

    def install(self, patches: Patches) -> None:
        self._registries = torch_private.module_registries()
        patches.on_undo(nn.modules.module.register_module_parameter_registration_hook(self._note).remove)
        patches.on_undo(nn.modules.module.register_module_module_registration_hook(self._note).remove)

    def removal_of(self, parameters: Iterable[Tensor]) -> Stack | None:
        return next(filter(None, map(self._removed.get, parameters)), None)

    def arrival_of(self, parameters: Iterable[Tensor]) -> Stack | None:
        """Return the stack at which one of these parameters replaced another, or None."""
        return next(filter(None, map(self._added.get, parameters)), None)

    def _note(self, module: nn.Module, name: str, part: object) -> None:
        if not torch.compiler.is_dynamo_compiling():
            with contextlib.suppress(Exception):  # it costs a line in a finding, and must not cost the assignment
                self._compare(vars(module), name, part)

    def _compare(self, held: dict[str, Any], name: str, part: object) -> None:
        before = held[self._registries.modules].get(name, held[self._registries.parameters].get(name))
        if before is not None and before is not part:
            stack, (old, new) = Stack.here(), map(_parameters_in, (before, part))
            for key in old.keys() - new.keys():
                self._removed.set(old[key], stack)
            for key in new.keys() - old.keys():
                self._added.set(new[key], stack)


def _parameters_in(part: object) -> dict[int, object]:
    parameters = nn.Module.parameters(part) if isinstance(part, nn.Module) else [part]
    return {id(parameter): parameter for parameter in parameters}
