"""`graph_cut` with no symptom but a missing gradient, which is reported only once it has lasted several steps."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from torch import Tensor

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.graph import cut_findings, cut_search
from lightning_gradguard.checks.graph.cut_search import GraphCut
from lightning_gradguard.checks.roles import Check, Findings
from lightning_gradguard.finding import Finding
from lightning_gradguard.gate.update import Update
from lightning_gradguard.monitor.norms import read_norms
from lightning_gradguard.replay.step import Step
from lightning_gradguard.source.changes import Changes
from lightning_gradguard.support.nested import arrays_in
from lightning_gradguard.trace.cuts import Cuts

KIND = "graph_cut"
LASTING = 10  # optimizer steps
_LOOK_AGAIN = 10  # times as long, after a look has found nothing


@dataclass
class _Absence:
    """One parameter's run of steps with no gradient."""

    parameter: Tensor
    since: int
    due: float = LASTING
    norm: float | None = None  # early in that run, to see whether something else maintains it
    # What the last step that was followed showed: that it does not feed the loss, or that it may be cut from it.
    seen: Literal["innocent", "doubtful", "in a warm-up"] | None = None


@dataclass
class _Record:
    """One optimizer's parameters that have no gradient, and the cuts that were found for them."""

    steps: int = 0
    absent: dict[int, _Absence] = field(default_factory=dict)
    update: Update | None = None
    # In the last step that was followed: the cuts that will last, and those that may be a warm-up.
    certain: list[GraphCut] = field(default_factory=list)
    phases: list[GraphCut] = field(default_factory=list)
    has_said_unfollowed: bool = False
    values: dict[tuple[str, int, int], object] = field(default_factory=dict)  # that the cuts' conditions read
    told: set[int] = field(default_factory=set)  # the parameters whose cut has been told as a suspicion

    def lasted(self, absence: _Absence) -> int:
        return self.steps - absence.since


