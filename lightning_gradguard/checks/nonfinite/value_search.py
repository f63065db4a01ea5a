"""Replays that trace a non-finite value back to where it began."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.nonfinite import value_findings
from lightning_gradguard.checks.nonfinite.experiments import (
    NarrowTypes,
    Trace,
    nonfinite_rows,
    triage,
    with_harmful_rows,
)
from lightning_gradguard.finding import Certainty, Finding, with_evidence, with_notes
from lightning_gradguard.gate.update import Update
from lightning_gradguard.records.lookup import with_records
from lightning_gradguard.replay.replayer import NotRun
from lightning_gradguard.replay.stage import stop
from lightning_gradguard.replay.step import Step
from lightning_gradguard.support.nested import nonfinite_fields
from lightning_gradguard.trace.error_causes import ErrorCauseTracker
from lightning_gradguard.trace.nonfinite import Harm, NonFiniteDetector
from lightning_gradguard.trace.provenance import Provenance
from lightning_gradguard.trace.ranges import is_same_failure

DID_NOT_RECUR = (
    "it did not recur with the same inputs, which points at a race, at the hardware, or at state outside the module"
)
_COMPILED = "it did not recur when the step ran uncompiled, which points at a difference in the compiled kernels"
_SWAPPED = "the step looked at the value, and went on with a loss that has no graph; torch's error is only the result"
_TOO_LARGE = "the replay could not get the other ranks' shards, which it does only for a small model"
_GUESSED = "the replay could not get the other ranks' part of a collective, and used this rank's own"


def suspects(steps: Sequence[Step]) -> Sequence[Step]:
    """Return the steps to replay: the first with a non-finite loss, or else all of them."""
    return [step for step in steps if step.has_bad_loss][:1] or steps


def locate(context: Context, update: Update, *, scale: float, together: bool) -> Finding | NotRun | None:
    """Find the cause of a non-finite loss or gradient in an update's steps. Return None if no replay of them fails."""
    results: list[Finding | NotRun | None] = []
    if context.host.replays_together:  # all ranks must run the same replays, whatever each of them finds
        results = [cause_in(context, step, *_targets(update), scale, hooks=False) for step in update.steps]
        if findings := [result for result in results if isinstance(result, Finding)]:
            return min(findings, key=lambda finding: finding.certainty == "unlocated")
    else:
        steps = [step for step in suspects(update.steps) if context.replayer.why_not(step, together=together) is None]
        # The user's hooks may repair a gradient or spoil one, so they run only if the step alone is sound.
        for hooks in (False, True) if context.host.has_gradient_hooks else (False,):
            for step in steps:
                results.append(cause_in(context, step, *_targets(update), scale, hooks=hooks))
                if results[-1]:
                    return results[-1]
    return next((result for result in results if result is not None), None)


def cause_in(
    context: Context,
    step: Step,
    optimizer: Optimizer | None,
    parameters: Sequence[Tensor],
    scale: float,
    *,
    hooks: bool,
    triages: bool = True,
) -> Finding | NotRun | None:
    """Replay one step, and trace the first non-finite value that reaches the loss or a gradient, if any does.

    The gradients are the optimizer's, and those of any further ``parameters``.
    """
    with context.replayer.open(step) as stage:
        provenance = Provenance(stage.places, stage.rows(context.replayer.layout_of(step)))
        found = (lambda: None) if context.host.replays_together else stop
        detector = NonFiniteDetector(
            stage.tracer,
            provenance,
            [] if optimizer is None else [optimizer],
            found,
            at_loss=step.has_bad_loss,
            model_parameters=parameters,
        )
        stage.observe(provenance, detector, types := NarrowTypes())
        stage.stand_ins.loss_scale = scale
        if (error := stage.run(hooks=hooks)) is None and detector.harm is None:
            stage.finish(detector.inspect_gradients)
        # A loss that fails only in the replay shows that the replay is not the step that failed.
        unfaithful = bool(step.losses) and not step.has_bad_loss and not detector.reported_loss_was_finite
        guessed, ops = stage.collectives.guessed, len(stage.tracer.ops)
    if guessed and context.host.replays_together and not (detector.harm and _is_in_batch(detector.harm)):
        return NotRun(_TOO_LARGE)  # so the weights were not the model's
    if detector.harm is None or unfaithful:
        return None if error is None else NotRun.after(error)
    trace = Trace(ops, types.has_seen_any) if triages and not (hooks or parameters or guessed) else None
    finding = explain(context, detector.harm, step, optimizer, replayed=True, trace=trace)
    if guessed and finding.kind != "nonfinite_input":
        return with_evidence(with_notes(finding, _GUESSED), guessed=True)
    return finding


