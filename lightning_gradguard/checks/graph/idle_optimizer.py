"""`optimizer_without_gradients` where no scaler raises: why an optimizer has none, and whether that is on purpose."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.graph import cut_findings, idle_findings
from lightning_gradguard.checks.graph.missing_grads import LASTING, MissingGradCheck
from lightning_gradguard.checks.roles import Check, Findings
from lightning_gradguard.finding import Finding, with_notes
from lightning_gradguard.gate.update import Update
from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.monitor.norms import read_norms
from lightning_gradguard.replay.replayer import NotRun
from lightning_gradguard.replay.step import Step
from lightning_gradguard.source.conditions import is_backward
from lightning_gradguard.support import words
from lightning_gradguard.trace.gradients import Gradients, Handling
from lightning_gradguard.trace.graph import leaves_of
from lightning_gradguard.trace.tracer import GraphTooLarge

KIND = "optimizer_without_gradients"


@dataclass
class _Idleness:
    """What live steps have shown of an optimizer that steps with no gradients."""

    update: Update
    norms: list[float]  # of the weights, when it began
    steps: int = 0
    reported: bool = False
    has_evidence: bool = False  # of a mistake: gradients were lost or wasted, or it was toggled off
    observer: Gradients | None = None
    handling: Handling | None = None


class IdleOptimizerCheck(Check):
    """Reports an optimizer that keeps stepping without gradients, unless its weights move or it may start later."""

    name, has_suspicions = "the check for idle optimizers", True

    def __init__(self, context: Context, cuts: MissingGradCheck) -> None:
        self._context, self._follower, self._cuts = context, context.follower, cuts
        self._host, self._index = context.host, context.module_index
        self._idle: dict[int, _Idleness] = {}
        self._have_trained: set[int] = set()

    def begin_step(self, step: Step) -> None:
        for index, idle in self._idle.items():
            is_due = idle.steps == LASTING - 1 or (idle.steps == 1 and index not in self._have_trained)
            if is_due and (tracer := self._follower.request(through_backward=True)) is not None:
                idle.observer = Gradients(idle.update.optimizer, self._index.ownership)
                tracer.observers.append(idle.observer)

    def after_backward(self, loss: Tensor) -> None:
        for idle in self._idle.values():
            if idle.steps < LASTING:
                held = {id(parameter) for each in self._host.optimizers for parameter in parameters_of(each)}
                idle.has_evidence |= any(p.grad is not None for p in parameters_of(idle.update.optimizer))
                with contextlib.suppress(GraphTooLarge):
                    idle.has_evidence |= held.isdisjoint(map(id, leaves_of([loss])))

    def before_update(self, update: Update) -> None:
        stats, host = update.stats, self._host
        if stats is None or not update.steps or host.sharded or (host.automatic and not update.steps[-1].losses):
            return
        if not stats.is_empty:
            if self._idle or update.index not in self._have_trained:
                self._have_trained.add(update.index)
                self._idle.pop(update.index, None)
        elif not _is_placeholder(update.optimizer, len(self._index.parameters)):
            if (idle := self._idle.get(update.index)) is None:
                idle = self._idle[update.index] = _Idleness(update, self._norms(update.optimizer))
            idle.update, idle.steps, self.watching = update, idle.steps + 1, True
            own = set(map(id, parameters_of(update.optimizer)))
            idle.has_evidence |= not self._index.names_of(parameters_of(update.optimizer)) or any(
                id(p) in own and was and not p.requires_grad for p, was in update.steps[-1].trainable
            )

    def end_batch(self) -> Findings:
        findings: list[Finding] = []
        self.watching = bool(self._idle)
        for idle in self._idle.values():
            if idle.observer is not None and self._follower.has_followed:
                idle.handling = idle.observer.handling
            idle.observer = None
            is_due = idle.steps == LASTING and (idle.has_evidence or not self._have_trained)
            if is_due and not self._is_excused(idle) and not self._may_end(idle):
                findings.append(self._finding(idle, idle.handling, replayed=False))
        return findings

    def end_fit(self) -> Iterator[Finding]:
        for index, idle in self._idle.items():
            if index in self._have_trained or self._is_excused(idle):
                continue
            context, step, replayed = self._context, idle.update.steps[-1], None
            if idle.steps >= LASTING and idle.handling is None and context.replayer.may_audit(KIND, step):
                replayed = context.replayer.search(KIND, handling_of, context, step, idle.update.optimizer)
                idle.handling = replayed or None
            if idle.steps >= LASTING or (idle.has_evidence and idle.steps > 1):
                finding = self._finding(idle, idle.handling, replayed=bool(replayed))
                if isinstance(replayed, NotRun):
                    finding = with_notes(finding, f"what became of its gradients could not be tried: {replayed.reason}")
                if not (self._may_end(idle) if idle.has_evidence else self._may_await_turn(idle)):
                    yield finding
                elif idle.steps >= LASTING:
                    yield cut_findings.as_phase(finding)

    def _norms(self, optimizer: Optimizer) -> list[float]:
        return read_norms([*parameters_of(optimizer), *self._index.unheld(self._host.optimizers)])[0]

    def _is_excused(self, idle: _Idleness) -> bool:
        """Return whether the optimizer is reported already, is explained by a cut, or has weights that move.

        Those are trained by other means: in hooks, through master copies, or by another optimizer.
        """
        update = idle.update
        return idle.reported or self._cuts.accounts_for(update.index) or self._norms(update.optimizer) != idle.norms

    def _may_end(self, idle: _Idleness) -> bool:
        if idle.update.index in self._have_trained:
            return False
        has_no_backward = idle.handling is not None and not idle.handling.backwards
        if has_no_backward and self._context.may_come_later(is_backward, idle.update.site):
            return True
        stacks = [idle.update.site, *([idle.handling.cleared, idle.handling.frozen] if idle.handling else [])]
        return any(self._context.variability(stack) != "fixed" for stack in stacks if stack)

    def _may_await_turn(self, idle: _Idleness) -> bool:
        """Return whether the program may start to train an optimizer later, whose gradients were not seen lost."""
        context, site = self._context, idle.update.site
        if not any(parameter.requires_grad for parameter in parameters_of(idle.update.optimizer)):
            return context.may_come_later(_may_unfreeze, site)
        return self._may_end(idle) or context.may_come_later(stack=site)

    def _finding(self, idle: _Idleness, handling: Handling | None, *, replayed: bool) -> Finding:
        update, idle.reported = idle.update, True
        finding = idle_findings.without_cut(
            self._context.locator, update.optimizer, update.index, update.site, handling
        )
        lasted = f"it has been so for {words.counted(idle.steps, 'step')}"
        finding = with_notes(finding, lasted, f'if this is meant: `ignore=["{KIND}"]`')
        finding = dataclasses.replace(
            finding, severity="warning", certainty=finding.certainty if replayed else "observed"
        )
        return update.steps[-1].moment.stamp(finding)


def _may_unfreeze(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and node.attr in ("requires_grad", "requires_grad_", "unfreeze")


def _is_placeholder(optimizer: Optimizer, in_module: int) -> bool:
    """Return whether an optimizer is a dummy: Lightning's stand-in for none, or a library's that counts steps."""
    parameters = parameters_of(optimizer)
    if not any(parameter.requires_grad or isinstance(parameter, nn.Parameter) for parameter in parameters):
        return True
    return (
        in_module <= 1
        and len(parameters) == 1
        and not nn.parameter.is_lazy(parameters[0])
        and parameters[0].numel() <= 1
    )


def handling_of(context: Context, step: Step, optimizer: Optimizer, *, scale: float = 1.0) -> Handling | NotRun:
    """Replay a step, and return what happened to an optimizer's gradients."""
    with context.replayer.open(step) as stage:
        gradients = Gradients(optimizer)
        stage.observe(gradients)
        stage.stand_ins.loss_scale = scale
        error = stage.run(hooks=True)
    # What a replay has not reached is no evidence that the step does not do it.
    return gradients.handling if error is None or gradients.has_stepped else NotRun.after(error)
