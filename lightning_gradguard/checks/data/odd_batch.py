"""`odd_batch`, where a step raises: the batch is unlike those before it, in its size, a shape or a dtype."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.evaluation import HeldOut
from lightning_gradguard.checks.roles import Check, Explainer
from lightning_gradguard.finding import Finding, with_evidence
from lightning_gradguard.monitor.draws import Draw
from lightning_gradguard.monitor.shapes import Oddity, Shapes
from lightning_gradguard.records.lookup import all_records, with_candidates, with_records
from lightning_gradguard.replay.replayer import NotRun
from lightning_gradguard.replay.stage import Stage, is_out_of_memory
from lightning_gradguard.replay.step import Step
from lightning_gradguard.trace.ranges import is_same_failure

KIND = "odd_batch"

_FIRST_SEEN = 4  # batches of an evaluation's loader
_MOST_LOADERS = 16
_FOR_SIZE = "pass `drop_last=True` to the training loader, or make the step work for any number of records"
_FOR_FIELD = "repair or drop these records, or make the dataset or the step cope with them"


class OddBatchCheck(Check, Explainer):
    """Notes the shapes of inspected batches. After an error, it tries whether the step passes with an earlier batch."""

    name = "the comparison of a failing batch with earlier ones"

    def __init__(self, context: Context) -> None:
        self._context = context
        self._shapes: dict[object, Shapes] = {}  # by evaluation loader; None for training
        self._running: HeldOut | None = None

    def after_update(self, update: object) -> None:
        if self.inspecting:
            self.checkup(0)

    def checkup(self, batches: int) -> None:
        if (step := self._context.step_buffer.latest) is not None and step.failure is None:
            self._add(None, step.batch, step.draws)

    def on_held_out(self, batch: HeldOut | None) -> None:
        before, self._running = self._running, batch
        if before is not None and before.number < _FIRST_SEEN:
            self._add(before.loader, before.batch, before.draws)

    def close(self) -> None:
        self._running = None

    def explain(self, error: Exception, step: Step | None) -> Finding | None:
        if is_out_of_memory(error):
            return None
        return self._in_evaluation(error) if step is None else self._in_training(error, step)

    def _add(self, loader: object, batch: object, draws: Sequence[Draw]) -> None:
        if batch is not None and (loader in self._shapes or len(self._shapes) < _MOST_LOADERS):
            if loader not in self._shapes:
                self._shapes[loader] = Shapes(batch, draws[0].most_rows if len(draws) == 1 else None)
            self._shapes[loader].add(batch)

    def _in_training(self, error: Exception, step: Step) -> Finding | None:
        replayer, before = self._context.replayer, self._context.step_buffer.before(step)
        earlier = None if before is None or before.failure is not None else before.batch
        self._add(None, earlier, () if before is None else before.draws)
        if None not in self._shapes or step.batch is None:
            return None
        if (oddity := self._shapes[None].oddity_of(step.batch)) is None:
            return None

        def passes_with_earlier(stage: Stage) -> bool:
            assert before is not None and before.arguments is not None
            stage.arguments = before.arguments.copy(before.arguments.size)[0], *stage.arguments[1:]
            return stage.run() is None

        def recurs(stage: Stage) -> bool:
            return is_same_failure(stage.run(), error)

        results = [replayer.run(KIND, step, each) for each in (passes_with_earlier, recurs) if earlier is not None]
        is_tried = bool(results) and not any(isinstance(result, NotRun) for result in results)
        if not (all(results) if is_tried else _is_mentioned(oddity, error)):
            return None
        finding = _finding_for(oddity, "the step", is_tried=is_tried)
        finding = with_evidence(finding, triage="it passes with the batch before") if is_tried else finding
        if oddity.rows:
            return step.moment.stamp(with_records(replayer, step, finding))
        return step.moment.stamp(self._with_whole_batch(finding, step.draws))

    def _in_evaluation(self, error: Exception) -> Finding | None:
        if (running := self._running) is None or (shapes := self._shapes.get(running.loader)) is None:
            return None
        if (oddity := shapes.oddity_of(running.batch)) is None or not _is_mentioned(oddity, error):
            return None
        finding = self._with_whole_batch(_finding_for(oddity, "the evaluation", is_tried=False), running.draws)
        return self._context.host.moment()._replace(batch_idx=running.number).stamp(finding)

    def _with_whole_batch(self, finding: Finding, draws: Sequence[Draw]) -> Finding:
        records = all_records(draws, self._context.policy.options(KIND).record_fields, 2)
        return dataclasses.replace(finding, records=records) if len(records) == 1 else with_candidates(finding, draws)


def _is_mentioned(oddity: Oddity, error: Exception) -> bool:
    """Return whether an error's text speaks of what is odd, for where no experiment can show that it is the cause."""
    return not set(re.findall(r"\w+", str(error))).isdisjoint(oddity.marks)


def _finding_for(oddity: Oddity, where: str, *, is_tried: bool) -> Finding:
    return Finding(
        KIND,
        "error",
        f"{where} raised on a batch that is unlike those before it: {oddity.text}",
        _FOR_SIZE if oddity.field is None else _FOR_FIELD,
        "reproduced" if is_tried else "suspected",
        samples=oddity.rows,
    )
