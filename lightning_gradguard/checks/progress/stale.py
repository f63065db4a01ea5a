"""`stale_gradient`: gradients that are never cleared, or that are cleared before they are used."""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_gradguard.checks.wording import with_ignore_note
from lightning_gradguard.core.check import Check, Findings
from lightning_gradguard.core.follower import Follower
from lightning_gradguard.core.update import PendingUpdate
from lightning_gradguard.finding import Finding
from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.monitor.norms import read_norms
from lightning_gradguard.replay.replayer import Replayer
from lightning_gradguard.replay.step import Step
from lightning_gradguard.support import torch_private, words
from lightning_gradguard.support.patches import Patches
from lightning_gradguard.trace.conditions import variability
from lightning_gradguard.trace.graph import leaves_of
from lightning_gradguard.trace.stack import Stack

KIND = "stale_gradient"

_IN_A_ROW = 4  # updates that must show it
_MOST_BATCHES = 256  # that are watched at a time

_Mark = tuple[weakref.ref[Tensor], int] | None


@dataclass
class _Pass:
    """One backward pass, and which optimizers it fed."""

    stack: Stack
    serves_others: bool  # it reached a tensor that is no parameter, as in an attack on the input
    weights: object  # their versions
    fed: set[int] = field(default_factory=set)


@dataclass
class _Account:
    """One optimizer's gradients since its last update."""

    spent: list[_Mark] = field(default_factory=list)  # as that update left them
    spent_norms: dict[int, float] = field(default_factory=dict)  # a write through `.data` leaves no other trace
    stale: dict[int, weakref.ref[Tensor]] = field(default_factory=dict)  # by position: added to while still spent
    passes: list[_Pass] = field(default_factory=list)  # whose gradients are waiting
    after_pass: list[_Mark] = field(default_factory=list)
    discarded: list[_Pass] = field(default_factory=list)
    cleared_at: Stack | None = None
    is_listening: bool = False  # to the calls of `zero_grad`
    streaks: dict[str, int] = field(default_factory=dict)
    updates: int = 0  # in this watch


