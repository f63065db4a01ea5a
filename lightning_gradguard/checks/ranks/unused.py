"""`unused_parameters`: under DDP, a rank that leaves gradients out of a reduction leaves its peers waiting for ever."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_gradguard.checks.graph import cut_search
from lightning_gradguard.core.check import Check, Findings
from lightning_gradguard.distributed.communicator import Communicator
from lightning_gradguard.finding import Finding, with_notes
from lightning_gradguard.options import Policy
from lightning_gradguard.replay.replayer import Replayer
from lightning_gradguard.support import distributed_private, words
from lightning_gradguard.trace.graph import hides_leaves, is_checkpoint, leaves_of, nodes_of
from lightning_gradguard.trace.tracer import GraphTooLarge

_WAIT = 10.0  # seconds for the peers of a rank that usually reduces to say that they did not either
_ROUTINE = 3  # times that all ranks reached no parameter, after which it is how this program works


class DDPUnusedParamCheck(Check):
    """Asks DDP after each backward whether it still waits for some gradient."""

    name = "the check for unused parameters"

    def __init__(self, policy: Policy, peers: Communicator, replayer: Replayer) -> None:
        self._policy, self._peers, self._replayer, self._index = policy, peers, replayer, replayer.module_index
        self._backwards = 0
        self._has_reduced = False
        self._all_idle = 0

    def after_backward(self, loss: Tensor) -> Findings:
        ddp = self._replayer.host.ddp
        assert ddp is not None
        self._backwards += 1
        if distributed_private.reduction_is_incomplete(ddp) or self._never_began(ddp, loss):
            return [self._explain(ddp, loss)]
        return None

    def _never_began(self, ddp: DistributedDataParallel, loss: Tensor) -> bool:
        """DDP does not notice a backward that reaches no parameter at all. It does no harm if no rank's does."""
        if self._all_idle >= _ROUTINE or not ddp.require_backward_grad_sync:
            return False
        try:
            nodes = nodes_of([loss])
            reaches = any(isinstance(getattr(n, "variable", None), nn.Parameter) or is_checkpoint(n) for n in nodes)
        except GraphTooLarge:
            reaches = True
        if reaches:
            self._has_reduced = True
            return False
        alike = self._peers.all_say(f"unreduced/{self._backwards}", _WAIT if self._has_reduced else None)
        self._all_idle += alike
        return not alike

    def _explain(self, ddp: DistributedDataParallel, loss: Tensor) -> Finding:
        replayer, step = self._replayer, self._replayer.kept.latest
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
        if step is not None and replayer.why_not(step) is None and self._policy.wants("graph_cut"):
            excuse = partial(cut_search.is_teacher, self._index)
            found, _ = replayer.search("graph_cut", cut_search.search, replayer, step, unused, None, excuse) or (
                [],
                None,
            )
            if found:
                finding = with_notes(found[0].finding(replayer.locator), *finding.notes)
        return dataclasses.replace(finding, weights="found before the update")


def _finding_for(names: Sequence[str]) -> Finding:
    return Finding(
        "unused_parameters",
        "error",
        f"{words.counted(len(names), 'trainable parameter')} took no part in the loss, and DDP waits for all of them",
        "freeze what never trains with `requires_grad_(False)`; if a part is only idle on some batches, keep it in "
        'the loss with a zero weight, or use `strategy="ddp_find_unused_parameters_true"`',
        "observed",
        parameters=tuple(names),
        notes=("this rank's gradients were never reduced, so the job would hang or fail on the next batch",),
    )
