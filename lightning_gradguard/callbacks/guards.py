"""Guards that the first release pickled, or wrote to a config file, name this module."""

from lightning_gradguard.frontends.lightning.guards import (
    AutogradGuard,
    EnvironmentGuard,
    GradGuard,
    GradientMonitor,
    NonFiniteGuard,
    ScalerGuard,
)

__all__ = ["AutogradGuard", "EnvironmentGuard", "GradGuard", "GradientMonitor", "NonFiniteGuard", "ScalerGuard"]
