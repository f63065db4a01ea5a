"""Loading a repro's state into a freshly built model, and noting where the two differ."""

from __future__ import annotations

import random
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard.replay.object_snapshot import holder_of
from lightning_gradguard.replay.replayable import Replayable
from lightning_gradguard.repro.attributes import owners_of
from lightning_gradguard.repro.decode import Decoder
from lightning_gradguard.repro.errors import CannotReplay, blaming_the_file
from lightning_gradguard.repro.files import Manifest
from lightning_gradguard.support import words
from lightning_gradguard.support.devices import set_rng_states
from lightning_gradguard.support.tensors import overwrite

_SCALARS = (bool, int, float, str, type(None))
_ABSENT = object()


class Restorer:
    """A loader of a repro's state. ``keep`` holds globs of the names that stay as the user's code made them."""

    def __init__(self, manifest: Manifest, decoder: Decoder, keep: Sequence[str]) -> None:
        self._manifest, self._state, self._decoder, self._keep = manifest, manifest["state"], decoder, keep
        self.notes: dict[str, str] = {}  # by subject, since the state is restored more than once

    def keeps(self, name: str) -> bool:
        return any(fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*") for glob in self._keep)

    @blaming_the_file("the stored state is damaged, or does not fit your model")
    def restore(self, host: Replayable) -> None:
        host.module_index.refresh()
        self._tensors(host)
        owners = owners_of(host)
        for entry in self._state["attributes"]:
            path = f"{entry['owner']}.{entry['name']}".lstrip(".")
            if entry["owner"] in owners and not self.keeps(path):
                self._attribute(owners[entry["owner"]], path, entry)
        self._flags("requires_grad", host.module_index.parameters)
        self._flags("training", dict(host.module_index.modules))
        for index, (optimizer, stored) in enumerate(zip(host.optimizers, self._state["optimizers"], strict=False)):
            if not self.keeps(f"optimizer{index}"):
                self._optimizer(host, f"optimizer{index}", optimizer, stored)

    @blaming_the_file("a stored random state is damaged")
    def restore_random(self, step: dict[str, Any], device: torch.device) -> None:
        streams = self._decoder.decode(step["random"])
        torch.set_rng_state(torch.from_numpy(streams["torch"]))
        random.setstate(streams["python"])
        np.random.set_state(streams["numpy"])
        if streams["device"] is not None and device.type == self._manifest["trainer"]["device"]:
            set_rng_states({device: torch.from_numpy(streams["device"])})

    def _tensors(self, host: Replayable) -> None:
        module_index, in_run = host.module_index, self._state["requires_grad"]["values"]
        gone = [name for name in in_run if name not in module_index.parameters and not self.keeps(name)]
        new = [
            name
            for name, parameter in module_index.parameters.items()
            if name not in in_run and not self.keeps(name) and not torch.nn.parameter.is_lazy(parameter)
        ]
        if gone and new:  # renamed, or another model: either way its weights would be random
            raise CannotReplay(
                f"this is not the model that failed: it has {words.names(new)} where the run had {words.names(gone)}; "
                "if that is your fix, name the new ones with `--keep`"
            )
        if gone or new:
            self.notes["structure"] = f"your model {'lacks' if gone else 'adds'} {words.names(gone or new)}"
        slots = {name: (registry, key) for name, registry, key in module_index.buffer_slots}
        for name, node in self._state["tensors"].items():
            if self.keeps(name) or name in self._state["poisoned"]:
                continue
            if name in module_index.parameters:
                self._parameter(name, module_index.parameters[name], self._decoder.decode(node).detach())
            elif name in slots:
                registry, key = slots[name]
                registry[key] = _refilled(registry[key], self._decoder.decode(node))

    @staticmethod
    def _parameter(name: str, parameter: Any, values: Tensor) -> None:
        if torch.nn.parameter.is_lazy(parameter):
            parameter.materialize(values.shape)
        if parameter.shape != values.shape:
            raise CannotReplay(
                f"`{name}` has the shape {list(parameter.shape)}, and had {list(values.shape)} in the run; "
                f"if that is your fix, pass `--keep {name}`"
            )
        overwrite(parameter, values)

    def _attribute(self, owner: Any, path: str, entry: dict[str, Any]) -> None:
        name, role, stored = entry["name"], entry["role"], self._decoder.decode(entry["value"])
        current: Any = vars(owner).get(name, _ABSENT)
        differs = isinstance(current, _SCALARS) and isinstance(stored, _SCALARS) and repr(current) != repr(stored)
        if role == "setting":
            if differs:
                self.notes[path] = f"`{path}` is {current!r} as your code sets it, and was {stored!r} in the run"
        elif role == "scaler":
            if isinstance(current, torch.amp.GradScaler) and stored:
                current.load_state_dict(stored)
        elif role == "generator":
            if (holder := holder_of(current)) is not None and _accepts_state(current, stored):
                holder.kind.load(current, stored.cpu() if isinstance(stored, Tensor) else stored)
        elif not (name.startswith("__") or callable(getattr(type(owner), name, None))):
            if differs:
                self.notes[path] = (
                    f"`{path}` is put back to {stored!r}, from {current!r}; `--keep {path}` leaves it to your code"
                )
            vars(owner)[name] = _refilled(current, stored)

    def _flags(self, flag: str, parts: dict[str, Any]) -> None:
        stored = self._state[flag]
        names = [
            name
            for name, value in stored["values"].items()
            if name in parts and getattr(parts[name], flag) != value and not self.keeps(f"{name}.{flag}".lstrip("."))
        ]
        if not names:
            return
        subject = f"`{flag}` of {words.names([name or 'the module' for name in names])}"
        if not stored["changes"]:
            self.notes[flag] = f"{subject} is as your code sets it, and was otherwise in the run"
            return
        self.notes[flag] = f"{subject} is put back as in the run; `--keep '*{flag}'` leaves it to your code"
        for name in names:
            setattr(parts[name], flag, bool(stored["values"][name]))

    def _optimizer(self, host: Replayable, label: str, optimizer: Optimizer, stored: dict[str, Any]) -> None:
        for group, rate in zip(optimizer.param_groups, self._decoder.decode(stored["learning_rates"]), strict=False):
            if stored["scheduled"]:
                group["lr"] = group["lr"].fill_(rate) if isinstance(group.get("lr"), Tensor) else rate
            elif (own := float(group.get("lr", 0.0))) != rate:
                self.notes[label] = f"the learning rate of `{label}` is {own:g} as your code sets it, and was {rate:g}"
        if stored["state"] and type(optimizer).__name__ == stored["class"]:
            # `load_state_dict` puts each tensor on the device and in the dtype that this optimizer expects.
            packed = optimizer.state_dict()
            for live, group in zip(optimizer.param_groups, packed["param_groups"], strict=True):
                for parameter, number in zip(live["params"], group["params"], strict=True):
                    name = host.module_index.name_of(parameter)
                    if name is not None and name in stored["state"] and not self.keeps(name):
                        packed["state"][number] = self._decoder.decode(stored["state"][name])
            optimizer.load_state_dict(packed)


def _refilled(current: Any, stored: Any) -> Any:
    """Return the value to restore: ``current``, overwritten in place where possible, or else ``stored``.

    A tensor should keep its identity, since other objects or an autograd graph may refer to it.
    """
    if not (isinstance(current, Tensor) and isinstance(stored, Tensor)) or torch.nn.parameter.is_lazy(current):
        return stored
    if current.grad_fn is not None:
        return current  # a hook has computed it again, from the restored weights
    if current.shape != stored.shape or torch.strided != current.layout or 0 in current.stride():
        return stored
    overwrite(current, stored)
    return current


def _accepts_state(generator: object, state: Any) -> bool:
    """Return whether a generator can load ``state``. CUDA and CPU states are incompatible, and differ in size."""
    return not isinstance(generator, torch.Generator) or generator.get_state().shape == state.shape
