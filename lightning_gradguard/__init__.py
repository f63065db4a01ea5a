"""Guards for Lightning and plain PyTorch loops that name the line, the record and the rank when training breaks.

Only the names in ``__all__`` are public. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from lightning_gradguard.finding import Finding, GradGuardError

if TYPE_CHECKING:
    from lightning_gradguard.frontends.lightning.guards import (
        AutogradGuard,
        GradGuard,
        GradientMonitor,
        NonFiniteGuard,
        ScalerGuard,
    )
    from lightning_gradguard.frontends.loop.guard import LoopGuard

__all__ = [
    "AutogradGuard",
    "Finding",
    "GradGuard",
    "GradGuardError",
    "GradientMonitor",
    "LoopGuard",
    "NonFiniteGuard",
    "ScalerGuard",
]


def __getattr__(name: str) -> Any:
    # Every Trainer in the environment imports this package through its entry point, so the callbacks load on demand.
    if name in __all__:
        try:
            home = importlib.import_module(
                f"{__name__}.frontends.{'loop.guard' if name == 'LoopGuard' else 'lightning.guards'}"
            )
        except AttributeError as error:  # Python would take it for "no such name", and hide the cause
            raise ImportError(f"lightning_gradguard could not be imported: {error}") from error
        return getattr(home, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
