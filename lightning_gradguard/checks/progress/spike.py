"""`gradient_spike`: a finite gradient far outside its recent range."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.data.outliers import with_outlier
from lightning_gradguard.checks.progress.divergence import KIND as DIVERGENCE
from lightning_gradguard.checks.progress.divergence import DivergenceCheck
from lightning_gradguard.checks.roles import Check, Findings
from lightning_gradguard.checks.wording import with_ignore_note
from lightning_gradguard.finding import Finding, with_evidence, with_notes
from lightning_gradguard.gate.numbers import FAULTS, Numbers
from lightning_gradguard.gate.roles import Alarm, Rule
from lightning_gradguard.gate.update import Update
from lightning_gradguard.monitor.history import Entry
from lightning_gradguard.monitor.spikes import Baseline, Spike
from lightning_gradguard.support import words

KIND = "gradient_spike"
_ALWAYS_EXPLAINED = 32  # spikes; after them, those of one size at growing intervals
_MOST_REPORTED = 5  # but for those that are far worse than all before
_WORSE = 10  # times
_SETTLING, _LONGEST_WAIT = 20, 100  # steps for which a spike is held back, in case a divergence follows
_NEW_STAGE = "the loss kept to its new level, as when a term is turned on or a new stage begins"


class SpikeRule(Rule, Check):
    """Objects to a gradient norm, taken over all ranks, that is far above its optimizer's recent range."""

    name = "the check for spikes"

    def __init__(self, context: Context, divergence: DivergenceCheck) -> None:
        self._factor, self._context = context.policy.options(KIND).spike_factor, context
        self._baselines: defaultdict[int, Baseline] = defaultdict(Baseline)
        self._divergence, self._waits = (
            divergence,
            context.policy.wants(DIVERGENCE) and not context.policy.options(KIND).save_repro,
        )
        self._count = 0
        self._told: list[Finding] = []  # the spikes that were reported, or are held back
        self._kept_back: list[Finding] = []

    def test(self, update: Update, total: Numbers, sums: Sequence[float]) -> Alarm | None:
        # A line search tries wild points on purpose.
        if not total.params_with_grad or any(total[:FAULTS]) or update.rollback is not None:
            return None
        norm = math.sqrt(total.square_norm / (total.replicas or 1))  # `total.norm`, without a call on every step
        spike = self._baselines[update.index].observe(norm, round(total.params_with_grad), self._factor)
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
        """Return whether to hold back a spike's finding: for good if it is nothing new, or else for a while.

        A spike that no record explains may be the start of a divergence, which is then reported in its place.
        """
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

    def review(self, entries: Sequence[Entry]) -> Findings:
        return self._release(entries[-1].global_step) if self._kept_back and entries else None

    def with_history(self, finding: Finding) -> None:
        if finding.severity == "error":  # the error's own history covers the spikes of a divergence
            self._kept_back = [f for f in self._kept_back if not self._divergence.is_running_away(f.optimizer or 0)]

    def after_rewind(self, global_step: int) -> None:
        self._kept_back = [finding for finding in self._kept_back if (finding.global_step or 0) < global_step]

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

    def _explain(self, finding: Finding, update: Update, total: Numbers) -> Finding:
        if update.stats is None or not update.steps:
            return finding
        ranked = sorted(zip(update.stats.norms, update.stats.parameters, strict=True), key=lambda pair: -pair[0])
        largest = self._context.module_index.names_of(
            parameter for norm, parameter in ranked if norm >= ranked[0][0] / 3
        )
        finding = with_outlier(self._context, finding, update.steps)
        if not finding.samples and (rate := self._context.history.rate_of(update.index)):
            finding = with_evidence(finding, rate=rate)
        if sharers := ["batches"] * (len(update.steps) > 1) + ["ranks"] * (total.ranks > 1):
            finding = with_notes(
                finding, f"of the {words.listing(sharers)} behind this gradient, this had the largest loss"
            )
        return dataclasses.replace(finding, parameters=largest)

    def state_dict(self) -> dict[str, Any]:
        return {"baselines": {str(index): baseline.state_dict() for index, baseline in self._baselines.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for index, baseline in state.get("baselines", {}).items():
            self._baselines[int(index)].load_state_dict(baseline)


def _subject(finding: Finding) -> tuple[object, ...]:
    """Return a key for the data behind a spike, which is the same for a record that recurs in every epoch."""
    return finding.evidence.get("field"), [(record["dataset"], record["index"]) for record in finding.records]


def _finding_for(spike: Spike, index: int) -> Finding:
    ratio = spike.norm / spike.median
    evidence: dict[str, Any] = {
        "norm": f"{spike.norm:.4g}, before clipping",
        "usual": f"median {spike.median:.4g} and peak {spike.peak:.4g} over {spike.steps} steps",
        "ratio": ratio,
    }
    finding = Finding(
        KIND,
        "warning",
        f"the gradient norm is {ratio:{',.0f' if 100 <= ratio < 1e7 else '.3g'}} times its recent median",
        "look at this batch for a fill value or a wrong unit; if the data is sound, lower the learning rate or clip "
        'gradients; `action="skip"` with `skip_spikes=True` drops such steps',
        "observed",
        optimizer=index,
        evidence=evidence,
    )
    return with_ignore_note(finding)