def _targets(update: Update) -> tuple[Optimizer, Sequence[Tensor]]:
    return update.optimizer, update.model_parameters


def _is_in_batch(harm: Harm) -> bool:
    return harm.cause.place is not None and harm.cause.place.role == "batch field"


def explain(
    context: Context, harm: Harm, step: Step, optimizer: Optimizer | None, *, replayed: bool, trace: Trace | None = None
) -> Finding:
    """Build the finding on a non-finite value, with its rows and records. Given a ``trace``, run `triage` too."""
    certainty: Certainty = "reproduced" if replayed else "observed"
    finding = value_findings.finding_for(harm.cause, harm.reached, context.locator, certainty)
    if "field" in finding.evidence:
        finding = with_harmful_rows(context, step, optimizer, finding)
        finding = value_findings.with_whole_columns(finding, step.batch, context.replayer.layout_of(step))
    if trace is not None and finding.certainty != "unlocated":
        finding = triage(context, step, optimizer, finding, trace)
    return step.moment.stamp(with_records(context.replayer, step, finding, is_spoiled))


def is_spoiled(field: Tensor) -> Tensor:
    return ~field.isfinite()


def unlocated(context: Context, steps: Sequence[Step], why: str | None) -> Finding:
    step = next((step for step in steps if step.has_bad_loss), steps[-1] if steps else None)
    if why is None:
        why = _COMPILED if context.host.compiled else DID_NOT_RECUR
    fields = [] if step is None else list(nonfinite_fields(step.batch))
    finding = value_findings.unlocated(step is None or not step.has_bad_loss, why, fields)
    return finding if step is None else step.moment.stamp(finding)


def behind_exception(context: Context, step: Step, error: Exception, *, lost_graph: bool) -> Finding | None:
    """Return a finding on the non-finite value that made the step raise or, with ``lost_graph``, drop its loss."""
    with context.replayer.open(step) as stage:
        provenance = Provenance(stage.places, stage.rows(context.replayer.layout_of(step)))
        causes = ErrorCauseTracker(provenance)
        stage.observe(provenance, causes)
        again = stage.run()
        cause = causes.cause_of(again) if again is not None and is_same_failure(again, error) else None
    if lost_graph and causes.tested is not None:
        finding = explain(context, Harm(causes.tested, "a test that gave up the loss"), step, None, replayed=True)
        return with_notes(finding, _SWAPPED)
    if lost_graph or cause is None:
        return None
    return explain(context, Harm(cause, "a check that raised"), step, None, replayed=True)


def bad_batches(
    context: Context, update: Update, cause: Finding, known: Step | None, *, any_bad_loss: bool
) -> Iterator[Finding]:
    """Yield a finding for each of an update's steps that fails as in ``cause``, the finding on the ``known`` step."""
    for step in update.steps:
        if step is known or step.failure is not None:
            yield step.failure or cause
        elif (step.has_bad_loss or not any_bad_loss) and (cause.samples or "field" in cause.evidence):
            finding = context.replayer.search(cause.kind, _bad_batch, context, step, update, cause)
            yield from [finding] if isinstance(finding, Finding) and finding.certainty != "unlocated" else []


def _bad_batch(context: Context, step: Step, update: Update, cause: Finding) -> Finding | NotRun | None:
    """Return the finding on one failing step. It is replayed only if its batch leaves doubt about the cause."""
    fields = list(nonfinite_fields(step.batch))
    if step.has_bad_loss and fields == [cause.evidence.get("field")]:
        rows = nonfinite_rows(step.batch, context.replayer.layout_of(step)).get(fields[0], ())
        if len(rows) <= 1 or context.replayer.why_not(step) is not None:
            finding = dataclasses.replace(cause, samples=rows, records=())
            return step.moment.stamp(with_records(context.replayer, step, finding, is_spoiled))
    return (
        None
        if context.replayer.why_not(step)
        else cause_in(context, step, *_targets(update), 1.0, hooks=False, triages=False)
    )
