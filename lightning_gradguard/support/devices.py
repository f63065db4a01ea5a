"""Helpers for an accelerator's own random state, and for the kernel errors that it reports late."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor


def device_rng_reader(device: torch.device) -> Callable[[], Tensor] | None:
    """Return the function that reads a device's own random state, or None for a CPU."""
    return None if device.type == "cpu" else partial(torch.get_device_module(device).get_rng_state, device)


def device_rng_state(device: torch.device) -> Tensor | None:
    read = device_rng_reader(device)
    return None if read is None else read()


def set_device_rng_state(device: torch.device, state: Tensor | None) -> None:
    if state is not None and device.type == "cuda":
        torch.cuda.init()
        generator = torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]
        # Set through an alias that shares its state: the generator itself would also reseed cuDNN's RNN dropout.
        generator.graphsafe_get_state().set_state(state)
    elif state is not None:
        torch.get_device_module(device).set_rng_state(state, device)


def is_kernel_failure(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "device-side assert" in str(error)


def has_failed(device: torch.device) -> bool:
    """Return whether a kernel has failed. CUDA raises that error from the next call, and from every call after it."""
    if device.type != "cuda":
        return False
    try:
        torch.cuda.current_stream(device).query()  # unlike a wait, this cannot hang on a peer's collective
    except RuntimeError:
        return True
    return False
