"""A record of each optimizer's calls to a loss scaler. Keeping it needs no read from the device."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress, repeat
from operator import attrgetter, is_
from typing import Any, Generic, TypeVar

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_gradguard.monitor.grad_stats import Stamp
from lightning_gradguard.monitor.module_index import parameters_of, raw_optimizer
from lightning_gradguard.support.torch_private import ids_and_versions

Site = TypeVar("Site")  # where a call was made

_MOST_BACKWARDS = 64
_GRADIENT, _SCALER = attrgetter("grad"), attrgetter("scaler")


@dataclass
class ScaledBackward(Generic[Site]):
    """A backward whose gradients carry a loss scale."""

    site: Site
    scaler: GradScaler
    # Set when the scaler is updated while these gradients still wait for their step.
    scale: float | None = None
    updated_at: Site | None = None


@dataclass
class Call(Generic[Site]):
    """One call of the scaler's `unscale_` or `step`, and what has become of the gradients since."""

    site: Site
    scaler: GradScaler
    key: object  # the object that the scaler was given, under whose id it keeps its record
    cleared: bool = False  # they were dropped or zeroed
    added_to: bool = False  # a scaled backward reached them
    carried: bool = False  # another batch has begun

    def shares_record(self, other: Call[Site]) -> bool:
        return self.scaler is other.scaler and self.key is other.key


@dataclass
class Account(Generic[Site]):
    """What has happened to one optimizer's gradients since its last step."""

    optimizer: Optimizer
    parameters: Sequence[Tensor] = ()  # the optimizer's, as of the last `open_accounts`
    backwards: list[ScaledBackward[Site]] = field(default_factory=list)
    # Since the scaler's last update: the calls of `unscale_`, a step that was taken, and one that has not returned.
    unscales: list[Call[Site]] = field(default_factory=list)
    step: Call[Site] | None = None
    unfinished: Call[Site] | None = None
    spent_at: Site | None = None  # the step that used the gradients which are still there
    edited: bool = False  # something other than a scaled backward changed the gradients
    stamp: Stamp = field(default_factory=list)
    _gradients: list[weakref.ref[Any]] = field(default_factory=list)

    @property
    def calls(self) -> list[Call[Site]]:
        return self.unscales if self.step is None else [*self.unscales, self.step]

    def accept_unscale(self) -> None:
        """Forget earlier calls on the same scaler record: the last `unscale_` passed, so an unseen `update` ran."""
        *earlier, last = self.unscales
        self.unscales = [*(call for call in earlier if not call.shares_record(last)), last]
        self.step = None if self.step is None or self.step.shares_record(last) else self.step

    def restamp(self) -> bool:
        """Record the gradients' versions, and return whether they have changed since the last call."""
        gradients = list(map(_GRADIENT, self.parameters))
        before, self.stamp = self.stamp, ids_and_versions(gradients)
        # A new gradient often takes the address, and so the id, of the one that was just dropped.
        if before == self.stamp and not any(map(is_, map(weakref.ref.__call__, self._gradients), repeat(None))):
            return False
        self._gradients = list(map(weakref.ref, compress(gradients, self.stamp)))
        return True

    def reconcile(self) -> bool:
        """Account for changes to the gradients that the scaler has not seen, and return whether there were any."""
        if has_changed := self.restamp():
            self.spent_at, self.edited = None, any(self.stamp)
            if not self.edited:
                self.backwards.clear()
        return has_changed


class Ledger(Generic[Site]):
    """The `Account` of each optimizer."""

    def __init__(self) -> None:
        self.accounts: dict[int, Account[Site]] = {}  # by the id of the optimizer
        self.scales: dict[int, float] = {}  # as last read, by the id of the scaler
        self.last_update: Site | None = None

    def open_accounts(self, optimizers: list[Optimizer]) -> None:
        self.accounts = {id(o): self.accounts.get(id(o)) or Account(o) for o in optimizers}
        for account in self.accounts.values():
            account.parameters = parameters_of(account.optimizer)

    def account(self, optimizer: Optimizer) -> Account[Site] | None:
        return self.accounts.get(id(optimizer)) or self.accounts.get(id(raw_optimizer(optimizer)))

    def after_backward(self, scaler: GradScaler, site: Site) -> None:
        for account in self.accounts.values():
            if account.restamp():
                account.spent_at = None
                for call in account.calls:
                    call.added_to = True
                if len(account.backwards) < _MOST_BACKWARDS:
                    account.backwards.append(ScaledBackward(site, scaler))

    def after_step(self, account: Account[Site], site: Site) -> None:
        account.spent_at = site if account.backwards else account.spent_at
        account.backwards.clear()
        account.edited = False

    def after_update(self, scaler: GradScaler, site: Site) -> None:
        scale, self.last_update = self.scales.pop(id(scaler), None), site
        for account in self.accounts.values():
            if scaler in map(_SCALER, account.unscales):
                account.spent_at = site if account.backwards else account.spent_at
                account.backwards.clear()
                account.unscales.clear()
                account.unfinished = None
            if account.step is not None and account.step.scaler is scaler:
                account.step = None
            for backward in account.backwards:
                if backward.scaler is scaler and backward.updated_at is None:
                    backward.scale, backward.updated_at = scale, site
