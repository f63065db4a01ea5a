"""`stale_gradient`: gradients that are never cleared, or that are cleared before they are used."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.roles import Check, Findings
from lightning_gradguard.checks.wording import as_suspicion, with_ignore_note, with_statement
from lightning_gradguard.finding import Finding, Span
from lightning_gradguard.gate.update import Update
from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.monitor.norms import read_norms
from lightning_gradguard.replay.step import Step
from lightning_gradguard.source.stack import Stack
from lightning_gradguard.support import torch_private, words
from lightning_gradguard.support.patches import Patches
from lightning_gradguard.support.tensors import storage_of, tensors_in
from lightning_gradguard.trace.cuts import ESCAPES
from lightning_gradguard.trace.graph import leaves_of
from lightning_gradguard.trace.observer import FunctionCall, Observer

KIND = "stale_gradient"

_IN_A_ROW = 8  # updates that must show it, since a program may keep a gradient once on purpose
_MOST_BATCHES = 512  # that are watched at a time
_CLEARS = "this clears gradients that are still waiting"
_CLEARING = ("zero_", "_foreach_zero_", "fill_", "detach_", "requires_grad_", "grad=")

_Mark = tuple[weakref.ref[Tensor], int] | None


@dataclass
class _Pass:
    """One backward pass, and which optimizers it fed."""

    stack: Stack
    serves_others: bool  # it reached a tensor that no optimizer holds, as in an attack on the input
    weights: object  # their versions
    fed: set[int] = field(default_factory=set)
    is_followed: bool = False  # so has everything since been, and so any read of its gradients is known
    was_read: bool = False
    was_clipped: bool = False  # which reads their norm


@dataclass
class _Account:
    """What has happened to one optimizer's gradients since its last update."""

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


class _Reads(Observer):
    """Tells of each call that computes something from one of these parameters' gradients, or takes it out of torch."""

    def __init__(self, parameters: Sequence[Tensor], on_read: Callable[[bool], None]) -> None:
        self._parameters, self._on_read = parameters, on_read
        self._storages: dict[int, object] = {}  # kept, so that no other takes the id

    def after_function(self, call: FunctionCall) -> None:
        if call.name == "grad" and isinstance(call.result, Tensor) and any(call.args[0] is p for p in self._parameters):
            storage = storage_of(call.result)
            self._storages[id(storage)] = storage
        elif call.name not in _CLEARING and any(id(storage_of(t)) in self._storages for t in tensors_in(call.args)):
            results = list(tensors_in(call.result))
            is_alias = bool(results) and all(id(storage_of(t)) in self._storages for t in results)
            if call.name in ESCAPES or (results and not is_alias):
                self._on_read(any(frame.code.co_filename.endswith("clip_grad.py") for frame in Stack.here().frames))


