"""Parameters that get gradients and belong to no optimizer."""

from __future__ import annotations

from torch import Tensor, nn

from lightning_gradguard.checks import parameters
from lightning_gradguard.checks.graph.missing_grads import LASTING
from lightning_gradguard.engine.run import Run
from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.monitor.norms import read_norms

KIND = "unoptimized_parameters"


class UnoptimizedParamCheck:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._norms: dict[str, float] = {}
        self._judged: set[str] = set()
        self._countdown = 0

    def note_update(self) -> None:
        if self._countdown:
            self._countdown -= 1
            if not self._countdown:
                self.judge()
        elif self._run.watching and self._run.policy.wants(KIND):
            strays = {name: p for name, p in self._outside().items() if p.grad is not None and name not in self._judged}
            if strays:
                self._norms = dict(zip(strays, read_norms(list(strays.values()))[0], strict=True))
                self._countdown = LASTING

    def judge(self) -> None:
        """Weights that have moved are trained by other means: by hand, or by an optimizer that the module keeps."""
        run, before, self._norms = self._run, self._norms, {}
        self._judged.update(before)
        strays = {name: parameter for name, parameter in self._outside().items() if name in before} if before else {}
        norms = dict(zip(strays, read_norms(list(strays.values()))[0], strict=True))
        moved = {name.rpartition(".")[0] for name, norm in norms.items() if norm != before[name]} - {""}
        names = [name for name, norm in norms.items() if norm == before[name] and name.rpartition(".")[0] not in moved]
        if names := [name for name in names if not run.policy.ignores_name(KIND, name)]:
            in_eval_mode = not any(run.module_index.owner_of(name).training for name in names)
            run.report(run.stamp(parameters.unoptimized(names, in_eval_mode=in_eval_mode)))

    def _outside(self) -> dict[str, Tensor]:
        optimized = [parameter for optimizer in self._run.host.optimizers for parameter in parameters_of(optimizer)]
        named = self._run.module_index.parameters
        # With none of the module's parameters, the optimizer is a placeholder, stale, or holds master copies.
        if not any(isinstance(p, nn.Parameter) for p in optimized) or not self._run.module_index.names_of(optimized):
            return {}
        held = set(map(id, optimized))
        return {
            name: parameter
            for name, parameter in named.items()
            if parameter.requires_grad and id(parameter) not in held
        }
