"""The one measurement taken before each optimizer step."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.monitor.norms import as_scalar, read_norms
from lightning_gradguard.support import torch_private


@dataclass(slots=True)
class GradStats:
    parameters: list[Tensor]  # those with a gradient
    norms: list[float]
    missing: list[Tensor]  # trainable, but with no gradient
    losses: list[float]
    buffer_norms: list[float]
    learning_rates: list[float]
    scale: float | None
    found_inf: bool
    # The total norm, free of the loss scale. It is non-finite exactly when some gradient is.
    norm: float

    @property
    def spoiled(self) -> list[Tensor]:
        return [p for p, norm in zip(self.parameters, self.norms, strict=True) if not math.isfinite(norm)]


def read_stats(
    optimizer: Any, losses: Sequence[Tensor], buffers: Sequence[Tensor], scaler: Any, *, still_scaled: bool
) -> GradStats:
    parameters, gradients, missing = [], [], []
    for parameter in parameters_of(optimizer):
        gradient = parameter.grad
        if gradient is not None:
            parameters.append(parameter)
            gradients.append(gradient)
        elif parameter.requires_grad:
            missing.append(parameter)
    rates, tensor_rates = [], []
    for group in optimizer.param_groups:
        if isinstance(rate := group.get("lr"), (float, int)):
            rates.append(rate)
        elif isinstance(rate, complex):  # Python's answer to a polynomial decay that has run past its end
            rates.append(math.nan)
        elif isinstance(rate, Tensor):
            tensor_rates.append(as_scalar(rate))
    scale = None if scaler is None else torch_private.scale_tensor(scaler)
    flags = [] if scale is None else [scale, *(torch_private.inf_record(scaler, optimizer) or ())]

    norms, scalars = read_norms([*gradients, *buffers], [*losses, *tensor_rates, *flags])

    after_losses, after_rates = len(losses), len(losses) + len(tensor_rates)
    factor = scalars[after_rates] if flags else None
    gradient_norms = norms[: len(gradients)]
    if still_scaled and factor is not None:
        gradient_norms = [norm / factor if factor else math.nan for norm in gradient_norms]
    return GradStats(
        parameters=parameters,
        norms=gradient_norms,
        missing=missing,
        losses=scalars[:after_losses],
        buffer_norms=norms[len(gradients) :],
        learning_rates=rates + scalars[after_losses:after_rates],
        scale=factor,
        found_inf=any(scalars[after_rates + 1 :]),
        norm=total_norm(gradient_norms),
    )


def total_norm(norms: Sequence[float]) -> float:
    norm = math.hypot(*norms)
    return norm if math.isfinite(norm) or not all(map(math.isfinite, norms)) else max(norms)


Stamp = Sequence[tuple[int, int] | None]


def stamp_of(parameters: Iterable[Tensor]) -> Stamp:
    """Changes whenever a gradient is replaced or written to, and reads nothing from the device."""
    return torch_private.ids_and_versions([parameter.grad for parameter in parameters])
