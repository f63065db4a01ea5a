"""A few values of each tensor in a checkpoint, with which a resumed run can be compared."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_gradguard.support.tensors import values_of

_VALUES = 64
_DEEPEST = 3


def sample_of(tensor: object) -> Tensor | None:
    """Return evenly spaced values of a dense tensor of floats, on the CPU; or None for anything else."""
    if not isinstance(tensor, Tensor) or values_of(tensor) is not tensor or not tensor.is_floating_point():
        return None
    if not tensor.numel() or tensor.element_size() < 2:
        return None
    places = torch.arange(min(_VALUES, tensor.numel()), device=tensor.device) * max(tensor.numel() // _VALUES, 1)
    return tensor.detach().take(places).cpu().double()


def first_moment(state: object) -> Tensor | None:
    """Return a sample of the first tensor with dimensions in one parameter's optimizer state."""
    values = sorted(state.items(), key=lambda item: str(item[0])) if isinstance(state, Mapping) else ()
    return next((sample for _, v in values if getattr(v, "ndim", 0) and (sample := sample_of(v)) is not None), None)


class SavedOptimizer(NamedTuple):
    """What a checkpoint holds of one optimizer. Parameters go by their position, over all groups."""

    rate: float | None  # the highest
    moments: list[Tensor | None]
    names: list[str]  # if it was built from `named_parameters()`

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> SavedOptimizer:
        groups, states = state.get("param_groups", ()), state.get("state", {})
        rate = max((float(group["lr"]) for group in groups if group.get("lr") is not None), default=None)
        moments = [first_moment(states.get(key)) for group in groups for key in group["params"]]
        return cls(rate, moments, [name for group in groups for name in group.get("param_names", ())])


class SavedState:
    """The samples of one of Lightning's checkpoints."""

    def __init__(self, checkpoint: Mapping[str, Any]) -> None:
        self.global_step = int(checkpoint.get("global_step", 0))
        self.weights = {name: sample_of(tensor) for name, tensor in checkpoint["state_dict"].items()}
        self.optimizers = [SavedOptimizer.of(state) for state in checkpoint.get("optimizer_states", ())]
        self.schedules = [state.get("last_epoch") for state in checkpoint.get("lr_schedulers", ())]
        # A callback that averages the weights saves the average, and keeps those that train elsewhere.
        self.elsewhere: defaultdict[str, list[Tensor]] = defaultdict(list)
        self.has_other_tensors = False  # outside the weights and the optimizers' states
        self._search({key: value for key, value in checkpoint.items() if key != "state_dict"}, _DEEPEST)

    def _search(self, part: Mapping[Any, Any], depth: int) -> None:
        for key, value in part.items():
            if isinstance(value, Mapping) and depth:
                self._search(value, depth - 1)
            elif getattr(value, "ndim", 0) and (sample := sample_of(value)) is not None:
                self.has_other_tensors = True
                self.elsewhere[key] += [sample] * (key in self.weights)