class StaleGradientCheck(Check):
    """Watches how gradients are cleared, for a few updates from each inspected step and longer on a suspicion."""

    name = "the check for stale gradients"
    reads_gradients = True

    def __init__(self, context: Context) -> None:
        self._context, self._follower, self._host = context, context.follower, context.host
        self._accounts: dict[int, _Account] = {}
        self._reported: set[int] = set()
        self._batches = 0
        self._patches = Patches()

    def begin_step(self, step: Step) -> None:
        if not self.watching:
            self._accounts = {index: _Account() for index in range(len(self._host.optimizers))}
            self._batches, self.watching = 0, True
        self._batches += 1
        self._follower.watch_backward(self._before_backward)
        for index, account in self._accounts.items():
            is_due = account.streaks.get("wasted", 0) == _IN_A_ROW - 1 and index not in self._reported
            if is_due and (tracer := self._follower.request(through_backward=True)) is not None:
                tracer.observers.append(
                    _Reads(parameters_of(self._host.optimizers[index]), partial(_note_read, account))
                )

    def before_update(self, update: Update) -> Findings:
        account = self._accounts.get(update.index) if self.watching and update.evaluations == 1 else None
        if account is None:
            return None
        for each in account.passes:
            each.serves_others = True  # it was given to a step, even if that is then refused
        if update.stats is None or not update.stats.norm >= 0 or update.index in self._reported:
            return None
        parameters = parameters_of(update.optimizer)
        stale = [parameters[at] for at, gradient in account.stale.items() if parameters[at].grad is gradient()]
        wasted = [
            each for each in account.discarded if account.passes and self._had_no_use(each, update.index, account)
        ]
        # The statistics may be from before a hook, and gradients of `None` are `optimizer_without_gradients`.
        is_edited = bool(account.passes) and update.scaler is None and _marks(parameters) != account.after_pass
        norms = _norms(parameters, range(len(parameters))) if is_edited else []
        is_emptied = bool(norms) and not any(norms)
        seen = {"stale": bool(stale), "wasted": bool(wasted), "emptied": is_emptied}
        account.streaks = {name: account.streaks.get(name, 0) + 1 for name, holds in seen.items() if holds}
        if account.streaks.keys() - {"stale"} and not account.is_listening:
            self._listen_to_clearing(update.optimizer, account)
        return self._findings(update, account, stale, wasted) if _IN_A_ROW in account.streaks.values() else None

    def after_update(self, update: Update) -> None:
        for index, other in self._accounts.items():
            for each in other.passes if index != update.index else ():
                each.serves_others = True  # it was meant for this optimizer, even if it did not reach it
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
        self._accounts, self.watching = {}, False
        self._patches.undo()

    def _before_backward(self, roots: Sequence[Any]) -> Callable[[], None]:
        held = [parameters_of(optimizer) for optimizer in self._host.optimizers]
        known = {id(parameter) for parameters in held for parameter in parameters}
        versions = torch_private.ids_and_versions([parameter for parameters in held for parameter in parameters])
        current = _Pass(Stack.here(), any(id(leaf) not in known for leaf in leaves_of(roots)), versions)
        current.is_followed = self._follower.has_followed
        before = [_marks(parameters) for parameters in held]
        spent: list[list[int]] = []
        for account, parameters, marks in zip(self._accounts.values(), held, before, strict=False):
            if account.passes and marks != account.after_pass and not any(_norms(parameters, range(len(marks)))):
                account.discarded, account.passes = [*account.discarded, *account.passes][-64:], []
            # Another optimizer's pass may add to spent gradients, as long as they are cleared before their own.
            held_over = [at for at in account.stale if marks[at]]
            norms_held = zip(held_over, _norms(parameters, held_over), strict=True)
            account.stale = {at: account.stale[at] for at, norm in norms_held if norm}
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
        """Return whether a backward pass served no other optimizer, no input, and no move of the weights (SAM)."""
        return (
            discarded.fed == {index} and not discarded.serves_others and discarded.weights == account.passes[-1].weights
        )

    def _has_hooks(self, optimizer: Optimizer) -> bool:
        """Return whether hooks are given the gradients during backward, as they are for per-sample gradients."""
        modules = [module for _, module in self._context.module_index.modules]
        return any(map(torch_private.has_backward_hooks, (*parameters_of(optimizer), *modules)))

    def _listen_to_clearing(self, optimizer: Optimizer, account: _Account) -> None:
        def are_waiting() -> bool:
            with contextlib.suppress(Exception), torch_private.without_modes():  # this runs inside the user's call
                parameters = parameters_of(optimizer)
                return bool(account.passes) and any(_norms(parameters, range(len(parameters))))
            return False

        def note(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            were_waiting, result = are_waiting(), original(*args, **kwargs)
            if were_waiting and not are_waiting():
                account.cleared_at = Stack.here().with_variables(self._context.module_index.ownership)
            return result

        account.is_listening = True
        # On the class, since Lightning's wrapper inherits the method and never calls the optimizer's own.
        for cls in (type(optimizer), nn.Module) if not self._follower.meets_compiled_code() else ():
            self._patches.set_for_thread(cls, "zero_grad", partial(note, cls.zero_grad))

    def _findings(
        self, update: Update, account: _Account, stale: list[Tensor], wasted: list[_Pass]
    ) -> Iterator[Finding]:
        context, index, stats = self._context, update.index, update.stats
        assert stats is not None
        self._reported.add(index)
        doubt = None
        if account.streaks.get("stale") == _IN_A_ROW:
            summary = f"the gradients of {words.counted(len(stale), 'parameter')} are never cleared"
            help = "call `zero_grad()` on their optimizer before each backward, or after each step"
            note = f"in each of {_IN_A_ROW} updates in a row, backward added to gradients that had been applied already"
            finding = Finding(
                KIND, "warning", summary, help, "observed", parameters=context.module_index.names_of(stale)
            )
        else:
            stacks = [account.cleared_at, *(each.stack for each in account.passes)]
            clearing: list[Span] = []
            if wasted:  # gradient surgery reads them first
                program = context.program(*stacks, *(each.stack for each in wasted))
                followed = [each for each in wasted if each.is_followed and self._follower.has_followed]
                # A pass of its own may be there to measure one term's gradient.
                is_repeated = any(old.stack.frames == new.stack.frames for old in wasted for new in account.passes)
                was_used = any(each.was_read or (each.was_clipped and not is_repeated) for each in followed)
                is_sure = bool(followed) and not (was_used or self._has_hooks(update.optimizer))
                doubt = None if followed else "no step could be followed, to see whether they are read first"
                clearing = program.statements(_clears_by_hand) if account.cleared_at is None else []
                note = (
                    f"{len(wasted)} of the {len(wasted) + len(account.passes)} backward passes of each update are lost"
                )
            else:
                is_sure = account.cleared_at is not None and context.variability(account.cleared_at) == "fixed"
                doubt = None if is_sure else "a condition may yet end that, as after a warm-up"
                note = f"in each of {_IN_A_ROW} updates in a row, the optimizer got nothing but zeros"
            finding = Finding(
                KIND,
                "warning" if is_sure else "info",
                "gradients are cleared before any step has used them",
                "call `zero_grad()` once for each step: right after it, or before the first backward that feeds it",
                "observed",
                origin=context.locator.span(account.cleared_at, _CLEARS),
                parameters=context.module_index.names_of(stats.parameters),
            )
            finding = with_statement(finding, clearing, _CLEARS)
        finding = with_ignore_note(dataclasses.replace(finding, optimizer=index, notes=(note,)))
        yield finding if doubt is None else as_suspicion(finding, doubt)


def clears_gradients(context: Context) -> bool:
    """Return whether the user's code calls `zero_grad`, whether or not the framework does so too."""
    with contextlib.suppress(Exception):
        return context.program().mentions("zero_grad")
    return False


def _note_read(account: _Account, is_clip: bool) -> None:
    for each in account.passes:
        each.was_read, each.was_clipped = each.was_read or not is_clip, each.was_clipped or is_clip


def _clears_by_hand(node: ast.AST) -> bool:
    match node:
        case ast.Assign([ast.Attribute(_, "grad")], ast.Constant(None)) | ast.Call(
            ast.Attribute(ast.Attribute(_, "grad"), "zero_")
        ):
            return True
    return False


def _marks(parameters: Sequence[Tensor]) -> list[_Mark]:
    """Return a token for each gradient, which stays equal while it is the same tensor and is not written to."""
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
