"""`graph_cut`, where backward raises because the loss has no graph at all."""

from __future__ import annotations

from torch import Tensor

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.graph import cut_findings, cut_search
from lightning_gradguard.checks.roles import Explainer
from lightning_gradguard.finding import Finding
from lightning_gradguard.finding.advice import Advice
from lightning_gradguard.replay.replayer import NotRun, reason_of
from lightning_gradguard.replay.step import Step

_MESSAGE = "does not require grad and does not have a grad_fn"


class LoudCut(Explainer):
    """Explains a loss with no graph: it replays the step, and follows the parameters' values to the loss."""

    name = "the search for a cut"

    def __init__(self, context: Context) -> None:
        self._context = context

    def explain(self, error: Exception, step: Step | None) -> Finding | None:
        if step is None or _MESSAGE not in str(error):
            return None
        if (finding := self._nothing_trains(step)) is not None:
            return finding
        replayer = self._context.replayer
        found = NotRun(why) if (why := replayer.why_not(step)) else replayer.search("graph_cut", self._search, step)
        help = "look between the model and the loss for `argmax`, `.item()`, `.detach()`, NumPy or `torch.tensor(...)`"
        return found or cut_findings.without_cut(reason_of(found), help, known=False)

    def _trainable(self, step: Step) -> list[Tensor]:
        now = self._context.module_index.parameters.values()
        return [p for p, was in step.trainable if was] or [p for p in now if p.requires_grad]

    def _nothing_trains(self, step: Step) -> Finding | None:
        if not self._trainable(step):
            help = (
                "unfreeze what should train with `requires_grad_(True)`; an adapter loaded for inference comes frozen"
            )
            return cut_findings.without_cut("every parameter has `requires_grad=False`", help)
        if step.context is not None and not step.context.grad_enabled:
            help = "look for `torch.set_grad_enabled(False)` in a hook or at import time, and use it as a `with` block"
            return cut_findings.without_cut("gradients were already turned off when the step began", help)
        return None

    def _search(self, step: Step) -> Finding | None:
        locator = self._context.locator
        found, cuts = cut_search.search(self._context, step, self._trainable(step), None, lambda graph_cut: False)
        if found:
            return cut_findings.as_raised(found[0].finding(locator))
        if cuts.losses and (constant := cuts.losses[-1].constant) is not None:
            attach = "for a batch with nothing to learn from, return a zero that is attached, as `0 * output.sum()`"
            help = Advice(
                f"{attach}; on a single device, you may also skip its backward",
                f"{attach}; on a single device, you may also return None",
            )
            origin = locator.span(constant, "the loss starts here as a constant, and nothing attached is added")
            return cut_findings.without_cut("no parameter's value reaches the loss", help, origin)
        if cuts.losses and not cuts.losses[-1].leaves:
            thaw = "check that the modules that feed this loss are not frozen, or toggled off"
            return cut_findings.without_cut("no trainable parameter was seen to feed the loss", thaw, known=False)
        return None
