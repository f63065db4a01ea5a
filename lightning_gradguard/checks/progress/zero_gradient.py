"""`zero_gradient`: gradients reach some parameters, but are exactly 0 for good."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.nonfinite.dropped import DroppedLossCheck
from lightning_gradguard.checks.roles import Check, Findings
from lightning_gradguard.checks.wording import as_suspicion, with_ignore_note
from lightning_gradguard.finding import Finding
from lightning_gradguard.monitor.history import Entry
from lightning_gradguard.monitor.norms import read_norms
from lightning_gradguard.replay.step import Step
from lightning_gradguard.support import words
from lightning_gradguard.trace.zeros import Zeroing, Zeros

KIND = "zero_gradient"

# Updates until a step is followed, and until a verdict. An op that is flat everywhere needs only the first.
_SUSPICIOUS, _LASTING = 12, 48
_LOOK_AGAIN = 10  # times as long
_EARLY = 10  # updates, within which a gradient that vanishes counts as never having been there
_MOST_FOLLOWED = 8  # batches, in search of a backward pass that reaches the suspects
_PART, _WHOLE = 0.1, 0.9  # shares of the trainable values; healthy networks have some dead units and idle parts
_SOLVED = 1e-6  # of the first loss

_STEPS = re.compile(r"Round|Sign$|Sgn|Floor|Ceil|Trunc|Heaviside")
_CLAMPS = re.compile(r"Clamp|Hardtanh|Hardsigmoid|Maximum|Minimum")
_SATURATES = re.compile(r"Sigmoid|Tanh|Exp$|Softplus|Gelu|Silu|Elu|Erf|Hardswish")
_RELU = re.compile(r"(Relu|Threshold)$")
_KINKS = re.compile(r"Abs|Pow")
_SOFTMAX = re.compile(r"Softmax")
_MASKS = re.compile(r"Mul$|Where|MaskedFill|Index")
_HELP = {
    _STEPS: "this op is flat everywhere: pass the gradient straight through, as in `x + (x.round() - x).detach()`",
    _CLAMPS: "the inputs lie beyond the bound: start inside the range, or use a smooth bound such as `softplus`",
    _SATURATES: "the inputs lie where this op is flat: normalize or scale down what goes in, or lower the rate",
    _RELU: "every unit that a gradient reaches is dead: lower the rate, normalize the layer's input, or use `GELU`",
    _KINKS: "this op is flat at 0, where the parameter is: start it away from zero, or use `softplus` or `exp`",
    _SOFTMAX: "a softmax over one value, or over values very far apart, is constant: check `dim` and the scale",
}
_BLANK = "these weights are all zero, and keep each other so: initialize them, or load the weights that were meant"
_OTHER = (
    "check that the loss can change with these weights: its mask and weight, its number of classes, and its precision"
)


@dataclass
class _Run:
    """One parameter's run of updates with a gradient of zero."""

    parameter: Tensor
    optimizer: int
    is_early: bool
    length: int = 0
    due: float = _LASTING
    causes: list[Zeroing] | None = None  # None until a step has been followed


