"""The way of one optimizer step: read its statistics, agree with the other ranks, decide, and act."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from functools import partial

from lightning_gradguard.core.adapter import Adapter
from lightning_gradguard.core.agreement import Agreement
from lightning_gradguard.core.check import Alarm, Check
from lightning_gradguard.core.decide import Situation, Verdict, decide
from lightning_gradguard.core.dispatch import Checks
from lightning_gradguard.core.explanations import Explanations
from lightning_gradguard.core.responder import Responder, qualified
from lightning_gradguard.core.skips import Skips
from lightning_gradguard.core.symptoms import Symptoms, assess, assess_plainly
from lightning_gradguard.core.update import PendingUpdate
from lightning_gradguard.distributed.communicator import ChannelLost, Communicator
from lightning_gradguard.finding import POISONED, Finding, GradGuardError, with_notes
from lightning_gradguard.monitor.history import Entry, Event
from lightning_gradguard.options import Policy
from lightning_gradguard.replay.replayer import Replayer
from lightning_gradguard.replay.step import Step
from lightning_gradguard.support import signals, words
from lightning_gradguard.support.patches import Patches

_READING = "reading the gradients"


class UpdateControl:
    """Sets ``update.vetoed`` or raises. Whatever else fails, a harmful update does not get past it."""

    def __init__(
        self,
        adapter: Adapter,
        policy: Policy,
        peers: Communicator,
        checks: Checks,
        responder: Responder,
        replayer: Replayer,
    ) -> None:
        self._adapter, self._policy, self._peers, self._checks = adapter, policy, peers, checks
        self._responder, self._replayer, self._attempt = responder, replayer, responder.supervisor.attempt
        self._explanations = Explanations(peers, responder)
        self._own_explanations = Explanations(Communicator(), responder)
        self.agreement = Agreement(adapter, peers, responder, replayer.kept)
        self._sum = self.agreement.total
        self.skips = Skips([guard.max_skip_share for guard in policy.guards])
        self.skipped: list[Step] | None = None  # the steps that the running batch has given up
        self.is_ending = False  # the fit, with no further update
        self.is_muted = False  # under "warn", all that follows a harmful update has that one cause
        self._until_batch_end = Patches()
        responder.end_fit = self._end_fit

    def decide(self, update: PendingUpdate, occasion: int) -> None:
        replicas = int(not self._adapter.sharded)
        try:
            total = assess(update, self._adapter.optimizers, replicas)
        except Exception as error:
            self._responder.supervisor.note(_READING, error)
            total = None
        total = total or self._attempt(_READING, assess_plainly, update, replicas) or Symptoms(replicas=replicas)
        update.vetoed |= self.skipped is not None and update.can_veto  # the rest of a skipped batch goes with it
        try:
            sums = self._checks.measure(update)
            own, own_sums, is_implied = total, sums, False
            if self._peers.world_size > 1:
                agreement, was_read = self.agreement, update.stats is not None
                is_implied = not (update.is_inspected or agreement.needs_exchange(own, sums, was_read=was_read))
                total, sums = agreement.implied(own, sums) if is_implied else agreement.exchange(own, sums, occasion)
            self._act(update, total, self._checks.judge(update, total, sums), occasion)
            has_own_trouble = is_implied and (not own.is_finite or any(itertools.chain(*own_sums.values())))
            if has_own_trouble and not (update.vetoed or self.is_muted):
                total = own._replace(members=0)  # its gradients have been judged
                for alarm in self._checks.judge(update, total, own_sums)[:1]:
                    self._act_alone(update, total, alarm)
        except Exception as error:
            self._responder.supervisor.note("deciding on an update", error)
            finding = total.finding("the guard itself failed before it could say more")
            if total.harmful and not update.vetoed and self._policy.protects_from(finding):
                raise GradGuardError(f"{finding.summary} [{finding.kind}]", finding) from error

    def may_skip_failed(self, finding: Finding) -> bool:
        """Whether the budget allows for a step that has raised."""
        options = self._policy.options(finding.kind)
        return options.action == "stop" or self.skips.refusal(options) is None

    def skip_failed(self, step: Step) -> None:
        """Give up a step that has raised, in a single process, where no update will come that could be vetoed."""
        finding, step.failure, step.losses, step.unread_losses = step.failure, None, [], []
        assert finding is not None
        stops = self._policy.options(finding.kind).action == "stop"
        self._responder.conclude(self._responder.in_context(finding), final=stops)
        if stops:
            self._end_fit()
        else:
            self._note_skip(finding, [step], by_scaler_too=False)
            self._responder.list_skipped(finding)

    def end_batch(self) -> None:
        self.skipped = None
        self._until_batch_end.undo()

    def _act_alone(self, update: PendingUpdate, own: Symptoms, alarm: Alarm) -> None:
        """On a loss, buffer or rate that is bad on this rank, while the others go on with the sound gradients."""
        with signals.held(), self._replayer.ending_run(alarm.harmful and self._replayer.errors_end_run):
            finding, _ = self._own_explanations.of(alarm, alarm.signature, lambda known: alarm.harmful)
        if finding is None or self._policy.ignores(finding):
            list(self._checks.ask(Check.settle, update, own, None, False))
            return
        action, is_error = self._policy.options(finding.kind).action, finding.severity == "error"
        undo = action == "skip" or (action != "warn" and is_error)
        if undo:
            self._attempt("putting buffers back", self._replayer.kept.restore_buffers, update.steps)
        phrases = itertools.chain(*self._checks.ask(Check.settle, update, own, finding, undo))
        weights = "; ".join(["the gradients are finite, and the other ranks apply them", *phrases])
        if action == "skip" and not alarm.harmful and finding.weights != POISONED:
            self._checks.notify(Check.after_skip, update.steps)
            finding = dataclasses.replace(finding, severity="warning") if is_error else finding
        self._responder.report(dataclasses.replace(finding, weights=finding.weights or weights))

    def _act(self, update: PendingUpdate, total: Symptoms, alarms: list[Alarm], occasion: int) -> None:
        update.overflowed = bool(total.overflow)
        if total.is_finite and not (alarms or update.vetoed or self.is_muted):
            self.skips.note_clean_steps()
            self._record(update, total, None)
            return
        if total.harmful and not any(alarm.harmful for alarm in alarms) and self._policy.protects_from(total.finding()):
            alarms.append(Alarm(total.finding(), lambda: None, harmful=True, signature=total.signature))
        mark: Event | None = (
            "fault" if total.in_values else "overflow" if total.overflow else alarms[0].mark if alarms else None
        )
        entry = self._attempt("its running records", self._record, update, total, mark)
        if self.is_muted and not (total.harmful or total.in_values):
            self._checks.notify(Check.scan_state)
            self.is_muted = not all(self._checks.ask(Check.state_is_sound))
        if update.vetoed or self.is_muted:
            return
        answered = False
        for alarm in alarms:
            if (alarm.harmful or not answered) and not (update.vetoed or self.is_muted):
                with signals.held(), self._replayer.ending_run(alarm.harmful and self._replayer.errors_end_run):
                    answered |= self._respond(update, total, alarm, occasion)
        if entry is not None and update.vetoed:
            entry.event = "skipped"
        elif not (update.vetoed or update.overflowed):
            self.skips.note_clean_steps()

    def _record(self, update: PendingUpdate, total: Symptoms, event: Event | None) -> Entry | None:
        if (stats := update.stats) is None or not update.steps:
            return None
        loss, (epoch, _, step) = total.loss_value / total.ranks if stats.losses else None, update.steps[-1].moment
        numbers = stats.parameters, stats.norms, stats.learning_rates
        entry = Entry(step, epoch, update.index, loss, total.norm, stats.scale, event, *numbers)
        self._responder.history.entries.append(entry)
        self._responder.history.unreviewed.append(entry)
        return entry

    def _respond(self, update: PendingUpdate, total: Symptoms, alarm: Alarm, occasion: int) -> bool:
        """Whether there was a finding to act on."""
        key: tuple[object, ...] = update.index, alarm.signature
        if alarm.fingerprint is not None:
            key += (bool(self._sum([self._attempt("looking into the batch", alarm.fingerprint) or 0], occasion)[0]),)
        verdict_on = partial(self._verdict, update, total, alarm)
        finding, fresh = self._explanations.of(alarm, key, lambda known: verdict_on(known).action == "stop")
        if finding is None or self._policy.ignores(finding):
            list(self._checks.ask(Check.settle, update, total, None, False))
            self._let_ranks_settle(fresh)
            return False
        verdict, options = verdict_on(finding), self._policy.options(finding.kind)
        if verdict.action != "apply":
            self._attempt("putting buffers back", self._replayer.kept.restore_buffers, update.steps)
        undo = verdict.action != "apply" or (options.action != "warn" and update.overflowed)
        phrases = list(itertools.chain(*self._checks.ask(Check.settle, update, total, finding, undo)))
        finding = self._attempt("describing the state", self._described, finding, update, verdict, phrases) or finding
        if fresh and not (verdict.action == "apply" and alarm.withholds(finding)):
            self._responder.conclude(finding, final=verdict.action == "stop", is_own=not update.is_shared)
        self._let_ranks_settle(fresh)
        if verdict.action == "stop" and not verdict.is_clean:
            raise self._responder.error_for(finding)
        if verdict.action == "stop":
            update.vetoed, self.skipped = True, update.steps
            self._end_fit()
        elif verdict.action == "skip":
            update.vetoed = True
            self._note_skip(finding, update.steps, by_scaler_too=update.overflowed)
            self._list_skipped(update, alarm, finding, fresh, occasion)
        self.is_muted = verdict.action == "apply" and total.harmful
        return True

    def _end_fit(self) -> None:
        self.skipped = self.skipped or []  # what is left of the batch goes with it
        self.is_ending = True
        self._adapter.end_fit()

    def _note_skip(self, finding: Finding, steps: list[Step], *, by_scaler_too: bool) -> None:
        self.skipped = steps
        self.skips.note_skip(finding, by_scaler_too=by_scaler_too)
        self._checks.notify(Check.after_skip, steps)
        if self._policy.options(finding.kind).hold_scheduler:
            self._attempt("holding the schedulers", self._adapter.hold_schedulers, self._until_batch_end)

    def _list_skipped(self, update: PendingUpdate, alarm: Alarm, finding: Finding, fresh: bool, occasion: int) -> None:
        """Each rank lists its own bad batches. If none has any to show, the first lists the update."""
        own = alarm.itemize and self._attempt("listing a skipped batch", alarm.itemize, finding, fresh)
        if not self._sum([len(own or ())], occasion)[0] and update.steps and self._peers.rank == 0:
            own = [update.steps[-1].moment.stamp(dataclasses.replace(finding, records=()))]
        for each in own or ():
            self._responder.list_skipped(each)

    def _verdict(self, update: PendingUpdate, total: Symptoms, alarm: Alarm, finding: Finding) -> Verdict:
        options = self._policy.options(finding.kind)
        # Without a channel, one rank's skip would leave the replicas apart, unless all see the same gradients.
        alike = self._peers.in_agreement or (bool(total.gradients or total.overflow) and not self._adapter.sharded)
        buffers = {name for name, _, _ in self._adapter.module_index.buffer_slots} if finding.parameters else set()
        in_buffers = bool(buffers) and buffers.issuperset(finding.parameters)
        alike &= update.is_shared or options.action != "stop"  # one rank cannot end a fit cleanly
        situation = Situation(alarm.harmful, update.can_veto and alike, self.skips.refusal(options), in_buffers)
        return decide(finding, None if self._policy.ignores(finding) else options, situation)

    def _described(self, finding: Finding, update: PendingUpdate, verdict: Verdict, phrases: list[str]) -> Finding:
        """Add what became of the weights."""
        if verdict.refusal is not None:
            finding = with_notes(finding, f"the run stops here because {verdict.refusal}")
        if verdict.action == "stop":
            finding = dataclasses.replace(finding, severity="error")
        if finding.weights == POISONED:
            return finding
        sound = next(self._checks.ask(Check.state_is_sound), False)
        return qualified(dataclasses.replace(finding, weights=_consequence(finding, update, verdict, sound, phrases)))

    def _let_ranks_settle(self, needed: bool) -> None:
        if needed:
            with contextlib.suppress(ChannelLost):
                self._peers.settle()


def _consequence(finding: Finding, update: PendingUpdate, verdict: Verdict, sound: bool, phrases: list[str]) -> str:
    """``sound`` says that the weights were scanned, and are finite."""
    cancelled = verdict.action != "apply"
    if not cancelled and finding.severity == "error" and not update.overflowed:
        return "; ".join(['`action="warn"` only reports: the update goes ahead', *phrases])
    what = {"stop": "stopped before the update", "skip": "the update is skipped", "apply": "training goes on"}
    outcome = what[verdict.action]
    untouched = (cancelled or update.overflowed) and not (update.is_partly_applied or update.was_applied)
    if cancelled and update.was_applied:
        outcome = "stopped after the update"
    if cancelled and update.is_partly_applied:
        outcome = "the update is cut short, and what the optimizer did before this evaluation stands"
    parts = [f"weights are {'intact' if untouched else 'finite'}: {outcome}" if sound else outcome, *phrases]
    earlier = sorted(set(update.steps[-1].updates)) if update.steps and update.rollback is None else []
    if cancelled and earlier:
        parts.append(f"the earlier update by optimizer {words.listing(earlier)} in this batch stands")
    return "; ".join(parts)
