"""Finding the model, optimizers, scalers and schedulers that a step's variables lead to."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_gradguard.frontends.deepspeed import EngineOptimizer, is_training_engine
from lightning_gradguard.frontends.loop.members import optimizers_in
from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.replay.reachable import reachable
from lightning_gradguard.support import torch_private
from lightning_gradguard.support.nested import namespace_of
from lightning_gradguard.support.ownership import Ownership, is_a

_T = TypeVar("_T")
_M = TypeVar("_M", bound=nn.Module)

_MOST_OPTIMIZERS = 64
_WRAPPERS = ("DistributedDataParallel", "DataParallel", "_FabricModule", "DeepSpeedEngine")  # around a `module`


class Given(NamedTuple):
    """The models, optimizers and scalers that the user has passed to the guard."""

    modules: Mapping[str, nn.Module] = {}
    optimizers: Sequence[Optimizer] = ()
    scalers: Sequence[GradScaler] = ()


class Parts:
    """The models, optimizers, scalers and schedulers of one fit. ``root`` holds the models under the user's names."""

    def __init__(self) -> None:
        self.root = nn.Module()
        self.optimizers: list[Optimizer] = []
        self.scalers: list[GradScaler] = []
        self.schedulers: list[LRScheduler] = []
        self.ddps: list[DistributedDataParallel] = []
        self.engines: list[EngineOptimizer] = []
        self.wrappers: list[nn.Module] = []  # those and any `nn.DataParallel`
        self.has_compiled = False
        registries = torch_private.module_registries()
        self._children: dict[str, nn.Module] = vars(self.root)[registries.modules]
        self._bare: dict[str, Tensor] = vars(self.root)[registries.parameters]
        self._in_use: list[Optimizer] = []  # the variables of the last step lead to these
        self._searches, self._has_sought_ddp = 0, False

    @property
    def device(self) -> torch.device:
        held = (parameter for optimizer in self.optimizers for parameter in parameters_of(optimizer))
        return next((parameter.device for parameter in (*held, *self.root.parameters())), torch.device("cpu"))

    def find(
        self, variables: Mapping[str, object], alive: Sequence[Optimizer], *, thorough: bool, is_alone: bool
    ) -> None:
        """Add the parts that the variables lead to, and those of the ``alive`` optimizers that train them.

        Unless this thread ``is_alone``, some may be another's, so add only what its variables name or optimizers train.
        """
        found = reachable(variables, Ownership(nn.Module))
        if not is_alone:
            named = list(optimizers_in(variables.values()))
            alive = [optimizer for optimizer in alive if optimizer in named]
            optimized = set().union(*map(_ids, (*alive, *self.optimizers)))
            found.scalers = [each for each in found.scalers if id(each) in map(id, variables.values())]
            found.schedulers = [each for each in found.schedulers if not optimized.isdisjoint(_ids(each.optimizer))]
            found.modules = [pair for pair in found.modules if not optimized.isdisjoint(map(id, pair[1].parameters()))]
        self.has_compiled |= found.has_compiled
        self.schedulers = found.schedulers
        _extend(self.scalers, found.scalers)
        self._add_modules(found.modules, alive)
        for _, module in found.modules:
            if is_training_engine(module) and all(module.module is not each.module for each in self.engines):
                self.engines.append(EngineOptimizer(module))
                self.optimizers = [*itertools.filterfalse(self.drives, self.optimizers), self.engines[-1]]
        alive = [*self.engines, *itertools.filterfalse(self.drives, alive)]
        known = {id(tensor) for tensor in (*self.root.parameters(), *(each for _, each in found.tensors.values()))}
        self._in_use = [each for each in alive if each in found.optimizers or each in self.engines]
        for optimizer in alive:
            if optimizer in self._in_use or (not self._in_use and not known.isdisjoint(_ids(optimizer))):
                self.join(optimizer)
        for parameter in self._uncovered():
            if id(parameter) in found.tensors:
                self._bare[_short(found.tensors[id(parameter)][0])] = parameter
        for path, tensor in () if self.optimizers or alive else found.tensors.values():  # weights updated by hand
            if tensor.is_leaf and tensor.requires_grad and all(tensor is not p for p in self.root.parameters()):
                self._bare[_short(path)] = tensor
        if thorough and self._searches < len(self.optimizers) and (missing := set(map(id, self._uncovered()))):
            self._searches += 1
            self._add_modules((type(module).__name__, module) for module in _modules_holding(missing, nn.Module))
        if thorough and not (self.ddps or self._has_sought_ddp) and dist.is_available() and dist.is_initialized():
            self._has_sought_ddp = True  # the step may go round the wrapper, which is then the fault
            wrappers = _modules_holding(set().union(*map(_ids, self.optimizers)), DistributedDataParallel)
            _extend(self.ddps, wrappers)
        _extend(self.wrappers, self.ddps)

    def join(self, optimizer: Optimizer) -> None:
        """Add an optimizer. It replaces one that is out of use and whose parameters it has taken over."""
        if optimizer in self.optimizers or self.drives(optimizer):
            return
        own = _ids(optimizer)
        idle = [other for other in self.optimizers if other not in self._in_use]
        replaced = next((other for other in idle if _ids(other) <= own), None)
        if replaced is None and len(self.optimizers) >= _MOST_OPTIMIZERS and idle:
            replaced = idle[0]
        if replaced is None:
            self.optimizers = [*self.optimizers, optimizer]
        else:
            self.optimizers = [optimizer if other is replaced else other for other in self.optimizers]

    def drives(self, optimizer: Optimizer) -> bool:
        """Return whether an optimizer's steps are only parts of an engine's update."""
        return any(engine.drives(optimizer) for engine in self.engines)

    def overlaps(self, optimizer: Optimizer) -> bool:
        return not _ids(optimizer).isdisjoint(map(id, self.root.parameters()))

    def trains(self, module: nn.Module) -> bool:
        return not set().union(*map(_ids, self.optimizers)).isdisjoint(map(id, module.parameters()))

    def _uncovered(self) -> list[Tensor]:
        covered = set(map(id, self.root.parameters()))
        return [p for optimizer in self.optimizers for p in parameters_of(optimizer) if id(p) not in covered]

    def _add_modules(self, modules: Iterable[tuple[str, nn.Module]], alive: Sequence[Optimizer] = ()) -> None:
        named = list(modules)
        inner = {id(child) for _, module in named for child in module.children()}
        present = {id(module) for module in self.root.modules()}
        optimized = set().union(*map(_ids, self.optimizers))
        # An average or a loss that only holds the trained model must not lend its name to that model.
        averages = [(path, module) for path, module in named if id(module) not in inner]
        trained = optimized.union(*map(_ids, alive))
        averaged = {id(source): path for path, module in averages for source in _sources_in(path, module, trained)}
        sources = [(path, module) for path, module in named if not path.startswith(averaged.get(id(module), ""))]
        for path, module in (*sources, *named):
            is_outermost = id(module) not in inner or any(module is source for _, source in sources)
            _extend(self.ddps, [module] if isinstance(module, DistributedDataParallel) else [])
            _extend(self.wrappers, [module] if isinstance(module, nn.DataParallel) else [])
            module = _unwrapped(module)
            if is_outermost and id(module) not in present:
                present.add(id(module))
                name = _short(path)
                while name in self._children and not optimized.isdisjoint(map(id, self._children[name].parameters())):
                    name += "'"  # another function has the same name for another model
                self._children[name] = module


