"""A copy in host memory of all that training changes: weights, buffers, optimizer state and averages of the weights."""

from __future__ import annotations

import contextlib
import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_gradguard.gate.host import Host
from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.monitor.norms import read_norms
from lightning_gradguard.replay.reachable import THOROUGH, reachable
from lightning_gradguard.support.tensors import floats_of, overwrite, values_of

Key = tuple[Any, ...]


def tensors_of(host: Host) -> dict[Key, Tensor]:
    """Return the tensors to copy, under keys that outlast the replacement of a tensor. The first word is its role."""
    optimized = {id(p): p for optimizer in host.optimizers for p in parameters_of(optimizer) if p.requires_grad}
    shapes = {parameter.shape for parameter in optimized.values()}
    found: dict[Key, Tensor] = {("parameter", key): parameter for key, parameter in optimized.items()}
    # A frozen weight with the shape of one that trains may be its moving average.
    weights = (p for p in host.module_index.parameters.values() if not nn.parameter.is_lazy(p))
    found |= {("parameter", id(p)): p for p in weights if p.requires_grad or p.shape in shapes}
    found |= {("buffer", name): buffer for name, buffer in host.module_index.buffers().items()}
    for index, optimizer in enumerate(host.optimizers):
        for parameter, state in getattr(optimizer, "state", {}).items():
            entries = state.items() if isinstance(state, dict) else ()
            found |= {("state", index, id(parameter), k): v for k, v in entries if isinstance(v, Tensor)}
    found |= _averages(host, shapes, len(optimized), set(map(id, found.values())))
    return {key: values for key, tensor in found.items() if (values := values_of(tensor)) is not None}


def _averages(host: Host, shapes: set[torch.Size], count: int, known: set[int]) -> dict[Key, Tensor]:
    """Return the tensors of each attribute, such as a callback's, that holds a twin of most of the weights."""
    holders: defaultdict[str, dict[Key, Tensor]] = defaultdict(dict)
    for owner, roots in host.averagers().items():
        for name, root in roots.items():
            for path, tensor in reachable({name: root}, host.module_index.ownership, THOROUGH).tensors.values():
                if id(tensor) not in known and tensor.grad_fn is None:
                    holders[f"{owner}.{name}"]["average", owner, path] = tensor
    return {
        key: tensor
        for held in holders.values()
        if 2 * sum(tensor.shape in shapes for tensor in held.values()) > max(count, len(held) // 2)
        for key, tensor in held.items()
    }


def sizes_of(tensors: Mapping[Key, Tensor]) -> dict[str, float]:
    """Return the norm of the largest buffer, and that of the largest tensor of optimizer state."""
    chosen = {
        k: v for k, t in tensors.items() if k[0] in ("buffer", "state") and t.ndim and (v := floats_of(t)) is not None
    }
    sizes = {"buffer": 0.0, "state": 0.0}
    for key, norm in zip(chosen, read_norms(list(chosen.values()))[0] if chosen else (), strict=True):
        sizes[key[0]] = max(sizes[key[0]], norm if norm < torch.inf else 0)  # a mask holds infinities
    return sizes


class Copy:
    """The state after one update. It is filled with no wait for the device, and reuses the memory of ``spare``."""

    def __init__(self, host: Host, tensors: Mapping[Key, Tensor], spare: Copy | None) -> None:
        old = {} if spare is None else spare._tensors
        self._tensors: dict[Key, Tensor] = {}
        self._streams: dict[torch.device, torch.cuda.Stream] = {} if spare is None else spare._streams
        # Only an update changes an optimizer's state, so that can travel beside the next forward and backward pass.
        self._travelling = {key: tensor for key, tensor in tensors.items() if key[0] == "state" and tensor.is_cuda}
        for key, tensor in tensors.items():
            kept = old.pop(key, None)
            if kept is None or (kept.shape, kept.dtype) != (tensor.shape, tensor.dtype):
                kept = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
            self._tensors[key] = kept
            if key not in self._travelling:
                kept.copy_(tensor.detach(), non_blocking=tensor.is_cuda)
        for device in {tensor.device for tensor in self._travelling.values()}:
            stream = self._streams.setdefault(device, torch.cuda.Stream(device))
            stream.wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(stream):
                for key, tensor in self._travelling.items():
                    if tensor.device == device:
                        self._tensors[key].copy_(tensor.detach(), non_blocking=True)
        # The rest of the optimizers' state, such as counts that are Python numbers.
        self._states = [
            {id(p): {k: copy.copy(v) for k, v in state.items() if not isinstance(v, Tensor)} for p, state in _states(o)}
            for o in host.optimizers
        ]

    def finish(self) -> None:
        """Make the device, and not the host, wait until the optimizers' state has been copied. It may then change."""
        for device, stream in self._streams.items() if self._travelling else ():
            torch.cuda.current_stream(device).wait_stream(stream)
        self._travelling = {}

    def restore(self, host: Host) -> None:
        """Write the copy back, in place. Rates, schedules and the position in the data are left where they are."""
        for optimizer, states in zip(host.optimizers, self._states, strict=False):
            for parameter, state in _states(optimizer):
                if id(parameter) in states:
                    state.update({key: copy.copy(value) for key, value in states[id(parameter)].items()})
                else:
                    del optimizer.state[parameter]  # it had not stepped yet
        for tensor, kept in self._pairs(tensors_of(host)):
            overwrite(tensor, kept)

    @contextlib.contextmanager
    def tried(self, host: Host) -> Iterator[None]:
        """Give the model this copy's weights for a while. They change places, so there is no third copy."""
        weights = {key: tensor for key, tensor in tensors_of(host).items() if key[0] == "parameter"}
        with contextlib.ExitStack() as undo:
            for tensor, kept in self._pairs(weights):
                _swap(tensor, kept)
                undo.callback(_swap, tensor, kept)
            yield

    def _pairs(self, tensors: Mapping[Key, Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        for key, tensor in tensors.items():
            if (kept := self._tensors.get(key)) is not None and (kept.shape, kept.dtype) == (
                tensor.shape,
                tensor.dtype,
            ):
                yield tensor, kept


def _swap(tensor: Tensor, kept: Tensor) -> None:
    present = tensor.detach().to("cpu", copy=True)
    overwrite(tensor, kept)
    kept.copy_(present)


def _states(optimizer: torch.optim.Optimizer) -> list[tuple[Any, dict[str, Any]]]:
    return [(key, state) for key, state in getattr(optimizer, "state", {}).items() if isinstance(state, dict) and state]
