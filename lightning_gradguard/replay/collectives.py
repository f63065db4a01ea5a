"""Stand-ins for collectives. A replay must reach no real one, since its peers may never join it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_gradguard.replay import containment
from lightning_gradguard.support import distributed_private, torch_private
from lightning_gradguard.support.tensors import tensors_in
from lightning_gradguard.trace.observer import OpCall
from lightning_gradguard.trace.tracer import run_op

# Given this rank's tensor and the ranks of a group, each one's in order; None when the peers' cannot be had.
Gather = Callable[[Tensor, list[int]], list[Tensor] | None]

_REDUCTIONS: dict[object, Callable[[Tensor], Tensor]] = {
    key: reduce
    for keys, reduce in (
        ((0, "sum"), lambda stack: stack.sum(0)),
        ((1, "avg"), lambda stack: stack.sum(0) / len(stack)),
        ((2, "product"), lambda stack: stack.prod(0)),
        ((3, "min"), lambda stack: stack.amin(0)),
        ((4, "max"), lambda stack: stack.amax(0)),
    )
    for key in keys
}


class Collectives:
    """A local emulation of collectives. It uses the peers' replayed tensors if they are shared, else this rank's."""

    def __init__(self, gather: Gather | None) -> None:
        self._gather = gather
        self.calls = 0
        self.guessed = False  # some peer's part was stood in for by our own

    def execute(self, call: OpCall) -> Any:
        if not call.signature.is_collective:
            return run_op(call)
        self.calls += 1
        if call.signature.namespace == "c10d":
            return self._in_place(call)
        if call.signature.namespace.startswith("_c10d_functional"):
            return self._functional(call)
        name = f"{call.signature.namespace}.{call.op.name}"
        return containment.end_replay(f"calls the collective `{name}`")

    def _all_gather(self, tensor: Tensor, group: Any) -> list[Tensor]:
        """Return each rank's tensor in the group's order, or copies of this rank's if the peers' cannot be had."""
        size, parts = group.size(), None
        if self._gather is not None and size > 1:
            with containment.lifted():  # the guard's own way to its peers
                parts = self._gather(tensor, torch.distributed.get_process_group_ranks(group))
        self.guessed |= parts is None and size > 1
        return parts or [tensor.clone()] * size

    def _reduced(self, tensor: Tensor, group: Any, reduction: object) -> Tensor:
        self.guessed |= reduction is not None and reduction not in _REDUCTIONS  # and taken to be a sum
        return _REDUCTIONS.get(reduction, _REDUCTIONS[0])(torch.stack(self._all_gather(tensor, group))).to(tensor.dtype)

    def _in_place(self, call: OpCall) -> Any:
        name, first = call.op.name.strip("_"), call.args[0]
        group = torch.distributed.ProcessGroup.unbox(call.argument("process_group"))
        size, rank, targets = group.size(), group.rank(), list(tensors_in(first))
        reduction = None if (boxed := call.argument("reduce_op")) is None else distributed_private.reduction_of(boxed)
        self.guessed |= boxed is not None and reduction is None  # and taken to be a sum
        sources = list(tensors_in(call.args[1]))
        if name.startswith(("allreduce", "reduce")) and not sources:
            results = [self._reduced(tensor, group, reduction) for tensor in targets]
        elif name == "broadcast":
            results = [self._all_gather(tensor, group)[call.argument("root_rank")] for tensor in targets]
        elif sources:
            mine = torch.cat([source.flatten() for source in sources])
            if "reduce" in name:
                results = [self._reduced(mine, group, reduction).chunk(size)[rank]]
            elif "gather" in name:
                results = self._all_gather(mine, group)
            else:
                results = [part.chunk(size)[rank] for part in self._all_gather(mine, group) if part.numel() >= size]
        else:
            results = []
            self.guessed |= "barrier" not in name
        _fill(targets if "barrier" not in name and name != "send" else [], results)
        work, returns = distributed_private.finished_work(first), torch_private.op_schema(call.function).returns
        return (None, work, (first, work))[len(returns)]

    def _functional(self, call: OpCall) -> Any:
        name, group = call.op.name, call.argument("group_name")
        if isinstance(group, str):
            group = distributed_private.group_named(group)

        def result(tensor: Tensor) -> Tensor:
            if "all_gather" in name:
                return torch.cat(self._all_gather(tensor, group))
            if "broadcast" in name:
                return self._all_gather(tensor, group)[int(call.argument("src"))].clone()
            if "reduce" not in name:
                self.guessed = True
                return tensor.clone()
            reduced = self._reduced(tensor, group, call.argument("reduce_op"))
            return reduced.chunk(group.size())[int(group.rank())].clone() if "scatter" in name else reduced

        results = [result(tensor) for tensor in tensors_in(call.args[0])]
        if call.written:
            _fill(call.written, results)
            results = call.written
        return results if isinstance(call.args[0], list) else results[0]


def _fill(targets: list[Tensor], results: list[Tensor]) -> None:
    """Write the results, end to end, over the targets."""
    flat = torch.cat([result.flatten() for result in results]) if results else torch.empty(0)
    sizes = [target.numel() for target in targets]
    fits = flat.numel() == sum(sizes)
    for index, target in enumerate(targets):
        target.copy_(flat.split(sizes)[index].view(target.shape) if fits else torch.zeros_like(target))
