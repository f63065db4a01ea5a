"""The explanation of exceptions that a non-finite value causes: in an argument check, or by a dropped loss."""

from __future__ import annotations

import torch

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.nonfinite import value_search
from lightning_gradguard.checks.nonfinite.experiments import is_cured_by_mending
from lightning_gradguard.checks.nonfinite.state import StateRule
from lightning_gradguard.checks.roles import Explainer
from lightning_gradguard.finding import Finding, with_notes
from lightning_gradguard.replay.stage import is_out_of_memory
from lightning_gradguard.replay.step import Step

KIND = "nonfinite_forward"  # whose options hold until the cause is known

# After these, a replay would fail in the same way or worse, and no NaN is behind them.
_NOT_NUMERIC = (OSError, ImportError, NameError, AttributeError, TypeError, KeyError, NotImplementedError)
_OTHER_CAUSES = ("gloo", "nccl", "connection", "cuda error")
_LOST_GRAPH = ("does not require grad and does not have a grad_fn", "No inf checks were recorded")


class RaisedByValue(Explainer):
    """Replays a step that raised, to find a NaN or infinity behind the error.

    With ``lost_graph`` it explains only the errors about a missing graph, and without it only the others.
    """

    name = "the search for a value behind an error"

    def __init__(self, context: Context, state: StateRule, *, lost_graph: bool) -> None:
        self._policy, self._context, self._state, self._lost_graph = context.policy, context, state, lost_graph

    def explain(self, error: Exception, step: Step | None) -> Finding | None:
        context, lost_graph = self._context, self._lost_graph
        if step is None or context.replayer.why_not(step) is not None or not may_be_numeric(error):
            return None
        if lost_graph != any(text in str(error) for text in _LOST_GRAPH):
            return None
        finding = context.replayer.search(
            KIND, value_search.behind_exception, context, step, error, lost_graph=lost_graph
        )
        if not finding:
            return None
        if poisons := self._state.new_poison():
            return self._state.condemn_weights(poisons)
        goes_on = finding.kind == "nonfinite_input" and self._policy.options(finding.kind).action in ("skip", "stop")
        if goes_on and context.replayer.search(KIND, is_cured_by_mending, context, step):
            step.failure = with_notes(finding, f"the step raised {type(error).__name__}")  # its text may quote data
        return finding


def may_be_numeric(error: Exception) -> bool:
    """Return whether the values in a tensor could have caused this error."""
    lost = torch.distributed.is_available() and isinstance(error, torch.distributed.DistError)
    other = isinstance(error, RuntimeError) and any(word in str(error).lower() for word in _OTHER_CAUSES)
    return not (lost or other or isinstance(error, _NOT_NUMERIC) or is_out_of_memory(error))
