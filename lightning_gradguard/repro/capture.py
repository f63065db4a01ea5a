"""`save_repro=True`: gathering the failing steps and the state before them, within the size cap."""

from __future__ import annotations

import importlib.metadata
import platform
import random
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_gradguard.finding import Finding
from lightning_gradguard.options import Options
from lightning_gradguard.replay.object_snapshot import holder_of
from lightning_gradguard.replay.replayable import Moment, Replayable
from lightning_gradguard.replay.replayer import Replayer
from lightning_gradguard.replay.step import Step
from lightning_gradguard.replay.step_buffer import StepBuffer
from lightning_gradguard.repro import files
from lightning_gradguard.repro.attributes import owners_of, plain_attributes
from lightning_gradguard.repro.encode import Parcel
from lightning_gradguard.source.assignments import Assignments
from lightning_gradguard.support import words
from lightning_gradguard.support.nested import arrays_in
from lightning_gradguard.support.tensors import is_nonfinite

_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_PACKAGES = ("lightning-gradguard", "torch", "lightning", "numpy")


class Settings(NamedTuple):
    """The settings for a repro that only the framework's front end knows."""

    trainer: dict[str, Any]
    guard: dict[str, Any]
    has_schedulers: bool
    hyperparameters: dict[str, Any]


def save(
    host: Replayable,
    step_buffer: StepBuffer,
    replayer: Replayer,
    options: Options,
    finding: Finding,
    settings: Settings,
    folder: Path,
) -> None:
    host.module_index.refresh()
    capture = _Capture(host, step_buffer, replayer, options, finding, settings)
    files.write(folder, capture.manifest(), capture.tensors)


