"""The model's parts by name, listed once so that no step has to walk the module tree."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from lightning_gradguard.support import torch_private
from lightning_gradguard.support.ownership import Ownership


def unwrapped(name: str) -> str:
    """A name as the user wrote it, without what `torch.compile` and FSDP insert."""
    return ".".join(part for part in name.split(".") if part not in torch_private.WRAPPER_NAMES)


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def raw_optimizer(optimizer: Any) -> Any:
    """The optimizer inside Lightning's wrapper."""
    return optimizer.optimizer if hasattr(type(optimizer), "toggle_model") else optimizer


class ModuleIndex:
    """Names of modules, parameters and buffers. Call `refresh` when the structure may have changed."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.ownership = Ownership(type(module))
        self.refresh()

    def refresh(self) -> None:
        self.modules: list[tuple[str, nn.Module]] = [
            (unwrapped(name), module) for name, module in self.module.named_modules()
        ]
        self.parameters: dict[str, Tensor] = {unwrapped(name): p for name, p in self.module.named_parameters()}
        self._names = {id(part): name for name, part in (*self.modules, *self.parameters.items())}
        # Slots, not tensors: a step may assign a new tensor to a buffer.
        self.buffer_slots = [
            (f"{prefix}.{key}".lstrip("."), torch_private.own_buffers(module), key)
            for prefix, module in self.modules
            for key in torch_private.own_buffers(module)
        ]

    def buffers(self) -> dict[str, Tensor]:
        return {name: buffer for name, slots, key in self.buffer_slots if (buffer := slots.get(key)) is not None}

    def name_of(self, part: object) -> str | None:
        return self._names.get(id(part))

    def names_of(self, parameters: Iterable[Tensor]) -> tuple[str, ...]:
        return tuple(name for parameter in parameters if (name := self.name_of(parameter)) is not None)

    def owner_of(self, name: str) -> nn.Module:
        """The module that holds a parameter or buffer."""
        return dict(self.modules).get(name.rpartition(".")[0], self.module)
