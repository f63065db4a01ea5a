"""`unused_parameters`: under DDP, a rank that leaves gradients out of a reduction leaves its peers waiting for ever."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import partial

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.graph import cut_search
from lightning_gradguard.checks.roles import Check, Findings
from lightning_gradguard.finding import Finding, with_notes
from lightning_gradguard.finding.advice import Advice
from lightning_gradguard.replay.replayer import NotRun
from lightning_gradguard.support import distributed_private, words
from lightning_gradguard.trace.graph import hides_leaves, leaves_of, reaches_a_parameter
from lightning_gradguard.trace.tracer import GraphTooLarge

_HELP = (
    "freeze what never trains with `requires_grad_(False)`; if a part is only idle on some batches, keep it in the "
    "loss with a zero weight, or use"
)
_WAIT = 10.0  # seconds for the peers of a rank that usually reduces to say that they did not either
_ROUTINE = 3  # times that all ranks reached no parameter, after which it is how this program works


class DDPUnusedParamCheck(Check):
    """Asks DDP after each backward whether it still waits for some gradient."""

    name, always_watches = "the check for unused parameters", True

    def __init__(self, context: Context) -> None:
        self._policy, self._peers, self._context, self._index = (
            context.policy,
            context.peers,
            context,
            context.module_index,
        )
        self._backwards = 0
        self._has_reduced = False
        self._all_idle = 0

    def after_backward(self, loss: Tensor) -> Findings:
        ddp = self._context.host.ddp
        assert ddp is not None
        self._backwards += 1
        if distributed_private.reduction_is_incomplete(ddp) or self._never_began(ddp, loss):
            return [self._explain(ddp, loss)]
        return None

    def _never_began(self, ddp: DistributedDataParallel, loss: Tensor) -> bool:
        """Return whether this rank's backward reached no parameter, unless the same is true of all ranks.

        DDP does not notice such a backward, and it does no harm if all ranks run one.
        """
        if self._all_idle >= _ROUTINE or not ddp.require_backward_grad_sync:
            return False
        if reaches_a_parameter(loss):
            self._has_reduced = True
            return False
        alike = self._peers.all_say(f"unreduced/{self._backwards}", _WAIT if self._has_reduced else None)
        self._all_idle += alike
        return not alike

    def _explain(self, ddp: DistributedDataParallel, loss: Tensor) -> Finding:
        context, step = self._context, self._context.step_buffer.latest
        self._index.refresh()
        used, hidden = set[int](), True
        with contextlib.suppress(GraphTooLarge):
            used, hidden = set(map(id, leaves_of([loss]))), hides_leaves([loss])
        unused = [
            parameter
            for name, parameter in self._index.parameters.items()
            if parameter.requires_grad and id(parameter) not in used and name not in ddp.parameters_to_ignore
            if parameter.grad is None or not hidden
        ]
        finding = _finding_for(self._index.names_of(unused))
        if step is not None and context.replayer.why_not(step) is None and self._policy.wants("graph_cut"):
            excuse = partial(cut_search.is_teacher, self._context)
            result = context.replayer.search("graph_cut", cut_search.search, context, step, unused, None, excuse)
            if isinstance(result, NotRun):
                return with_notes(finding, f"whether a cut is to blame could not be tried: {result.reason}")
            if result[0]:
                return with_notes(result[0][0].finding(context.locator), *finding.notes)
        return finding


def _finding_for(names: Sequence[str]) -> Finding:
    return Finding(
        "unused_parameters",
        "error",
        f"{words.counted(len(names), 'trainable parameter')} took no part in the loss, and DDP waits for all of them",
        Advice(f"{_HELP} DDP's `find_unused_parameters=True`", f'{_HELP} `strategy="ddp_find_unused_parameters_true"`'),
        "observed",
        parameters=tuple(names),
        notes=("this rank's gradients were never reduced, so the job would hang or fail on the next batch",),
    )
