"""The fallback test of gradients for when no `Session` could be built. It needs nothing but the optimizer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from lightning_gradguard.finding import Finding, GradGuardError
from lightning_gradguard.frontends.optimizer_hooks import Arguments, closure_in, with_closure
from lightning_gradguard.gate.numbers import has_bad_gradient, unlocated
from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.options import Policy
from lightning_gradguard.support.devices import is_capturing
from lightning_gradguard.support.uncompiled import uncompiled


class LastResort:
    """A pre-hook for an optimizer's step. It cannot skip, so it raises for any gradient that is not finite."""

    def __init__(self, policy: Policy, record: Callable[[Finding], None]) -> None:
        self._policy, self._record = policy, record

    @uncompiled
    def before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        """Test the gradients now, or after each call of the step's closure if it has one."""
        if (closure := closure_in(args[1:], kwargs)) is None:
            self._test(optimizer)
            return None

        def tested(*args: Any, **kwargs: Any) -> Any:
            result = closure(*args, **kwargs)
            self._test(optimizer)
            return result

        rest, kwargs = with_closure(args[1:], kwargs, tested)
        return (args[0], *rest), kwargs

    @uncompiled
    def _test(self, optimizer: Optimizer) -> None:
        finding = unlocated(True, "the guard could not start, and tests only the gradients")
        is_scalers = getattr(optimizer, "found_inf", None) is not None  # a fused step skips an overflow by itself
        if (
            not (is_scalers or is_capturing())
            and self._policy.protects_from(finding)
            and has_bad_gradient(parameters_of(optimizer))
        ):
            self._record(finding)
            raise GradGuardError(f"{finding.summary} [{finding.kind}]", finding)
