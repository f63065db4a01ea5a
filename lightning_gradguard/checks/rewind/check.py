"""`rewind`: the run has blown up, and goes on from a copy of its last good state."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.rewind import copies, findings, trial
from lightning_gradguard.checks.rewind.judge import Judge
from lightning_gradguard.checks.rewind.rates import RateCap
from lightning_gradguard.checks.roles import Check, Findings
from lightning_gradguard.distributed.communicator import ChannelLost, PeerFailed
from lightning_gradguard.finding import FIRST_SIGN, Finding
from lightning_gradguard.gate.update import Update
from lightning_gradguard.kinds import NONFINITE_KINDS
from lightning_gradguard.replay.replayer import NotRun
from lightning_gradguard.replay.step import Step
from lightning_gradguard.report.publisher import say
from lightning_gradguard.support.host_memory import share_of_host_memory
from lightning_gradguard.support.tensors import size_of

MOST_REWINDS = 10
_GAPS = 10, 100  # updates between copies: the least and the most; in between, a fiftieth of the run so far
_AGAIN = 200  # updates, within which another rewind shows that the rate is to blame
_POISONED, _ODD = 1e5, 100  # times the size of the largest moment or buffer: for a rewind, and against a copy
_MOST_BATCHES = 512  # whose indices are kept
_EXCHANGE = -5


class _Saved(NamedTuple):
    """A copy, with the numbers of the run at that time."""

    copy: copies.Copy
    global_step: int
    level: tuple[float, float] | None  # None before the first update
    sizes: dict[str, float]
    norm: float  # of the gradients
    rates: dict[int, float]  # the highest that each optimizer had had


class RewindCheck(Check):
    """Copies the state while the run is good, and goes back when a trial, the state or a finding shows damage.

    A copy is trusted once the next has been taken. All that decides is summed over the ranks, after every update.
    """

    name, always_watches = "the rewinding", True

    def __init__(self, context: Context) -> None:
        self._context, self._host, self._peers = context, context.host, context.peers
        self._judge, self._cap = Judge(), RateCap()
        self._trusted: _Saved | None = None
        self._latest: _Saved | None = None
        self._is_on = True
        self._updates = self._next_look = self._rewinds = self._parameters = 0
        self._last_rewind = -math.inf
        self._update: Update | None = None  # the running batch's last
        self._fault: Finding | None = None  # that would have ended the run
        self._rates: dict[int, float] = {}
        self._highest_rates: dict[int, float] = {}
        self._norms: deque[float] = deque(maxlen=10)
        self._passed: deque[findings.Batch] = deque(maxlen=_MOST_BATCHES)
        self._has_said_no_trial = False
        context.reporter.recovers_from, context.reporter.is_curable = self._recovers_from, self._is_curable

    def is_in_doubt(self) -> bool:
        return self._is_on and self._judge.is_in_doubt

    def begin_step(self, step: Step) -> None:
        if self._is_on and self._trusted is None:
            self._begin(step.moment.global_step)

    def before_update(self, update: Update) -> None:
        if self._latest is not None:
            self._latest.copy.finish()
        if self._is_on and update.stats is not None and update.exchange_id is not None:
            self._update, rate = update, max(update.stats.learning_rates, default=0)
            self._rates[update.index] = self._cap.effective(update.index, rate)
            self._cap.apply(update.index, update.optimizer, rate)

    def after_update(self, update: Update) -> None:
        self._cap.release()

    def end_batch(self) -> Findings:
        self._cap.release()
        update, self._update = self._update, None
        if update is None or update.stats is None or not self._is_on or self._trusted is None:
            return None
        fault, self._fault = self._fault, None
        losses = [step.losses[0] for step in update.steps if step.losses]
        is_sound = bool(losses) and update.was_applied and all(map(math.isfinite, (*losses, update.stats.norm)))
        own = (statistics.fmean(losses), update.stats.norm, 1) if is_sound else (0, 0, 0)
        loss, norm, sound, faults = self._sum(*own, fault is not None)
        self._passed += (findings.Batch(step.moment.global_step, step.draws) for step in update.steps)
        why = self._after_fault(fault) if faults else None
        if why is None and sound == self._peers.world_size and self._is_on:
            why = self._after_sound_update(update, loss / sound, norm / sound)
        return None if why is None or not self._is_on else self._rewind(why)

    def first_sign(self) -> int | None:
        return self._trusted.global_step if self._trusted and (self._judge.is_high or self.is_in_doubt()) else None

    def metrics(self) -> dict[str, float]:
        return {"rewinds": self._rewinds}

    def state_dict(self) -> dict[str, Any]:
        return {"rate_caps": {str(index): cap for index, cap in self._cap.caps.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._cap.caps = {int(index): float(cap) for index, cap in state.get("rate_caps", {}).items()}

    def close(self) -> None:
        self._cap.release()
        self._trusted = self._latest = self._update = None
        self._is_on = False

    def reset(self) -> None:
        """Stop rewinding, since the ranks may no longer judge alike."""
        self.close()
        if self._peers.world_size > 1:
            self._peers.give_up("another rank could not go on rewinding")

    def _begin(self, global_step: int) -> None:
        host, tensors = self._host, copies.tensors_of(self._host)
        # An optimizer has no state before its first step, and Adam's is twice the weights.
        needed = 2 * sum(
            size_of(tensor) * (3 if key[0] == "parameter" else key[0] != "state") for key, tensor in tensors.items()
        )
        lacks_room = self._sum(needed > share_of_host_memory())[0]
        why = findings.why_never(self._context, needed if lacks_room else None)
        self._is_on = why is None
        if self._is_on:
            self._trusted = _Saved(copies.Copy(host, tensors, None), global_step, None, {}, 0, {})
            why = findings.why_no_trials(self._context)
            self._has_said_no_trial = why is not None
        if why is not None and self._peers.rank == 0:
            say(findings.notice(why, is_on=self._is_on))

    def _is_curable(self, finding: Finding) -> bool:
        is_blow_up = finding.kind == "divergence" or (finding.kind in NONFINITE_KINDS and finding.severity == "error")
        is_wanted = (
            finding.severity != "info" and finding.kind not in self._context.policy.options(finding.kind).stop_on
        )
        # Before any update, the only copy has the fault too.
        return is_blow_up and is_wanted and self._is_on and self._updates > 0

    def _recovers_from(self, finding: Finding) -> bool:
        if is_curable := self._is_curable(finding):
            self._fault = finding
        return is_curable

    def _after_fault(self, fault: Finding | None) -> str | None:
        """Return why to rewind after a fault, or None if dropping its update has been enough."""
        state = self._context.reporter.scan()
        is_harmed = state.values == "poisoned" or state.suspect_since is not None
        has_diverged = fault is not None and (fault.kind == "divergence" or FIRST_SIGN in fault.evidence)
        if not (self._sum(is_harmed or has_diverged)[0] or self._judge.is_high):
            return None
        return "another rank found a fault" if fault is None else fault.summary

    def _after_sound_update(self, update: Update, loss: float, norm: float) -> str | None:
        """Take in an update. Return why to rewind, if there is a reason; or copy the state, if that is due."""
        judge, rate = self._judge, self._rates[update.index]
        self._updates += 1
        self._norms.append(norm)
        self._highest_rates[update.index] = max(self._highest_rates.get(update.index, 0), rate)
        if len(self._host.optimizers) == 1:  # with several, a loss that rises may mean success
            parameters = sum(p.requires_grad for group in update.optimizer.param_groups for p in group["params"])
            if parameters > self._parameters > 0:
                judge.begin_stage()
            self._parameters = parameters
            judge.add(loss, rate)
            if judge.wants_trial() and (why := self._try(update.steps[-1])) is not None:
                return why
        return self._look(update.steps[-1].moment.global_step + 1) if self._updates >= self._next_look else None

    def _try(self, step: Step) -> str | None:
        assert self._trusted is not None
        old = trial.loss_with(self._context, self._trusted.copy, step) if step.losses else NotRun("")
        if isinstance(old, NotRun) and old.reason and not self._has_said_no_trial:
            self._has_said_no_trial = True
            say(findings.notice(old.reason, is_on=True))
        own = (0, 0, 0) if isinstance(old, NotRun) else (step.losses[0], old, 1)
        now, then, ranks = self._sum(*own)
        self._judge.note_trial(*((now / ranks, then / ranks) if ranks else (0, math.inf)))
        if not self._judge.is_damaged:
            return None
        return f"the loss is {now / ranks:.3g} on a batch on which the earlier weights have {then / ranks:.3g}"

    def _look(self, global_step: int) -> str | None:
        """Return why to rewind if the state has grown out of all proportion. Otherwise copy it, if the run is good."""
        assert self._trusted is not None
        self._next_look = self._updates + min(max(_GAPS[0], self._updates // 50), _GAPS[1])
        tensors, before = copies.tensors_of(self._host), self._latest or self._trusted
        sizes, norm = copies.sizes_of(tensors), statistics.median(self._norms)
        # A moment follows the square of the gradients, which a new stage may raise for good.
        usual = {"state": before.sizes.get("state", 0) * max(norm / before.norm, 1) ** 2 if before.norm else 0}
        usual["buffer"] = max(before.sizes.get("buffer", 0), 1) if before.sizes else 0
        growth = {role: sizes[role] / size if size else 0 for role, size in usual.items()}
        is_suspect = len(self._host.optimizers) > 1 and self._context.reporter.scan().suspect_since is not None
        state, buffer, odd = self._sum(
            *(growth[role] > _POISONED for role in usual), is_suspect or max(growth.values()) > _ODD
        )
        if state or buffer:
            what = "moment of the optimizer" if state else "buffer"
            return f"the largest {what} has grown over {_POISONED:,.0f}-fold"
        is_alone = len(self._host.optimizers) == 1
        is_stale = global_step - before.global_step >= _AGAIN
        if (not odd or is_stale) and (not is_alone or self._judge.is_good()):
            level = self._judge.note_copy() if is_alone else None
            spare = None if self._latest is None else self._trusted.copy
            self._trusted = self._latest or self._trusted
            copy = copies.Copy(self._host, tensors, spare)
            self._latest = _Saved(copy, global_step, level, sizes, norm, dict(self._highest_rates))
            if self._trusted.level is not None:
                self._judge.trust(*self._trusted.level)
        return None

    def _rewind(self, why: str) -> list[Finding]:
        saved, context = self._trusted, self._context
        assert saved is not None
        saved.copy.restore(self._host)
        for optimizer in self._host.optimizers:
            optimizer.zero_grad()
        self._rewinds += 1
        if self._updates - self._last_rewind <= _AGAIN:
            for index, rate in self._rates.items():
                # The trouble began at the copy, and a warm-up or a jump has raised the rate since.
                self._cap.caps[index] = min(rate, saved.rates.get(index) or rate) / 2
        self._last_rewind, self._latest, self._next_look = self._updates, None, self._updates + _GAPS[0]
        passed = [batch for batch in self._passed if batch.global_step >= saved.global_step]
        self._passed.clear()
        self._judge.after_rewind()
        for entry in list(context.history.entries)[-1:]:
            entry.event = "rewind" if entry.was_applied else entry.event
        context.reporter.checkpoints.forget_after(saved.global_step)
        context.weights.after_rewind()
        for listener in context.reporter.on_rewind:
            listener(saved.global_step)
        finding = findings.finding_for(context, saved.global_step, why, passed, self._rates, self._cap.caps)
        if self._rewinds > MOST_REWINDS:
            self._is_on = False
            return [findings.as_last(finding, MOST_REWINDS)]
        return [finding]

    def _sum(self, *values: float) -> Sequence[float]:
        try:
            if self._peers.in_agreement:
                return self._peers.total(values, _EXCHANGE)
        except PeerFailed as failure:
            self._context.reporter.stop_with(failure.finding)
        except ChannelLost:
            pass
        self._is_on = False  # one rank's rewind would leave the replicas apart
        return values
