"""`reduction_conflict`: DDP is told twice that a parameter's gradient is finished."""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import Tensor

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.roles import Explainer
from lightning_gradguard.finding import Finding
from lightning_gradguard.finding.advice import Advice
from lightning_gradguard.monitor.module_index import ModuleIndex
from lightning_gradguard.replay.replayer import reason_of
from lightning_gradguard.replay.stage import Stage, stop
from lightning_gradguard.replay.step import Step
from lightning_gradguard.source.stack import Stack
from lightning_gradguard.support import torch_private, words
from lightning_gradguard.support.tensors import tensors_in
from lightning_gradguard.trace.observer import FunctionCall, Observer

KIND = "reduction_conflict"

_MESSAGE = "mark a variable ready only once"
_OUTSIDE = -1


class _Uses(Observer):
    """Records each parameter's first use in each reentrant checkpoint, which has its own backward, and outside."""

    def __init__(self, module_index: ModuleIndex) -> None:
        self._index = module_index
        self.uses: defaultdict[str, dict[int, Stack]] = defaultdict(dict)

    def after_function(self, call: FunctionCall) -> None:
        names = self._index.names_of(tensor for tensor in tensors_in((call.args, call.kwargs)) if tensor.requires_grad)
        if not names or not any(result.is_floating_point() for result in tensors_in(call.result)):
            return
        stack = Stack.here(modules=True)
        applied = None if torch.is_grad_enabled() else stack.function_call()
        for name in names if applied is not None or torch.is_grad_enabled() else ():
            # A custom function makes its node before it runs, and none while it does.
            self.uses[name].setdefault(
                _OUTSIDE if applied is None else torch_private.next_node_number(), applied or stack
            )

    def on_loss(self, loss: Tensor) -> None:
        stop()


class ReductionConflict(Explainer):
    """Explains DDP's "mark a variable ready only once" error, by replaying the step's forward pass."""

    name = "the search for a parameter that is reduced twice"

    def __init__(self, context: Context) -> None:
        self._context = context

    def explain(self, error: Exception, step: Step | None) -> Finding | None:
        context = self._context
        if _MESSAGE not in str(error):
            return None
        found = context.replayer.run(KIND, step or context.step_buffer.latest, self._search)
        help = (
            "call backward once for each forward pass through the wrapped model, use every parameter inside that "
            "pass, and give each `checkpoint` the argument `use_reentrant=False`"
        )
        failed = context.locator.related(Stack.of_error(error), "this backward reaches it again", "failed")
        return found or Finding(
            KIND,
            "error",
            "DDP is told twice that a gradient is finished",
            help,
            "unlocated",
            related=failed,
            notes=(reason_of(found),),
        )

    def _search(self, stage: Stage) -> Finding | None:
        stage.observe(seen := _Uses(self._context.module_index))
        stage.run()
        twice = {name: uses for name, uses in seen.uses.items() if len(uses) > 1}
        if not twice:
            return None
        locator, uses = self._context.locator, next(iter(twice.values()))
        checkpoint, other = (
            next(s for key, s in uses.items() if key != _OUTSIDE),
            uses.get(_OUTSIDE) or [*uses.values()][-1],
        )
        origin = locator.span(checkpoint, "this reentrant checkpoint runs a backward of its own")
        again = locator.related(_from_first_difference(other, checkpoint), "they are used again here", "second use")
        return Finding(
            KIND,
            "error",
            f"{words.counted(len(twice), 'parameter')} get their gradients in two backward passes, and DDP allows one",
            Advice(
                "pass `use_reentrant=False` to `checkpoint`, or use DDP's `static_graph=True`",
                "pass `use_reentrant=False` to `checkpoint`, or use `DDPStrategy(static_graph=True)`",
            ),
            "reproduced" if origin is not None else "unlocated",
            origin=origin,
            related=again,
            parameters=tuple(twice),
        )


def _from_first_difference(second: Stack, first: Stack) -> Stack:
    """Return the second stack, from the innermost frame in which it differs from the first."""
    pairs = enumerate(zip(second.frames, first.frames, strict=False))
    return second.outside(next((depth for depth, (mine, theirs) in pairs if mine != theirs), 0))