def _sources_in(path: str, module: nn.Module, optimized: set[int]) -> list[nn.Module]:
    """Return the trained children that a module only holds: beside an untrained copy, or as a helper's sole weights."""

    def is_trained(child: nn.Module) -> bool:
        return any(id(p) in optimized if optimized else p.requires_grad for p in child.parameters())

    copies = {type(child) for child in module.children() if not is_trained(child)}
    count = len(list(module.parameters())) if "." in _short(path) else -1
    trained = filter(is_trained, module.children())
    return [child for child in trained if type(child) in copies or len(list(child.parameters())) == count]


def _extend(known: list[_T], new: Iterable[_T]) -> None:
    known += [each for each in new if not any(each is other for other in known)]


def _unwrapped(module: nn.Module) -> nn.Module:
    """Return the user's own module inside the wrappers of DDP, Fabric and `torch.compile`."""
    if is_a(module, "OptimizedModule"):
        return _unwrapped(next(module.children()))
    return _unwrapped(module.get_submodule("module")) if is_a(module, *_WRAPPERS) else module


def _ids(optimizer: Optimizer) -> set[int]:
    return set(map(id, parameters_of(optimizer)))


def _short(path: str) -> str:
    return path.removeprefix("self.") or "model"


def _modules_holding(parameters: set[int], cls: type[_M]) -> list[_M]:
    """Search the heap for modules that hold one of these parameters at any depth, when no variable leads to them."""
    registry = torch_private.module_registries().parameters
    modules = [each for each in gc.get_objects() if issubclass(type(each), cls) and registry in namespace_of(each)]
    return [
        module
        for module in modules
        if type(module) is not nn.Module and not parameters.isdisjoint(map(id, nn.Module.parameters(module)))
    ]
