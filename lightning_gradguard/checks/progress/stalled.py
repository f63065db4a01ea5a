"""`stalled_update`: gradients are fine, but the weights do not move."""

from __future__ import annotations

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.roles import Check
from lightning_gradguard.checks.wording import with_ignore_note
from lightning_gradguard.finding import Finding
from lightning_gradguard.finding.advice import Advice
from lightning_gradguard.monitor.digests import Digest
from lightning_gradguard.monitor.history import Entry
from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.replay.step import Step
from lightning_gradguard.source.program import is_call_of
from lightning_gradguard.support import words
from lightning_gradguard.support.tensors import dtype_name

KIND = "stalled_update"

_LASTING, _AT_THE_END = 80, 30  # updates, to outlast a short warm-up; fewer once no more will come
_LONG = 1000  # batches, for what could otherwise wait for the end of an epoch
_AT_ZERO, _STILL = 0.3, 0.8  # shares of the run so far, which the end of a schedule stays below
_NEGLIGIBLE = 1e-4  # of the total norm, such as the gradient of a bias before a norm layer
_TAKEN_AWAY = "the rate is high enough to move them: look for a hook that clears their gradients, or resets them"
_MOMENTS = re.compile(r"(max_)?exp_(avg|inf)\w*|moment\w*|(square|grad)_avg|sum|acc_delta")


@dataclass
class _Course:
    """A summary of one optimizer's updates and learning rates so far."""

    updates: int = 0
    first: Entry | None = None
    last: Entry | None = None
    highest_rate: float = 0.0
    rose_at: int = 0  # the last update at which the rate reached a new height
    zero_since: tuple[int, Entry] | None = None
    changes_in_epochs: bool = False  # its schedule moves with the steps
    sample: list[Entry] = field(default_factory=list)  # since the last checkup


