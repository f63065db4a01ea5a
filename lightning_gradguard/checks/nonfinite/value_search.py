"""Replays that trace a non-finite value back to where it began."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from torch.optim import Optimizer

from lightning_gradguard.checks.nonfinite import value_findings
from lightning_gradguard.checks.nonfinite.experiments import harmful_rows, triage
from lightning_gradguard.core.update import PendingUpdate
from lightning_gradguard.finding import Finding, with_evidence, with_notes
from lightning_gradguard.replay.replayer import Replayer
from lightning_gradguard.replay.stage import stop
from lightning_gradguard.replay.step import Step
from lightning_gradguard.support import words
from lightning_gradguard.support.nested import nonfinite_fields
from lightning_gradguard.trace.doubts import Doubts
from lightning_gradguard.trace.provenance import Provenance
from lightning_gradguard.trace.spoilage import Harm, Spoilage

DID_NOT_RECUR = (
    "it did not recur with the same inputs, which points at a race, at the hardware, or at state outside the module"
)
_COMPILED = "it did not recur when the step ran uncompiled, which points at a difference in the compiled kernels"
_GUESSED = "the replay could not get the other ranks' part of a collective, and used this rank's own"


def suspects(steps: Sequence[Step]) -> Sequence[Step]:
    """The first step with a bad loss, or else all of them."""
    return [step for step in steps if step.has_bad_loss][:1] or steps


def locate(replayer: Replayer, update: PendingUpdate, *, scale: float, together: bool) -> Finding | None:
    """The cause of a non-finite loss or gradient in an update's steps; None if no replay of them fails."""
    if replayer.host.sharded:  # all ranks must run the same replays, whatever each of them finds
        findings = [found for step in update.steps if (found := _replay(replayer, step, update, scale, hooks=False))]
        return min(findings, key=lambda finding: finding.certainty == "unlocated", default=None)
    steps = [step for step in suspects(update.steps) if replayer.why_not(step, together=together) is None]
    # The user's hooks may repair a gradient or spoil one, so they run only if the step alone is sound.
    for hooks in (False, True) if replayer.host.has_gradient_hooks else (False,):
        for step in steps:
            if (finding := _replay(replayer, step, update, scale, hooks=hooks)) is not None:
                return finding
    return None


def _replay(replayer: Replayer, step: Step, update: PendingUpdate, scale: float, *, hooks: bool) -> Finding | None:
    optimizer = update.optimizer
    with replayer.open(step) as stage:
        provenance = Provenance(stage.places, stage.rows())
        found = (lambda: None) if replayer.host.sharded else stop
        spoilage = Spoilage(
            stage.tracer, provenance, [optimizer], found, at_loss=step.has_bad_loss, borrowed=update.borrowed
        )
        stage.observe(provenance, spoilage)
        stage.stand_ins.loss_scale = scale
        if (error := stage.run(hooks=hooks)) is not None:
            replayer.failure = f"the replay raised {type(error).__name__} instead: {words.first_line(error)}"
        elif spoilage.harm is None:
            stage.finish(spoilage.inspect_gradients)
        # A loss that fails only in the replay shows that the replay is not the step that failed.
        unfaithful = bool(step.losses) and not step.has_bad_loss and not spoilage.reported_loss_was_finite
        guessed, ops = stage.collectives.guessed, len(stage.tracer.ops)
    if spoilage.harm is None or unfaithful:
        return None
    finding = explain(replayer, spoilage.harm, step, optimizer, replayed=True)
    if guessed and finding.kind != "nonfinite_input":
        return with_evidence(with_notes(finding, _GUESSED), guessed=True)
    if (
        finding.certainty != "unlocated"
        and not (hooks or update.borrowed)
        and (seen := triage(replayer, step, optimizer, finding, ops))
    ):
        return with_evidence(finding, triage="; ".join(seen))
    return finding


def explain(replayer: Replayer, harm: Harm, step: Step, optimizer: Optimizer | None, *, replayed: bool) -> Finding:
    finding = value_findings.finding_for(
        harm.cause, harm.reached, replayer.locator, "reproduced" if replayed else "observed"
    )
    if finding.kind == "nonfinite_input":
        with replayer.experiment():
            finding = dataclasses.replace(
                finding, samples=harmful_rows(replayer, step, optimizer, finding.evidence["field"])
            )
    return step.moment.stamp(finding)


def unlocated(replayer: Replayer, steps: Sequence[Step], why: str | None) -> Finding:
    step = next((step for step in steps if step.has_bad_loss), steps[-1] if steps else None)
    if why is None:
        why = _COMPILED if replayer.host.compiled else DID_NOT_RECUR
    fields = [] if step is None else list(nonfinite_fields(step.batch))
    finding = value_findings.unlocated(step is None or not step.has_bad_loss, why, fields)
    return finding if step is None else step.moment.stamp(finding)


def behind_exception(replayer: Replayer, step: Step, error: Exception) -> Finding | None:
    """The non-finite value that made the step raise, if one did."""
    with replayer.open(step) as stage:
        provenance = Provenance(stage.places, stage.rows())
        doubts = Doubts(provenance)
        stage.observe(provenance, doubts)
        again = stage.run()
        cause = doubts.cause_of(again) if again is not None and type(again) is type(error) else None
    return None if cause is None else explain(replayer, Harm(cause, "a check that raised"), step, None, replayed=True)
