"""`nonfinite_validation`: the validation loss, or a metric that something monitors, is NaN or infinite."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Iterator

from torch import Tensor

from lightning_gradguard.checks.nonfinite import value_search
from lightning_gradguard.checks.wording import with_ignore_note
from lightning_gradguard.core.check import Check
from lightning_gradguard.core.evaluation import Evaluation
from lightning_gradguard.distributed.communicator import Communicator
from lightning_gradguard.finding import Finding, with_evidence, with_notes
from lightning_gradguard.monitor.norms import as_scalar, read_norms
from lightning_gradguard.options import Policy
from lightning_gradguard.replay.replayer import Replayer
from lightning_gradguard.replay.stage import stop
from lightning_gradguard.replay.step import Step
from lightning_gradguard.support import words
from lightning_gradguard.trace.provenance import Provenance
from lightning_gradguard.trace.spoilage import Spoilage

KIND = "nonfinite_validation"

_HELP = "look for an empty selection, a division by zero or an overflow in how it is computed, and for NaN in the data"


class ValidationCheck(Check):
    """Reads what a validation has logged, once. If that has failed, it replays the batch or hook to blame."""

    name = "the check of validation"

    def __init__(self, policy: Policy, peers: Communicator, replayer: Replayer) -> None:
        self._policy, self._peers, self._replayer = policy, peers, replayer
        self._reported: set[str] = set()

    def after_validation(self, evaluation: Evaluation) -> Iterator[Finding]:
        logged = evaluation.values()
        values = dict(zip(logged, read_norms([], list(map(as_scalar, logged.values())))[1], strict=True))
        bad = [name for name, value in values.items() if not math.isfinite(value)]
        # A score for one class may be 0/0, and so may its loss.
        losses = [name for name in values if "loss" in name.lower()]
        main = min((name.partition("/dataloader_idx")[0] for name in losses), key=len, default=None)
        matter = [name for name in bad if evaluation.consequences(name) or name.partition("/dataloader_idx")[0] == main]
        names = [n for n in (matter or bad * (len(bad) == len(values))) if not self._policy.ignores_name(KIND, n)]
        if not names or self._reported.issuperset(names):
            return
        self._reported.update(bad)
        name, replayer = names[0], self._replayer
        batch = evaluation.first_bad_batch(name)
        why = replayer.never or ("sharded ranks can only replay all together" if replayer.host.sharded else None)
        cause = None if why else replayer.search(KIND, self._locate, evaluation, name, batch)
        if (
            cause is None
            and batch is None
            and self._peers.world_size > 1
            and (self._peers.rank or evaluation.is_running(name))
        ):
            return  # it came from another rank
        summary = f"{words.names(names)} {'is' if len(names) == 1 else 'are'} {values[name]} in validation"
        if cause is None:
            why = why or replayer.failure or "it did not recur in a replay"
            cause = Finding(KIND, "warning", summary, _HELP, "unlocated", notes=(why,))
            cause = replayer.host.moment().stamp(cause)
            cause = dataclasses.replace(cause, batch_idx=batch)
        else:
            made = re.sub(r",? (which|and) reached the loss", "", cause.summary)
            cause = dataclasses.replace(cause, summary=f"{summary}: {made}")
        finding = dataclasses.replace(cause, kind=KIND, severity="warning", parameters=tuple(names))
        notes = [note for each in names for note in evaluation.consequences(each)]
        notes += ["the batch is one of validation"] * (finding.batch_idx is not None)
        yield with_ignore_note(with_notes(with_evidence(finding, subject=name), *notes))

    def _locate(self, evaluation: Evaluation, name: str, batch: int | None) -> Finding | None:
        kept: list[str] = []
        if batch is None:
            if evaluation.is_running(name) or (finding := self._cause_in(evaluation.closing(name))) is None:
                return None
            if finding.kind != "nonfinite_state":
                return dataclasses.replace(finding, batch_idx=None)
            kept = list(finding.parameters)  # it was stored by some batch
        for step in evaluation.batches(name, batch, lambda: self._tensors_like(kept)):
            if (found := self._cause_in(step)) is not None and (found.kind != "nonfinite_state" or not kept):
                return found
        return None

    def _tensors_like(self, names: list[str]) -> list[Tensor]:
        """The attributes that have these names, but for their place in a list."""
        wanted = {re.sub(r"\[\d+\]", "[]", name, count=1) for name in names}
        tensors = self._replayer.kept.recorder.survey().tensors.values() if wanted else ()
        return [tensor for path, tensor in tensors if re.sub(r"\[\d+\]", "[]", path, count=1) in wanted]

    def _cause_in(self, step: Step) -> Finding | None:
        replayer = self._replayer
        with replayer.open(step, alone=True) as stage:
            provenance = Provenance(stage.places, stage.rows(replayer.layout_of(step)))
            stage.observe(provenance, spoilage := Spoilage(stage.tracer, provenance, [], stop, at_loss=True))
            stage.run()
        harm = spoilage.harm
        return None if harm is None else value_search.explain(replayer, harm, step, None, replayed=True)
