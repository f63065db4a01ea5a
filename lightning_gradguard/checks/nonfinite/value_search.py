"""Replays that trace a non-finite value back to where it began."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from lightning_gradguard.checks.nonfinite import value_findings as nonfinite
from lightning_gradguard.checks.nonfinite.experiments import harmful_rows, triage
from lightning_gradguard.engine.run import Run
from lightning_gradguard.finding import Finding, with_notes
from lightning_gradguard.replay.sandbox import stop
from lightning_gradguard.replay.snapshot import Step
from lightning_gradguard.support import words
from lightning_gradguard.support.nested import nonfinite_fields
from lightning_gradguard.trace.doubts import Doubts
from lightning_gradguard.trace.provenance import Provenance
from lightning_gradguard.trace.spoilage import Harm, Spoilage

GRADIENT_HOOKS = ("on_before_backward", "on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping")
DID_NOT_RECUR = (
    "it did not recur with the same inputs, which points at a race, at the hardware, or at state outside the module"
)
_COMPILED = "it did not recur when the step ran uncompiled, which points at a difference in the compiled kernels"
_GUESSED = "the replay could not get the other ranks' part of a collective, and used this rank's own"


def has_bad_loss(step: Step) -> bool:
    return not all(map(math.isfinite, step.losses))


def locate(run: Run, steps: Sequence[Step], optimizer: Any, *, scale: float = 1.0) -> Finding | None:
    """The cause of a non-finite loss or gradient in these steps; None if no replay of them fails."""
    if run.host.sharded:  # all ranks must run the same replays, whatever each of them finds
        findings = [finding for step in steps if (finding := _replay(run, step, optimizer, scale, hooks=False))]
        return min(findings, key=lambda finding: finding.certainty == "unlocated", default=None)
    # The user's hooks may repair a gradient or spoil one, so they run only if the step alone is sound.
    for hooks in (False, True) if run.host.has_hooks(*GRADIENT_HOOKS) else (False,):
        for step in [step for step in steps if has_bad_loss(step)][:1] or steps:
            if (finding := _replay(run, step, optimizer, scale, hooks=hooks)) is not None:
                return finding
    return None


def _replay(run: Run, step: Step, optimizer: Any, scale: float, *, hooks: bool) -> Finding | None:
    with run.sandbox.open(step) as stage:
        provenance = Provenance(stage.places, stage.rows())
        found = (lambda: None) if run.host.sharded else stop
        spoilage = Spoilage(stage.tracer, provenance, [optimizer], found, at_loss=has_bad_loss(step))
        stage.observe(provenance, spoilage)
        stage.stand_ins.loss_scale = scale
        if (error := stage.run(hooks=hooks)) is not None:
            run.replay_failure = f"the replay raised {type(error).__name__} instead: {words.first_line(error)}"
        elif spoilage.harm is None:
            stage.finish(spoilage.inspect_gradients)
        # A loss that fails only in the replay shows that the replay is not the step that failed.
        unfaithful = bool(step.losses) and not has_bad_loss(step) and not spoilage.reported_loss_was_finite
        guessed, ops = stage.collectives.guessed, len(stage.tracer.ops)
    if spoilage.harm is None or unfaithful:
        return None
    finding = explain(run, spoilage.harm, step, optimizer, replayed=True)
    if guessed and finding.kind != "nonfinite_input":
        return dataclasses.replace(with_notes(finding, _GUESSED), evidence=finding.evidence | {"guessed": True})
    if finding.certainty != "unlocated" and not hooks and (seen := triage(run, step, optimizer, finding, ops)):
        return dataclasses.replace(finding, evidence=finding.evidence | {"triage": "; ".join(seen)})
    return finding


def explain(run: Run, harm: Harm, step: Step, optimizer: Any, *, replayed: bool) -> Finding:
    finding = nonfinite.finding_for(harm.cause, harm.reached, run.locator, "reproduced" if replayed else "observed")
    if finding.kind == "nonfinite_input":
        finding = dataclasses.replace(finding, samples=harmful_rows(run, step, optimizer, finding.evidence["field"]))
    return run.stamp(finding, step.moment)


def unlocated(run: Run, steps: Sequence[Step], why: str | None) -> Finding:
    step = next(filter(has_bad_loss, steps), steps[-1] if steps else None)
    if why is None:
        why = _COMPILED if run.host.compiled else DID_NOT_RECUR
    fields = [] if step is None else list(nonfinite_fields(step.batch))
    finding = nonfinite.unlocated(step is None or not has_bad_loss(step), why, fields)
    return run.stamp(finding, None if step is None else step.moment)


def behind_exception(run: Run, step: Step, error: Exception) -> Finding | None:
    """The non-finite value that made the step raise, if one did."""
    with run.sandbox.open(step) as stage:
        provenance = Provenance(stage.places, stage.rows())
        doubts = Doubts(provenance)
        stage.observe(provenance, doubts)
        again = stage.run()
        cause = doubts.cause_of(again) if again is not None and type(again) is type(error) else None
    return None if cause is None else explain(run, Harm(cause, "a check that raised"), step, None, replayed=True)
