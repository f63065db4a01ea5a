"""`nonfinite_validation`: the validation loss, or a metric that something monitors, is NaN or infinite."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Iterator

from torch import Tensor

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.evaluation import Evaluation
from lightning_gradguard.checks.nonfinite import value_search
from lightning_gradguard.checks.roles import Check
from lightning_gradguard.checks.wording import with_ignore_note
from lightning_gradguard.finding import Finding, with_evidence, with_notes
from lightning_gradguard.monitor.norms import as_scalar, read_norms
from lightning_gradguard.replay.replayer import NotRun, reason_of
from lightning_gradguard.replay.stage import stop
from lightning_gradguard.replay.step import Step
from lightning_gradguard.support import words
from lightning_gradguard.trace.nonfinite import Harm, NonFiniteDetector
from lightning_gradguard.trace.observer import Observer, OpCall
from lightning_gradguard.trace.provenance import Cause, Provenance

KIND = "nonfinite_validation"

_HELP = "look for an empty selection, a division by zero or an overflow in how it is computed, and for NaN in the data"
_STORED = "the value was stored before the validation was summed up, and no replayed batch made it again"
_IN_PYTHON = "it was computed outside torch, where it cannot be traced"
_OF_THE_LOSS = {"loss", "losses", "val", "valid", "validation", "eval", "dev", "total", "mean", "avg", "epoch", "step"}
_RECORDS = ("best", "min", "max", "lowest")  # which start at infinity


class _Numbers(Observer):
    """Collects the causes of the non-finite values that are converted to Python numbers, as by `item()`."""

    def __init__(self, provenance: Provenance) -> None:
        self._provenance = provenance
        self.causes: list[Cause] = []

    def after_op(self, call: OpCall) -> None:
        if isinstance(call.result, float) and not math.isfinite(call.result):
            cause = self._provenance.cause_of(*call.inputs)
            self.causes += [cause] if cause is not None and cause not in self.causes else []


class ValidationCheck(Check):
    """Reads the logged values after each validation. If one is not finite, it replays the batch or hook to blame."""

    name = "the check of validation"

    def __init__(self, context: Context) -> None:
        self._policy, self._peers, self._context = context.policy, context.peers, context
        self._reported: set[str] = set()

    def on_evaluation(self, evaluation: Evaluation) -> Iterator[Finding]:
        logged = evaluation.values()
        values = dict(zip(logged, read_norms([], list(map(as_scalar, logged.values())))[1], strict=True))
        bad = [name for name, value in values.items() if not math.isfinite(value)]
        matter = [name for name in bad if evaluation.consequences(name) or _is_the_loss(name, values)]
        names = [name for name in matter if not self._policy.ignores_name(KIND, name)]
        if not names or self._reported.issuperset(names):
            return
        self._reported.update(names)
        name, context = names[0], self._context
        batch = evaluation.first_bad_batch(name)
        why = context.replayer.never or (
            "sharded ranks can only replay all together" if context.host.replays_together else None
        )
        result = NotRun(why) if why else context.replayer.search(KIND, self._locate, evaluation, name, batch)
        cause = result or None
        if (
            cause is None
            and batch is None
            and self._peers.world_size > 1
            and (self._peers.rank or evaluation.is_running(name))
        ):
            return  # it came from another rank
        summary = f"{words.names(names)} {'is' if len(names) == 1 else 'are'} {values[name]} in validation"
        if cause is None:
            cause = Finding(KIND, "warning", summary, _HELP, "unlocated", notes=(reason_of(result),))
            cause = context.host.moment().stamp(cause)
            cause = dataclasses.replace(cause, batch_idx=batch)
        else:
            made = re.sub(r",? (which|and) reached the loss", "", cause.summary)
            cause = dataclasses.replace(cause, summary=f"{summary}: {made}")
        finding = dataclasses.replace(cause, kind=KIND, severity="warning", parameters=tuple(names))
        notes = [note for each in names for note in evaluation.consequences(each)]
        notes += ["`batch` counts the validation's batches here"] * (finding.batch_idx is not None)
        yield with_ignore_note(with_notes(with_evidence(finding, subject=name), *notes))

    def _locate(self, evaluation: Evaluation, name: str, batch: int | None) -> Finding | None:
        kept: list[str] = []
        at_close = None
        if batch is None and evaluation.is_running(name):
            return None
        if batch is None and (step := evaluation.closing(name)) is not None:
            if (harm := self._harm_in(step)) is None:
                return None
            at_close = dataclasses.replace(self._explain(harm, step), batch_idx=None)
            source = harm.cause.mask or harm.cause  # an infinity that a batch has stored looks like a mask
            if source.how == "written" and evaluation.was_a_number(name):
                return self._behind_a_number(evaluation, name, at_close)
            if source.how != "found" or source.place is None:
                return at_close
            kept = [source.place.name]
        for step in evaluation.batches(name, batch, lambda: self._tensors_like(kept)):
            if (harm := self._harm_in(step)) is not None:
                found = self._explain(harm, step)
                if found.kind != "nonfinite_state" or not kept:
                    return found
        # The line that only read the stored value is not to blame.
        return at_close and dataclasses.replace(at_close, origin=None, certainty="unlocated", notes=(_STORED,))

    def _behind_a_number(self, evaluation: Evaluation, name: str, at_close: Finding) -> Finding:
        """Explain a non-finite Python number logged at the epoch's end, by finding the batch that produced it."""
        for step in evaluation.batches(name, None, list):
            with self._context.replayer.open(step, alone=True) as stage:
                provenance = Provenance(stage.places, stage.rows(self._context.replayer.layout_of(step)))
                stage.observe(provenance, numbers := _Numbers(provenance))
                stage.run()
            if len(numbers.causes) == 1:
                return self._explain(Harm(numbers.causes[0], "the loss"), step)
            if numbers.causes:
                break
        logged = [dataclasses.replace(s, label="it is logged here", role="logged") for s in [at_close.origin] if s]
        return dataclasses.replace(
            at_close, summary=_IN_PYTHON, help=_HELP, origin=None, related=tuple(logged), certainty="unlocated"
        )

    def _tensors_like(self, names: list[str]) -> list[Tensor]:
        """Return the tensor attributes that have these names, whatever their index in a list."""
        wanted = {re.sub(r"\[\d+\]", "[]", name, count=1) for name in names}
        tensors = self._context.step_buffer.recorder.survey().tensors.values() if wanted else ()
        return [tensor for path, tensor in tensors if re.sub(r"\[\d+\]", "[]", path, count=1) in wanted]

    def _harm_in(self, step: Step) -> Harm | None:
        context = self._context
        with context.replayer.open(step, alone=True) as stage:
            provenance = Provenance(stage.places, stage.rows(context.replayer.layout_of(step)))
            stage.observe(provenance, detector := NonFiniteDetector(stage.tracer, provenance, [], stop, at_loss=True))
            stage.run()
        return detector.harm

    def _explain(self, harm: Harm, step: Step) -> Finding:
        return value_search.explain(self._context, harm, step, None, replayed=True)


def _is_the_loss(name: str, values: dict[str, float]) -> bool:
    """Return whether ``name`` is the total loss or stands in for it. A class's score or a loss term may be 0/0."""
    names = [other for other in values if _words_of(other).isdisjoint(_RECORDS)]
    losses = [other for other in names if "loss" in other.lower()]
    if totals := [other for other in losses if _words_of(other) <= _OF_THE_LOSS]:
        return name in totals
    return name in (losses or names) and not any(math.isfinite(values[other]) for other in losses or names)


def _words_of(name: str) -> set[str]:
    return set(re.findall("[a-z]+|[0-9]+", name.partition("/dataloader_idx")[0].lower()))
