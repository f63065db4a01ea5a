"""Faults with no symptom but a missing gradient. They count only once they have lasted."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field

from torch import Tensor

from lightning_gradguard.checks.graph import cut_findings, cut_search
from lightning_gradguard.checks.graph.cut_search import GraphCut
from lightning_gradguard.checks.graph.idle_optimizer import Idleness, explain_idle
from lightning_gradguard.core.live import Live
from lightning_gradguard.engine.run import Run, Update
from lightning_gradguard.finding import Finding
from lightning_gradguard.monitor.norms import read_norms
from lightning_gradguard.replay.snapshot import Step
from lightning_gradguard.trace.cuts import Cuts

LASTING = 10  # optimizer steps
_LOOK_AGAIN = 10  # times as long, after a look has found nothing


@dataclass
class _Absence:
    """One parameter's run of steps with no gradient."""

    parameter: Tensor
    since: int
    due: float
    norm: float | None = None  # early in that run, to see whether something else maintains it
    cleared: bool = False  # a watched step showed that it does not feed the loss


@dataclass
class _Record:
    """What one optimizer has been missing."""

    steps: int = 0
    absent: dict[int, _Absence] = field(default_factory=dict)
    update: Update | None = None
    step: Step | None = None
    idleness: Idleness = field(default_factory=Idleness)

    def lasted(self, absence: _Absence) -> int:
        return self.steps - absence.since


