"""`inplace_conflict`, where autograd refuses the write itself: to a leaf, or to a view that it cannot follow."""

from __future__ import annotations

from torch import Tensor

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.roles import Explainer
from lightning_gradguard.finding import Finding
from lightning_gradguard.replay.replayer import NotRun
from lightning_gradguard.replay.stage import Stage
from lightning_gradguard.replay.step import Step
from lightning_gradguard.source import syntax
from lightning_gradguard.source.stack import Stack
from lightning_gradguard.support.tensors import IdentityMap, storage_of
from lightning_gradguard.trace.observer import FunctionCall, Observer
from lightning_gradguard.trace.places import Place

KIND = "inplace_conflict"

_LEAF = "leaf Variable that requires grad is being used in an in-place operation"
_VIEW = ("is a view and is being modified inplace", "is being modified inplace with grad mode enabled")
_TO_STATE = (
    "to change the stored values, write under `with torch.no_grad():`, before the forward pass uses them; to use "
    "changed values in this step alone, write them to a new tensor"
)


class _Leaves(Observer):
    """Records which call made each tensor require a gradient, and which tensor the last call was applied to."""

    def __init__(self) -> None:
        self.made: IdentityMap[Stack] = IdentityMap()  # by storage
        self.target: Tensor | None = None

    def before_function(self, call: FunctionCall) -> None:
        self.target = call.args[0] if call.args and isinstance(call.args[0], Tensor) else None

    def after_function(self, call: FunctionCall) -> None:
        asked = call.name in ("requires_grad_", "requires_grad=") or call.kwargs.get("requires_grad")
        tensor = call.result if isinstance(call.result, Tensor) else self.target
        if asked and tensor is not None and tensor.is_leaf:
            self.made.set(storage_of(tensor), Stack.here(modules=True))


class LeafWrite(Explainer):
    """Explains a refused in-place write. The traceback gives the line; a replay, the tensor and what made it a leaf."""

    name = "the search for a refused write"

    def __init__(self, context: Context) -> None:
        self._context = context

    def explain(self, error: Exception, step: Step | None) -> Finding | None:
        context, is_leaf = self._context, _LEAF in str(error)
        if not is_leaf and not any(text in str(error) for text in _VIEW):
            return None
        origin = context.locator.span(Stack.of_error(error, modules=True), "this writes in place")
        result = context.replayer.run(KIND, step, _target) if is_leaf else None
        place, made = result or (None, None)
        untried = (
            [f"the step could not be run again to find the tensor: {result.reason}"]
            if isinstance(result, NotRun)
            else []
        )
        what = (
            "a view that autograd cannot follow" if not is_leaf else place or "a leaf tensor that requires a gradient"
        )
        is_state = made is None and is_leaf and (place is None or place.role != "batch field")
        replacement = syntax.out_of_place(origin) if origin is not None and not is_state else None
        return Finding(
            KIND,
            "error",
            f"{what} is changed in place",
            _TO_STATE if is_state else "write the result to a new tensor, or `.clone()` this one before changing it",
            "unlocated" if origin is None else "observed",
            origin=origin,
            related=context.locator.related(made, "this makes it a leaf", "leaf"),
            parameters=(place.name,) if place is not None and place.role == "parameter" else (),
            notes=tuple(untried),
            replacement=replacement,
        )


def _target(stage: Stage) -> tuple[Place | None, Stack | None]:
    """Replay the step, and return where the written tensor is kept and which call made it a leaf."""
    stage.observe(leaves := _Leaves())
    places = stage.places
    if _LEAF not in str(stage.run(hooks=True)) or leaves.target is None:
        return None, None
    return places.of(leaves.target), leaves.made.get(storage_of(leaves.target))
