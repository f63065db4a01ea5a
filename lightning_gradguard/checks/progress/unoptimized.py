"""`unoptimized_parameters`: parameters that get gradients and belong to no optimizer."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.graph.missing_grads import LASTING
from lightning_gradguard.checks.roles import Check, Findings
from lightning_gradguard.checks.wording import with_ignore_note
from lightning_gradguard.finding import Finding
from lightning_gradguard.finding.advice import Advice
from lightning_gradguard.gate.update import Update
from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.monitor.norms import read_norms
from lightning_gradguard.replay.reachable import reachable
from lightning_gradguard.replay.threads import busy_threads
from lightning_gradguard.support import words

KIND = "unoptimized_parameters"

_FREEZE = "if they should stay fixed, `requires_grad_(False)` saves their gradients' time and memory"
_REGISTER = (
    "keep these layers in an `nn.ModuleList` or `nn.ModuleDict`: a Python list or dict hides them from the model"
)


class UnoptimizedParamCheck(Check):
    """Finds parameters with gradients and no optimizer on inspected steps, and reports those that then stay fixed."""

    name, has_suspicions = "the check for unoptimized parameters", True

    def __init__(self, context: Context) -> None:
        self._host, self._policy, self._index = context.host, context.policy, context.host.module_index
        self._locator = context.locator
        self._norms: dict[str, float] = {}
        self._judged: set[str] = set()
        self._hidden: dict[str, nn.Module] = {}
        self._countdown = 0

    def after_update(self, update: Update) -> Findings:
        if self._countdown:
            self._countdown -= 1
            self.watching = bool(self._countdown)
            return None if self._countdown else self.end_fit()
        if not self.inspecting:
            return None
        outside = {name: parameter for name, parameter in self._outside().items() if name not in self._judged}
        if outside and busy_threads(self._index.ownership):
            outside = {}  # one may be training these, and writing the gradients that would be read
        fresh = {name: parameter for name, parameter in outside.items() if parameter.grad is not None}
        self._norms = dict(zip(fresh, read_norms(list(fresh.values()))[0], strict=True))
        self._countdown, self.watching = LASTING * bool(fresh), bool(fresh)
        return None

    def end_fit(self) -> Iterator[Finding]:
        """Report the suspects that have not moved. The rest are trained by hand, or by an optimizer not seen."""
        before, self._norms = self._norms, {}
        self._judged.update(before)
        outside = {name: parameter for name, parameter in self._outside().items() if name in before} if before else {}
        norms = dict(zip(outside, read_norms(list(outside.values()))[0], strict=True))
        moved = {name.rpartition(".")[0] for name, norm in norms.items() if norm != before[name]} - {""}
        names = [name for name, norm in norms.items() if norm == before[name] and name.rpartition(".")[0] not in moved]
        if names := [name for name in names if not self._policy.ignores_name(KIND, name)]:
            hidden = [self._hidden.get(name.rpartition(".")[0]) for name in names]
            owners = (
                self._index.owner_of(n) if owner is None else owner for n, owner in zip(names, hidden, strict=True)
            )
            finding = _finding_for(names, in_eval_mode=not any(owner.training for owner in owners))
            if None not in hidden:
                finding = dataclasses.replace(finding, help=_REGISTER)
            yield self._with_replacement(with_ignore_note(finding), [outside[name] for name in names])

    def _with_replacement(self, finding: Finding, parameters: list[Tensor]) -> Finding:
        """Return the finding with the line, if any, that swapped these parameters for ones an optimizer holds."""
        held = [parameter for optimizer in self._host.optimizers for parameter in parameters_of(optimizer)]
        stack = self._host.replacements.arrival_of(parameters)
        if stack is None or not any(self._host.replacements.removal_of([old]) is stack for old in held):
            return finding
        origin = self._locator.span(stack, "this replaces parameters that the optimizer still holds")
        help = Advice(
            "replace them before the optimizer is built, or copy the values into them",
            "replace them before `configure_optimizers`, in `__init__` or `setup`, or copy the values into them",
        )
        return dataclasses.replace(finding, origin=origin, help=help)

    def _outside(self) -> dict[str, Tensor]:
        optimizers = self._host.optimizers
        optimized = [parameter for optimizer in optimizers for parameter in parameters_of(optimizer)]
        # With none of the module's parameters, the optimizer is a placeholder, stale, or holds master copies.
        if not any(isinstance(p, nn.Parameter) for p in optimized) or not self._index.names_of(optimized):
            return {}
        unheld = self._index.unheld(optimizers)
        return dict(zip(self._index.names_of(unheld), unheld, strict=True)) | self._unregistered(optimized)

    def _unregistered(self, optimized: Sequence[Tensor]) -> dict[str, Tensor]:
        """Return the parameters of layers that the model keeps in a plain container, where no method of its looks."""
        held, found = set(map(id, optimized)), reachable({"": self._index.module}, self._index.ownership)
        self._hidden = {
            path: module for path, module in found.modules if self._index.name_of(module) is None and "[" in path
        }
        return {
            f"{path}.{name}": parameter
            for path, module in self._hidden.items()
            for name, parameter in module.named_parameters(recurse=False)
            if parameter.requires_grad and id(parameter) not in held and self._index.name_of(parameter) is None
        }


def _finding_for(names: Sequence[str], *, in_eval_mode: bool) -> Finding:
    return Finding(
        KIND,
        "info" if in_eval_mode else "warning",
        f"gradients reach {words.counted(len(names), 'parameter')} that no optimizer holds",
        Advice(f"give them to an optimizer; {_FREEZE}", f"add them in `configure_optimizers`; {_FREEZE}"),
        "observed",
        parameters=tuple(names),
        notes=("their values have not changed",),
    )
