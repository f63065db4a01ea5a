"""The search for the op that cuts parameters off from the loss, and the test for a deliberate stop-gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.graph import cut_findings
from lightning_gradguard.finding import Certainty, Finding
from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.replay.step import Step
from lightning_gradguard.source.stack import Frame, Locator
from lightning_gradguard.support.ownership import in_package
from lightning_gradguard.support.tensors import floats_of
from lightning_gradguard.trace.cuts import Cut, Cuts, Escape, Flow, Loss, Nudge

_MOST_EXPERIMENTS = 8
_TWIN_SIMILARITY = 0.9


@dataclass
class GraphCut:
    """A cut in the graph, with the parameters that get no gradient because of it."""

    cut: Cut
    parameters: list[Tensor]
    exit_name: str | None = None  # the call by which the value left torch, if it came back from there

    def finding(self, locator: Locator, *, replayed: bool = True) -> Finding:
        names = locator.module_index.names_of(self.parameters)
        certainty: Certainty = "reproduced" if replayed else "observed" if self.exit_name is None else "suspected"
        return cut_findings.finding_for(self.cut, self.exit_name, names, locator, certainty)


Excuse = Callable[[GraphCut], bool]


def follow(context: Context, step: Step, suspects: Sequence[Tensor], escape: Escape | None = None) -> Cuts:
    with context.replayer.open(step) as stage:
        cuts = Cuts(stage.tracer, suspects, (), context.module_index.ownership)
        stage.observe(*([] if escape is None else [Nudge(escape)]), cuts)
        stage.run()
        return cuts


def losses_for(context: Context, cuts: Cuts, optimizer: Optimizer | None) -> list[Loss]:
    """Return the losses that may be meant for an optimizer, likeliest first; for None, only the last loss."""
    if optimizer is None:
        return cuts.losses[-1:]
    optimized = {id(parameter) for each in context.host.optimizers for parameter in parameters_of(each)}
    turn = max((at for at, stepped in enumerate(cuts.steps) if stepped is optimizer), default=len(cuts.steps))
    before = [loss for loss in reversed(cuts.losses) if loss.steps_before <= turn]
    return sorted(before, key=lambda loss: bool(loss.leaves & optimized))


def graph_cuts(
    context: Context, cuts: Cuts, flow: Flow, skip: int, excuse: Excuse, exit_name: str | None = None
) -> list[GraphCut]:
    """Return a cut for each line that cuts off suspects, the widest first. ``skip`` is a bit mask of suspects."""
    lines: dict[object, tuple[Cut, int]] = {}
    for cut, bits in sorted(flow.severed.items(), key=lambda item: item[0].order):
        stack = cut_findings.blamed_call(cut)[0]
        frame = None if stack is None else stack.user_frame(context.module_index.ownership)
        frame = frame or (None if stack is None else next(filter(_is_not_torchs, stack.frames), None))
        key = (cut.name, cut.how) if frame is None else (frame.code, frame.position[0])
        first, so_far = lines.get(key, (cut, 0))
        lines[key] = first, so_far | bits & ~skip
    found = []
    for cut, bits in sorted(
        lines.values(), key=lambda line: (-line[1].bit_count(), is_stop_gradient(line[0]), -line[0].order)
    ):
        if bits & ~skip and not excuse(graph_cut := GraphCut(cut, cuts.members(bits & ~skip), exit_name)):
            found.append(graph_cut)
        skip |= bits
    return found


def _is_not_torchs(frame: Frame) -> bool:
    return not in_package(frame.code.co_filename, "torch", "lightning_gradguard")


def attached_anywhere(cuts: Cuts, losses: Sequence[Loss]) -> int:
    """Return a bit mask of the suspect parameters that the backward of any of these losses reaches."""
    leaves = set().union(*(loss.leaves for loss in losses))
    bits = sum(1 << index for index, parameter in enumerate(cuts.suspects) if id(parameter) in leaves)
    for loss in losses:
        bits |= loss.flow.attached
    return bits


def search(
    context: Context, step: Step, suspects: Sequence[Tensor], optimizer: Optimizer | None, excuse: Excuse
) -> tuple[list[GraphCut], Cuts]:
    cuts = follow(context, step, suspects)
    losses = losses_for(context, cuts, optimizer)
    reached = attached_anywhere(cuts, losses)
    escaped = [
        (escape, found)
        for escape in cuts.escapes.values()
        if (found := graph_cuts(context, cuts, escape.flow, reached, excuse, escape.name))
    ]
    # The value that leaves last is the likeliest to be the loss's.
    experiments = _Experiments(context, step, cuts, [escape for escape, _ in escaped[-_MOST_EXPERIMENTS:]])
    for loss in losses:
        direct = graph_cuts(context, cuts, loss.flow, reached, excuse)
        explained = {id(parameter) for graph_cut in direct for parameter in graph_cut.parameters}
        for escape, found in reversed(escaped):
            fresh = [s for s in found if any(id(parameter) not in explained for parameter in s.parameters)]
            if fresh and experiments.moves(escape, loss):
                direct += fresh
                explained.update(id(parameter) for graph_cut in fresh for parameter in graph_cut.parameters)
        if direct:
            return sorted(direct, key=lambda graph_cut: -len(graph_cut.parameters)), cuts
    return [], cuts


class _Experiments:
    """Replays that change a value where it leaves torch, to see whether it comes back in the loss."""

    def __init__(self, context: Context, step: Step, cuts: Cuts, allowed: list[Escape]) -> None:
        self._context, self._step, self._cuts, self._allowed = context, step, cuts, allowed
        self._losses: dict[int, list[float]] = {}

    def moves(self, escape: Escape, loss: Loss) -> bool:
        if not any(escape is allowed for allowed in self._allowed):
            return False
        position = next(index for index, each in enumerate(self._cuts.losses) if each is loss)
        baseline, nudged = float(loss.value.cpu().double().sum()), self._run_with(escape)
        if len(nudged) <= position or not abs(nudged[position] - baseline) > 0:
            return False
        control = self._run_with(None)  # kernels and outside state can move a loss by themselves
        return len(control) > position and abs(nudged[position] - baseline) > 10 * abs(control[position] - baseline)

    def _run_with(self, escape: Escape | None) -> list[float]:
        if id(escape) not in self._losses:
            losses = follow(self._context, self._step, (), escape).losses
            self._losses[id(escape)] = [float(loss.value.cpu().double().sum()) for loss in losses]
        return self._losses[id(escape)]


def is_stop_gradient(cut: Cut) -> bool:
    return cut.how == "no_grad" or cut.name in ("detach", "data")


def is_teacher(context: Context, graph_cut: GraphCut) -> bool:
    """Return whether the cut is a stop-gradient on a network in eval mode, or on a near copy of one that trains."""
    if not is_stop_gradient(graph_cut.cut) or graph_cut.exit_name is not None:
        return False
    module_index, stranded = context.module_index, set(map(id, graph_cut.parameters))
    names = module_index.names_of(graph_cut.parameters)
    others = [(name, p) for name, p in module_index.parameters.items() if id(p) not in stranded and p.requires_grad]
    if not any(module_index.owner_of(name).training for name in names):
        return any(module_index.owner_of(name).training for name, _ in others)
    largest = floats_of(max(graph_cut.parameters, key=lambda parameter: parameter.numel()))
    with torch.no_grad():
        trained = {id(parameter) for optimizer in context.host.optimizers for parameter in parameters_of(optimizer)}
        twins = [
            values
            for _, p in others
            if id(p) in trained and (values := floats_of(p)) is not None and largest is not None
        ]
        return any(_similarity(largest, values) > _TWIN_SIMILARITY for values in twins)


def _similarity(first: Any, second: Tensor) -> float:
    if first.shape != second.shape or first.numel() < 8 or first.is_complex() or second.is_complex():
        return 0
    pair = torch.stack([first.flatten().float(), second.flatten().float().to(first.device)])
    return float(torch.corrcoef(pair)[0, 1])
