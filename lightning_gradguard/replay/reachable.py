"""Finding the state that a step could change."""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from lightning_gradguard.replay.object_snapshot import Holder, Slot, holder_of, holders_of
from lightning_gradguard.support.ownership import Ownership
from lightning_gradguard.support.torch_private import module_registries

_DEPTH = 6  # below the nearest module
_MOST_OBJECTS = 200_000
_WIDEST = 512  # items looked into, in one container
_ATOMS = (str, bytes, int, float, bool, complex, type(None), type, ModuleType, MethodType, np.generic, torch.dtype)
# The trainer, loggers and clients of services are not the step's state, and other threads may be using them.
_FOREIGN = frozenset(
    {"lightning", "pytorch_lightning", "lightning_fabric", "lightning_gradguard", "torch", "numpy", "omegaconf"}
    | {"wandb", "mlflow", "comet_ml", "neptune", "tensorboard", "tensorboardX", "tqdm", "rich", "matplotlib"}
)
_THREADING = (threading.Thread, threading.Condition, type(threading.Lock()), type(threading.RLock()))
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


@dataclass
class Reachable:
    """Everything that a step could get at from the module, its callbacks and the globals that their code names."""

    holders: list[Holder] = field(default_factory=list)
    tensors: dict[int, tuple[str, Tensor]] = field(default_factory=dict)
    scalers: list[Any] = field(default_factory=list)
    iterators: list[str] = field(default_factory=list)  # these cannot be put back


def reachable(roots: Mapping[str, object], ownership: Ownership) -> Reachable:
    found, seen = Reachable(), set[int]()
    queue: deque[tuple[str, Any, int]] = deque((name, root, _DEPTH) for name, root in roots.items())
    while queue and len(seen) < _MOST_OBJECTS:
        path, value, depth = queue.popleft()
        if isinstance(value, _ATOMS) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Tensor):
            found.tensors[id(value)] = path, value
        elif isinstance(value, torch.amp.GradScaler):
            found.scalers.append(value)
        elif isinstance(value, Iterator) and not hasattr(value, "write"):
            found.iterators.append(path)
        elif isinstance(value, FunctionType):
            queue += _variables(value, ownership, found)
        elif (holder := holder_of(value)) is not None or isinstance(value, tuple):
            if holder is not None and holder.size < 2**20:
                found.holders.append(holder)
            queue += ((f"{path}[{key!r}]", item, depth - 1) for key, item in _items(value) if depth)
        elif depth and _is_state(value, ownership):
            found.holders += holders_of([vars(value)])
            queue += _attributes(path, value, depth, found)
            for cls in type(value).__mro__:
                if id(cls) not in seen and ownership.owns_type(cls):
                    seen.add(id(cls))
                    queue += ((name, item, _DEPTH) for name, item in vars(cls).items() if not name.startswith("__"))
                    queue += [("", vars(cls).get("__call__"), _DEPTH)]
    return found


def _items(container: Any) -> list[tuple[Any, Any]]:
    if not isinstance(container, dict | list | tuple | deque) or len(container) > _WIDEST:
        return []
    return list(container.items() if isinstance(container, dict) else enumerate(container))


def _attributes(path: str, owner: object, depth: int, found: Reachable) -> Iterator[tuple[str, Any, int]]:
    is_module = isinstance(owner, nn.Module)
    for name, value in vars(owner).items():
        if is_module and name in module_registries():
            found.holders += holders_of([value] if value else [])
            yield from ((f"{path}.{key}".lstrip("."), item, _DEPTH) for key, item in value.items())
        elif not is_module or (value is not None and name not in _MODULE_INTERNALS):
            yield f"{path}.{name}".lstrip("."), value, depth - 1


def _variables(function: FunctionType, ownership: Ownership, found: Reachable) -> Iterator[tuple[str, Any, int]]:
    yield "", getattr(function, "__wrapped__", None), _DEPTH
    if not ownership.owns_file(function.__code__.co_filename):
        return
    for name in _names_in(function.__code__) & function.__globals__.keys():
        value = function.__globals__[name]
        if not callable(value) and not isinstance(value, ModuleType):
            found.holders += holders_of([Slot(function.__globals__, name)])
        yield name, value, _DEPTH
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents, _DEPTH
        except ValueError:  # not assigned yet
            continue


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _is_state(value: object, ownership: Ownership) -> bool:
    if not isinstance(getattr(value, "__dict__", None), dict) or isinstance(value, Dataset | torch.optim.Optimizer):
        return False
    if isinstance(value, nn.Module | SimpleNamespace) or ownership.owns_type(type(value)):
        return True
    package = type(value).__module__.partition(".")[0]
    if package in _FOREIGN or package in sys.stdlib_module_names:
        return False
    return not any(isinstance(item, _THREADING) for item in vars(value).values())
