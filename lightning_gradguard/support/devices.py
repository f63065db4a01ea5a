"""An accelerator's own random state, its graph capture, and the kernel errors that it reports late."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import torch
from torch import Tensor

# A library that is the first to meet a failed kernel says so in its own words.
_LIBRARY_FAILURE = re.compile(r"CU[A-Z]+_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR|MAPPING_ERROR|NOT_INITIALIZED)")
_ASSERTION = "device-side assert"

RandomStates = Mapping[torch.device, Tensor]


def rng_readers(main: torch.device, others: Iterable[torch.device] = ()) -> dict[torch.device, Callable[[], Tensor]]:
    """Return a function that reads its random state for each of the devices that has one of its own."""
    accelerators = {main.type, "cuda"} - {"cpu", "meta"}
    chosen = (device for device in dict.fromkeys((main, *others)) if device.type in accelerators)
    return {device: partial(torch.get_device_module(device).get_rng_state, device) for device in chosen}


def rng_states(devices: Iterable[torch.device]) -> RandomStates:
    return {device: torch.get_device_module(device).get_rng_state(device) for device in devices}


def set_rng_states(states: RandomStates) -> None:
    for device, state in states.items():
        if device.type == "cuda":
            torch.cuda.init()
            index = torch.cuda.current_device() if device.index is None else device.index
            # Set through an alias that shares its state: the generator itself would also reseed cuDNN's RNN dropout.
            torch.cuda.default_generators[index].graphsafe_get_state().set_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)


def is_capturing() -> bool:
    """Return whether a CUDA graph is being captured. A read, a wait or a query would then make the capture void."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def failure_of(device: torch.device) -> str | None:
    """Return the error of a kernel that has failed, if any. CUDA raises it from every later call."""
    if device.type == "cuda" and not is_capturing():
        try:
            torch.cuda.current_stream(device).query()  # unlike a wait, this cannot hang on a peer's collective
        except RuntimeError as error:
            return str(error)
    return None


def is_failed_assertion(error: BaseException, device: torch.device) -> bool:
    """Return whether an error reports a kernel's failed assertion. A library's error counts unless CUDA denies it."""
    if not isinstance(error, RuntimeError):
        return False
    if device.type == "cuda":
        return _ASSERTION in f"{error} {failure_of(device)}"
    return _ASSERTION in str(error) or _LIBRARY_FAILURE.search(str(error)) is not None
