"""Lightning callbacks that name the line, the record and the rank when training breaks.

Only the names in ``__all__`` are public. Every submodule is private.
"""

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

__all__ = [
    "AutogradGuard",
    "Finding",
    "GradGuard",
    "GradGuardError",
    "GradientMonitor",
    "NonFiniteGuard",
    "ScalerGuard",
]


def __getattr__(name: str) -> Any:
    # Every Trainer in the environment imports this package through its entry point, so the callbacks load on demand.
    if name in __all__:
        try:
            from lightning_gradguard.frontends.lightning import guards
        except AttributeError as error:  # Python would take it for "no such name", and hide the cause
            raise ImportError(f"lightning_gradguard could not be imported: {error}") from error
        return getattr(guards, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
