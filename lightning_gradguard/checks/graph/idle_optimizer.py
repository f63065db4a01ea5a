"""Why an optimizer has no gradient at all, and whether that is on purpose."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lightning_gradguard.checks.graph import cut_search
from lightning_gradguard.checks.graph import idle_findings as check
from lightning_gradguard.engine.run import Run, Update
from lightning_gradguard.finding import Finding, with_notes
from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.replay.snapshot import Step
from lightning_gradguard.support import words
from lightning_gradguard.trace.gradients import Gradients, Handling
from lightning_gradguard.trace.graph import leaves_of
from lightning_gradguard.trace.stack import Stack


@dataclass
class Idleness:
    """What live steps have shown of an optimizer that steps with no gradients."""

    steps: int = 0
    ever_trained: bool = False
    reported: bool = False
    had_gradients: bool = False  # after a backward, though not at the step
    wasted_backward: bool = False  # one that reached no optimizer at all
    toggled_off: bool = False

    def note_update(self, update: Update, step: Step, *, idle: bool) -> None:
        if not idle:
            self.steps, self.ever_trained = 0, True
            self.had_gradients = self.wasted_backward = False
            return
        self.steps += 1
        own = {id(parameter) for parameter in parameters_of(update.optimizer)}
        self.toggled_off = any(id(p) in own and trainable and not p.requires_grad for p, trainable in step.trainable)

    def note_backward(self, run: Run, optimizer: Any, loss: Tensor) -> None:
        optimized = {id(parameter) for each in run.host.optimizers for parameter in parameters_of(each)}
        self.had_gradients |= any(parameter.grad is not None for parameter in parameters_of(optimizer))
        self.wasted_backward |= not any(id(leaf) in optimized for leaf in leaves_of([loss]))

    def is_due(self, lasting: int, *, at_end: bool) -> bool:
        return not self.reported and (self.steps == lasting or (at_end and self.steps > 0 and not self.ever_trained))


def explain_idle(run: Run, update: Update, step: Step, idleness: Idleness, *, certain: bool) -> Finding | None:
    """With no scaler to object. Unless ``certain``, an optimizer that may be waiting for its turn is left alone."""
    parameters = parameters_of(update.optimizer)
    if not any(parameter.requires_grad or isinstance(parameter, nn.Parameter) for parameter in parameters):
        return None  # Lightning's placeholder, for a module with no optimizer
    stale = not run.module_index.names_of(parameters)
    if not (certain or stale or idleness.had_gradients or idleness.wasted_backward or idleness.toggled_off):
        return None
    replayable = run.can_replay_and_go_on(step)
    if replayable and not stale and cut_search.trains_later(run, step, parameters):
        return None
    idleness.reported = True
    finding = without_cut(
        run, update.optimizer, update.site, handling_of(run, step, update.optimizer) if replayable else None
    )
    lasted = f"it has been so for {words.counted(idleness.steps, 'step')}"
    meant = 'if this is meant: `ignore=["optimizer_without_gradients"]`'
    return dataclasses.replace(with_notes(finding, lasted, meant), severity="warning")


def handling_of(run: Run, step: Step, optimizer: Any, *, scale: float = 1.0) -> Handling:
    """Replay a step, and see what became of an optimizer's gradients."""
    with run.sandbox.open(step) as stage:
        gradients = Gradients(optimizer)
        stage.observe(gradients)
        stage.stand_ins.loss_scale = scale
        stage.run(hooks=True)
    handlings = [*gradients.at_step, gradients.current]
    notable = (h for h in handlings if h.plain_backward or h.clip_while_scaled)
    return next(notable, handlings[0])


def without_cut(run: Run, optimizer: Any, site: Stack, handling: Handling | None) -> Finding:
    parameters = parameters_of(optimizer)
    names, origin = run.module_index.names_of(parameters), None
    reason: check.Reason
    if not names:
        reason = "stale"
    elif handling is not None and handling.cleared is not None:
        reason, origin = "cleared", run.locator.span(handling.cleared, "this sets its gradients to None")
    elif handling is not None and handling.frozen is not None:
        reason, origin = "toggled", run.locator.span(handling.frozen, "this freezes its parameters")
    elif not any(parameter.requires_grad for parameter in parameters):
        reason = "frozen"
    elif handling is not None and not handling.backwards:
        reason = "no backward"
    else:
        reason = "unreached"
    step = run.locator.related(site, "this step finds no gradients", "step")
    if reason == "no backward" and step:
        origin, step = dataclasses.replace(step[0], role="origin"), ()
    return check.finding_for(run.host.optimizers.index(optimizer), reason, names, origin, step)
