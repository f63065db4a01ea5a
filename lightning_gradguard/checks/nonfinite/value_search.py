"""Replays that trace a non-finite value back to where it began."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard.checks.nonfinite import value_findings
from lightning_gradguard.checks.nonfinite.experiments import harmful_rows, nonfinite_rows, triage
from lightning_gradguard.core.update import PendingUpdate
from lightning_gradguard.finding import Certainty, Finding, with_evidence, with_notes
from lightning_gradguard.records.lookup import with_records
from lightning_gradguard.replay.replayer import Replayer
from lightning_gradguard.replay.stage import stop
from lightning_gradguard.replay.step import Step
from lightning_gradguard.support.nested import nonfinite_fields
from lightning_gradguard.trace.doubts import Doubts
from lightning_gradguard.trace.provenance import Provenance
from lightning_gradguard.trace.spoilage import Harm, Spoilage

DID_NOT_RECUR = (
    "it did not recur with the same inputs, which points at a race, at the hardware, or at state outside the module"
)
_COMPILED = "it did not recur when the step ran uncompiled, which points at a difference in the compiled kernels"
_SWAPPED = "the step looked at the value, and went on with a loss that has no graph; torch's error is only the result"
_TOO_LARGE = "the replay could not get the other ranks' shards, which it does only for a small model"
_GUESSED = "the replay could not get the other ranks' part of a collective, and used this rank's own"


def suspects(steps: Sequence[Step]) -> Sequence[Step]:
    """The first step with a bad loss, or else all of them."""
    return [step for step in steps if step.has_bad_loss][:1] or steps


def locate(replayer: Replayer, update: PendingUpdate, *, scale: float, together: bool) -> Finding | None:
    """The cause of a non-finite loss or gradient in an update's steps; None if no replay of them fails."""
    if replayer.host.sharded:  # all ranks must run the same replays, whatever each of them finds
        findings = [found for step in update.steps if (found := cause_in(replayer, step, update, scale, hooks=False))]
        return min(findings, key=lambda finding: finding.certainty == "unlocated", default=None)
    steps = [step for step in suspects(update.steps) if replayer.why_not(step, together=together) is None]
    # The user's hooks may repair a gradient or spoil one, so they run only if the step alone is sound.
    for hooks in (False, True) if replayer.host.has_gradient_hooks else (False,):
        for step in steps:
            if (finding := cause_in(replayer, step, update, scale, hooks=hooks)) is not None:
                return finding
    return None


def cause_in(
    replayer: Replayer, step: Step, update: PendingUpdate, scale: float, *, hooks: bool, triages: bool = True
) -> Finding | None:
    """Replay one step; None if it does not fail."""
    optimizer = update.optimizer
    with replayer.open(step) as stage:
        provenance = Provenance(stage.places, stage.rows(replayer.layout_of(step)))
        found = (lambda: None) if replayer.host.sharded else stop
        spoilage = Spoilage(
            stage.tracer, provenance, [optimizer], found, at_loss=step.has_bad_loss, borrowed=update.borrowed
        )
        stage.observe(provenance, spoilage)
        stage.stand_ins.loss_scale = scale
        if (error := stage.run(hooks=hooks)) is not None:
            replayer.failure = f"the replay raised {type(error).__name__} instead"  # its text may quote data
        elif spoilage.harm is None:
            stage.finish(spoilage.inspect_gradients)
        # A loss that fails only in the replay shows that the replay is not the step that failed.
        unfaithful = bool(step.losses) and not step.has_bad_loss and not spoilage.reported_loss_was_finite
        guessed, ops = stage.collectives.guessed, len(stage.tracer.ops)
    if guessed and replayer.host.sharded and not (spoilage.harm and _is_in_batch(spoilage.harm)):
        replayer.failure = _TOO_LARGE  # so the weights were not the model's
        return None
    if spoilage.harm is None or unfaithful:
        return None
    tries_rows = triages and not (hooks or update.borrowed or guessed)
    finding = explain(replayer, spoilage.harm, step, optimizer, replayed=True, ops=ops if tries_rows else None)
    if guessed and finding.kind != "nonfinite_input":
        return with_evidence(with_notes(finding, _GUESSED), guessed=True)
    return finding


