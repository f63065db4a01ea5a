"""`gradient_spike`: a finite gradient far outside its recent range."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from lightning_gradguard.checks.progress.divergence import KIND as DIVERGENCE
from lightning_gradguard.checks.progress.divergence import DivergenceCheck
from lightning_gradguard.checks.wording import with_ignore_note
from lightning_gradguard.core.check import Alarm, Check, Findings
from lightning_gradguard.core.symptoms import Symptoms
from lightning_gradguard.core.update import PendingUpdate
from lightning_gradguard.finding import Finding, with_evidence, with_notes
from lightning_gradguard.monitor.history import Entry
from lightning_gradguard.monitor.layout import BatchLayout
from lightning_gradguard.monitor.spikes import Baseline, Spike
from lightning_gradguard.options import Policy
from lightning_gradguard.records.lookup import with_records
from lightning_gradguard.replay.replayer import Replayer
from lightning_gradguard.support import words
from lightning_gradguard.support.nested import arrays_in
from lightning_gradguard.support.tensors import Summary, floats_of

KIND = "gradient_spike"
_ALWAYS_EXPLAINED = 32  # spikes; after them, those of one size at growing intervals
_MOST_REPORTED = 5  # but for those that are far worse than all before
_WORSE = 10  # times
_SETTLING, _LONGEST_WAIT = 20, 100  # steps
_OUTLIER = 50  # times the median row's largest magnitude
_NEW_STAGE = "the loss kept to its new level, as when a term is turned on or a new stage begins"


class SpikeCheck(Check):
    """Keeps the recent range of each optimizer's gradient norm, over the whole job."""

    name = "the check for spikes"

    def __init__(self, policy: Policy, replayer: Replayer, divergence: DivergenceCheck) -> None:
        self._factor, self._replayer = policy.options(KIND).spike_factor, replayer
        self._baselines: defaultdict[int, Baseline] = defaultdict(Baseline)
        self._divergence, self._waits = divergence, policy.wants(DIVERGENCE) and not policy.options(KIND).save_repro
        self._count = 0
        self._told: list[Finding] = []  # or kept back
        self._kept_back: list[Finding] = []

    def ordinary_up_to(self) -> float:
        return min((baseline.no_spike_up_to(self._factor) for baseline in self._baselines.values()), default=0.0)

    def after_ordinary(self, entries: Sequence[Entry], members: int) -> None:
        for entry in entries:
            self._baselines[entry.optimizer].observe(entry.norm, members, self._factor)

    def judge(self, update: PendingUpdate, total: Symptoms, sums: Sequence[float]) -> Alarm | None:
        # A line search tries wild points on purpose.
        if not total.members or not total.is_finite or update.rollback is not None:
            return None
        spike = self._baselines[update.index].observe(total.norm, round(total.members), self._factor)
        if spike is None:
            return None
        finding = _finding_for(spike, update.index)
        explain = partial(self._explain, finding, update, total)

        def itemize(chosen: Finding, is_fresh: bool) -> list[Finding]:
            return [own] if (own := explain()).samples else []

        self._count += 1
        signature = None if self._count <= _ALWAYS_EXPLAINED else (KIND, int(math.log10(spike.norm / spike.median)))
        return Alarm(finding, explain, signature=signature, mark="spike", withholds=self._withholds, itemize=itemize)

    def _withholds(self, finding: Finding) -> bool:
        """One that no record explains may be the start of a divergence, which is then the one alarm."""
        if not self._is_news(finding):
            return True
        self._told.append(finding)
        if self._waits and not finding.samples:
            self._kept_back.append(finding)
        return self._waits and not finding.samples

    def _is_news(self, finding: Finding) -> bool:
        if not self._told:
            return True
        is_worse = finding.evidence["ratio"] > _WORSE * max(told.evidence["ratio"] for told in self._told)
        if not finding.samples:
            is_aftershock = (finding.global_step or 0) - (self._told[-1].global_step or 0) < _SETTLING
            return is_worse and not is_aftershock and not self._divergence.is_running_away(finding.optimizer or 0)
        known = [_subject(told) for told in self._told]
        return is_worse or (len(known) < _MOST_REPORTED and _subject(finding) not in known)

    def review_history(self, entries: Sequence[Entry]) -> Findings:
        return self._release(entries[-1].global_step) if self._kept_back and entries else None

    def in_view_of_history(self, finding: Finding) -> None:
        if finding.severity == "error":  # its story begins with them
            self._kept_back = [f for f in self._kept_back if not self._divergence.is_running_away(f.optimizer or 0)]

    def close(self) -> Findings:
        return self._release(math.inf)

    def _release(self, now: float) -> Iterator[Finding]:
        for finding in list(self._kept_back):
            index, age = finding.optimizer or 0, now - (finding.global_step or 0)
            if age >= (_LONGEST_WAIT if self._divergence.is_running_away(index) else _SETTLING // 2):
                self._kept_back.remove(finding)
                if self._divergence.begins_a_stage(index, finding.global_step or 0):
                    finding = dataclasses.replace(with_notes(finding, _NEW_STAGE), severity="info")
                yield from [finding] * (not self._divergence.has_reported(index))

    def _explain(self, finding: Finding, update: PendingUpdate, total: Symptoms) -> Finding:
        if update.stats is None or not update.steps:
            return finding
        ranked = sorted(zip(update.stats.norms, update.stats.parameters, strict=True), key=lambda pair: -pair[0])
        largest = self._replayer.module_index.names_of(
            parameter for norm, parameter in ranked if norm >= ranked[0][0] / 3
        )
        # The gradients of a window are mixed, so its largest loss is the best guide to the batch.
        step = max(update.steps, key=lambda step: abs(sum(step.losses)))
        finding = with_evidence(finding, loss=sum(step.losses) if step.losses else None)
        layout = self._replayer.layout_of(step, reloading=False)
        name, values, rows, limit = outlier_in(step.batch, layout)
        if values is not None:
            finding = with_evidence(finding, field=name, **{name: Summary.of(values).as_json()})
            finding = with_notes(finding, f"`{name}` is far larger in {words.rows(rows)} than in the others")
            finding = dataclasses.replace(finding, samples=rows)
            finding = with_records(self._replayer, step, finding, lambda field: field.abs() > limit, has_failed=False)
        if sharers := ["batches"] * (len(update.steps) > 1) + ["ranks"] * (total.ranks > 1):
            finding = with_notes(
                finding, f"of the {words.listing(sharers)} behind this gradient, this had the largest loss"
            )
        return step.moment.stamp(dataclasses.replace(finding, parameters=largest))

    def state_dict(self) -> dict[str, Any]:
        return {"baselines": {str(index): baseline.state_dict() for index, baseline in self._baselines.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for index, baseline in state.get("baselines", {}).items():
            self._baselines[int(index)].load_state_dict(baseline)


def _subject(finding: Finding) -> tuple[object, ...]:
    """The same for a record that comes again in every epoch."""
    return finding.evidence.get("field"), [(record["dataset"], record["index"]) for record in finding.records]


def _finding_for(spike: Spike, index: int) -> Finding:
    evidence: dict[str, Any] = {
        "norm": f"{spike.norm:.4g}, before clipping",
        "usual": f"median {spike.median:.4g} and peak {spike.peak:.4g} over {spike.steps} steps",
        "ratio": spike.norm / spike.median,
    }
    finding = Finding(
        KIND,
        "warning",
        f"the gradient norm is {spike.norm / spike.median:.3g} times its recent median",
        "look at this batch for a fill value or a wrong unit; if the data is sound, lower the learning rate or clip "
        'gradients; `action="skip"` with `skip_spikes=True` drops such steps',
        "observed",
        optimizer=index,
        evidence=evidence,
    )
    return with_ignore_note(finding)


def outlier_in(batch: Any, layout: BatchLayout) -> tuple[str, Tensor | None, tuple[int, ...], float]:
    """The first field in which a few rows dwarf the rest, those rows, and the size that they pass."""
    for name, field in arrays_in(batch):
        axis = layout.axes.get(name)
        if axis is not None and axis.dim is not None and isinstance(field, Tensor) and floats_of(field) is field:
            sizes = field.detach().abs().nan_to_num(0, 0, 0)
            limit = _OUTLIER * float(sizes.movedim(axis.dim, 0).reshape(len(axis.rows), -1).amax(1).float().median())
            if limit > 0 and (rows := axis.rows_where(sizes > limit)):
                return name, field, rows, limit
    return "", None, (), 0
