"""The base classes `Check` and `Explainer`, which observe a fit and take no part in the decision on an update."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lightning_gradguard.checks.evaluation import Evaluation, HeldOut, Pass
from lightning_gradguard.finding import Finding
from lightning_gradguard.gate.roles import Part
from lightning_gradguard.gate.update import Update
from lightning_gradguard.monitor.history import Entry
from lightning_gradguard.replay.step import Step

Findings = Iterable[Finding] | None


class _Watching:
    """The descriptor of `Check.watching`, which keeps `Check.watchers` in step. Reading the flag runs no code."""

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
    has_suspicions = False  # its `end_fit` is also asked after an exception, and what it says is then only suspected
    inspecting = False  # set by the session: this batch is one of the few in which costly work is allowed
    reads_gradients = False  # in `before_update` or `after_update`, so that no update is deferred while it watches

    def begin_step(self, step: Step) -> Findings:
        """Observe the start of a step, before the user's code runs."""

    def after_backward(self, loss: Tensor) -> Findings:
        """Observe the end of a backward pass."""

    def before_update(self, update: Update) -> Findings:
        """Observe an optimizer update with this rank's gradient statistics, before any rule tests it."""

    def after_update(self, update: Update) -> Findings:
        """Observe an optimizer update that has been applied, cancelled, or skipped by its scaler."""

    def end_batch(self) -> Findings:
        """Observe the end of a batch, after all of its hooks."""

    def before_backward(self, loss: Tensor) -> None:
        """Observe the start of a backward pass. It is sent only if the guard can communicate between the ranks."""

    def review(self, entries: Sequence[Entry]) -> Findings:
        """Examine the history of the updates since the last call. It is sent every 16 updates, and at a checkup."""

    def checkup(self, batches: int) -> Findings:
        """Examine the model after this many batches. It is sent at growing intervals, and after the last batch."""

    def on_evaluation(self, evaluation: Evaluation) -> Findings:
        """Examine a validation run that has just ended."""

    def on_held_out(self, batch: HeldOut | None) -> Findings:
        """Observe a batch that is about to be evaluated or, with None, the end of the evaluation."""

    def begin_pass(self, evaluation: Pass) -> None:
        """Add observers to an evaluation that is followed."""

    def end_pass(self) -> Findings:
        """Return what those observers have shown."""

    def substitute(self, error: Exception) -> tuple[object] | None:
        """Return a batch to take the place of the one for which a loader has raised, or None."""

    def before_checkpoint(self) -> Findings:
        """Examine the state that is about to be saved in a checkpoint."""

    def end_fit(self) -> Findings:
        """Return the last findings, at the end of a fit that has not failed."""

    def close(self) -> Findings:
        """Remove any hooks and return any findings that were held back, however the fit has ended."""

    def leave_job(self) -> None:
        """Stop watching the other ranks. It comes after `close`, and after the framework's closing hooks."""

    def first_sign(self) -> int | None:
        """Return the global step of the earliest sign of ruin that still stands, however faint, or None."""

    def is_in_doubt(self) -> bool | None:
        """Return True if this check may yet undo the last updates."""

    def after_rewind(self, global_step: int) -> None:
        """Forget what the steps from this one on have shown, since they have been undone."""

    def with_history(self, finding: Finding) -> Finding | None:
        """Return a finding of any kind with the events that led up to it, or None if this check knows of none."""

    def metrics(self) -> dict[str, float] | None:
        """Return values for the loggers. Values that several checks give under one name are added up."""

    def state_dict(self) -> dict[str, Any] | None:
        """Return this check's entries of the callback's state, in plain types."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the entries that `state_dict` returned."""


PER_BATCH = frozenset(
    {Check.begin_step, Check.after_backward, Check.before_update, Check.after_update, Check.end_batch}
)


class Explainer(Part):
    """Finds the cause of an exception. Explainers are asked in order, and the first answer is used."""

    is_for_failed_device = False  # it is asked if, and only if, a kernel has failed and nothing can be read or run

    def explain(self, error: Exception, step: Step | None) -> Finding | None:
        """Explain an error. ``step`` is the one that raised it, or None if it came from a hook or from the loop."""
