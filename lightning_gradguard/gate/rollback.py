"""Undoing a step of L-BFGS, which moves the weights between evaluations of the loss."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.support.tensors import overwrite


class Rollback:
    """A copy of an optimizer's weights and state before a step. It is small beside the history that L-BFGS keeps."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._weights = [(parameter, parameter.detach().clone()) for parameter in parameters_of(optimizer)]
        self._state = {key: {k: _copy(v) for k, v in state.items()} for key, state in optimizer.state.items()}

    def restore(self) -> None:
        for parameter, values in self._weights:
            overwrite(parameter, values)
        self._optimizer.state.clear()
        self._optimizer.state.update(self._state)


def _copy(value: Any) -> Any:
    """Copy one value of L-BFGS's state. Lists are copied shallowly, since their tensors are never written to."""
    return value.clone() if isinstance(value, Tensor) else list(value) if isinstance(value, list) else value
