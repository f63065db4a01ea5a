"""Cancelling an update of torch's Adam, AdamW or SGD by a flag on the device, which Python has not read."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from operator import attrgetter, methodcaller

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.support import optim_private
from lightning_gradguard.support.patches import Patches

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_IS_DIFFERENTIABLE = methodcaller("get", "differentiable")
_PLAIN, _IS_FLOAT = (Tensor, nn.Parameter), attrgetter("is_floating_point")


def can_cancel(optimizer: Optimizer) -> bool:
    """Return whether a flag can cancel this optimizer's step. A subclass or hook may do more than can be undone."""
    is_known = type(optimizer) in (Adam, AdamW, SGD) and not optim_private.has_step_hooks(optimizer)
    return is_known and not any(map(_IS_DIFFERENTIABLE, optimizer.param_groups))


def has_room_for_backup(optimizer: Optimizer, device: torch.device) -> bool:
    """Return whether a backup of weights and state, and the step's temporaries, fit under backward's memory peak."""
    if device.type != "cuda":
        return True
    needed = sum(parameter.nbytes for parameter in parameters_of(optimizer)) * (2 if type(optimizer) is SGD else 4)
    return torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device) >= needed


class DeviceVeto:
    """Makes the optimizer's next step have no effect if the boolean tensor ``bad`` is true. Build it just before."""

    def __init__(
        self, optimizer: Optimizer, bad: Tensor, until_stepped: Patches, *, under_scaler: bool, has_room: bool
    ) -> None:
        self._until_stepped = until_stepped
        self._host_counters: list[Tensor] = []
        stepping: list[Tensor] = []
        is_ready = is_fused = True
        for group in optimizer.param_groups:
            is_stateless, is_fused = (
                type(optimizer) is SGD and not group["momentum"],
                is_fused and bool(group.get("fused")),
            )
            for parameter in group["params"]:
                if parameter.grad is not None:
                    stepping.append(parameter)
                    # A first step makes its state, whatever the flag says.
                    is_ready = is_ready and (is_stateless or bool(optimizer.state.get(parameter)))
        if is_ready and is_fused and not under_scaler:
            self._until_stepped.set(optimizer, "found_inf", bad.float())
        elif not (is_ready and has_room and self._back_up(optimizer, stepping, bad)) and not under_scaler:
            for parameter in stepping if bad.item() else ():  # torch's leave alone what has no gradient
                self._until_stepped.on_undo(partial(setattr, parameter, "grad", parameter.grad))
                parameter.grad = None

    def _back_up(self, optimizer: Optimizer, parameters: list[Tensor], bad: Tensor) -> bool:
        """Queue a backup and restore of weights and state, or return False. Only a bad step copies any bytes."""
        groups: defaultdict[torch.dtype, list[Tensor]] = defaultdict(list)
        counters, device = [], bad.device
        for parameter in parameters:
            for tensor in (parameter, *optimizer.state.get(parameter, {}).values()):
                if not isinstance(tensor, Tensor):
                    continue
                if tensor.device != device and not tensor.ndim:
                    counters.append(tensor)
                elif (
                    type(tensor) in _PLAIN and tensor.device == device and (tensor.is_contiguous() or _is_nhwc(tensor))
                ):
                    groups[tensor.dtype].append(tensor.data)
                else:
                    return False
        if not optim_private.can_copy_unless() or not all(map(_IS_FLOAT, groups)):
            return False
        self._host_counters, good = counters, (~bad).float()
        for live in groups.values():
            backup = list(map(torch.empty_like, live))
            optim_private.copy_unless(good, backup, live)
            self._until_stepped.on_undo(partial(optim_private.copy_unless, good, live, backup))
        return True

    def after_cancelled(self) -> None:
        """Wind back the step counters on the CPU, once the flag is known to be set and before any later step."""
        for counter in self._host_counters:
            counter.sub_(1)


def restore_if(bad: Tensor, pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Restore each buffer from its copy if the flag is set, without waiting for it. Python does the rest later."""
    groups: defaultdict[torch.dtype, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for buffer, copy in pairs:
        if type(buffer) is Tensor and buffer.device == bad.device and buffer.is_contiguous() and buffer.numel():
            groups[buffer.dtype].append((buffer.data, copy))  # a write through `.data` moves no version
    for dtype, group in groups.items():
        buffers, copies = map(list, zip(*group, strict=True))
        if dtype in _FLOATS and optim_private.can_copy_unless():
            optim_private.copy_unless((~bad).float(), buffers, copies)
        elif dtype in (torch.int64, torch.int32):
            optim_private.copy_integers_if(bad.to(dtype), buffers, copies)


def _is_nhwc(tensor: Tensor) -> bool:
    return tensor.ndim == 4 and tensor.is_contiguous(memory_format=torch.channels_last)