class MissingGradCheck:
    def __init__(self, run: Run, live: Live) -> None:
        self._run, self._live = run, live
        self._records: dict[int, _Record] = {}
        self._stepped: list[_Record] = []
        self._observed: list[GraphCut] = []  # in the last watched step
        self._wants_cuts = run.policy.wants("graph_cut")
        self._wants_idle = run.policy.wants("optimizer_without_gradients")
        self.suspects: list[Tensor] = []  # to be followed through the next live step

    def note_update(self, update: Update) -> None:
        run, reading, step = self._run, update.reading, self._run.window.latest
        if reading is None or step is None or (run.host.automatic and not step.losses):
            return  # a step that returned None was skipped on purpose
        record = self._records.get(update.index) or self._records.setdefault(update.index, _Record())
        if record.absent or reading.missing or not reading.parameters or record.idleness.steps:
            record.absent = {
                id(p): record.absent.get(id(p)) or _Absence(p, record.steps, LASTING)
                for p in reading.missing
                if not run.host.sharded or run.host.unreplayable is None  # FSDP1 has None where a rank owns nothing
            }
            record.idleness.note_update(update, step, idle=not reading.parameters and not run.host.sharded)
            record.update, record.step = update, step
            self._stepped.append(record)
        else:
            record.update = record.step = None
            record.idleness.ever_trained = True
        record.steps += 1

    def note_backward(self, loss: Tensor) -> None:
        for record in self._records.values():
            if 0 < record.idleness.steps < LASTING and record.update is not None:
                record.idleness.note_backward(self._run, record.update.optimizer, loss)

    def end_batch(self) -> None:
        stepped, self._stepped = self._stepped, []
        if not stepped:
            return
        for record in {id(record): record for record in stepped}.values():
            self._take_norms(record)
            if self._live.cuts is not None and self._live.tracer is not None and self._live.tracer.failure is None:
                self._clear(record, self._live.cuts)
            self._judge(record, [a for a in record.absent.values() if record.lasted(a) >= a.due], at_end=False)
        # Watch just before a verdict is due; and at once from the start, since the run may be a short one.
        self.suspects = [
            absence.parameter
            for record in self._records.values()
            for absence in record.absent.values()
            if self._wants_cuts and (record.lasted(absence) + 1 == absence.due or record.steps == 1)
        ]

    def end_run(self) -> None:
        for record in self._records.values():
            whole_run = [a for a in record.absent.values() if a.since == 0 and a.due == LASTING]
            self._judge(record, whole_run, at_end=True)

    def _take_norms(self, record: _Record) -> None:
        fresh = [a for a in record.absent.values() if a.norm is None and (a.since == 0 or record.lasted(a) >= 5)]
        if fresh:
            for absence, norm in zip(fresh, read_norms([absence.parameter for absence in fresh])[0], strict=True):
                absence.norm = norm

    def _clear(self, record: _Record, cuts: Cuts) -> None:
        """Most missing gradients are innocent, and a watched step can show that with no replay."""
        assert record.update is not None
        losses = cut_search.losses_for(self._run, cuts, record.update.optimizer)
        reached, flows = cut_search.attached_anywhere(cuts, losses), [loss.flow for loss in losses]
        escapes = list(cuts.escapes.values()) if any(flow.reentered for flow in flows) else []
        found = [
            graph_cut
            for flow, name in (*((flow, None) for flow in flows), *((escape.flow, escape.name) for escape in escapes))
            for graph_cut in cut_search.graph_cuts(self._run, cuts, flow, reached, self._excuse(record), name)
        ]
        doubtful = {id(parameter) for graph_cut in found for parameter in graph_cut.parameters}
        for parameter in cuts.suspects if losses else ():
            if (absence := record.absent.get(id(parameter))) is not None:
                absence.cleared = id(parameter) not in doubtful
        self._observed = [graph_cut for graph_cut in found if graph_cut.exit_name is None]

    def _excuse(self, record: _Record) -> cut_search.Excuse:
        def excuse(graph_cut: GraphCut) -> bool:
            absences = [a for p in graph_cut.parameters if (a := record.absent.get(id(p))) and a.norm is not None]
            norms = read_norms([absence.parameter for absence in absences])[0]
            # Weights that move with no gradient are an average or a copy of others.
            moved = any(norm != absence.norm for absence, norm in zip(absences, norms, strict=True))
            return moved or cut_search.is_teacher(self._run, graph_cut)

        return excuse

    def _judge(self, record: _Record, due: list[_Absence], *, at_end: bool) -> None:
        run = self._run
        if record.update is None or record.step is None:
            return
        suspects = [
            absence.parameter
            for absence in due
            if not absence.cleared
            and not run.policy.ignores_name("graph_cut", run.module_index.name_of(absence.parameter) or "")
        ]
        for absence in due:
            absence.due, absence.cleared = absence.due * _LOOK_AGAIN, False
        findings = (
            run.diagnose("graph_cut", self._cuts, record, suspects) if suspects and self._wants_cuts else None
        ) or []
        idle = record.idleness
        if findings:
            idle.reported |= bool(idle.steps)
        elif self._wants_idle and idle.is_due(LASTING, at_end=at_end):
            working = any(other.idleness.ever_trained for other in self._records.values())
            kind = "optimizer_without_gradients"
            found = run.diagnose(
                kind, explain_idle, run, record.update, record.step, idle, certain=at_end or not working
            )
            findings = [] if found is None else [found]
        for finding in findings:
            run.report(run.stamp(dataclasses.replace(finding, optimizer=record.update.index), record.step.moment))

    def _cuts(self, record: _Record, suspects: list[Tensor]) -> list[Finding]:
        run, step, update = self._run, record.step, record.update
        assert step is not None and update is not None
        replayed = run.can_replay_and_go_on(step)
        if replayed:
            found, _ = cut_search.search(run, step, suspects, update.optimizer, self._excuse(record))
            found = [graph_cut for graph_cut in found if not cut_search.trains_later(run, step, graph_cut.parameters)]
        else:
            wanted = {id(parameter) for parameter in suspects}
            found = [graph_cut for graph_cut in self._observed if wanted >= set(map(id, graph_cut.parameters))]
        findings = []
        for graph_cut in found:
            absences = [record.absent[id(parameter)] for parameter in graph_cut.parameters]
            findings.append(
                cut_findings.as_silent(graph_cut.finding(run, replayed=replayed), min(map(record.lasted, absences)))
            )
            for absence in absences:
                absence.due = float("inf")
        return findings