class ZeroGradientCheck(Check):
    """Counts the updates with a gradient of zero, and traces one live backward pass to find the op responsible."""

    name, has_suspicions = "the check for gradients of zero", True

    def __init__(self, context: Context, dropped: DroppedLossCheck) -> None:
        self._dropped = dropped
        self._policy, self._context, self._follower, self._index = (
            context.policy,
            context,
            context.follower,
            context.module_index,
        )
        self._runs: dict[int, _Run] = {}
        self._updates: dict[int, int] = {}
        self._losses: dict[int, tuple[float | None, float | None]] = {}  # the first and the last, by optimizer
        self._suspects: list[_Run] = []
        self._zeros: Zeros | None = None
        self._followed = 0
        self._is_resumed: bool | None = None

    def review(self, entries: Sequence[Entry]) -> Findings:
        for entry in entries:
            index = entry.optimizer
            if self._is_resumed is None:
                self._is_resumed = entry.global_step > _EARLY
            # At a rate of 0, a layer that starts at zero cannot let the gradient through yet.
            if entry.event is None and (any(entry.rates) or not entry.rates):
                self._updates[index] = self._updates.get(index, 0) + 1
                self._losses[index] = self._losses.get(index, (entry.loss,))[0], entry.loss
                if self._runs or 0.0 in entry.norms:
                    self._count(entry)
        if not self._runs:
            return None
        unexplained = [run for run in self._runs.values() if run.causes is None and run.length >= run.due / 4]
        self._suspects, self._followed, self.watching = unexplained, 0, bool(unexplained)
        return self._report([run for run in self._runs.values() if run.causes is not None and run.length >= run.due])

    def begin_step(self, step: Step) -> None:
        self._zeros = Zeros([run.parameter for run in self._suspects]) if self._suspects else None
        if self._zeros is not None:
            self._follower.watch_backward(self._zeros.listen)
            if (tracer := self._follower.request()) is not None:
                tracer.observers.append(self._zeros)

    def end_batch(self) -> None:
        zeros, self._zeros, self._followed = self._zeros, None, self._followed + 1
        if zeros is not None and (zeros.passes or self._followed >= _MOST_FOLLOWED):
            for run in self._suspects:
                key = id(run.parameter)
                run.causes = [] if key in zeros.reached else [cause for cause in zeros.found if key in cause.parameters]
                if run.is_early and run.due == _LASTING and any(_STEPS.match(cause.name) for cause in run.causes):
                    run.due = _SUSPICIOUS  # an op that is flat everywhere leaves no doubt
            self._suspects, self.watching = [], False

    def end_fit(self) -> Findings:
        runs = [run for run in self._runs.values() if run.causes is not None and run.due <= _LASTING]
        return self._report([run for run in runs if run.is_early and run.length >= 1.5 * _SUSPICIOUS])

    def reset(self) -> None:
        self._suspects, self._zeros, self.watching = [], None, False

    def _count(self, entry: Entry) -> None:
        for parameter, norm in zip(entry.parameters, entry.norms, strict=True):
            if norm:
                self._runs.pop(id(parameter), None)
            elif (run := self._runs.get(id(parameter))) is not None:
                run.length += 1
            elif parameter.numel():
                is_early = self._updates[entry.optimizer] <= _EARLY and not self._is_resumed
                self._runs[id(parameter)] = _Run(parameter, entry.optimizer, is_early, 1)

    def _report(self, due: list[_Run]) -> Iterator[Finding]:
        for index in dict.fromkeys(run.optimizer for run in due):
            # Gradients that became zero a few steps later have the same cause.
            runs = [run for run in self._runs.values() if run.optimizer == index and run.due <= due[0].due]
            runs = [
                run for run in runs if run.length >= _SUSPICIOUS and run.causes is not None and self._is_wanted(run)
            ]
            finding = self._verdict(runs) if runs else None
            for run in (*runs, *due):
                run.due = float("inf") if finding and finding.severity != "info" else self._next_look(run)
            for run in runs:
                run.causes = None
            yield from filter(None, [finding])

    def _next_look(self, run: _Run) -> float:
        limit = self._context.phase_limit()
        return min(run.length * _LOOK_AGAIN, limit if run.length < limit else math.inf)

    def _is_wanted(self, run: _Run) -> bool:
        groups = self._context.host.optimizers[run.optimizer].param_groups
        is_held = any(group.get("lr") == 0 and any(p is run.parameter for p in group["params"]) for group in groups)
        name = self._index.name_of(run.parameter)
        return name is not None and not is_held and not self._policy.ignores_name(KIND, name)

    def _share(self, runs: Sequence[_Run]) -> float:
        groups = self._context.host.optimizers[runs[0].optimizer].param_groups
        total = sum(p.numel() for group in groups for p in group["params"] if p.requires_grad)
        return sum(run.parameter.numel() for run in runs) / max(total, 1)

    def _verdict(self, runs: list[_Run]) -> Finding | None:
        """Return the finding on these zero gradients, or None if the loss has simply reached its minimum."""
        if self._dropped.is_dropping:
            return None
        causes = list({id(cause): cause for run in runs for cause in run.causes or ()}.values())
        is_early, (first, last) = all(run.is_early for run in runs), self._losses[runs[0].optimizer]
        has_learnt = first is not None and last is not None and last < first
        is_solved = first is not None and last is not None and abs(last) <= _SOLVED * first
        if has_learnt and (is_solved or (causes and not is_early and all(cause.is_loss_term for cause in causes))):
            return None
        for cause in sorted(causes, key=lambda cause: -len(cause.parameters)):
            behind = [run for run in runs if id(run.parameter) in cause.parameters]
            pattern = next((pattern for pattern in _HELP if pattern.match(cause.name)), None)
            is_margin = cause.is_loss_term and (cause.is_floor or pattern is _KINKS)
            if pattern is _KINKS and not cause.is_on_parameter:
                continue
            # A few dead units are found in many networks that train well.
            never_learnt = all(run.is_early for run in behind) and (pattern is not _RELU or cause.is_on_parameter)
            if pattern is _STEPS or (pattern and not is_margin and (never_learnt or self._share(behind) >= _PART)):
                assert pattern is not None
                return self._finding(behind, cause, _HELP[pattern], is_sure=True)
        # A factor of zero may be a mask, or a weight that a later stage turns on.
        may_turn = min(run.length for run in runs) < self._context.phase_limit()
        by_factor = all(cause.is_floor or _MASKS.match(cause.name) for cause in causes)
        norms = read_norms([run.parameter for run in runs])[0]
        blank = [run for run, norm in zip(runs, norms, strict=True) if not norm and run.parameter.ndim > 1]
        if causes and not by_factor and (len(blank) > 1 or (blank and self._share(runs) >= _WHOLE)):
            return self._finding(runs, None, _BLANK, is_sure=True)
        is_met = by_factor and last == 0 and any(cause.name != "Mul" for cause in causes)
        is_whole = self._share(runs) >= _WHOLE and bool(causes) and not is_met
        finding = self._finding(runs, causes[0] if len(causes) == 1 else None, _OTHER, is_sure=is_whole)
        return (
            as_suspicion(finding, "a mask or a factor of 0 may yet change")
            if is_whole and by_factor and may_turn
            else finding
        )

    def _finding(self, runs: list[_Run], cause: Zeroing | None, help: str, *, is_sure: bool) -> Finding:
        op = None if cause is None else re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cause.name).lower()
        label = f"a gradient comes in, and `{op}` passes on zeros"
        origin = None if cause is None else self._context.locator.span(cause.stack, label, op=op)
        lasted, loss = words.counted(min(run.length for run in runs), "update"), self._losses[runs[0].optimizer][1]
        evidence = {"extent": f"{self._share(runs):.0%} of the values that optimizer {runs[0].optimizer} trains"}
        if help in (_HELP[_RELU], _HELP[_SATURATES]) and (rate := self._context.history.rate_of(runs[0].optimizer)):
            evidence["rate"] = rate
        finding = Finding(
            KIND,
            "warning" if is_sure else "info",
            f"the gradient of {words.counted(len(runs), 'parameter')} has been exactly 0 for {lasted}",
            help,
            "observed",
            origin=origin,
            optimizer=runs[0].optimizer,
            parameters=self._index.names_of(run.parameter for run in runs),
            evidence=evidence | ({} if loss is None else {"loss": f"{loss:.4g}"}),
            notes=(label,) if cause is not None and origin is None else (),
        )
        return with_ignore_note(finding)
