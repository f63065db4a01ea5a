"""The findings of `graph_cut`: parameters fed the loss, but no gradient can get back to them."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence

from lightning_gradguard.checks.wording import as_suspicion, with_ignore_note
from lightning_gradguard.finding import Certainty, Finding, Span, with_notes
from lightning_gradguard.finding.advice import Advice
from lightning_gradguard.source import syntax
from lightning_gradguard.source.stack import Locator, Stack
from lightning_gradguard.support import words
from lightning_gradguard.support.ownership import in_package
from lightning_gradguard.trace.cuts import CONSTRUCTORS, Cut

_NUMBER = "give the loss the tensor, and take the Python number only for logging; `torch` has what `math` has"
_STACK = "use the tensor as it is, or join several with `torch.stack`: a constructor copies values, not the graph"
_DETACH = "remove it from the value that feeds the loss, and detach only what is logged"
_SOFT_CHOICE = "give the loss probabilities (`softmax`), or use `F.gumbel_softmax(..., hard=True)` for a hard choice"
_SAMPLE = "use `rsample()` of a continuous distribution; for a discrete one, train on `log_prob(sample) * cost`"
_HELP = {
    **dict.fromkeys(("item", "__float__", "__int__", "tolist"), _NUMBER),
    **dict.fromkeys(CONSTRUCTORS, _STACK),
    **dict.fromkeys(("numpy", "__array__"), "write this part in torch ops: NumPy records no graph"),
    **dict.fromkeys(("detach", "detach_", "data"), _DETACH),
    **dict.fromkeys(("nn.Parameter", "Variable"), "use the computed tensor as it is: wrapping it starts a new graph"),
    **dict.fromkeys(("argmax", "argmin", "argsort", "max", "min", "topk", "sort", "one_hot"), _SOFT_CHOICE),
    **dict.fromkeys(("multinomial", "bernoulli", "normal"), _SAMPLE),
}
_DISCRETE = "give the loss the soft value, such as the `sigmoid`, or use `x + (hard - x).detach()`"
_NO_GRAD = (
    "run it outside `torch.no_grad()` and `torch.inference_mode()`; if it should not train, freeze it with "
    "`requires_grad_(False)`"
)
_CHECKPOINT = (
    "pass `use_reentrant=False`: a reentrant checkpoint builds no graph when none of its inputs requires a gradient"
)
_CUSTOM = "pass the parameters to `apply` as arguments: a custom function differentiates only with respect to those"
_METRIC = "a metric is for the log: train on a differentiable stand-in, such as cross-entropy or a soft Dice score"
_GATHER = Advice(
    "gather with gradients: `torch.distributed.nn.all_gather`",
    "gather with gradients: `self.all_gather(x, sync_grads=True)`, or `torch.distributed.nn.all_gather`",
)
_FROZEN = Advice(
    "run this forward pass while the parameters are trainable: call `requires_grad_(True)` on them first",
    "run this forward pass while the parameters are trainable: toggle their optimizer first",
)
_CHANGES_LOSS = "changing the value that leaves torch here changes the loss"
_COMES_BACK = "the value leaves torch here, and your code passes it on into the loss"
_NOT_A_CURE = "`requires_grad_()` on the loss would silence the error and train nothing"


def blamed_call(cut: Cut) -> tuple[Stack | None, Span | None]:
    """Return the call to blame for a cut, and any `no_grad` block around it, in which every op would be a cut."""
    stack = cut.stack
    if stack is not None and cut.how == "custom function":
        return stack.function_call(), None
    if stack is not None and cut.how == "no_grad":
        for depth in reversed(range(len(stack.frames))):
            if stack.frames[depth].code.co_name == "decorate_context":
                return stack.outside(depth + 1), None
            if (block := syntax.no_grad_block(stack.frames[depth])) is not None:
                return stack.outside(depth), block
    return stack, None


def explanation(cut: Cut) -> tuple[str, str, str]:
    """Return the name of the op that cuts the graph, what it does to the graph, and what to change."""
    files = [frame.code.co_filename for frame in cut.stack.frames] if cut.stack else []
    functions = [frame.code.co_name for frame in cut.stack.frames] if cut.stack else []
    name = cut.name.strip("_") if cut.name.startswith("__") else cut.name
    if any(in_package(file, "torchmetrics") for file in files):
        return name, "this metric is not differentiable", _METRIC
    if "all_gather" in functions or name.startswith("all_gather"):
        return "all_gather", "the gathered copies have no graph", _GATHER
    if cut.how == "custom function":
        if any(os.path.basename(file) == "checkpoint.py" for file in files):
            return "checkpoint", "this reentrant checkpoint builds no graph", _CHECKPOINT
        return "apply", "this custom function builds no graph", _CUSTOM
    if "sample" in functions and any(in_package(file, "torch.distributions") for file in files):
        return "sample", "a sample has no gradient", _HELP["normal"]
    if cut.how == "no_grad":
        return "no_grad", "this runs with gradients off", _NO_GRAD
    if cut.how == "frozen":
        return "requires_grad", "the parameters are frozen here", _FROZEN
    effect = "has a discrete result, with no gradient" if cut.discrete else "keeps the value and drops the graph"
    return name, f"`{name}` {effect}", _HELP.get(cut.name, _DISCRETE if cut.discrete else _DETACH)


def finding_for(
    cut: Cut, exit_name: str | None, stranded: Sequence[str], locator: Locator, certainty: Certainty
) -> Finding:
    """Build the finding on a cut. ``exit_name`` is the call by which the value left torch, if it did."""
    stack, block = blamed_call(cut)
    name, label, help = explanation(cut)
    if exit_name is not None and cut.name in ("detach", "data"):
        help = _HELP[exit_name]
    origin = locator.span(stack, label, op=name)
    related = () if stack is None else locator.library(stack)
    if block is not None and locator.module_index.ownership.owns_file(block.file or ""):
        related = (dataclasses.replace(block, role="no_grad", label="gradients are turned off here"),)
    notes = (_CHANGES_LOSS if certainty == "reproduced" else _COMES_BACK,) if exit_name else ()
    return Finding(
        "graph_cut",
        "error",
        f"the graph is cut between the loss and {words.counted(len(stranded), 'parameter')}",
        help,
        certainty if origin is not None else "unlocated",
        origin=origin,
        related=related,
        parameters=tuple(stranded),
        notes=notes,
    )


def as_raised(finding: Finding) -> Finding:
    return dataclasses.replace(finding, notes=(*finding.notes, _NOT_A_CURE))


def as_silent(finding: Finding, steps: int) -> Finding:
    finding = with_notes(finding, f"they have had no gradient for {words.counted(steps, 'step')}")
    return dataclasses.replace(with_ignore_note(finding), severity="warning")


def as_phase(finding: Finding) -> Finding:
    """Downgrade a warning to a suspicion, since the fault is under a condition that may still change."""
    return as_suspicion(finding, "a condition in the step may yet end that, as after a warm-up")


def unfollowed(names: Sequence[str], steps: int) -> Finding:
    """Build the finding on parameters that may be cut off or merely unused, when no step could be traced to tell."""
    return Finding(
        "graph_cut",
        "info",
        f"{words.names(names)} got no gradient in {words.counted(steps, 'step')}",
        "if that is not meant, run a dozen steps with `audit=True`, which names the line of any cut",
        "suspected",
        parameters=tuple(names),
        notes=("no live step could be followed, as none can beside compiled code",),
    )


def without_cut(why: str, help: str, origin: Span | None = None, *, known: bool = True) -> Finding:
    return Finding(
        "graph_cut",
        "error",
        "the loss is not connected to any trainable parameter",
        help,
        "unlocated" if not known else "observed" if origin is None else "reproduced",
        origin=origin,
        notes=(why, _NOT_A_CURE),
    )
