"""The recording of a program's calls to a loss scaler in the `Ledger`, each with its call site."""

from __future__ import annotations

from collections.abc import Callable

from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_gradguard.checks.context import Context
from lightning_gradguard.gate.roles import Part
from lightning_gradguard.gate.update import Update
from lightning_gradguard.monitor.ledger import Account, Call, Ledger
from lightning_gradguard.monitor.module_index import parameters_of, raw_optimizer
from lightning_gradguard.monitor.norms import read_norms
from lightning_gradguard.source.stack import Stack
from lightning_gradguard.support.uncompiled import uncompiled

_INSIDE_STEP = ("before_backward", "after_backward", "before_unscale", "after_unscale", "after_scale_update")
_NOWHERE = Stack()


class ScalerEvents(Part):
    """Records the calls that the wrappers on a scaler pass on. `GradScalerCheck` looks for misuse in them."""

    name = "its record of the scaler's calls"

    def __init__(self, context: Context) -> None:
        self._host, self._follower, self._supervisor = context.host, context.follower, context.reporter.supervisor
        self.follows_gradients = self._host.edits_scaled_gradients  # or else no code of the user's can get at them
        self.is_used = self.is_inspecting = False
        self.unscaled: dict[int, GradScaler] = {}  # by the optimizer's id, until the scaler's update
        self.ledger: Ledger[Stack] = Ledger()
        self.last: tuple[Account[Stack], Stack] | None = None  # the optimizer and site of the last call
        self.updating: Stack | None = None  # the call of `update` that is under way
        self.has_stepped = False  # since the last `update`
        self.zeroes_in_place: set[int] = set()  # accounts, by id
        self.on_users_call: Callable[[], None] = lambda: None
        self._norms: dict[int, str] = {}
        self._follower.hide(self, _INSIDE_STEP)

    @uncompiled
    def before_backward(self) -> None:
        """Record whether the gradients were cleared or edited, before a scaled backward pass of a manual step."""
        try:
            for account in self.ledger.accounts.values():
                if account.reconcile():
                    account.backwards.clear()  # their share of the gradients is no longer known
                    if account.edited and (id(account) in self.zeroes_in_place or not any(_read(account))):
                        self.zeroes_in_place.add(id(account))
                        account.edited = False
                    for call in account.calls:
                        call.cleared |= not account.edited
        except Exception as error:
            self._supervisor.note_part(self, error)

    @uncompiled
    def after_backward(self, scaler: GradScaler, site: Stack | None = None) -> None:
        """Record a scaled backward pass. ``site`` is where it was called, by default the current stack."""
        self.is_used = True
        try:
            self.on_users_call()
            if self.follows_gradients:
                self.ledger.after_backward(scaler, site or (Stack.here() if self._host.user_steps else _NOWHERE))
                # A write through `.data` moves no version, so an inspected step compares the values too.
                accounts = self.ledger.accounts.values() if self.is_inspecting else ()
                self._norms = {id(each): repr(_read(each)) for each in accounts} if accounts else {}
        except Exception as error:
            self._supervisor.note_part(self, error)

    @uncompiled
    def before_unscale(self, scaler: GradScaler, handle: Optimizer, update: Update | None) -> None:
        """Record a call of `unscale_`. ``update`` is the optimizer update that it is part of, if any."""
        try:
            if (account := self.ledger.accounts.get(id(handle)) or self.ledger.account(handle)) is not None:
                # Capturing a stack is dear, and an update has one already for the calls that the framework makes in it.
                caller = Stack.caller()
                is_direct = caller.frames and self._host.module_index.ownership.owns_file(
                    caller.frames[0].code.co_filename
                )
                site = Stack.here() if update is None or is_direct else Stack(caller.frames + update.site.frames)
                self.last = account, site
                if update is None or is_direct:
                    self.on_users_call()
                if self.follows_gradients:
                    self._reconcile(account)
                account.unscales = [*account.unscales[-3:], Call(site, scaler, handle)]
        except Exception as error:
            self._supervisor.note_part(self, error)

    @uncompiled
    def after_unscale(self, scaler: GradScaler, handle: Optimizer) -> None:
        """Record that a call of `unscale_` has succeeded."""
        optimizer = handle if id(handle) in self.ledger.accounts else raw_optimizer(handle)
        self.unscaled[id(optimizer)] = scaler
        try:
            if self._follower.tracer is not None:
                self._follower.announce("on_unscale", optimizer)
            if (account := self.ledger.accounts.get(id(optimizer))) is not None and account.unscales:
                if len(account.unscales) > 1 or account.step is not None:
                    account.accept_unscale()
                if self.follows_gradients:
                    account.restamp()
        except Exception as error:
            self._supervisor.note_part(self, error)

    def before_read(self, update: Update) -> GradScaler | None:
        """Record that an update is about to be measured. Return the scaler whose scale its gradients carry."""
        try:
            account = self.ledger.accounts.get(id(update.optimizer))
            if account is not None and (update.scaler is not None or account.backwards):
                self.last, self.has_stepped = (account, update.site), update.scaler is not None
                if self.follows_gradients:
                    self._reconcile(account)
                if update.scaler is None and account.backwards and not account.edited:
                    return account.backwards[0].scaler
        except Exception as error:
            self._supervisor.note_part(self, error)
        return update.scaler

    @uncompiled
    def after_scale_update(self, scaler: GradScaler) -> None:
        """Record that the call of `scaler.update()` whose stack is in ``self.updating`` has returned."""
        site, self.updating, self.has_stepped = self.updating, None, False
        for key, other in list(self.unscaled.items()):
            if other is scaler:
                del self.unscaled[key]
        try:
            self.ledger.after_update(scaler, site or _NOWHERE)
        except Exception as error:
            self._supervisor.note_part(self, error)

    def reset(self) -> None:
        """Start a new ledger with the next step, since one with a gap would make a correct program look wrong."""
        self.ledger, self.last, self._norms, self.zeroes_in_place = Ledger(), None, {}, set()
        self.on_users_call()

    def _reconcile(self, account: Account[Stack]) -> None:
        if not account.unscales:
            account.reconcile()
            before = self._norms.pop(id(account), None)
            account.edited |= bool(account.backwards) and before is not None and before != repr(_read(account))


def _read(account: Account[Stack]) -> list[float]:
    return read_norms([p.grad for p in parameters_of(account.optimizer) if p.grad is not None])[0]
