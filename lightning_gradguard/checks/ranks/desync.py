"""`rank_desync`: the ranks are deadlocked, because they wait in different calls."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import socket
import threading
from functools import partial

from torch import Tensor

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.ranks import skipped_backward
from lightning_gradguard.checks.ranks.desync_findings import KIND, Account, finding_for
from lightning_gradguard.checks.ranks.stalls import Stalls
from lightning_gradguard.checks.roles import Check, Explainer, Findings
from lightning_gradguard.distributed import waits
from lightning_gradguard.distributed.deadlock import DeadlockVote
from lightning_gradguard.distributed.waits import BACKWARD, LEFT, Wait
from lightning_gradguard.distributed.watchdog import Watchdog
from lightning_gradguard.finding import Finding
from lightning_gradguard.replay.step import Step
from lightning_gradguard.source.stack import Frame, Stack
from lightning_gradguard.support import torch_private

_STALL = 1.0  # seconds
_SLACK = 5.0  # seconds to wait for a peer's account, beyond the time limit of its replay
_BROKEN = re.compile(r"gloo.*Connection (closed|reset) by peer")


class RankDesyncCheck(Check, Explainer):
    """Detects a deadlock between ranks, by a vote of their watchdog threads while they wait.

    On a deadlock the watchdog aborts the process group, and the training thread explains the error that follows.
    """

    name, always_watches = "the watch for ranks that wait for each other", True

    def __init__(self, context: Context) -> None:
        assert context.peers.board is not None
        self._policy, self._peers, self._context, self._reporter = (
            context.policy,
            context.peers,
            context,
            context.reporter,
        )
        self._accounts, self._vote = (
            context.peers.board.under("accounts"),
            DeadlockVote(context.peers.board, context.peers.world_size),
        )
        self._watchdog: Watchdog | None = None
        self._thread = 0
        self._callers: tuple[Frame, ...] = ()  # of the fit, which are no part of where a rank waits
        self._step: Step | None = None
        self._begun = self._ended = self._idle = 0  # batches
        self._last_idle: Step | None = None
        self._is_reducing = False  # the running backward pass has computed all its gradients
        self._stalls = Stalls(context.peers, self._vote, context.locator, context.policy.options(KIND).time_limit)
        self._waiting: tuple[Wait, Stack, bool] | None = None  # as last seen, and whether that was inside a batch
        self._deadlock: tuple[Wait, Wait] | None = None

    def begin_step(self, step: Step) -> Findings:
        if self._vote.has_confirmed and (finding := self._explain()):  # the collective's error has been swallowed
            return [finding]
        if self._watchdog is None:
            self._thread = threading.get_ident()
            self._callers = waits.stack_of(self._thread).frames
            self._watchdog = Watchdog.for_methods(self._progress, _STALL, self._on_stall, self._on_progress)
        self._step, self._begun = step, self._begun + 1
        return None

    def before_backward(self, loss: Tensor) -> None:
        self._is_reducing = False
        if (node := getattr(loss, "grad_fn", None)) is not None and not torch_private.compiles_backward():
            node.register_prehook(self._note_first_node)

    def after_backward(self, loss: Tensor) -> None:
        self._is_reducing = False

    def _note_first_node(self, gradients: object) -> None:
        with contextlib.suppress(AttributeError):  # this torch lacks the name, so no wait in a backward is proven
            torch_private.after_last_node(partial(setattr, self, "_is_reducing", True))

    def end_batch(self) -> None:
        self._ended = self._begun
        if (step := self._step) is not None and not (step.losses or step.unread_losses):
            self._idle, self._last_idle = self._idle + 1, dataclasses.replace(step)

    def end_fit(self) -> Findings:
        if finding := self._explain():
            return [finding]
        self._stop_watching()
        with contextlib.suppress(RuntimeError):  # the store's host has gone
            wait = Wait(self._peers.rank, LEFT, self._peers.collectives_begun())
            if self._vote.leave(wait):
                self._accounts.post(str(wait.rank), self._account(wait, Stack(), False, may_replay=False).to_json())
        return None

    def explain(self, error: Exception, step: Step | None) -> Finding | None:
        if (finding := self._explain()) is not None:
            # The error is only what the abort did to a collective, so it makes way for the guard's own.
            self._peers.cancel_failure()
            self._reporter.stop(finding)
        return self._explain_departure(error) if _BROKEN.search(str(error)) else None

    def close(self) -> None:
        self._stop_watching()
        self._step = self._last_idle = None

    def _stop_watching(self) -> None:
        if self._watchdog is not None:
            self._watchdog.stop()

    def _progress(self) -> object:
        return self._begun, self._ended, self._peers.exchanges, self._peers.collectives_begun()

    def _on_progress(self) -> None:
        if self._agreed() is None:  # else it was a peer's abort that moved this rank
            self._vote.withdraw()
            self._waiting = None

    def _on_stall(self, stalled: float) -> bool:
        """Vote on a deadlock, on the watchdog's thread. Return whether the watchdog's work is done."""
        self._stalls.on_stall(self._thread, self._callers, stalled)
        wait = self._wait(stalled)
        if wait is None or (self._waiting is not None and self._waiting[0] != wait):
            self._on_progress()
            return False
        self._waiting = self._waiting or (wait, waits.stack_of(self._thread, self._callers), self._begun > self._ended)
        if (pair := self._vote.cast(wait)) is None:
            return False
        if self._policy.options(KIND).action == "warn":
            self._reporter.report(self._finding(pair, may_replay=False))
        else:
            self._deadlock = pair
            self._peers.abort()
        return True

    def _wait(self, stalled: float) -> Wait | None:
        what = waits.blocking_call(self._thread, stalled)
        if what is None or (what == BACKWARD and not self._is_reducing):  # a slow op may look just the same
            return None
        return Wait(self._peers.rank, what, self._peers.collectives_begun())

    def _agreed(self) -> tuple[Wait, Wait] | None:
        """Return the two conflicting waits of the deadlock that the ranks have agreed on, if there is one."""
        with contextlib.suppress(RuntimeError):
            self._deadlock = self._deadlock or self._vote.outcome()
        return self._deadlock

    def _explain(self) -> Finding | None:
        """Return the finding on the deadlock that this rank has just been freed from, if there was one."""
        if self._policy.options(KIND).action == "warn" or (pair := self._agreed()) is None:
            return None
        self._stop_watching()
        return self._finding(pair, may_replay=True)

    def _explain_departure(self, error: Exception) -> Finding | None:
        """Return a finding if a collective failed because another rank had ended its fit and exited."""
        stack, begun = Stack.of_error(error), self._peers.collectives_begun()
        with contextlib.suppress(RuntimeError):
            if (left := self._vote.first_to_leave()) is not None and begun > left.begun:
                self._stop_watching()
                wait = Wait(self._peers.rank, waits.failed_call(stack), begun)
                self._waiting = wait, stack, self._begun > self._ended
                return self._finding((left, wait), may_replay=False)
        return None

    def _finding(self, pair: tuple[Wait, Wait], *, may_replay: bool) -> Finding:
        accounts = {wait.rank: Account(wait) for wait in pair}
        with contextlib.suppress(RuntimeError):
            if (rank := self._peers.rank) in accounts and self._waiting is not None:
                accounts[rank] = self._account(*self._waiting, may_replay=may_replay)
                self._accounts.post(str(rank), accounts[rank].to_json())
            for peer in accounts.keys() - {rank}:
                text = self._accounts.await_value(str(peer), self._policy.options(KIND).time_limit + _SLACK)
                accounts[peer] = accounts[peer] if text is None else Account.from_json(text)
        one, other = accounts.values()
        return finding_for(one, other, self._peers.world_size)

    def _account(self, wait: Wait, stack: Stack, in_batch: bool, *, may_replay: bool) -> Account:
        context, step, idle = self._context, self._step, self._last_idle
        conditions = (
            list(skipped_backward.conditions_on(stack, context.module_index.ownership)) if wait.is_collective else []
        )
        detour = None
        if may_replay and idle is not None and context.replayer.why_not(idle) is None:
            detour = context.replayer.search(KIND, skipped_backward.way_round_backward, context, idle) or None
        return Account(
            wait,
            socket.gethostname(),
            None if step is None else step.moment,
            self._begun,
            None if step is None or wait.what == LEFT else _length_of(step),  # that run may be a healthy one
            in_batch,
            context.locator.span(stack, ""),
            # Inside a batch a condition may turn on the data, which differ by rank.
            bool(conditions) if in_batch else any(map(skipped_backward.names_a_rank, conditions)),
            self._idle,
            None if idle is None else idle.moment,
            detour,
        )


def _length_of(step: Step) -> int | None:
    with contextlib.suppress(Exception):  # an iterable dataset need not have one
        (draw,) = step.draws
        return len(draw.loader)
    return None