class _Capture:
    """A builder that fills one manifest and collects its tensors."""

    def __init__(
        self,
        host: Replayable,
        step_buffer: StepBuffer,
        replayer: Replayer,
        options: Options,
        finding: Finding,
        settings: Settings,
    ) -> None:
        self._host, self._step_buffer = host, step_buffer
        self._replayer, self._options, self._finding, self._settings = replayer, options, finding, settings
        self._room = self._options.repro_megabytes * 1e6
        self._left_out: list[dict[str, Any]] = []
        self.tensors: dict[str, Tensor] = {}

    def manifest(self) -> files.Manifest:
        """Build the manifest. The most useful parts are packed first, so the weights never crowd out the batch."""
        steps, state = self._failing_steps(), {}
        if stored := self._batches(steps):
            with self._replayer.open(steps[0]):
                state = self._state()
        return {
            "kind": self._finding.kind,
            "rank": self._finding.rank,
            "world_size": self._finding.world_size,
            "versions": _versions(),
            "trainer": self._settings.trainer,
            "guard": self._settings.guard,
            "hyperparameters": self._hyperparameters(),
            "left_out": self._left_out,
            "steps": stored,
            "state": state,
        }

    def _hyperparameters(self) -> dict[str, Any]:
        stored = {}
        for name, value in self._settings.hyperparameters.items():
            node = (parcel := Parcel(f"hyperparameters.{name}")).add(value, name)
            if not parcel.unstorable and self._pack(parcel, "a hyperparameter", [name], needed=False):
                stored[name] = node
        return stored

    def _leave_out(self, what: str, why: str, names: Sequence[str] = (), *, needed: bool = True) -> None:
        """Record that the repro lacks a part. If the part is ``needed``, a replay that passes proves nothing."""
        self._left_out.append({"what": what, "why": why, "names": list(names), "needed": needed})

    def _pack(self, parcel: Parcel, what: str, names: Sequence[str] = (), *, needed: bool = True) -> bool:
        """Add a parcel's tensors if they fit the size cap, or else record the omission. Return whether they fit."""
        if parcel.size > self._room:
            cap = f"`repro_megabytes={self._options.repro_megabytes:g}`"
            self._leave_out(what, f"{parcel.size / 1e6:.3g} MB more would pass {cap}", names, needed=needed)
            return False
        self._room -= parcel.size
        self.tensors |= parcel.copies()
        return True

    def _failing_steps(self) -> list[Step]:
        buffer, finding = self._step_buffer, self._finding
        if (why := self._host.unreplayable) is not None or not buffer.steps:
            self._leave_out("the batches and the state", why or "no step had been recorded")
            return []
        steps, began = list(buffer.steps), Moment(finding.epoch or 0, finding.batch_idx or 0, finding.global_step or 0)
        if buffer.previous is not None and buffer.previous.moment == began and steps[0].moment != began:
            steps.insert(0, buffer.previous)
        if any(step.arguments is None for step in steps):
            steps = [step for step in steps if step.arguments is not None]
            self._leave_out("some of the batches", "they were given up to stay within the memory budget")
        if all(step.moment != began for step in steps):
            self._leave_out("the batch in which the fault began", "it was no longer kept, so later ones stand in")
        if any(step.arguments is not None and step.arguments.were_altered for step in steps):
            self._leave_out("the original values of a large batch tensor", "the step overwrote them")
        if any(step.updates for step in steps):
            why = "weights are not copied before a step, so the stored ones include its updates"
            self._leave_out("the weights before these steps", why, needed=False)
        return steps

    def _batches(self, steps: list[Step]) -> list[dict[str, Any]]:
        parcel, stored = Parcel("steps"), []
        for step in steps:
            on_device = None if step.context is None else step.context.device_rng_states.get(self._host.device)
            with self._replayer.open(step):
                streams = {
                    "torch": torch.get_rng_state().numpy(),
                    "python": random.getstate(),
                    "numpy": np.random.get_state(legacy=False),
                    "device": None if on_device is None else on_device.numpy(),
                }
            nodes = {"batch": parcel.add(step.batch, "batch"), "random": parcel.add(streams, "random")}
            stored.append(step.moment._asdict() | nodes)
        if not self._pack(parcel, "the batches, and so the state"):
            return []
        if parcel.unstorable:
            why = "such values cannot be stored, and replay as None"
            self._leave_out(words.names(list(dict.fromkeys(parcel.unstorable))), why, needed=False)
        return stored

    def _state(self) -> dict[str, Any]:
        host, module_index = self._host, self._host.module_index
        owners = owners_of(host)
        writes = Assignments(owners.values(), module_index.ownership)
        parameters = {name: p for name, p in module_index.parameters.items() if not torch.nn.parameter.is_lazy(p)}
        buffers = {name: b for name, b in module_index.buffers().items() if not torch.nn.parameter.is_lazy(b)}
        trainable = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
        frozen = {name: parameter for name, parameter in parameters.items() if name not in trainable}
        tensors = self._group("the buffers", buffers)
        attributes = self._attributes(owners, writes)
        if host.sharded:
            self._leave_out("the weights", "they are sharded, and no rank holds them whole", list(parameters))
        else:
            tensors |= self._group("the trainable weights", trainable) | self._group("the frozen weights", frozen)
        return {
            "tensors": tensors,
            "poisoned": self._poisoned(parameters),
            "attributes": attributes,
            "requires_grad": {"changes": writes.freezes, "values": {n: p.requires_grad for n, p in parameters.items()}},
            "training": {"changes": writes.switches_modes, "values": {n: m.training for n, m in module_index.modules}},
            "optimizers": [self._optimizer(index, writes) for index in range(len(host.optimizers))],
        }

    def _group(self, what: str, tensors: dict[str, Tensor]) -> dict[str, Any]:
        parcel = Parcel(what.removeprefix("the "))
        nodes = {name: parcel.add(tensor, name) for name, tensor in tensors.items()}
        if not self._pack(parcel, what, list(tensors)):
            return {}
        if parcel.unstorable:
            self._leave_out(words.names(parcel.unstorable), "tensors of that type cannot be stored", parcel.unstorable)
        return {name: node for name, node in nodes.items() if name not in parcel.unstorable}

    def _poisoned(self, parameters: dict[str, Tensor]) -> list[str]:
        """Return the names of the non-finite parameters. Restoring them would make even a fixed model fail."""
        blamed = self._finding.parameters if self._finding.kind == "nonfinite_state" else ()
        names = [name for name, parameter in parameters.items() if name in blamed and is_nonfinite(parameter)]
        if names:
            self._leave_out(f"finite values of {words.names(names)}", "they were poisoned already", names)
        return names

    def _attributes(self, owners: dict[str, Any], writes: Assignments) -> list[dict[str, Any]]:
        ownership, stored, unstorable = self._host.module_index.ownership, [], []
        for index, (owner, name, value) in enumerate(plain_attributes(owners, self._host.framework_attributes())):
            path, is_container = f"{owner}.{name}".lstrip("."), isinstance(value, list | dict | set | deque)
            if isinstance(value, torch.amp.GradScaler):
                role, value = "scaler", value.state_dict()
            elif isinstance(value, _GENERATORS) and (holder := holder_of(value)) is not None:
                role, value = "generator", holder.kind.save(value)
            elif name in writes.assigned or (is_container and name in writes.mutated) or _holds_arrays(value):
                role = "state"
            elif ownership.owns_type(type(owners[owner])) and isinstance(value, bool | int | float | str | None):
                role = "setting"
            else:
                continue
            parcel = Parcel(f"attributes/{index}")
            node = parcel.add(value, path)
            if parcel.unstorable:
                unstorable.append(path)
            elif self._pack(parcel, f"`{path}`", [path]):
                stored.append({"owner": owner, "name": name, "role": role, "value": node})
        unstorable += self._step_buffer.recorder.survey().streams
        if unstorable:
            self._leave_out(words.names(unstorable), "such attributes cannot be stored", unstorable, needed=False)
        return stored

    def _optimizer(self, index: int, writes: Assignments) -> dict[str, Any]:
        parcel = Parcel(f"optimizer{index}")
        optimizer, label = self._host.optimizers[index], f"optimizer{index}"
        rates = [float(group.get("lr", 0.0)) for group in optimizer.param_groups]
        record = {
            "class": type(optimizer).__name__,
            "learning_rates": parcel.add(rates, label),
            "scheduled": self._settings.has_schedulers or "param_groups" in writes.used,
            "state": {},
        }
        # Elsewhere the fault comes before any update, which is all that this state could affect.
        needed = self._finding.kind == "nonfinite_state"
        if optimizer.state and (needed or not self._host.automatic):
            state = {name: held for p, held in optimizer.state.items() if (name := self._host.module_index.name_of(p))}
            finite = {
                name: held
                for name, held in state.items()
                if not any(isinstance(array, Tensor) and is_nonfinite(array) for _, array in arrays_in(held))
            }
            what = f"the state of optimizer {index}"
            nodes = {name: parcel.add(held, name) for name, held in finite.items()}
            if parcel.unstorable:
                self._leave_out(what, "it is sharded, or of a type that cannot be stored", [label], needed=needed)
            elif self._pack(parcel, what, [label], needed=needed):
                record["state"] = nodes
                if len(finite) < len(state):
                    self._leave_out(f"part of {what}", "it was poisoned already", [label], needed=needed)
        return record


def _holds_arrays(value: object) -> bool:
    is_data = isinstance(value, Tensor | np.ndarray | list | tuple | dict)
    arrays = [array for _, array in arrays_in(value)] if is_data else []
    # A list of parameters, as an RNN keeps, must go on pointing at the module's own.
    return bool(arrays) and not any(isinstance(array, torch.nn.Parameter) for array in arrays)


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            versions[package] = "unknown"
    return versions