class StaleGradientCheck(Check):
    """Watches the backward passes of a few updates, from each inspected step on, and for longer on a suspicion."""

    name = "the check for stale gradients"
    due = False

    def __init__(self, replayer: Replayer, follower: Follower) -> None:
        self._replayer, self._follower, self._host = replayer, follower, replayer.host
        self._accounts: dict[int, _Account] = {}
        self._reported: set[int] = set()
        self._batches = 0
        self._patches = Patches()

    def begin_step(self, step: Step) -> None:
        if not self.due:
            self._accounts = {index: _Account() for index in range(len(self._host.optimizers))}
            self._batches, self.due = 0, True
        self._batches += 1
        self._follower.watch_backward(self._before_backward)

    def review(self, update: PendingUpdate) -> Findings:
        account = self._accounts.get(update.index) if self.due and update.evaluations == 1 else None
        if account is None or update.stats is None or not update.stats.norm >= 0 or update.index in self._reported:
            return None
        parameters = parameters_of(update.optimizer)
        stale = [parameters[at] for at, gradient in account.stale.items() if parameters[at].grad is gradient()]
        kept = {each.stack.frames for each in account.passes}
        wasted = [p for p in account.discarded if p.stack.frames in kept and self._had_no_use(p, update.index, account)]
        is_emptied = bool(account.passes) and not update.stats.is_empty and not update.stats.norm
        is_emptied = is_emptied and _marks(parameters) != account.after_pass and update.scaler is None
        seen = {"stale": bool(stale), "wasted": bool(wasted), "emptied": is_emptied}
        account.streaks = {name: account.streaks.get(name, 0) + 1 for name, holds in seen.items() if holds}
        if account.streaks.keys() - {"stale"} and not account.is_listening:
            self._listen_to_clearing(update.optimizer, account)
        return self._findings(update, account, stale, wasted) if _IN_A_ROW in account.streaks.values() else None

    def after_update(self, update: PendingUpdate) -> None:
        if (account := self._accounts.get(update.index)) is not None:
            parameters = parameters_of(update.optimizer)
            account.spent, account.updates = _marks(parameters), account.updates + 1
            held = [at for at, mark in enumerate(account.spent) if mark]
            account.spent_norms = dict(zip(held, _norms(parameters, held), strict=True))
            account.stale, account.passes, account.discarded = {}, [], []

    def end_batch(self) -> None:
        watched = [account for index, account in self._accounts.items() if index not in self._reported]
        if self._batches >= _MOST_BATCHES or all(account.updates >= 2 and not account.streaks for account in watched):
            self.reset()

    def close(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._accounts, self.due = {}, False
        self._patches.undo()

    def _before_backward(self, roots: Sequence[Any]) -> Callable[[], None]:
        optimizers, index = self._host.optimizers, self._replayer.module_index
        held = [parameters_of(optimizer) for optimizer in optimizers]
        versions = torch_private.ids_and_versions([parameter for parameters in held for parameter in parameters])
        current = _Pass(Stack.here(), any(index.name_of(leaf) is None for leaf in leaves_of(roots)), versions)
        before = [_marks(parameters) for parameters in held]
        spent: list[list[int]] = []
        for account, parameters, marks in zip(self._accounts.values(), held, before, strict=False):
            if account.passes and marks != account.after_pass and not any(_norms(parameters, range(len(marks)))):
                account.discarded, account.passes = [*account.discarded, *account.passes][-64:], []
            same = [at for at, (old, new) in enumerate(zip(account.spent, marks, strict=False)) if new and old == new]
            norms = zip(same, _norms(parameters, same), strict=True)
            spent.append([at for at, n in norms if n > 0 and math.isclose(n, account.spent_norms[at], rel_tol=1e-4)])

        def after() -> None:
            for (number, account), parameters, marks, old in zip(
                self._accounts.items(), held, before, spent, strict=False
            ):
                if (now := _marks(parameters)) != marks:
                    current.fed.add(number)
                    account.passes, account.after_pass = [*account.passes[-63:], current], now
                    account.stale |= {at: mark[0] for at in old if (mark := now[at]) and mark != marks[at]}

        return after

    @staticmethod
    def _had_no_use(discarded: _Pass, index: int, account: _Account) -> bool:
        """A pass may be for another optimizer, for the input, or for a move of the weights, as in SAM."""
        return (
            discarded.fed == {index} and not discarded.serves_others and discarded.weights == account.passes[-1].weights
        )

    def _listen_to_clearing(self, optimizer: Optimizer, account: _Account) -> None:
        def are_waiting() -> bool:
            return bool(account.passes) and _marks(parameters_of(optimizer)) == account.after_pass

        def note(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            were_waiting, result = are_waiting(), original(*args, **kwargs)
            if were_waiting and not are_waiting():
                account.cleared_at = Stack.here()
            return result

        account.is_listening = True
        # On the class, since Lightning's wrapper inherits the method and never calls the optimizer's own.
        for cls in (type(optimizer), nn.Module) if not self._follower.meets_compiled_code() else ():
            self._patches.set_for_thread(cls, "zero_grad", _as_method(partial(note, cls.zero_grad)))

    def _findings(
        self, update: PendingUpdate, account: _Account, stale: list[Tensor], wasted: list[_Pass]
    ) -> Iterator[Finding]:
        replayer, index, stats = self._replayer, update.index, update.stats
        assert stats is not None
        self._reported.add(index)
        if account.streaks.get("stale") == _IN_A_ROW:
            summary = f"the gradients of {words.counted(len(stale), 'parameter')} are never cleared"
            help = "call `zero_grad()` on their optimizer before each backward, or after each step"
            note = f"in each of {_IN_A_ROW} updates in a row, backward added to gradients that had been applied already"
            finding = Finding(
                KIND, "warning", summary, help, "observed", parameters=replayer.module_index.names_of(stale)
            )
        else:
            stacks = [account.cleared_at, *(each.stack for each in account.passes)]
            if wasted:  # gradient surgery reads them first
                is_sure = not replayer.program(*stacks).mentions("grad")
                note = (
                    f"{len(wasted)} of the {len(wasted) + len(account.passes)} backward passes of each update are lost"
                )
            else:
                changing = replayer.assignments().changing
                is_sure = account.cleared_at is not None
                is_sure = (
                    is_sure
                    and variability(account.cleared_at or Stack(), replayer.module_index.ownership, changing) == "fixed"
                )
                note = f"in each of {_IN_A_ROW} updates in a row, the optimizer got nothing but zeros"
            finding = Finding(
                KIND,
                "warning" if is_sure else "info",
                "gradients are cleared before any step has used them",
                "call `zero_grad()` once for each step: right after it, or before the first backward that feeds it",
                "observed",
                origin=replayer.locator.span(account.cleared_at, "this clears gradients that are still waiting"),
                parameters=replayer.module_index.names_of(stats.parameters),
            )
        yield with_ignore_note(dataclasses.replace(finding, optimizer=index, notes=(note,)))


def _as_method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*args, **kwargs)


def _marks(parameters: Sequence[Tensor]) -> list[_Mark]:
    """Equal for as long as each gradient is the same tensor, and has not been written to."""
    return [None if (g := p.grad) is None else (_Identity(g), torch_private.version(g)) for p in parameters]


class _Identity(weakref.ref[Tensor]):
    """A weak reference that compares by identity, since tensors compare by value."""

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self() is other() is not None

    def __ne__(self, other: object) -> bool:
        return not self == other


def _norms(parameters: Sequence[Tensor], positions: Sequence[int]) -> list[float]:
    gradients = [gradient for at in positions if (gradient := parameters[at].grad) is not None]
    return read_norms(gradients)[0] if gradients else []
