"""`scaler_misuse`: keeping the scaler's ledger, and reading misuse out of it."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_gradguard.checks.graph import cut_search, idle_findings
from lightning_gradguard.checks.graph.idle_optimizer import handling_of
from lightning_gradguard.checks.scaler.edits import ScaledEdits
from lightning_gradguard.checks.scaler.misuse_findings import Misuse
from lightning_gradguard.core.adapter import Adapter
from lightning_gradguard.core.check import Check, Findings
from lightning_gradguard.core.follower import Follower
from lightning_gradguard.core.update import PendingUpdate
from lightning_gradguard.finding import Finding, with_notes
from lightning_gradguard.monitor.grad_stats import GradStats
from lightning_gradguard.monitor.ledger import Account, Call, Ledger
from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.monitor.norms import read_norms
from lightning_gradguard.options import Policy
from lightning_gradguard.replay.replayer import Replayer
from lightning_gradguard.replay.step import Step
from lightning_gradguard.support.ownership import in_package
from lightning_gradguard.trace.stack import Stack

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


class GradScalerCheck(Check):
    """Follows each optimizer's dealings with a scaler, and explains the scaler's own errors."""

    name = "the scaler's ledger"

    def __init__(self, adapter: Adapter, policy: Policy, replayer: Replayer, follower: Follower) -> None:
        self._adapter, self._policy, self._replayer, self._wanted = adapter, policy, replayer, policy.wants(KIND)
        self._ledger: Ledger[Stack] = Ledger()
        self._edits = ScaledEdits(replayer, follower)
        self._stamps = adapter.edits_scaled_gradients
        self._last: tuple[Account[Stack], Stack] | None = None  # whom the scaler was last asked about, and where
        self._updating: Stack | None = None
        self._stepped_since_update = self.due = False
        self._zeroes_in_place: set[int] = set()
        self._norms: dict[int, str] = {}

    def begin_step(self, step: Step) -> None:
        self.due = self.due or self._adapter.scaler is not None
        if self.inspecting or not self._ledger.accounts:
            self._ledger.open_accounts(self._adapter.optimizers)
        for account in self._ledger.accounts.values() if self._stamps else ():
            for call in account.calls:
                call.carried = True
            if account.unscales and account.step is None:
                self._zeroes_in_place.discard(id(account))  # a clip of unscaled gradients must not pass for that
        self._edits.begin_step()

    def before_scaled_backward(self) -> None:
        for account in () if self._adapter.automatic else self._ledger.accounts.values():
            if account.reconcile():
                account.backwards.clear()  # what is left of them can no longer be told
                if account.edited and (id(account) in self._zeroes_in_place or not any(_read(account))):
                    self._zeroes_in_place.add(id(account))
                    account.edited = False
                for call in account.calls:
                    call.cleared |= not account.edited

    def after_scaled_backward(self, scaler: GradScaler, site: Stack) -> None:
        self.due = True
        if self._stamps:
            self._ledger.after_backward(scaler, site)
            # A write through `.data` moves no version, so an inspected step compares the values too.
            accounts = self._ledger.accounts.values() if self.inspecting else ()
            self._norms = {id(each): repr(_read(each)) for each in accounts}

    def before_unscale(self, scaler: GradScaler, handle: Optimizer, site: Stack) -> None:
        if (account := self._ledger.account(handle)) is not None:
            self._last = account, site
            self._reconcile(account)
            account.unscales = [*account.unscales[-3:], Call(site, scaler, handle)]

    def after_unscale(self, handle: Optimizer) -> None:
        if (account := self._ledger.account(handle)) is not None and account.unscales:
            account.accept_unscale()
            if self._stamps:
                account.restamp()

    def before_scale_update(self, site: Stack) -> None:
        self._updating = site

    def after_scale_update(self, scaler: GradScaler, site: Stack) -> None:
        self._updating, self._stepped_since_update = None, False
        self._ledger.after_update(scaler, site)

    def before_read(self, update: PendingUpdate) -> None:
        account = self._ledger.account(update.optimizer)
        if account is not None and (update.scaler is not None or account.backwards):
            self._last, self._stepped_since_update = (account, update.site), update.scaler is not None
            self._reconcile(account)
            if update.scaler is None and account.backwards and not account.edited:
                update.carries_scale_of(account.backwards[0].scaler)

    def review(self, update: PendingUpdate) -> Findings:
        stats = update.stats
        if stats is None or stats.scale is None or (account := self._ledger.account(update.optimizer)) is None:
            return None
        if update.scaler is not None:
            self._ledger.note_scale(update.scaler, stats.scale)
        finding = self._misuse(account, update, stats, stats.scale) if self._wanted and not stats.is_empty else None
        if self._stamps and update.scaler is not None:
            account.unfinished = Call(update.site, update.scaler, update.handle)
        return None if finding is None else [finding]

    def after_update(self, update: PendingUpdate) -> None:
        account = self._ledger.account(update.optimizer) if self._stamps else None
        if account is not None and (update.scaler is not None or account.backwards):
            # Lightning's own step ends with the update, or leaves the scaler out if there was no loss.
            by_lightning = self._adapter.automatic and update.scaler is self._adapter.scaler
            if update.scaler is not None and self._stepped_since_update and not by_lightning:
                account.step = Call(update.site, update.scaler, update.handle)
            account.unfinished = None
            self._ledger.after_step(account, update.site)
            account.restamp()

    def end_batch(self) -> Findings:
        return self._edits.end_batch()

    def end_fit(self) -> Findings:
        return self._edits.end_fit()

    def reset(self) -> None:
        """A ledger with a gap would accuse a sound program, so it starts afresh with the next step."""
        self._ledger, self._last, self._norms = Ledger(), None, {}

    def _reconcile(self, account: Account[Stack]) -> None:
        if self._stamps and not account.unscales:
            account.reconcile()
            before = self._norms.pop(id(account), None)
            account.edited |= bool(account.backwards) and before is not None and before != repr(_read(account))

    def _misuse(self, account: Account[Stack], update: PendingUpdate, stats: GradStats, scale: float) -> Finding | None:
        misuse = Misuse(self._replayer.locator, update.index, scale)
        stale = [b for b in account.backwards if b.scale not in (None, scale) and b.updated_at is not None]
        if update.scaler is None:
            return None if update.unscaled or scale == 1 else misuse.raw_step(update.site, account.backwards[0].site)
        if account.step is not None and account.step.key is update.handle:
            return None  # the scaler will refuse this step, unless it was updated out of sight
        if len(account.unscales) > 1 or any(unscale.key is not update.handle for unscale in account.unscales):
            return self._unscaled_twice(account, misuse, raised=False)
        if account.unscales and account.unscales[0].added_to:
            return self._left_open(account, account.unscales[0], misuse, update.site, raised=False)
        if account.edited:
            self._edits.note(update, misuse)
        elif account.spent_at is not None and math.isfinite(stats.norm) and stats.norm:
            return misuse.stepped_twice(update.site, account.spent_at)
        elif stale and scale and math.isfinite(stats.norm):
            assert stale[0].scale is not None and stale[0].updated_at is not None
            return misuse.scale_changed(stale[0].site, stale[0].scale, stale[0].updated_at, update.site)
        elif self.inspecting and (halves := _half_parameters(update.optimizer)):
            return misuse.half_weights(self._adapter.module_index.names_of(halves), "info")
        return None

    def _unscaled_twice(self, account: Account[Stack], misuse: Misuse, *, raised: bool) -> Finding:
        sites = [unscale.site for unscale in account.unscales]
        own = next((site for site in reversed(sites) if self._is_direct(site)), None)
        if account.unscales[-1].scaler is self._adapter.scaler:
            return misuse.unscaled_twice(sites, own, raised=raised)
        return misuse.unscaled_again(sites[-1], sites[-2]) if raised else misuse.unscaled_by_another_name(own)

    def _refused_unscale(self, account: Account[Stack], misuse: Misuse) -> Finding | None:
        """The scaler's record says that the gradients are unscaled: those of this step, or of an earlier one."""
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
        """An `unscale_` was followed by no update, and the call at ``later`` has met its record."""
        if not self._is_direct(unscale.site):
            return misuse.step_left_unfinished(unscale.site, later, raised=raised)
        if account.unfinished is not None:
            return misuse.step_left_unfinished(account.unfinished.site, later, raised=raised)
        if unscale.cleared:
            return misuse.update_skipped(unscale.site, later, raised=raised)
        by_lightning = unscale.scaler is self._adapter.scaler
        return misuse.unscaled_too_early(unscale.site, later, by_lightning=by_lightning, raised=raised)

    def _is_direct(self, site: Stack) -> bool:
        """Whether the user's code made this call itself, and not Lightning or the scaler on its behalf."""
        files = (frame.code.co_filename for frame in site.frames)
        caller = next(
            (file for file in files if not in_package(file, "lightning_gradguard") and "_dynamo" not in file), ""
        )
        return bool(caller) and self._adapter.module_index.ownership.owns_file(caller)

    def explain_error(self, error: Exception, in_step: bool) -> Finding | None:
        if any(text in str(error) for text in _MESSAGES) and self._policy.wants(KIND, "optimizer_without_gradients"):
            return self._replayer.search(KIND, self._explain, str(error))
        return None

    def _explain(self, message: str) -> Finding | None:
        replayer, step, locator = self._replayer, self._replayer.kept.latest, self._replayer.locator
        # A fused optimizer with no gradients gets through `step`, and fails only in the `update` after it.
        if self._updating is not None and not self._stepped_since_update:
            return Misuse(locator, None, None).update_without_step(self._updating, self._ledger.last_update)
        if self._last is None:
            return None
        account, site = self._last
        optimizer, index = account.optimizer, self._adapter.optimizers.index(account.optimizer)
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
        if step is not None and replayer.why_not(step) is None:
            with replayer.experiment():
                handling = handling_of(replayer, step, optimizer)
                if handling.plain_backward is not None:
                    return misuse.bypassed_scaling(handling.plain_backward, "error")
                finding = idle_findings.without_cut(locator, optimizer, index, site, handling)
                suspects = [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]
                if finding.evidence["reason"] == "unreached":
                    for cut in cut_search.search(replayer, step, suspects, optimizer, lambda graph_cut: False)[0][:1]:
                        finding = idle_findings.because_of_cut(index, cut.finding(locator), finding.related)
        return with_notes(finding, "the scaler's message is not about infinities: it had no gradient to check")


def _read(account: Account[Stack]) -> list[float]:
    return read_norms([p.grad for p in parameters_of(account.optimizer) if p.grad is not None])[0]


def _half_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [p for p in parameters_of(optimizer) if p.requires_grad and p.dtype is torch.float16]
