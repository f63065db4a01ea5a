"""`scaler_misuse`: the detection of calls to a loss scaler that are missing, repeated or out of order."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.graph import cut_search, idle_findings
from lightning_gradguard.checks.graph.idle_optimizer import handling_of
from lightning_gradguard.checks.roles import Check, Explainer, Findings
from lightning_gradguard.checks.scaler.edits import ScaledEdits
from lightning_gradguard.checks.scaler.events import ScalerEvents
from lightning_gradguard.checks.scaler.misuse_findings import Misuse
from lightning_gradguard.finding import Finding, with_notes
from lightning_gradguard.gate.update import Update
from lightning_gradguard.monitor.grad_stats import GradStats
from lightning_gradguard.monitor.ledger import Account, Call
from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.replay.replayer import NotRun
from lightning_gradguard.replay.step import Step
from lightning_gradguard.source.stack import Stack
from lightning_gradguard.support.ownership import in_package

KIND = "scaler_misuse"
_UNSCALED = "unscale_() has already been called"
_UNSCALE_AFTER_STEP = "unscale_() is being called after step()"
_STEPPED = "step() has already been called since the last update()"
_MESSAGES = (
    "No inf checks were recorded",
    _UNSCALED,
    _UNSCALE_AFTER_STEP,
    _STEPPED,
    "Attempting to unscale FP16 gradients",
    "but _scale is None",
)


class GradScalerCheck(Check, Explainer):
    """Checks each optimizer's recorded scaler calls against `GradScaler`'s protocol, and explains its errors."""

    name = "its record of the scaler's calls"

    def __init__(self, context: Context, events: ScalerEvents) -> None:
        self._host, self._policy, self._context, self._events = context.host, context.policy, context, events
        events.on_users_call = self._watch
        self._wanted, self._edits = context.policy.wants(KIND), ScaledEdits(context)

    def begin_step(self, step: Step) -> None:
        events = self._events
        events.is_used, events.is_inspecting = events.is_used or self._host.scaler is not None, self.inspecting
        if events.is_used and (events.follows_gradients or self._host.edits_before_step):
            self._watch()
        if self.inspecting or not events.ledger.accounts:
            events.ledger.open_accounts(self._host.optimizers)
        for account in events.ledger.accounts.values() if events.follows_gradients else ():
            for call in account.calls if account.unscales or account.step else ():
                call.carried = True
            if account.unscales and account.step is None:
                events.zeroes_in_place.discard(id(account))  # or a later clip would pass for zeroing
        if self._edits.suspicions:
            self._edits.begin_step()

    def before_update(self, update: Update) -> Findings:
        stats, ledger = update.stats, self._events.ledger
        if stats is None or stats.scale is None or (account := ledger.accounts.get(id(update.optimizer))) is None:
            return None
        if update.scaler is not None:
            ledger.scales[id(update.scaler)] = stats.scale
        elif update.skipper is not None:  # an engine, which scales by itself
            return None
        finding = self._misuse(account, update, stats, stats.scale) if self._wanted and not stats.is_empty else None
        if self._events.follows_gradients and update.scaler is not None:
            account.unfinished = Call(update.site, update.scaler, update.handle)
        return None if finding is None else [finding]

    def after_update(self, update: Update) -> None:
        events = self._events
        account = events.ledger.accounts.get(id(update.optimizer)) if events.follows_gradients else None
        if account is not None and (update.scaler is not None or account.backwards):
            # Lightning's own step ends with the update, or leaves the scaler out if there was no loss.
            by_lightning = self._host.automatic and update.scaler is self._host.scaler
            if update.scaler is not None and events.has_stepped and not by_lightning:
                account.step = Call(update.site, update.scaler, update.handle)
            account.unfinished = None
            events.ledger.after_step(account, update.site)
            account.restamp()

    def end_batch(self) -> Findings:
        return self._edits.end_batch() if self._edits.suspicions else None

    def end_fit(self) -> Findings:
        return self._edits.end_fit()

    def reset(self) -> None:
        self._events.reset()

    def _watch(self) -> None:
        """Check every update from now on. Until then only the framework uses the scaler, so there is no misuse."""
        if not self.watching:
            self.watching = True

    def _misuse(self, account: Account[Stack], update: Update, stats: GradStats, scale: float) -> Finding | None:
        misuse = Misuse(self._context.locator, update.index, scale)
        stale = account.backwards and [b for b in account.backwards if b.scale not in (None, scale) and b.updated_at]
        if update.scaler is None:
            return None if update.unscaled or scale == 1 else misuse.raw_step(update.site, account.backwards[0].site)
        if account.step is not None and account.step.key is update.handle:
            return None  # the scaler will refuse this step, unless it was updated out of sight
        if len(account.unscales) > 1 or (account.unscales and account.unscales[0].key is not update.handle):
            return self._unscaled_twice(account, misuse, raised=False)
        if account.unscales and account.unscales[0].added_to:
            return self._left_open(account, account.unscales[0], misuse, update.site, raised=False)
        if account.edited or (update.edited_late and not update.unscaled):  # a fused step unscales only after hooks
            self._edits.note(update, misuse)
        elif account.spent_at is not None and math.isfinite(stats.norm) and stats.norm:
            return misuse.stepped_twice(update.site, account.spent_at)
        elif stale and scale and math.isfinite(stats.norm):
            assert stale[0].scale is not None and stale[0].updated_at is not None
            return misuse.scale_changed(stale[0].site, stale[0].scale, stale[0].updated_at, update.site)
        elif self.inspecting and (halves := _half_parameters(update.optimizer)):
            return misuse.half_weights(self._host.module_index.names_of(halves), "info")
        return None

    def _unscaled_twice(self, account: Account[Stack], misuse: Misuse, *, raised: bool) -> Finding:
        sites = [unscale.site for unscale in account.unscales]
        own = next((site for site in reversed(sites) if self._is_direct(site)), None)
        if account.unscales[-1].scaler is self._host.scaler:
            return misuse.unscaled_twice(sites, own, raised=raised)
        return misuse.unscaled_again(sites[-1], sites[-2]) if raised else misuse.unscaled_by_another_name(own)

    def _refused_unscale(self, account: Account[Stack], misuse: Misuse) -> Finding | None:
        """Explain an `unscale_` that raised because it had been called already, in this step or an earlier one."""
        *before, refused = account.unscales
        earlier = next(filter(refused.shares_record, before), None)
        if earlier is None:
            return None
        if earlier.added_to or not (self._is_direct(earlier.site) or self._is_direct(refused.site)):
            return self._left_open(account, earlier, misuse, refused.site, raised=True)
        return self._unscaled_twice(account, misuse, raised=True)

    def _left_open(
        self, account: Account[Stack], unscale: Call[Stack], misuse: Misuse, later: Stack, *, raised: bool
    ) -> Finding:
        """Explain an `unscale_` that no `scaler.update()` followed before the call at ``later``."""
        if not self._is_direct(unscale.site):
            return misuse.step_left_unfinished(unscale.site, later, raised=raised)
        if account.unfinished is not None:
            return misuse.step_left_unfinished(account.unfinished.site, later, raised=raised)
        if unscale.cleared:
            return misuse.update_skipped(unscale.site, later, raised=raised)
        by_lightning = unscale.scaler is self._host.scaler
        return misuse.unscaled_too_early(unscale.site, later, by_lightning=by_lightning, raised=raised)

    def _is_direct(self, site: Stack) -> bool:
        """Return whether the user's code made this call itself, and not Lightning or the scaler on its behalf."""
        files = (frame.code.co_filename for frame in site.frames)
        caller = next(
            (file for file in files if not in_package(file, "lightning_gradguard") and "_dynamo" not in file), ""
        )
        return bool(caller) and self._host.module_index.ownership.owns_file(caller)

    def explain(self, error: Exception, step: Step | None) -> Finding | None:
        if any(text in str(error) for text in _MESSAGES) and self._policy.wants(KIND, "optimizer_without_gradients"):
            return self._context.replayer.search(KIND, self._explain, str(error)) or None
        return None

    def _explain(self, message: str) -> Finding | None:
        context, step, locator = self._context, self._context.step_buffer.latest, self._context.locator
        # A fused optimizer with no gradients gets through `step`, and fails only in the `update` after it.
        if self._events.updating is not None and not self._events.has_stepped:
            return Misuse(locator, None, None).update_without_step(
                self._events.updating, self._events.ledger.last_update
            )
        if self._events.last is None:
            return None
        account, site = self._events.last
        optimizer, index = account.optimizer, self._host.optimizers.index(account.optimizer)
        misuse = Misuse(locator, index, None)
        if "FP16" in message:
            return misuse.half_weights(locator.module_index.names_of(_half_parameters(optimizer)), "error")
        if _UNSCALED in message:
            return self._refused_unscale(account, misuse) if account.unscales else None
        if _STEPPED in message or _UNSCALE_AFTER_STEP in message:
            taken = account.step
            if taken is None:
                return None
            if taken.added_to and (taken.cleared or taken.carried):
                return misuse.update_missing(taken.site, site)
            return (misuse.step_repeated if _STEPPED in message else misuse.unscaled_after_step)(site, taken.site)
        finding = idle_findings.without_cut(locator, optimizer, index, site, None)
        why = context.replayer.why_not(step)
        replayed = (
            NotRun(why or "") if why or step is None else context.replayer.attempt(self._replay, step, index, site)
        )
        if isinstance(replayed, NotRun):
            finding = with_notes(finding, f"what became of its gradients could not be tried: {replayed.reason}")
        elif (finding := replayed).kind == KIND:
            return finding
        return with_notes(finding, "the scaler's message is not about infinities: it had no gradient to check")

    def _replay(self, step: Step, index: int, site: Stack) -> Finding | NotRun:
        """Replay a step, to see why an optimizer had no gradients that the scaler knew of."""
        context, locator, optimizer = self._context, self._context.locator, self._host.optimizers[index]
        if isinstance(handling := handling_of(context, step, optimizer), NotRun):
            return handling
        if handling.plain_backward is not None:
            return Misuse(locator, index, None).bypassed_scaling(handling.plain_backward, "error")
        finding = idle_findings.without_cut(locator, optimizer, index, site, handling)
        suspects = [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]
        if finding.evidence["reason"] == "unreached":
            for cut in cut_search.search(context, step, suspects, optimizer, lambda graph_cut: False)[0][:1]:
                finding = idle_findings.because_of_cut(index, cut.finding(locator), finding.related)
        return finding


def _half_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [p for p in parameters_of(optimizer) if p.requires_grad and p.dtype is torch.float16]
