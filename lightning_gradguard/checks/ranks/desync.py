"""`rank_desync`: the ranks are deadlocked, because they wait in different calls."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import socket
import threading
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.ranks import skipped_backward
from lightning_gradguard.checks.ranks.desync_findings import KIND, Account, finding_for
from lightning_gradguard.checks.ranks.stalls import Stalls
from lightning_gradguard.checks.roles import Check, Explainer, Findings
from lightning_gradguard.distributed import waits
from lightning_gradguard.distributed.deadlock import DeadlockVote
from lightning_gradguard.distributed.flight_recorder import FlightRecorder, Unfinished
from lightning_gradguard.distributed.waits import BACKWARD, LEFT, Wait
from lightning_gradguard.distributed.watchdog import Watchdog
from lightning_gradguard.finding import Finding
from lightning_gradguard.replay.step import Step
from lightning_gradguard.source.stack import Frame, Stack
from lightning_gradguard.source.syntax import call_naming
from lightning_gradguard.support import torch_private

_STALL = 1.0  # seconds
_SLACK = 5.0  # seconds to wait for a peer's account, beyond the time limit of its replay
_BROKEN = re.compile(r"gloo.*Connection (closed|reset) by peer")


class _Waiting(NamedTuple):
    """A wait of the training thread, as the watchdog first saw it."""

    wait: Wait
    stack: Stack = Stack()
    in_batch: bool = False
    metric: object = None  # that the thread was syncing
    begun_at: Unfinished | None = None  # the collective, if the thread has gone on from its call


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
        self._recorder = FlightRecorder()
        self._longest_stall = self._stalled = 0.0  # seconds: of those that have ended, and of this one
        self._waiting: _Waiting | None = None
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
        self._stalls.has_ended = True
        with contextlib.suppress(RuntimeError):  # the store's host has gone
            wait = Wait.now(self._peers.rank, LEFT)
            if self._vote.leave(wait):
                self._accounts.post(f"{wait.rank} {LEFT}", self._account(_Waiting(wait), may_replay=False).to_json())
        return None

    def explain(self, error: Exception, step: Step | None) -> Finding | None:
        if (finding := self._explain()) is not None:
            # The error is only what the abort did to a collective, so it makes way for the guard's own.
            self._peers.cancel_failure()
            self._reporter.stop(finding)
        return self._explain_departure(error) if _BROKEN.search(str(error)) else None

    def leave_job(self) -> None:
        self._stop_watching()
        self._step = self._last_idle = None

    def _stop_watching(self) -> None:
        if self._watchdog is not None:
            self._watchdog.stop()

    def _progress(self) -> object:
        return self._begun, self._ended, self._peers.exchanges, self._peers.collectives_begun()

    def _on_progress(self) -> None:
        self._longest_stall = max(self._longest_stall, self._stalled)
        self._withdraw()

    def _withdraw(self) -> None:
        if self._agreed() is None:  # else it was a peer's abort that moved this rank
            self._vote.withdraw()
            self._waiting = None

    def _on_stall(self, stalled: float) -> bool:
        """Vote on a deadlock, on the watchdog's thread. Return whether the watchdog's work is done."""
        # Reading the record takes time, which a job whose every step is slow must not pay again and again.
        self._stalled, is_unusual = stalled, stalled > 2 * self._longest_stall
        unfinished = self._recorder.unfinished() if is_unusual else []
        self._stalls.on_stall(self._thread, self._callers, stalled, is_behind=bool(unfinished))
        wait = self._wait(stalled, unfinished)
        if wait is None or (self._waiting is not None and self._waiting.wait != wait):
            self._withdraw()
            return False
        if self._waiting is None:
            stack, metric = waits.stack_of(self._thread, self._callers), waits.metric_in(self._thread)
            begun_at = None if wait.is_blocked else unfinished[0]
            self._waiting = _Waiting(wait, stack, self._begun > self._ended, metric, begun_at)
        if (pair := self._vote.cast(wait)) is None:
            return False
        if self._policy.options(KIND).action == "warn":
            self._reporter.report(self._finding(pair, may_replay=False))
        else:
            self._deadlock = pair
            self._peers.abort()
        return True

    def _wait(self, stalled: float, unfinished: list[Unfinished]) -> Wait | None:
        call = waits.blocking_call(self._thread, stalled)
        if call is not None and (call[0] != BACKWARD or self._is_reducing):  # a slow op may look just the same
            return Wait.now(self._peers.rank, *call, unfinished)
        return Wait.now(self._peers.rank, waits.name_of(unfinished[0]), None, unfinished) if unfinished else None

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
        stack = Stack.of_error(error)
        with contextlib.suppress(RuntimeError):
            wait, left = Wait.now(self._peers.rank, waits.failed_call(stack)), self._vote.first_to_leave()
            if (
                left is not None
                and left.rank != wait.rank
                and any(wait.begun.get(group, 0) > count for group, count in left.begun.items())
            ):
                self._stop_watching()
                self._waiting = _Waiting(wait, stack, self._begun > self._ended)
                return self._finding((left, wait), may_replay=False)
        return None

    def _finding(self, pair: tuple[Wait, Wait], *, may_replay: bool) -> Finding:
        accounts = {wait.rank: Account(wait) for wait in pair}
        with contextlib.suppress(RuntimeError):
            if (rank := self._peers.rank) in accounts and self._waiting is not None:
                accounts[rank] = self._account(self._waiting, may_replay=may_replay)
                self._accounts.post(f"{rank} {self._waiting.wait.what}", accounts[rank].to_json())
            for peer in accounts.keys() - {rank}:
                key = f"{peer} {accounts[peer].wait.what}"
                text = self._accounts.await_value(key, self._policy.options(KIND).time_limit + _SLACK)
                accounts[peer] = accounts[peer] if text is None else Account.from_json(text)
        one, other = accounts.values()
        return finding_for(one, other, self._peers.world_size)

    def _account(self, waiting: _Waiting, *, may_replay: bool) -> Account:
        (wait, stack, in_batch, metric, begun_at), context = waiting, self._context
        step, idle = self._step, self._last_idle
        if begun_at is not None and begun_at.lines:
            stack = self._stack_at(begun_at)
        hooks = context.reporter.supervisor.attempt(self.name, context.host.synced_logs) or {}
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
            metric is not None,
            context.module_index.name_of(metric) if isinstance(metric, nn.Module) else None,
            {name: call_naming(hook, name) for name, hook in hooks.items()},
        )

    def _stack_at(self, collective: Unfinished) -> Stack:
        """Rebuild the part of the stack at which a collective was begun that says who called it, and on which ranks."""
        outer = {(frame.code.co_filename, frame.position[0]) for frame in self._callers}
        owns = self._context.module_index.ownership.owns_file
        frames = (
            Frame.at(file, function, line)
            for file, function, line in collective.lines
            if (file, line) not in outer and (owns(file) or file.endswith(skipped_backward.RANK_ZERO))
        )
        return Stack(tuple(filter(None, frames)))


def _length_of(step: Step) -> int | None:
    with contextlib.suppress(Exception):  # an iterable dataset need not have one
        (draw,) = step.draws
        return len(draw.loader)
    return None