def _is_in_batch(harm: Harm) -> bool:
    return harm.cause.place is not None and harm.cause.place.role == "batch field"


def explain(
    replayer: Replayer, harm: Harm, step: Step, optimizer: Optimizer | None, *, replayed: bool, ops: int | None = None
) -> Finding:
    """With its rows and records. Given the number of ``ops`` in the step, it is triaged too."""
    certainty: Certainty = "reproduced" if replayed else "observed"
    finding = value_findings.finding_for(harm.cause, harm.reached, replayer.locator, certainty)
    if "field" in finding.evidence:
        with replayer.experiment():
            rows = harmful_rows(replayer, step, optimizer, finding.evidence["field"])
            finding = dataclasses.replace(finding, samples=rows)
    if ops is not None and finding.certainty != "unlocated":
        finding = triage(replayer, step, optimizer, finding, ops)
    return step.moment.stamp(with_records(replayer, step, finding, is_spoiled))


def is_spoiled(field: Tensor) -> Tensor:
    return ~field.isfinite()


def unlocated(replayer: Replayer, steps: Sequence[Step], why: str | None) -> Finding:
    step = next((step for step in steps if step.has_bad_loss), steps[-1] if steps else None)
    if why is None:
        why = _COMPILED if replayer.host.compiled else DID_NOT_RECUR
    fields = [] if step is None else list(nonfinite_fields(step.batch))
    finding = value_findings.unlocated(step is None or not step.has_bad_loss, why, fields)
    return finding if step is None else step.moment.stamp(finding)


def behind_exception(replayer: Replayer, step: Step, error: Exception, *, lost_graph: bool) -> Finding | None:
    """The non-finite value that made the step raise, if one did; with ``lost_graph``, that made it drop its loss."""
    with replayer.open(step) as stage:
        provenance = Provenance(stage.places, stage.rows(replayer.layout_of(step)))
        doubts = Doubts(provenance)
        stage.observe(provenance, doubts)
        again = stage.run()
        cause = doubts.cause_of(again) if again is not None and type(again) is type(error) else None
    if lost_graph and doubts.tested is not None:
        finding = explain(replayer, Harm(doubts.tested, "a test that gave up the loss"), step, None, replayed=True)
        return with_notes(finding, _SWAPPED)
    if lost_graph or cause is None:
        return None
    return explain(replayer, Harm(cause, "a check that raised"), step, None, replayed=True)


def bad_batches(
    replayer: Replayer, update: PendingUpdate, cause: Finding, known: Step | None, *, any_bad_loss: bool
) -> Iterator[Finding]:
    """A finding for each of an update's steps that fails in the way of ``cause``, which is about the ``known`` one."""
    for step in update.steps:
        if step is known or step.failure is not None:
            yield step.failure or cause
        elif (step.has_bad_loss or not any_bad_loss) and (cause.samples or "field" in cause.evidence):
            finding = replayer.search(cause.kind, _bad_batch, replayer, step, update, cause)
            yield from [finding] if finding is not None and finding.certainty != "unlocated" else []


def _bad_batch(replayer: Replayer, step: Step, update: PendingUpdate, cause: Finding) -> Finding | None:
    """With no replay, if the batch leaves no doubt."""
    fields = list(nonfinite_fields(step.batch))
    if step.has_bad_loss and fields == [cause.evidence.get("field")]:
        rows = nonfinite_rows(step.batch, replayer.layout_of(step)).get(fields[0], ())
        if len(rows) <= 1 or replayer.why_not(step) is not None:
            finding = dataclasses.replace(cause, samples=rows, records=())
            return step.moment.stamp(with_records(replayer, step, finding, is_spoiled))
    return None if replayer.why_not(step) else cause_in(replayer, step, update, 1.0, hooks=False, triages=False)
