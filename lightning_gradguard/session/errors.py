"""A session's handling of exceptions: explain each one, and skip its step if the user has asked for that."""

from __future__ import annotations

import functools
from collections.abc import Callable

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.dispatch import Checks
from lightning_gradguard.checks.roles import Check
from lightning_gradguard.finding import Finding, GradGuardError
from lightning_gradguard.kinds import NONFINITE_KINDS
from lightning_gradguard.replay.step import Step
from lightning_gradguard.report.weights import with_state
from lightning_gradguard.session.updates import Updates
from lightning_gradguard.support import devices, signals
from lightning_gradguard.support.uncompiled import uncompiled


class Errors:
    """The part of a session that a front end calls when the user's program has raised."""

    def __init__(
        self, context: Context, checks: Checks, updates: Updates, on_device_failure: Callable[[], None]
    ) -> None:
        self._host, self._policy, self._peers, self._reporter = (
            context.host,
            context.policy,
            context.peers,
            context.reporter,
        )
        self._step_buffer, self._replayer, self._checks, self._updates = (
            context.step_buffer,
            context.replayer,
            checks,
            updates,
        )
        self._on_device_failure, self._has_device_failed = on_device_failure, False
        self.last: Exception | None = None  # the last error, so that it is not explained twice
        context.follower.hide(self, ("explain",))

    @uncompiled
    def explain(
        self,
        error: Exception,
        *,
        in_step: bool = True,
        can_resume: Callable[[], bool] | None = None,
        may_be_caught: bool = False,
    ) -> bool:
        """Add a diagnosis to an error. Outside a step nothing can be replayed, but another rank may know the cause.

        Return True if the step is to be skipped instead, which needs a front end that ``can_resume`` after it.
        """
        if error is self.last or isinstance(error, GradGuardError | StopIteration) or devices.is_capturing():
            return False
        if self._has_device_failed:  # every later call has raised the same error again
            return False
        self._look_for_failed_device(error)
        deferral = self._updates.deferral
        if self._peers.world_size > 1:
            self._updates.deferral = None  # the peers have not read theirs, and cannot be asked
        else:
            try:
                self._updates.read_pending()  # an unread fault may be what the program has tripped over
            except GradGuardError as earlier:
                raise earlier from error
            except RuntimeError as failure:  # a kernel has failed, which may be what the program has tripped over
                self._look_for_failed_device(failure)
        self.last, step = error, self._step_buffer.latest if in_step else None

        def goes_on(finding: Finding) -> bool:
            is_skippable = step is not None and step.failure is not None and self._updates.gate.may_skip_failed(finding)
            return is_skippable and can_resume is not None and can_resume()

        may_skip = can_resume is not None and any(guard.action == "skip" for guard in self._policy.guards)
        with signals.held(), self._replayer.ending_run(not (may_skip or may_be_caught)):
            try:
                if self._reporter.annotate(error, functools.partial(self._diagnose, error, step), goes_on):
                    self.last = None  # its traceback holds the step's tensors
                    self._updates.deferral = deferral  # the ranks go on, and must read at the same points
                    return True
            except Exception as failure:
                if not devices.failure_of(self._host.device):
                    self._reporter.supervisor.note("the explanation of errors", failure)
        return False

    @uncompiled
    def substitute(self, error: Exception) -> tuple[object] | None:
        """Return a batch to take the place of the one for which a loader has just raised, if that is to be skipped."""
        return next(self._checks.ask(Check.substitute, error), None)

    @uncompiled
    def skip_failed_step(self) -> None:
        """Drop a step that raised: clear its gradients and restore `requires_grad`. For manual steps and loops."""
        step = self._step_buffer.steps[-1]
        for parameter, was_trainable in step.trainable:  # it may have toggled an optimizer
            parameter.requires_grad = was_trainable
        for optimizer in self._host.optimizers if step.losses or step.unread_losses else ():
            optimizer.zero_grad()
        self._updates.gate.skip_failed(step)

    def _look_for_failed_device(self, error: Exception) -> None:
        if devices.is_failed_assertion(error, self._host.device) or devices.failure_of(self._host.device):
            self._has_device_failed = True
            self._on_device_failure()

    def _diagnose(self, error: Exception, step: Step | None) -> Finding | None:
        finding = self._checks.explain(error, step, has_device_failed=self._has_device_failed)
        if finding is None or self._policy.ignores(finding):
            return None
        is_about_values = finding.kind in NONFINITE_KINDS and step is not None
        if is_about_values and self._policy.protects_from(finding):
            self._reporter.supervisor.attempt("putting buffers back", self._step_buffer.restore_buffers)
        finding = self._reporter.in_context(finding)
        if step is None or not is_about_values:
            return finding
        when = "after an update of its own" if step.updates else "before its update"
        return with_state(finding, self._reporter.scan(), [f"the step failed {when}"], is_untouched=not step.updates)