class MissingGradCheck(Check):
    """Traces a live step to find the cut when gradients stay missing. An open case is reported as a suspicion."""

    name, has_suspicions = "the check for missing gradients", True

    def __init__(self, context: Context) -> None:
        self._policy, self._context, self._follower, self._index = (
            context.policy,
            context,
            context.follower,
            context.module_index,
        )
        self._records: dict[int, _Record] = {}
        self._stepped: dict[int, _Record] = {}
        self._suspects: list[Tensor] = []  # to be followed through the next live step
        self._cuts: Cuts | None = None

    def accounts_for(self, index: int) -> bool:
        """Return whether an optimizer's missing gradients have been reported as a cut, or seem to be a warm-up."""
        absent = self._records[index].absent.values() if index in self._records else ()
        return any(absence.due == math.inf or absence.seen == "in a warm-up" for absence in absent)

    def begin_step(self, step: Step) -> None:
        self._cuts = None
        if self._suspects and (tracer := self._follower.request()) is not None:
            fields = [array for _, array in arrays_in(self._follower.batch) if isinstance(array, Tensor)]
            state = [tensor for _, tensor in self._context.step_buffer.recorder.survey().tensors.values()]
            self._cuts = Cuts(tracer, self._suspects, [*fields, *state], self._index.ownership)
            tracer.observers.append(self._cuts)

    def before_update(self, update: Update) -> None:
        host, stats = self._context.host, update.stats
        if stats is None or not update.steps or (host.automatic and not update.steps[-1].losses):
            return  # a step that returned None was skipped on purpose
        record = self._records.get(update.index) or self._records.setdefault(update.index, _Record())
        # FSDP1 has None where a rank owns nothing.
        if (record.absent or stats.missing) and not (host.sharded and host.unreplayable is not None):
            record.absent = {id(p): record.absent.get(id(p)) or _Absence(p, record.steps) for p in stats.missing}
            record.update, self._stepped[update.index], self.watching = update, record, True
        record.steps += 1

    def end_batch(self) -> Findings:
        stepped, self._stepped, cuts, self._cuts = self._stepped, {}, self._cuts, None
        if not stepped:
            self.watching = bool(self._suspects)
            return None
        findings: list[Finding] = []
        for record in stepped.values():
            self._take_norms(record)
            if cuts is not None and self._follower.has_followed:
                self._observe(record, cuts)
            due = [absence for absence in record.absent.values() if record.lasted(absence) >= absence.due]
            for absence in due:
                absence.due *= _LOOK_AGAIN
            findings += self._report(record, record.certain, due, replayed=False)
            if record.steps == LASTING * _LOOK_AGAIN and not self._policy.options(KIND).audit:
                findings += self._report_unfollowed(record)
            if record.phases and record.steps >= self._context.phase_limit():
                findings += self._report_phases(record)
        # Follow the step before a verdict is due; and the second of all, since the run may be a short one.
        self._suspects = [
            absence.parameter
            for record in self._records.values()
            for absence in record.absent.values()
            if record.lasted(absence) + 1 == absence.due or record.steps == 1
        ]
        return findings

    def end_fit(self) -> Iterator[Finding]:
        for record in self._records.values():
            lasting = [a for a in record.absent.values() if a.since == 0 or record.lasted(a) >= LASTING]
            yield from self._report(record, record.certain, lasting, replayed=False)
            left = [a for a in lasting if a.due < math.inf and a.seen != "innocent" and not self._is_ignored(a)]
            left = [absence for absence in left if record.lasted(absence) >= LASTING or absence.seen is not None]
            step = record.update.steps[-1] if record.update is not None else None
            found = None
            if left and not all(self._moved(left)) and self._context.replayer.may_audit(KIND, step):
                found = self._context.replayer.search(KIND, self._search, record, left)
            if isinstance(found, list):
                self._sort(record, found)
                yield from self._report(record, record.certain, left)
            else:
                yield from self._report_unfollowed(record)

    def close(self) -> Iterator[Finding]:
        """Tell what is still only suspected, also if an exception has ended the fit. It reads no tensor."""
        for record in self._records.values():
            yield from self._report_phases(record)

    def reset(self) -> None:
        self._suspects, self._cuts = [], None

    def _take_norms(self, record: _Record) -> None:
        fresh = [a for a in record.absent.values() if a.norm is None and (a.since == 0 or record.lasted(a) >= 5)]
        if fresh:
            for absence, norm in zip(fresh, read_norms([absence.parameter for absence in fresh])[0], strict=True):
                absence.norm = norm

    def _observe(self, record: _Record, cuts: Cuts) -> None:
        """Record from a traced step which parameters are merely unused, as most are, and which may be cut off."""
        assert record.update is not None
        losses = cut_search.losses_for(self._context, cuts, record.update.optimizer)
        reached, excuse = cut_search.attached_anywhere(cuts, losses), partial(self._is_excused, record)
        cuts_in = partial(cut_search.graph_cuts, self._context, cuts, skip=reached, excuse=excuse)
        # The likeliest loss that shows a cut is the one meant for this optimizer.
        shown = [
            [*cuts_in(flow=loss.flow), *(c for e in loss.flow.returned for c in cuts_in(flow=e.flow, exit_name=e.name))]
            for loss in losses
        ]
        escapes = list(cuts.escapes.values()) if any(loss.flow.reentered for loss in losses) else []
        possible = [graph_cut for escape in escapes for graph_cut in cuts_in(flow=escape.flow, exit_name=escape.name)]
        doubtful = {id(p) for found in (*shown, possible) for graph_cut in found for p in graph_cut.parameters}
        for parameter in cuts.suspects if losses else ():
            if (absence := record.absent.get(id(parameter))) is not None:
                absence.seen = "doubtful" if id(parameter) in doubtful else "innocent"
        self._sort(record, next(filter(None, shown), []))

    def _sort(self, record: _Record, found: Sequence[GraphCut]) -> None:
        """Sort the cuts into those that will last and those that may end, as after a warm-up."""
        record.certain, record.phases = [], []
        if not found:
            return
        changes = self._context.changes(*(graph_cut.cut.stack for graph_cut in found))
        changes.earlier, record.values = record.values, changes.values
        for graph_cut in found:
            absences = [a for parameter in graph_cut.parameters if (a := record.absent.get(id(parameter))) is not None]
            if self._may_end(graph_cut, absences, changes):
                record.phases.append(graph_cut)
                for absence in absences:
                    absence.seen = "in a warm-up"
            elif graph_cut.cut.stack is not None:
                record.certain.append(graph_cut)

    def _may_end(self, graph_cut: GraphCut, absences: Sequence[_Absence], changes: Changes) -> bool:
        if graph_cut.cut.stack is None:
            return False
        kind = self._context.variability(graph_cut.cut.stack, changes, of_value=graph_cut.cut.how == "function")
        return kind == "periodic" or (kind == "variable" and all(absence.since == 0 for absence in absences))

    def _is_excused(self, record: _Record, graph_cut: GraphCut) -> bool:
        absences = [a for p in graph_cut.parameters if (a := record.absent.get(id(p))) is not None]
        return any(self._moved(absences)) or cut_search.is_teacher(self._context, graph_cut)

    @staticmethod
    def _moved(absences: Sequence[_Absence]) -> list[bool]:
        """Return whether each weight has moved with no gradient: as an average, a copy, or by a step in backward."""
        norms = read_norms([absence.parameter for absence in absences])[0]
        return [absence.norm not in (None, norm) for absence, norm in zip(absences, norms, strict=True)]

    def _is_ignored(self, absence: _Absence) -> bool:
        return self._policy.ignores_name(KIND, self._index.name_of(absence.parameter) or "")

    def _search(self, record: _Record, absences: list[_Absence]) -> list[GraphCut]:
        assert record.update is not None
        context, step, suspects = self._context, record.update.steps[-1], [a.parameter for a in absences]
        excuse = partial(self._is_excused, record)
        return cut_search.search(context, step, suspects, record.update.optimizer, excuse)[0]

    def _report_phases(self, record: _Record) -> Iterator[Finding]:
        """Yield a suspicion for each cut that has been there from the start, under a condition that may yet turn."""
        for graph_cut in record.phases if record.steps >= LASTING and record.update is not None else ():
            absences = [record.absent.get(id(p)) for p in graph_cut.parameters if id(p) not in record.told]
            cut_off = [
                a.parameter for a in absences if a and a.since == 0 and a.due < math.inf and not self._is_ignored(a)
            ]
            if cut_off:
                record.told.update(map(id, cut_off))
                yield cut_findings.as_phase(self._finding(record, graph_cut, cut_off, record.steps, replayed=False))

    def _finding(
        self, record: _Record, graph_cut: GraphCut, cut_off: list[Tensor], steps: int, *, replayed: bool
    ) -> Finding:
        assert record.update is not None
        finding = dataclasses.replace(graph_cut, parameters=cut_off).finding(self._context.locator, replayed=replayed)
        finding = dataclasses.replace(cut_findings.as_silent(finding, steps), optimizer=record.update.index)
        return record.update.steps[-1].moment.stamp(finding)

    def _report_unfollowed(self, record: _Record) -> Iterator[Finding]:
        """Yield a finding on the parameters that never had a gradient, if no step could be traced to learn why."""
        never = [a for a in record.absent.values() if a.since == 0 and a.seen is None and not self._is_ignored(a)]
        if never and record.steps >= LASTING and not (record.has_said_unfollowed or self._context.host.sharded):
            record.has_said_unfollowed = True
            still = [absence.parameter for absence, moved in zip(never, self._moved(never), strict=True) if not moved]
            if names := self._index.names_of(parameter for parameter in still if parameter.requires_grad):
                yield cut_findings.unfollowed(names, record.steps)

    def _report(
        self, record: _Record, found: list[GraphCut], due: list[_Absence], *, replayed: bool = True
    ) -> Iterator[Finding]:
        """Yield a finding for each cut, with the parameters among ``due`` that it cuts off and are unreported."""
        for graph_cut in found if due else ():
            stranded = set(map(id, graph_cut.parameters))
            absences = [a for a in due if id(a.parameter) in stranded and a.due < math.inf and not self._is_ignored(a)]
            if absences and record.update is not None and not self._is_excused(record, graph_cut):
                for absence in absences:
                    absence.due = math.inf
                cut_off, steps = [absence.parameter for absence in absences], min(map(record.lasted, absences))
                yield self._finding(record, graph_cut, cut_off, steps, replayed=replayed)
