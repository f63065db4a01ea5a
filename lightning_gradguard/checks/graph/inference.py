"""`inference_tensor`: a tensor that was made in inference mode is used in training."""

from __future__ import annotations

import ast
import dataclasses
import re
import traceback

import torch
from torch import Tensor

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.roles import Explainer
from lightning_gradguard.checks.wording import with_statement
from lightning_gradguard.finding import Finding, with_notes
from lightning_gradguard.finding.advice import Advice
from lightning_gradguard.replay.replayer import NotRun
from lightning_gradguard.replay.stage import Stage
from lightning_gradguard.replay.step import Step
from lightning_gradguard.source import syntax
from lightning_gradguard.source.program import last_name, stores_to
from lightning_gradguard.source.stack import Stack
from lightning_gradguard.support.tensors import IdentityMap, storage_of, tensors_in
from lightning_gradguard.trace.observer import FunctionCall, Observer
from lightning_gradguard.trace.places import Place

KIND = "inference_tensor"

_MESSAGE = re.compile(r"[Ii]nference tensor")
_HELP = "make it under `torch.no_grad()` in place of `torch.inference_mode()`, or `.clone()` it outside that block"
_IN_A_LIBRARY = Advice(
    "a library's evaluation or generation may run in inference mode",
    "`trainer.validate`, `test` and `predict` run in inference mode, unless the Trainer has `inference_mode=False`",
)


class _InferenceTensors(Observer):
    """Records where a step makes inference tensors, and which ones the last call outside that mode was given."""

    def __init__(self) -> None:
        self.made: IdentityMap[Stack] = IdentityMap()  # by storage
        self.given: list[Tensor] = []

    def before_function(self, call: FunctionCall) -> None:
        if not torch.is_inference_mode_enabled():
            self.given = [tensor for tensor in tensors_in((call.args, call.kwargs)) if tensor.is_inference()]

    def after_function(self, call: FunctionCall) -> None:
        inputs = [storage_of(tensor) for tensor in tensors_in((call.args, call.kwargs))]
        for result in tensors_in(call.result) if torch.is_inference_mode_enabled() else ():
            if result.is_inference() and not any(storage_of(result) is storage for storage in inputs):
                self.made.set(storage_of(result), Stack.here(modules=True))


class InferenceTensor(Explainer):
    """Explains an error about an inference tensor by a replay, or from the source if the tensor predates the step."""

    name = "the search for an inference tensor"

    def __init__(self, context: Context) -> None:
        self._context = context

    def explain(self, error: Exception, step: Step | None) -> Finding | None:
        context = self._context
        if not isinstance(error, RuntimeError) or not _MESSAGE.search(str(error)):
            return None
        result = context.replayer.run(KIND, step, _culprit)
        place, made = result or (None, None)
        used = context.locator.related(Stack.of_error(error, modules=True), "training needs it here", "used")
        finding = Finding(
            KIND, "error", f"{place or 'a tensor'} was made in inference mode", _HELP, "observed", related=used
        )
        if isinstance(result, NotRun):
            finding = with_notes(finding, f"the step could not be run again to find the tensor: {result.reason}")
        if made is not None:
            return self._made_in_step(finding, made)
        program = context.program()
        blocks = program.blocks("inference_mode")
        is_attribute = place is not None and place.role != "batch field"
        name = re.findall(r"\w+", place.name.partition("[")[0])[-1] if place is not None and is_attribute else ""
        writers = program.statements(lambda node: stores_to(name)(node) and not _is_in_place(node)) if name else []
        if len(writers) == 1 or len(blocks) != 1:
            shown = [dataclasses.replace(block, label="inference mode", role="block") for block in blocks[:2]]
            finding = with_statement(dataclasses.replace(finding, related=(*shown, *used)), writers, "this makes it")
        elif place is not None or self._came_in_the_batch(error):
            finding = with_statement(finding, blocks, "it is made inside this block, and kept")
        if not blocks:
            finding = with_notes(finding, _IN_A_LIBRARY)
        return dataclasses.replace(finding, certainty="unlocated" if finding.origin is None else "observed")

    def _came_in_the_batch(self, error: Exception) -> bool:
        """Return whether the failed step's batch holds an inference tensor. A replay gets a copy, so cannot tell."""
        steps = (
            frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name == "training_step"
        )
        batches = [frame.f_locals.get(name) for frame in steps for name in frame.f_code.co_varnames[1:2]]
        return any(tensor.is_inference() for tensor in tensors_in(batches))

    def _made_in_step(self, finding: Finding, stack: Stack) -> Finding:
        """Return the finding with the outermost call inside the block as its origin, and not an op below it."""
        blocks = [(depth, syntax.no_grad_block(frame)) for depth, frame in enumerate(stack.frames)]
        depth, block = next(((depth, block) for depth, block in reversed(blocks) if block), (0, None))
        origin = self._context.locator.span(stack.outside(depth), "this makes it")
        shown = [] if block is None else [dataclasses.replace(block, label="inference mode", role="block")]
        return dataclasses.replace(finding, origin=origin, related=(*shown, *finding.related), certainty="reproduced")


def _culprit(stage: Stage) -> tuple[Place | None, Stack | None]:
    """Replay the step, and return where the refused tensor is kept and where the step made it, if it did."""
    stage.observe(seen := _InferenceTensors())
    places = stage.places
    if not _MESSAGE.search(str(stage.run())) or not seen.given:
        return None, None
    return places.of(seen.given[0]), seen.made.get(storage_of(seen.given[0]))


def _is_in_place(node: ast.AST) -> bool:
    """Return whether a syntax node is an in-place write, which makes no new tensor."""
    method = last_name(node.func) if isinstance(node, ast.Call) else None
    return isinstance(node, ast.AugAssign) or (method or "").endswith("_")
