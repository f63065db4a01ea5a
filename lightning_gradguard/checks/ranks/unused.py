"""Under DDP, a rank that leaves gradients out of a reduction leaves its peers waiting for ever."""

from __future__ import annotations

import dataclasses
from functools import partial

from torch import Tensor

from lightning_gradguard.checks import parameters
from lightning_gradguard.checks.graph import cut_search
from lightning_gradguard.engine.run import Run
from lightning_gradguard.finding import with_notes
from lightning_gradguard.support import torch_private
from lightning_gradguard.trace.graph import hides_leaves, is_checkpoint, leaves_of, nodes_of

_WAIT = 10.0  # seconds for the peers of a rank that usually reduces to say that they did not either
_ROUTINE = 3  # times that all ranks reached no parameter, after which it is how this program works


class DDPUnusedParamCheck:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._backwards = 0
        self._has_reduced = False
        self._all_idle = 0

    def check(self, loss: Tensor) -> None:
        """After each backward."""
        run = self._run
        self._backwards += 1
        incomplete = torch_private.reduction_is_incomplete(run.host.ddp)
        if (incomplete or self._never_began(loss)) and run.policy.wants("unused_parameters"):
            self._report(loss)

    def _never_began(self, loss: Tensor) -> bool:
        """DDP does not notice a backward that reaches no parameter at all. It does no harm if no rank's does."""
        run = self._run
        if self._all_idle >= _ROUTINE or not run.host.ddp.require_backward_grad_sync:
            return False
        if any(
            run.module_index.name_of(getattr(node, "variable", None)) or is_checkpoint(node)
            for node in nodes_of([loss])
        ):
            self._has_reduced = True
            return False
        alike = run.peers.all_say(f"unreduced/{self._backwards}", _WAIT if self._has_reduced else None)
        self._all_idle += alike
        return not alike

    def _report(self, loss: Tensor) -> None:
        run, step = self._run, self._run.window.latest
        run.module_index.refresh()
        used, hidden = set(map(id, leaves_of([loss]))), hides_leaves([loss])
        ignored = getattr(run.host.ddp, "parameters_to_ignore", ())
        unused = [
            parameter
            for name, parameter in run.module_index.parameters.items()
            if parameter.requires_grad and id(parameter) not in used and name not in ignored
            if parameter.grad is None or not hidden
        ]
        finding = parameters.unused(run.module_index.names_of(unused))
        if step is not None and run.why_no_replay(step) is None and run.policy.wants("graph_cut"):
            excuse = partial(cut_search.is_teacher, run)
            found, _ = run.diagnose("graph_cut", cut_search.search, run, step, unused, None, excuse) or ([], None)
            if found:
                finding = with_notes(found[0].finding(run), *finding.notes)
        run.report(run.stamp(dataclasses.replace(finding, weights="weights are intact: stopped before the update")))
