"""The decision on one update: sum its statistics over the ranks, run the rules, and cancel it if it is bad."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple

from lightning_gradguard.distributed.communicator import ChannelLost, Communicator
from lightning_gradguard.finding import Finding, GradGuardError, with_notes
from lightning_gradguard.gate.agreement import Agreement, Sums
from lightning_gradguard.gate.decide import Situation, Verdict, decide
from lightning_gradguard.gate.explanations import Explanations
from lightning_gradguard.gate.host import Host
from lightning_gradguard.gate.numbers import FAULTS, Numbers, assess, assess_plainly
from lightning_gradguard.gate.recovery import Recovery
from lightning_gradguard.gate.roles import Alarm, Rule
from lightning_gradguard.gate.skips import Skips
from lightning_gradguard.gate.update import Update
from lightning_gradguard.monitor.history import Entry, Event, History
from lightning_gradguard.monitor.partitioned import PartitionedOptimizer
from lightning_gradguard.monitor.weights import Weights, WeightsState
from lightning_gradguard.options import Policy
from lightning_gradguard.replay.replayer import Replayer
from lightning_gradguard.replay.step import Step
from lightning_gradguard.report.reporter import Reporter
from lightning_gradguard.report.weights import with_state
from lightning_gradguard.support import signals, words

READING = "reading the gradients"  # how a failure of the guard names this part


class Outcome(NamedTuple):
    """What a front end must do with an update. A stop with no ``error`` is a clean one, already asked of the host."""

    action: Literal["apply", "skip", "stop"]
    error: GradGuardError | None = None


APPLY = Outcome("apply")


class Gate:
    """Decides on every update. Whatever else fails, a harmful update is cancelled or the run is stopped."""

    def __init__(
        self,
        host: Host,
        policy: Policy,
        peers: Communicator,
        rules: Sequence[Rule],
        *,
        history: History,
        weights: Weights,
        replayer: Replayer,
        recovery: Recovery,
        reporter: Reporter,
    ) -> None:
        self._host, self._policy, self._peers, self._rules = host, policy, peers, rules
        self._history, self._weights, self._replayer = history, weights, replayer
        self._recovery, self._reporter, self._supervisor = recovery, reporter, reporter.supervisor
        self._explanations, self._own_explanations = (
            Explanations(peers, reporter),
            Explanations(Communicator(), reporter),
        )
        self.agreement = Agreement(host, peers, reporter, recovery.step_buffer)
        self.skips = Skips([guard.max_skip_share for guard in policy.guards])
        self.is_muted = False  # under "warn", all that follows a harmful update has that one cause

    def review(self, update: Update, *, is_inspected: bool) -> Outcome:
        """Decide on an update that has been measured, and cancel it unless it is to be applied."""
        replicas = int(not self._host.sharded)
        try:
            own = assess(update, self._host.optimizers, replicas)
        except Exception as error:
            self._supervisor.note(READING, error)
            own = None
        total = own = (
            own or self._supervisor.attempt(READING, assess_plainly, update, replicas) or Numbers(replicas=replicas)
        )
        try:
            if self._recovery.dropped is not None and update.can_cancel:
                update.cancel()  # the rest of a skipped batch goes with it
            own_sums: Sums = {}
            for rule in self._rules:
                if rule.width and not rule.is_measuring:
                    own_sums[rule] = (0.0,) * rule.width
                elif rule.width:
                    try:
                        own_sums[rule] = rule.measure(update)
                    except Exception as error:
                        own_sums[rule] = [0.0] * rule.width  # so that the ranks' rows stay of one length
                        self._supervisor.note_part(rule, error)
            sums = own_sums
            is_implied, agreement = False, self.agreement
            if self._peers.world_size > 1 and update.exchange_id is not None:
                if is_inspected or agreement.needs_exchange(own, sums, was_read=update.stats is not None):
                    total, sums = agreement.exchange(own, sums, update.exchange_id)
                else:
                    total, sums, is_implied = agreement.implied(own), {}, True
            outcome = self._decide(update, total, self._test(update, total, sums))
            has_own_trouble = is_implied and (not own.is_sound or any(itertools.chain(*own_sums.values())))
            if has_own_trouble and not (update.is_cancelled or self.is_muted):
                own = own._replace(params_with_grad=0)  # its gradients have been judged
                for alarm in self._test(update, own, own_sums)[:1]:
                    self._respond_alone(update, own, alarm)
            return outcome
        except GradGuardError as error:
            return Outcome("stop", error)
        except Exception as error:
            self._supervisor.note("deciding on an update", error)
            finding = total.finding("the guard itself failed before it could say more")
            if total.harmful and not update.is_cancelled and self._policy.protects_from(finding):
                return Outcome("stop", GradGuardError(f"{finding.summary} [{finding.kind}]", finding))
            return Outcome("skip") if update.is_cancelled else APPLY

    def may_skip_failed(self, finding: Finding) -> bool:
        """Return whether a step that raised may be dropped: the action is "stop", or the skip budget allows it."""
        options = self._policy.options(finding.kind)
        return options.action == "stop" or self.skips.refusal(options) is None

    def skip_failed(self, step: Step) -> None:
        """Skip a step that raised, or stop the fit. For a single process, where no update follows to be cancelled."""
        finding, step.failure, step.losses, step.unread_losses = step.failure, None, [], []
        assert finding is not None
        stops = self._policy.options(finding.kind).action == "stop"
        finding, phrases = self._reporter.in_context(finding), self._recovery.undo_failed(step, is_skip=not stops)
        outcome = ["stopped before the update" if stops else "the step is skipped", *phrases]
        self._reporter.conclude(
            with_state(finding, self._reporter.scan(), outcome, is_untouched=not step.updates), final=stops
        )
        if stops:
            self._recovery.end_fit()
        else:
            self.skips.note_skip(finding, by_scaler_too=False)
            self._recovery.drop_batch([step], None, holds_schedulers=self._policy.options(finding.kind).hold_scheduler)
            self._reporter.list_skipped(finding)

    def _test(self, update: Update, total: Numbers, sums: Sums) -> list[Alarm]:
        alarms, has_fault = [], any(total[:FAULTS])
        for rule in self._rules:
            if has_fault or rule.tests_sound_updates:
                try:
                    if (alarm := rule.test(update, total, sums.get(rule) or (0.0,) * rule.width)) is not None:
                        alarms.append(alarm)
                except Exception as error:
                    self._supervisor.note_part(rule, error)
        is_unopposed = has_fault and total.harmful and not any(alarm.harmful for alarm in alarms)
        if is_unopposed and self._policy.protects_from(total.finding()):  # a rule has failed
            alarms.append(Alarm(total.finding(), lambda: None, harmful=True, signature=total.signature))
        return alarms

    def _decide(self, update: Update, total: Numbers, alarms: list[Alarm]) -> Outcome:
        update.overflowed, in_values = bool(total.overflow), total.gradients or total.masked or total.loss
        if update.overflowed and isinstance(update.optimizer, PartitionedOptimizer):
            update.optimizer.must_skip = True
        mark: Event | None = alarms[0].mark if alarms else None
        mark = "fault" if in_values else "overflow" if total.overflow or total.too_large else mark
        try:
            entry = self._record(update, total, mark)
        except Exception as error:
            self._supervisor.note("its running records", error)
            entry = None
        if self.is_muted and not (total.harmful or in_values):
            self.is_muted = bool(self._sum(update, [self._reporter.scan().values == "poisoned"])[0])
        if update.is_cancelled or self.is_muted:
            return Outcome("skip") if update.is_cancelled else APPLY
        outcome = None
        for alarm in alarms:
            if (alarm.harmful or outcome is None) and not update.is_cancelled:
                with signals.held(), self._replayer.ending_run(alarm.harmful and self._replayer.errors_end_run):
                    outcome = self._respond(update, total, alarm) or outcome
                if outcome is not None and outcome.error is not None:
                    return outcome
        if outcome is not None and total.harmful and not update.is_cancelled:  # every guard has chosen to warn
            self.is_muted = self._weights.is_let_through = True
        if entry is not None and update.is_cancelled:
            entry.event = "skipped"
        elif not (update.is_cancelled or update.overflowed):
            self.skips.clean += 1
        return outcome or APPLY

    def _record(self, update: Update, total: Numbers, event: Event | None) -> Entry | None:
        if (stats := update.stats) is None or not update.steps:
            return None
        loss, (epoch, _, step) = total.loss_value / total.ranks if stats.losses else None, update.steps[-1].moment
        numbers = stats.parameters, stats.norms, stats.learning_rates
        entry = Entry(
            step,
            epoch,
            update.index,
            loss,
            stats.norm if total.ranks == 1 else total.norm,
            stats.scale,
            event,
            *numbers,
        )
        self._history.entries.append(entry)
        self._history.unreviewed.append(entry)
        return entry

    def _respond(self, update: Update, total: Numbers, alarm: Alarm) -> Outcome | None:
        """Explain an alarm with the other ranks, and act on it. Return None if there is no finding to act on."""
        key: tuple[object, ...] = update.index, alarm.signature
        if alarm.fingerprint is not None:
            fingerprint = self._supervisor.attempt("looking into the batch", alarm.fingerprint)
            key += (bool(self._sum(update, [fingerprint or 0])[0]),)
        verdict_on = partial(self._verdict, update, total, alarm)
        finding, fresh = self._explanations.of(alarm, key, lambda known: verdict_on(known).action == "stop")
        if finding is None or self._policy.ignores(finding):
            self._tell_rules(None, is_undone=False)
            self._let_ranks_settle(fresh)
            return None
        verdict, options = verdict_on(finding), self._policy.options(finding.kind)
        action, stops = verdict.action, verdict.action == "stop"
        if action != "apply" and update.can_cancel and (verdict.is_clean or not stops):
            update.cancel()
        elif stops and update.can_cancel:
            self._supervisor.attempt("cancelling an update", update.cancel)  # the error keeps it from running anyway
        is_undone = action != "apply" or (options.action != "warn" and update.overflowed)
        phrases = self._recovery.undo(update, total, action) if is_undone else []
        self._tell_rules(finding, is_undone=is_undone)
        if verdict.refusal is not None:
            finding = with_notes(finding, f"the run stops here because {verdict.refusal}")
        finding = dataclasses.replace(finding, severity="error") if stops else finding
        if fresh or stops:
            state = self._state_of_job(update) if is_undone or finding.severity == "error" else WeightsState()
            described = self._supervisor.attempt(
                "describing the state", _described, finding, update, verdict, state, phrases
            )
            finding = described or finding
        if fresh and not (action == "apply" and alarm.withholds(finding)):
            self._reporter.conclude(finding, final=stops, is_own=update.exchange_id is None)
        self._let_ranks_settle(fresh)
        if stops and not verdict.is_clean:
            return Outcome("stop", self._reporter.error_for(finding))
        if action != "apply":
            self._recovery.drop_batch(
                update.steps, update.optimizer, holds_schedulers=options.hold_scheduler and not stops
            )
        if stops:
            self._recovery.end_fit()
        elif action == "skip":
            self.skips.note_skip(finding, by_scaler_too=update.overflowed)
            self._list_skipped(update, alarm, finding, fresh)
        return Outcome(action)

    def _respond_alone(self, update: Update, own: Numbers, alarm: Alarm) -> None:
        """Act on a bad loss, buffer or learning rate on this rank alone, while the others apply finite gradients."""
        with signals.held(), self._replayer.ending_run(alarm.harmful and self._replayer.errors_end_run):
            finding, fresh = self._own_explanations.of(alarm, alarm.signature, lambda known: alarm.harmful)
        if finding is None or self._policy.ignores(finding):
            self._tell_rules(None, is_undone=False)
            return
        action, is_error = self._policy.options(finding.kind).action, finding.severity == "error"
        is_skip = action == "skip" and not alarm.harmful and not self._holds_poisoned_weights()
        is_undone = action == "skip" or (action != "warn" and is_error)
        phrases = self._recovery.undo(update, own, "skip" if is_skip else "stop") if is_undone else []
        self._tell_rules(finding, is_undone=is_undone)
        finding = dataclasses.replace(finding, severity="warning") if is_skip and is_error else finding
        state = self._reporter.scan() if fresh else WeightsState()
        outcome = ["the gradients are finite, and the other ranks apply them", *phrases]
        state = state if state.values == "poisoned" else WeightsState()  # an update is still to come
        self._reporter.report(with_state(finding, state, outcome, is_untouched=False), is_described=True)

    def _verdict(self, update: Update, total: Numbers, alarm: Alarm, finding: Finding) -> Verdict:
        options = self._policy.options(finding.kind)
        # Without a channel, one rank's skip would leave the replicas apart, unless all see the same gradients.
        in_gradients = bool(total.gradients or total.overflow or total.too_large)
        alike = self._peers.in_agreement or (in_gradients and not self._host.sharded)
        alike &= update.exchange_id is not None or options.action != "stop"  # one rank cannot end a fit cleanly
        buffers = {name for name, _, _ in self._host.module_index.buffer_slots} if finding.parameters else set()
        in_buffers = bool(buffers) and buffers.issuperset(finding.parameters)
        is_stored = not (in_buffers or (total.too_large and not self._holds_poisoned_weights()))
        situation = Situation(alarm.harmful, update.can_cancel and alike, self.skips.refusal(options), is_stored)
        verdict = decide(finding, None if self._policy.ignores(finding) else options, situation)
        may_go_on = verdict.action == "stop" and situation.can_skip and situation.over_budget is None
        return Verdict("skip") if may_go_on and self._reporter.recovers_from(finding) else verdict

    def _holds_poisoned_weights(self) -> bool:
        return not self._host.sharded and any(role != "buffer" for role in self._weights.condemned.values())

    def _state_of_job(self, update: Update) -> WeightsState:
        """Scan the weights on every rank, and return the worst result."""
        own = self._reporter.scan()
        flags = own.values == "poisoned", own.values == "unknown", own.suspect_since is not None
        poisoned, unknown, suspects, steps = self._sum(update, [*flags, own.suspect_since or 0])
        # Shards that cannot be asked cannot be vouched for.
        is_partial = self._host.sharded and not self._peers.in_agreement
        values: Literal["finite", "poisoned", "unknown"] = (
            "poisoned" if poisoned else "unknown" if unknown or is_partial else "finite"
        )
        return own._replace(values=values, suspect_since=int(steps // suspects) if suspects else None)

    def _sum(self, update: Update, values: Sequence[float]) -> Sequence[float]:
        return values if update.exchange_id is None else self.agreement.total(values, update.exchange_id)

    def _tell_rules(self, finding: Finding | None, *, is_undone: bool) -> None:
        for rule in self._rules:
            try:
                rule.after_decision(finding, is_undone=is_undone)
            except Exception as error:
                self._supervisor.note_part(rule, error)

    def _list_skipped(self, update: Update, alarm: Alarm, finding: Finding, fresh: bool) -> None:
        """Add this rank's bad batches to the list of skips. If no rank has any, rank 0 lists the update."""
        own = alarm.itemize and self._supervisor.attempt("listing a skipped batch", alarm.itemize, finding, fresh)
        if (
            not self._sum(update, [len(own or ())])[0]
            and update.steps
            and (update.exchange_id is None or self._peers.rank == 0)
        ):
            own = [update.steps[-1].moment.stamp(dataclasses.replace(finding, records=()))]
        for each in own or ():
            self._reporter.list_skipped(each)

    def _let_ranks_settle(self, needed: bool) -> None:
        if needed:
            with contextlib.suppress(ChannelLost):
                self._peers.settle()


def _described(finding: Finding, update: Update, verdict: Verdict, state: WeightsState, phrases: list[str]) -> Finding:
    """Return the finding with a statement of what happened to its update and to the weights."""
    outcome = {"stop": "stopped before the update", "skip": "the update is skipped", "apply": "training goes on"}
    what, is_cancelled = outcome[verdict.action], verdict.action != "apply"
    if not (is_cancelled or update.overflowed):
        what = '`action="warn"` only reports: the update goes ahead' if finding.severity == "error" else what
        state = state if state.values == "poisoned" else WeightsState()  # the scan came before that update
    elif is_cancelled and update.is_partly_applied:
        what = "the update is cut short, and what the optimizer did before this evaluation stands"
    elif is_cancelled and update.was_applied:
        what = "stopped after the update"
    earlier = sorted(set(update.steps[-1].updates)) if is_cancelled and update.steps and not update.rollback else []
    stands = [f"the earlier update by optimizer {words.listing(earlier)} in this batch stands"] if earlier else []
    is_untouched = not (update.is_partly_applied or update.was_applied)
    return with_state(finding, state, [what, *phrases, *stands], is_untouched=is_untouched)
