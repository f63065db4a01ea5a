"""The two roles in which code under `checks/` stays out of an update's way: `Check` and `Explainer`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lightning_gradguard.checks.evaluation import Evaluation
from lightning_gradguard.finding import Finding
from lightning_gradguard.gate.roles import Part
from lightning_gradguard.gate.update import Update
from lightning_gradguard.monitor.history import Entry
from lightning_gradguard.replay.step import Step

Findings = Iterable[Finding] | None


class _Watching:
    """A check's flag, which also keeps it in the set of those that watch. Reading it runs no code."""

    def __set__(self, check: Check, value: bool) -> None:
        vars(check)["watching"] = value
        (check.watchers.add if value else check.watchers.discard)(check)

    if TYPE_CHECKING:

        def __get__(self, check: Check, cls: type) -> bool: ...


class Check(Part):
    """Observes a fit. It is sent only the events that it overrides, and the findings that it returns are reported.

    The first five events come in every batch while the check is ``watching``. Otherwise they come only in a batch
    that is inspected, and from the point at which one turns out unusual: a gradient is missing, an optimizer has
    other gradients than before, or none steps under manual optimization.
    """

    watching = _Watching()
    watchers: set[Check]  # shared by the checks of one fit
    always_watches = False
    inspecting = False  # set by the session: this batch is the time for what costs more than every batch may
    reads_gradients = False  # in `before_update` or `after_update`, so that no update is deferred while it watches

    def begin_step(self, step: Step) -> Findings:
        """See a step begin, before the user's code runs."""

    def after_backward(self, loss: Tensor) -> Findings:
        """See a backward pass end."""

    def before_update(self, update: Update) -> Findings:
        """See an update with this rank's statistics, before any rule does."""

    def after_update(self, update: Update) -> Findings:
        """See an update that has been applied, cancelled, or skipped by its scaler."""

    def end_batch(self) -> Findings:
        """See a batch end, after all of its hooks."""

    def before_backward(self, loss: Tensor) -> None:
        """See a backward pass begin. It is sent only in a job whose ranks have a channel."""

    def review(self, entries: Sequence[Entry]) -> Findings:
        """Look over the updates since the last call, which comes every 16 of them."""

    def checkup(self, batches: int) -> Findings:
        """Look at the state, after this many batches. It comes at growing intervals, and after the last."""

    def on_evaluation(self, evaluation: Evaluation) -> Findings:
        """Look at a validation that has just ended."""

    def before_checkpoint(self) -> Findings:
        """Look at the state that is about to be saved."""

    def end_fit(self) -> Findings:
        """Give the last verdicts, in a fit that has not failed."""

    def close(self) -> Findings:
        """Take off any hook and give up what was kept back, in whichever way the fit has ended."""

    def with_history(self, finding: Finding) -> Finding | None:
        """Return any finding with what led up to it, if this check knows."""

    def metrics(self) -> dict[str, float] | None:
        """Return values for the loggers. Those of one name are added up."""

    def state_dict(self) -> dict[str, Any] | None:
        """Return this check's entries of the callback's state, in plain types."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up the entries that `state_dict` gave."""


PER_BATCH = frozenset(
    {Check.begin_step, Check.after_backward, Check.before_update, Check.after_update, Check.end_batch}
)


class Explainer(Part):
    """Finds the cause of an exception. The first that answers is believed."""

    is_for_failed_device = False  # it is asked if, and only if, a kernel has failed and nothing can be read or run

    def explain(self, error: Exception, step: Step | None) -> Finding | None:
        """Explain an error. ``step`` is the one that raised it, or None if it came from a hook or from the loop."""