class StalledUpdateCheck(Check):
    """Compares the weights' digests between checkups, and looks in the history for why they have not changed."""

    name, has_suspicions = "the check for weights that stand still", True

    def __init__(self, context: Context) -> None:
        self._policy, self._context, self._follower, self._digests = (
            context.policy,
            context,
            context.follower,
            context.weights.digests,
        )
        self._host, self._index = context.host, context.module_index
        self._courses: defaultdict[int, _Course] = defaultdict(_Course)
        self._still: dict[str, tuple[Digest, dict[int, int]]] = {}  # with each optimizer's updates when it last moved
        self._moved: set[str] = set()
        self._fed: set[int] = set()  # the optimizers that have never stepped, and were seen to get gradients
        self._reported: set[int] = set()
        self._batches = 0
        self._first_epoch: int | None = None

    def begin_step(self, step: Step) -> None:
        if self._first_epoch is None:
            self._first_epoch = step.moment.epoch
            self._compare(0)
        if not self._host.automatic and len(self._courses) < len(self._host.optimizers):
            self._follower.watch_backward(lambda roots: self._note_gradients)

    def review(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            course, rate = self._courses[entry.optimizer], max(entry.rates, default=1.0)
            if entry.event is None:
                last, course.updates = course.last or entry, course.updates + 1
                course.changes_in_epochs |= last.epoch == entry.epoch and last.rates != entry.rates
                course.first, course.last = course.first or entry, entry
                course.zero_since = None if rate else course.zero_since or (course.updates - 1, entry)
                if rate > course.highest_rate:
                    course.highest_rate, course.rose_at = rate, course.updates
        for entry in entries[-4:]:
            self._courses[entry.optimizer].sample = [*self._courses[entry.optimizer].sample[-7:], entry]

    def checkup(self, batches: int) -> Iterator[Finding]:
        self._compare(batches)
        self._note_gradients()
        return self._judge(has_ended=False)

    def end_fit(self) -> Iterator[Finding]:
        return self._judge(has_ended=True)

    def _note_gradients(self) -> None:
        for index, optimizer in enumerate(() if self._host.may_hold_another_threads else self._host.optimizers):
            self._fed.update([index] * any(parameter.grad is not None for parameter in parameters_of(optimizer)))

    def _compare(self, batches: int) -> None:
        self._batches, updates = batches, {index: course.updates for index, course in self._courses.items()}
        before, self._still = self._still, {}
        for name, digest in self._digests(batches).items():
            has_moved = name in before and before[name][0] != digest
            self._still[name] = (digest, updates) if has_moved or name not in before else before[name]
            self._moved.update([name] * has_moved)

    def _judge(self, *, has_ended: bool) -> Iterator[Finding]:
        for index, optimizer in enumerate(self._host.optimizers):
            held = {
                name: p for p in parameters_of(optimizer) if (name := self._index.name_of(p)) in self._still and name
            }
            if index in self._reported or not held:
                continue
            course = self._courses.get(index)
            if self._host.sharded and (course is None or course.zero_since is None):
                continue  # a shard may be idle, or be a rounded copy of weights that do move
            if course is None:
                finding = self._never_stepped(index, held, has_ended)
            elif course.zero_since is not None:
                finding = self._rate_of_zero(index, course, held, has_ended)
            else:
                finding = self._rounded_away(index, optimizer, course, held, has_ended)
            if finding is not None:
                self._reported.update([index] * (finding.severity != "info"))
                yield finding

    def _never_stepped(self, index: int, held: dict[str, Tensor], has_ended: bool) -> Finding | None:
        epochs = self._host.moment().epoch - (self._first_epoch or 0)
        is_due = self._batches >= _LONG or (self._batches >= _LASTING and epochs >= 2)
        if (
            index not in self._fed
            or self._moved & held.keys()
            or not (is_due or (has_ended and self._batches >= _AT_THE_END))
        ):
            return None
        # It may wait for its turn, unless nothing trains at all.
        is_sure = not self._moved or not self._context.may_come_later(lambda node: is_call_of(node, "step"))
        summary = f"optimizer {index} gets gradients, and has not stepped in {self._batches} batches"
        help = "call its `step()`; if that is under a condition on `global_step`, note that only a step advances it"
        return _finding(index, summary, help, list(held), {}, is_sure=is_sure and (has_ended or epochs >= 2))

    def _rate_of_zero(self, index: int, course: _Course, held: dict[str, Tensor], has_ended: bool) -> Finding | None:
        assert course.zero_since is not None and course.last is not None
        (before, began), least = course.zero_since, _AT_THE_END if has_ended else _LASTING // 2
        lasted, epochs = course.updates - before, course.last.epoch - began.epoch + has_ended
        if lasted < max(least, _AT_ZERO * course.updates) or any(
            self._still_for(index, name) < lasted // 2 for name in held
        ):
            return None
        if before:  # a schedule that is stepped by the epoch may touch zero for one
            is_due, is_sure = course.changes_in_epochs or epochs >= 2, True
        else:  # a warm-up may hold it there, and a second optimizer may be held on purpose
            is_due, is_sure = (
                has_ended or epochs >= 3 or lasted >= _LONG,
                not self._moved and (has_ended or epochs >= 3),
            )
        summary = (
            f"the learning rate of optimizer {index} has been 0 for {lasted} updates, since step {began.global_step}"
        )
        help = (
            "check the schedule: its factor, its total number of steps, and whether it is stepped, by step or by epoch"
        )
        evidence = {"rate": f"it was {course.highest_rate:.3g} at most"} if before else {}
        return _finding(index, summary, help, list(held), evidence, is_sure=is_sure) if is_due else None

    def _rounded_away(
        self, index: int, optimizer: Optimizer, course: _Course, held: dict[str, Tensor], has_ended: bool
    ) -> Finding | None:
        least = _AT_THE_END if has_ended else _LASTING
        if course.first is None or course.last is None or course.updates - course.rose_at < least // 2:
            return None  # a warm-up may yet get them moving
        rates = {id(p): group.get("lr") for group in optimizer.param_groups for p in group["params"]}
        still = {
            name: parameter
            for name, parameter in held.items()
            if self._still_for(index, name) >= max(least, _STILL * course.updates) and rates[id(parameter)] != 0
            if _has_gradient(parameter, course.sample) and not self._policy.ignores_name(KIND, name)
        }
        is_most = 2 * sum(map(Tensor.numel, still.values())) >= sum(map(Tensor.numel, held.values()))
        steps = {name: self._steps_in_ulps(name, p, rates[id(p)], course) for name, p in still.items()}
        # In fp32, a tiny rate for some of the parameters is a way to freeze them.
        top = {name for name, p in still.items() if rates[id(p)] == max(course.last.rates, default=0)}
        lost = {name for name, p in still.items() if p.element_size() <= 2 or (name in top and steps[name][1] < 1)}
        still = {name: p for name, p in still.items() if is_most or (name in lost and name not in self._moved)}
        if not still or course.last.norm < 1e-3 * course.first.norm:  # then it has converged
            return None
        narrowest = min(still.values(), key=Tensor.element_size)
        help = (
            Advice(
                "keep the weights in fp32, with `torch.autocast`, or use an optimizer with Kahan summation",
                'keep the weights in fp32, with `precision="bf16-mixed"`, or use an optimizer with Kahan summation',
            )
            if narrowest.element_size() <= 2
            else "raise the learning rate, and check that its schedule is not stepped too often"
        )
        lasted = min(self._still_for(index, name) for name in still)
        summary = f"{words.counted(len(still), 'parameter')} got gradients for {lasted} updates, and did not change"
        if all(steps[name][0] > 1 for name in still):
            return _finding(index, summary, _TAKEN_AWAY, list(still), {}, is_sure=False)
        rate = (
            f"{max(course.last.rates, default=0):.3g}, whose updates round to nothing in {dtype_name(narrowest.dtype)}"
        )
        is_sure = not any(_may_carry_errors(optimizer, parameter) for parameter in still.values())
        return _finding(index, summary, help, list(still), {"rate": rate}, is_sure=is_sure)

    def _steps_in_ulps(self, name: str, parameter: Tensor, rate: Any, course: _Course) -> tuple[float, float]:
        """Return the least and the most that an optimizer, adaptive or not, would move a weight, in ulps."""
        count = math.sqrt(parameter.numel())
        gradient = statistics.median(_norm_in(entry, parameter) for entry in course.sample) / count
        ulp = torch.finfo(parameter.dtype).eps * self._still[name][0].norm / count
        scale = float(rate) / ulp if rate is not None and ulp else math.inf
        return scale * min(gradient, 0.01), scale * max(gradient, 1)

    def _still_for(self, index: int, name: str) -> int:
        """Return for how many of an optimizer's updates a weight has been seen not to change."""
        return self._courses[index].updates - self._still[name][1].get(index, 0)


def _norm_in(entry: Entry, parameter: Tensor) -> float:
    return next((norm for p, norm in zip(entry.parameters, entry.norms, strict=True) if p is parameter), 0)


def _has_gradient(parameter: Tensor, entries: Sequence[Entry]) -> bool:
    shares = [_norm_in(entry, parameter) / entry.norm for entry in entries if entry.was_applied and entry.norm]
    return bool(shares) and statistics.median(shares) > _NEGLIGIBLE


def _may_carry_errors(optimizer: Optimizer, parameter: Tensor) -> bool:
    """Return whether the optimizer keeps more for each value than moments, and so may compensate for rounding."""
    state = getattr(optimizer, "state", {}).get(parameter, {})
    return any(
        getattr(v, "shape", None) == parameter.shape and not _MOMENTS.fullmatch(str(k))
        for k, v in state.items()
        if k != "step"
    )


def _finding(
    index: int, summary: str, help: str, names: list[str], evidence: dict[str, str], *, is_sure: bool
) -> Finding:
    finding = Finding(
        KIND,
        "warning" if is_sure else "info",
        summary,
        help,
        "observed",
        optimizer=index,
        parameters=tuple(names),
        evidence=evidence,
    )
    return with_ignore_note(finding)
