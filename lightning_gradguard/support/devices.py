"""What an accelerator adds to a step: a random stream of its own, and errors that come late."""

from __future__ import annotations

import torch
from torch import Tensor


def device_stream(device: torch.device) -> Tensor | None:
    if device.type == "cpu":
        return None
    state: Tensor = torch.get_device_module(device).get_rng_state(device)
    return state


def set_device_stream(device: torch.device, state: Tensor | None) -> None:
    if state is not None:
        torch.get_device_module(device).set_rng_state(state, device)


def has_failed(device: torch.device) -> bool:
    """Whether a kernel has failed. CUDA raises that from whichever call comes next, and from every call after it."""
    if device.type != "cuda":
        return False
    try:
        torch.cuda.current_stream(device).query()  # unlike a wait, this cannot hang on a peer's collective
    except RuntimeError:
        return True
    return False
