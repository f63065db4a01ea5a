"""The one measurement taken before each optimizer step."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_gradguard.monitor.clipping import Clip, unclipped
from lightning_gradguard.monitor.norms import as_scalar, launch_norms
from lightning_gradguard.monitor.partitioned import PartitionedOptimizer
from lightning_gradguard.monitor.shards import reduced
from lightning_gradguard.support import torch_private

_GRADIENT = attrgetter("grad")


@dataclass(slots=True)
class GradStats:
    """The norms of one optimizer's gradients, and the other numbers that were read with them."""

    parameters: list[Tensor]  # those with a gradient
    norms: list[float]
    missing: list[Tensor]  # trainable, but with no gradient
    is_empty: bool  # none of the optimizer's own parameters has a gradient
    losses: list[float]
    other_norms: list[float]
    learning_rates: list[float]
    scale: float | None
    found_inf: bool | None  # None where the scaler's record cannot be read
    # The total norm, free of the loss scale. It is non-finite exactly when some gradient is.
    norm: float

    @property
    def spoiled(self) -> list[Tensor]:
        return [p for p, norm in zip(self.parameters, self.norms, strict=True) if not math.isfinite(norm)]


Launch = Callable[[Sequence[Tensor], Sequence[Tensor]], Callable[[], tuple[list[float], list[float]]]]


def launch_stats(
    optimizer: Optimizer,
    model_parameters: Sequence[Tensor],
    losses: Sequence[Tensor],
    others: Sequence[Tensor],
    scaler: GradScaler | None,
    still_scaled: bool,
    copies_of: Callable[[Tensor], int] | None,
    launch: Launch = launch_norms,
    clips: Sequence[Clip] = (),
) -> Callable[[], GradStats]:
    """Queue the measurement on the device, and return the function that reads it.

    With ``copies_of``, each norm is cut to this rank's share, so that the ranks' squares add up to the whole.
    """
    parameters, gradients, missing = [], [], []
    engine = optimizer if isinstance(optimizer, PartitionedOptimizer) else None
    gradient_of = _GRADIENT if engine is None else engine.gradient_of
    rates: list[float] = []
    tensor_rates: list[Tensor] = []
    for group in optimizer.param_groups:
        if isinstance(rate := group.get("lr"), (float, int)):
            rates.append(rate)
        elif isinstance(rate, complex):  # Python's answer to a polynomial decay that has run past its end
            rates.append(math.nan)
        elif isinstance(rate, Tensor):
            tensor_rates.append(as_scalar(rate))
        for parameter in group["params"]:
            if (gradient := gradient_of(parameter)) is not None:
                parameters.append(parameter)
                gradients.append(gradient)
            elif parameter.requires_grad:
                missing.append(parameter)
    is_empty = not parameters
    for parameter in model_parameters:
        if parameter.grad is not None:
            parameters.append(parameter)
            gradients.append(parameter.grad)
    copies: list[int] = []
    if engine is not None:
        copies = [engine.copies] * len(gradients)
    elif copies_of is not None:
        gradients, copies = list(map(reduced, gradients)), list(map(copies_of, gradients))
    scale = None if scaler is None else torch_private.scale_tensor(scaler)
    record = [] if scaler is None or scale is None else torch_private.inf_record(scaler, optimizer)
    flags = [] if scale is None else [scale, *(record or ())]
    totals = [clip.scalar for clip in clips] if clips else ()
    read_norms = launch([*gradients, *others], [*losses, *tensor_rates, *flags, *totals])

    def read() -> GradStats:
        norms, scalars = read_norms()
        after_losses, after_rates = len(losses), len(losses) + len(tensor_rates)
        after_flags = after_rates + len(flags)
        factor = scalars[after_rates] if flags else None if engine is None else engine.loss_scale
        gradient_norms = norms[: len(parameters)]
        if still_scaled and factor is not None:
            gradient_norms = [norm / factor if factor else math.nan for norm in gradient_norms]
        if copies:
            gradient_norms = [norm / math.sqrt(count) for norm, count in zip(gradient_norms, copies, strict=True)]
        if clips:
            gradient_norms = unclipped(parameters, gradient_norms, clips, scalars[after_flags:])
        norm = math.hypot(*gradient_norms)
        return GradStats(
            parameters,
            gradient_norms,
            missing,
            is_empty,
            scalars[:after_losses],
            norms[len(parameters) :],
            rates + scalars[after_losses:after_rates],
            factor,
            None if record is None else any(scalars[after_rates + 1 : after_flags]),
            norm if math.isfinite(norm) else total_norm(gradient_norms),
        )

    return read


def total_norm(norms: Sequence[float]) -> float:
    norm = math.hypot(*norms)
    return norm if math.isfinite(norm) or not all(map(math.isfinite, norms)) else max(norms)


Stamp = Sequence[tuple[int, int] | None]


def stamp_of(parameters: Iterable[Tensor]) -> Stamp:
    """Return a value that changes whenever a gradient is replaced or written to. It reads nothing from the device."""
    return torch_private.ids_and_versions([parameter.grad for parameter in parameters])
