"""Keeping the scaler's ledger, and reading misuse out of it."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from lightning_gradguard.checks.graph import cut_search
from lightning_gradguard.checks.graph import idle_findings as optimizer_without_gradients
from lightning_gradguard.checks.graph import idle_optimizer as idle
from lightning_gradguard.checks.scaler.misuse_findings import Misuse
from lightning_gradguard.engine.run import Run, Update
from lightning_gradguard.finding import Finding, with_notes
from lightning_gradguard.monitor.ledger import Account, Ledger, Unscale
from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.monitor.norms import read_norms
from lightning_gradguard.replay.snapshot import Step
from lightning_gradguard.support.ownership import in_package
from lightning_gradguard.trace.stack import Stack

KIND = "scaler_misuse"
MESSAGES = (
    "No inf checks were recorded",
    "unscale_() has already been called",
    "unscale_() is being called after step()",
    "Attempting to unscale FP16 gradients",
    "but _scale is None",
)
_SUSPICIONS_REPLAYED = (1, 64, 4096)


class GradScalerCheck:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.ledger: Ledger[Stack] = Ledger()
        # In automatic optimization only these hooks can get between backward and the scaler.
        self._stamps = not run.host.automatic or run.host.has_hooks("on_after_backward", "backward", "optimizer_step")
        self._last: tuple[Account[Stack], Stack] | None = None  # whom the scaler was last asked about, and where
        self._updating: Stack | None = None
        self._stepped_since_update = False
        self._suspicions: Counter[int] = Counter()
        self._zeroes_in_place: set[int] = set()
        self._norms: dict[int, str] = {}

    def before_backward(self) -> None:
        if self._run.host.automatic:
            return
        for account in self.ledger.accounts:
            if account.changed():
                account.reconcile()
                account.backwards.clear()  # what is left of them can no longer be told
                if account.edited and (id(account) in self._zeroes_in_place or not any(self._read(account))):
                    self._zeroes_in_place.add(id(account))
                    account.edited = False

    def after_backward(self, scaler: Any, site: Stack) -> None:
        if self._stamps:
            self.ledger.after_backward(scaler, site)
            # A write through `.data` moves no version, so a watched step compares the values too.
            watched = self.ledger.accounts if self._run.watching else []
            self._norms = {id(account): repr(self._read(account)) for account in watched}

    def before_unscale(self, scaler: Any, optimizer: Any, site: Stack) -> None:
        if (account := self.ledger.account(optimizer)) is not None:
            self._last = account, site
            self._reconcile(account)
            account.unscales = [*account.unscales[-3:], Unscale(site, scaler, optimizer)]

    def after_unscale(self, optimizer: Any) -> None:
        if self._stamps and (account := self.ledger.account(optimizer)) is not None:
            account.restamp()

    def before_update(self, site: Stack) -> None:
        self._updating = site

    def after_update(self, scaler: Any, site: Stack) -> None:
        self._updating, self._stepped_since_update = None, False
        self.ledger.after_update(scaler, site)

    def prepare(self, update: Update) -> Any:
        """Just before the reading: the scaler whose scale the gradients carry or carried, if any."""
        account = self.ledger.account(update.optimizer)
        if account is None or (update.scaler is None and not account.backwards):
            return update.scaler
        self._last, self._stepped_since_update = (account, update.site), update.scaler is not None
        self._reconcile(account)
        update.unscaled = bool(account.unscales)
        return update.scaler or (account.backwards[0].scaler if account.backwards and not account.edited else None)

    def review(self, update: Update) -> None:
        account, reading = self.ledger.account(update.optimizer), update.reading
        if account is None or reading is None or reading.scale is None:
            return
        if update.scaler is not None:
            self.ledger.note_scale(update.scaler, reading.scale)
        if reading.parameters and self._run.policy.wants(KIND):
            finding = self._misuse(account, update, reading.scale)
            if finding is not None:
                self._run.report(finding)

    def after_step(self, update: Update) -> None:
        account = self.ledger.account(update.optimizer)
        if account is not None and self._stamps and (update.scaler is not None or account.backwards):
            self.ledger.after_step(account, update.site)
            account.restamp()

    def _reconcile(self, account: Account[Stack]) -> None:
        if self._stamps and not account.unscales:
            account.reconcile()
            before = self._norms.pop(id(account), None)
            account.edited |= bool(account.backwards) and before is not None and before != repr(self._read(account))

    @staticmethod
    def _read(account: Account[Stack]) -> list[float]:
        return read_norms([p.grad for p in parameters_of(account.optimizer) if p.grad is not None])[0]

    def _misuse(self, account: Account[Stack], update: Update, scale: float) -> Finding | None:
        run, finding = self._run, None
        assert update.reading is not None
        misuse = Misuse(run.locator, update.index, scale)
        stale = [b for b in account.backwards if b.scale not in (None, scale) and b.updated_at is not None]
        if update.scaler is None:
            if not update.unscaled and scale != 1:
                finding = misuse.raw_step(update.site, account.backwards[0].site)
        elif len(account.unscales) > 1 or any(unscale.key is not update.handle for unscale in account.unscales):
            finding = self._unscaled_twice(account, misuse, raised=False)
        elif account.edited:
            self._suspicions[id(account)] += 1
            if self._suspicions[id(account)] in _SUSPICIONS_REPLAYED:
                return run.diagnose(KIND, self._replay_edits, update, misuse)
        elif account.spent_at is not None and math.isfinite(update.reading.norm) and update.reading.norm:
            finding = misuse.stepped_twice(update.site, account.spent_at)
        elif stale and scale and math.isfinite(update.reading.norm):
            assert stale[0].scale is not None and stale[0].updated_at is not None
            finding = misuse.scale_changed(stale[0].site, stale[0].scale, stale[0].updated_at, update.site)
        elif run.watching and (halves := _half_parameters(update.optimizer)):
            finding = misuse.half_weights(run.module_index.names_of(halves), "info")
        return None if finding is None else run.stamp(finding)

    def _replay_edits(self, update: Update, misuse: Misuse) -> Finding | None:
        run = self._run
        steps = run.window.feeding(update.index)
        if not steps or not run.can_replay_and_go_on(steps[-1]):
            return None
        for step in steps:
            handling = idle.handling_of(run, step, update.optimizer)
            if handling.plain_backward is not None:
                return run.stamp(misuse.bypassed_scaling(handling.plain_backward, "warning"), step.moment)
            if (clip := handling.clip_while_scaled) is not None:
                # A limit that grows with the scale was multiplied by it on purpose.
                doubled = idle.handling_of(run, step, update.optimizer, scale=2.0).clip_while_scaled
                if doubled is None or doubled.limit == clip.limit:
                    return run.stamp(misuse.clipped_while_scaled(clip), step.moment)
        return None

    def _unscaled_twice(self, account: Account[Stack], misuse: Misuse, *, raised: bool) -> Finding:
        sites = [unscale.site for unscale in account.unscales]
        own = next((site for site in reversed(sites) if self._is_direct(site)), None)
        if own is None and raised:
            return misuse.step_left_unfinished(sites[0])
        return misuse.unscaled_twice(sites, own, raised=raised)

    def _is_direct(self, site: Stack) -> bool:
        """Whether the user's code made this call itself, and not Lightning or the scaler on its behalf."""
        files = (frame.code.co_filename for frame in site.frames)
        caller = next(
            (file for file in files if not in_package(file, "lightning_gradguard") and "_dynamo" not in file), ""
        )
        return bool(caller) and self._run.module_index.ownership.owns_file(caller)

    def explain_error(self, error: Exception, step: Step | None) -> Finding | None:
        """One of the scaler's own exceptions."""
        run, message = self._run, str(error)
        account, site = self._last or (None, Stack())
        index = None if account is None else run.host.optimizers.index(account.optimizer)
        misuse = Misuse(run.locator, index, None)
        # A fused optimizer with no gradients gets through `step`, and fails only in the `update` after it.
        if self._updating is not None and not self._stepped_since_update:
            return Misuse(run.locator, None, None).update_without_step(self._updating, self.ledger.last_update)
        if account is None:
            return None
        if "FP16" in message:
            return misuse.half_weights(run.module_index.names_of(_half_parameters(account.optimizer)), "error")
        if "unscale_() " in message:
            return self._unscaled_twice(account, misuse, raised=True)
        replayable = step is not None and run.why_no_replay(step) is None
        handling = idle.handling_of(run, step, account.optimizer) if step is not None and replayable else None
        if handling is not None and handling.plain_backward is not None:
            return misuse.bypassed_scaling(handling.plain_backward, "error")
        finding = idle.without_cut(run, account.optimizer, site, handling)
        suspects = [parameter for parameter in parameters_of(account.optimizer) if parameter.requires_grad]
        if step is not None and replayable and finding.evidence["reason"] == "unreached":
            found, _ = cut_search.search(run, step, suspects, account.optimizer, lambda graph_cut: False)
            if found and index is not None:
                finding = optimizer_without_gradients.because_of_cut(index, found[0].finding(run), finding.related)
        return with_notes(finding, "the scaler's message is not about infinities: it had no gradient to check")


def _half_parameters(optimizer: Any) -> list[Tensor]:
    return [p for p in parameters_of(optimizer) if p.requires_grad and p.dtype is torch.float16]
