"""The model's parts by name, listed once so that no step has to walk the module tree."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any, cast

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_gradguard.support import torch_private
from lightning_gradguard.support.ownership import Ownership

BufferSlot = tuple[str, dict[str, Tensor | None], str]  # a buffer's name, its module's registry, and its key there


def unwrapped(name: str) -> str:
    """Return a name as the user wrote it, without the parts that `torch.compile` and FSDP insert."""
    return ".".join(part for part in name.split(".") if part not in torch_private.WRAPPER_NAMES)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    parameters: list[Tensor] = []
    for group in optimizer.param_groups:
        parameters += group["params"]
    return parameters


def is_from_torch(optimizer: Optimizer) -> bool:
    """Return whether an optimizer's class is torch's own and not a subclass, so that its `step` is known."""
    return type(optimizer).__module__.startswith("torch.optim.")


def raw_optimizer(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer inside Lightning's wrapper, or the argument if it is not such a wrapper."""
    return cast(Optimizer, cast(Any, optimizer).optimizer) if hasattr(type(optimizer), "toggle_model") else optimizer


class ModuleIndex:
    """Names of modules, parameters and buffers. Call `refresh` when the structure may have changed.

    A model that cannot be walked gives an empty index, since updates must be checked all the same.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.ownership = Ownership(type(module))
        self.modules: list[tuple[str, nn.Module]] = []
        self.parameters: dict[str, Tensor] = {}
        self.buffer_slots: list[BufferSlot] = []  # slots, not tensors: a step may assign a new tensor to a buffer
        self._names: dict[int, str] = {}
        self.is_complete = False  # the last `refresh` has come to its end
        with contextlib.suppress(Exception):  # the first step refreshes it again, and reports the failure
            self.refresh()

    def refresh(self) -> None:
        self.is_complete = False
        self.modules = [(unwrapped(name), module) for name, module in self.module.named_modules()]
        self.parameters = {unwrapped(name): p for name, p in self.module.named_parameters()}
        self._names = {id(part): name for name, part in (*self.modules, *self.parameters.items())}
        self.buffer_slots = [
            (f"{prefix}.{key}".lstrip("."), torch_private.own_buffers(module), key)
            for prefix, module in self.modules
            for key in torch_private.own_buffers(module)
        ]
        self.is_complete = True

    def buffers(self) -> dict[str, Tensor]:
        return {name: buffer for name, slots, key in self.buffer_slots if (buffer := slots.get(key)) is not None}

    def name_of(self, part: object) -> str | None:
        return self._names.get(id(part))

    def names_of(self, parameters: Iterable[Tensor]) -> tuple[str, ...]:
        return tuple(name for parameter in parameters if (name := self.name_of(parameter)) is not None)

    def unheld(self, optimizers: Iterable[Optimizer]) -> list[Tensor]:
        """Return the trainable parameters that are in none of these optimizers."""
        held = {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}
        return [
            parameter for parameter in self.parameters.values() if parameter.requires_grad and id(parameter) not in held
        ]

    def behind_master_copies(self, optimizer: Optimizer, optimizers: Iterable[Optimizer]) -> list[Tensor]:
        """Return the parameters of which an optimizer holds master copies, and whose gradients its step takes."""
        copies = [p for p in parameters_of(optimizer) if self.name_of(p) is None and not nn.parameter.is_lazy(p)]
        if (size := sum(copy.numel() for copy in copies)) <= 1:
            return []
        unheld = [parameter for parameter in self.unheld(optimizers) if not nn.parameter.is_lazy(parameter)]
        flattened, shapes = size == sum(parameter.numel() for parameter in unheld), {copy.shape for copy in copies}
        return [parameter for parameter in unheld if flattened or parameter.shape in shapes]

    def tracks_statistics(self, name: str) -> bool:
        """Return whether a buffer belongs to a norm layer that keeps running statistics."""
        return bool(getattr(self.owner_of(name), "track_running_stats", False))

    def owner_of(self, name: str) -> nn.Module:
        """Return the module that holds the parameter or buffer with this name."""
        return dict(self.modules).get(name.rpartition(".")[0], self.module)
