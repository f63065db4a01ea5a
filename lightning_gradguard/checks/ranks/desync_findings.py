"""The finding of `rank_desync`, built from the reports of two ranks that wait for different things."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from lightning_gradguard.distributed.waits import BACKWARD, LEFT, Wait
from lightning_gradguard.finding import Finding, Span
from lightning_gradguard.finding.advice import Advice
from lightning_gradguard.replay.replayable import Moment
from lightning_gradguard.support import words

KIND = "rank_desync"

_SKIP_HELP = Advice(
    "let all ranks decide together whether to skip, as by an `all_reduce` of the condition; or run the backward on "
    "every rank, with the loss multiplied by 0",
    "let all ranks decide together whether to skip, as with `self.trainer.strategy.reduce_boolean_decision`; or run "
    "the backward on every rank, with the loss multiplied by 0",
)
_SAME_LENGTH = "give every rank the same number of batches: use `DistributedSampler`, cut the shards to the shortest"
_LOADER_HELP = Advice(
    f"{_SAME_LENGTH}, or train inside DDP's `join()`", f"{_SAME_LENGTH}, or set `limit_train_batches`"
)
_STOP = "and let all ranks decide together when to stop"
_ENDED_HELP = Advice(f"{_LOADER_HELP}; {_STOP}", f"{_LOADER_HELP.lightning}; {_STOP}")
_ALONE_HELP = Advice(
    "make this call on every rank, and put only what follows under the condition",
    "make this call on every rank, and put only what follows under the condition; to log on one rank, pass "
    "`rank_zero_only=True` and no `sync_dist`",
)
_HELP = "every rank must run the same backwards and collectives in the same order; look for what only some ranks do"


@dataclass(frozen=True)
class Account:
    """One rank's report of where it waits and how it got there. If the rank sent none, only ``wait`` is known."""

    wait: Wait
    host: str = ""
    moment: Moment | None = None  # of its latest batch
    batches: int | None = None  # that it has begun in this fit
    length: int | None = None  # of its loader
    in_batch: bool = False
    place: Span | None = None  # the user's line that waits
    is_conditional: bool = False  # that line is under a condition that may differ by rank
    idle: int = 0  # batches in which it ran no backward
    last_idle: Moment | None = None
    detour: Span | None = None  # how it did so in that one
    is_syncing: bool = False  # it waits inside a metric
    metric: str | None = None  # the model's name for that one
    logs: dict[str, Span | None] = field(default_factory=dict)  # the names that it logs with a sync, and where

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: bytes) -> Account:
        fields: dict[str, Any] = json.loads(text)
        for name in ("place", "detour"):
            fields[name] = _span_from(fields[name])
        fields["logs"] = {name: _span_from(span) for name, span in fields["logs"].items()}
        for name in ("moment", "last_idle"):
            fields[name] = fields[name] and Moment(*fields[name])
        fields["wait"] = Wait(*fields["wait"])
        return cls(**fields)

    @property
    def whereabouts(self) -> str:
        rank, what = self.wait.rank, self.wait.what
        text = f"rank {rank} has ended its fit" if what == LEFT else f"rank {rank} waits in `{what}`"
        if self.metric is not None:
            text += f" to sync `{self.metric}`"
        if self.place is not None and what != LEFT:
            text += f", called from `{self.place.function}`"
        if self.moment is not None:
            text += f", {'in' if self.in_batch else 'after'} batch {self.moment.batch_idx} of epoch {self.moment.epoch}"
        return text


def _span_from(fields: dict[str, Any] | None) -> Span | None:
    return None if fields is None else dataclasses.replace(Span(**fields), source=tuple(fields["source"]))


def finding_for(one: Account, other: Account, world_size: int) -> Finding:
    """Build the finding on a deadlock between two ranks. It comes out the same on every rank."""
    odd, summary, help, origin, moment = _cause(one, other)
    places = (
        dataclasses.replace(account.place, role="waiting", label=f"rank {account.wait.rank} waits here")
        for account in (one, other)
        if account.place is not None and (origin is None or account is not odd or origin.line != account.place.line)
    )
    finding = Finding(
        KIND,
        "error",
        summary,
        help,
        "unlocated" if help == _HELP else "reproduced" if origin is not None and help == _SKIP_HELP else "observed",
        rank=odd.wait.rank,
        world_size=world_size,
        host=odd.host or "unknown",
        origin=origin,
        related=tuple(places),
        notes=(one.whereabouts, other.whereabouts, "neither can go on without the other"),
        evidence={"waits": {str(account.wait.rank): account.wait.what for account in (one, other)}},
    )
    return finding if moment is None else moment.stamp(finding)


def _cause(one: Account, other: Account) -> tuple[Account, str, str, Span | None, Moment | None]:
    """Return the account of the rank to blame, a summary, the help, the source line and the batch of the fault."""
    orders = [(one, other), (other, one)] if one.moment and other.moment else []
    for odd, peer in orders:
        is_peers_turn = peer.in_batch or peer.batches == odd.batches
        if _skipped_alone(odd, peer) and is_peers_turn and odd.last_idle is not None:
            summary = f"rank {odd.wait.rank} skipped a backward that rank {peer.wait.rank} did not"
            return odd, summary, _SKIP_HELP, odd.detour, odd.last_idle
    for odd, peer in orders:
        # Syncs pair up by their order, so the one that is left waiting need not be the one too many.
        extra = [name for name in odd.logs if name not in peer.logs]
        if extra and odd.is_syncing and _is_not_behind(peer, odd) and not odd.is_conditional:
            span = odd.logs[extra[0]]
            origin = span and dataclasses.replace(span, label=f"rank {peer.wait.rank} does not log this")
            summary = f"rank {odd.wait.rank} syncs the metric `{extra[0]}`, and rank {peer.wait.rank} does not"
            return odd, summary, _ALONE_HELP, origin, odd.moment
    for odd, peer in orders:
        if peer.wait.what == LEFT and not odd.is_conditional:
            ended = f"rank {peer.wait.rank} has ended its fit after {words.counted(peer.batches or 0, 'batch')}"
            return odd, f"{ended}, and rank {odd.wait.rank} has not", _ENDED_HELP, None, odd.moment
        if _has_run_out(peer) and (odd.length or 0) > (peer.length or 0):
            lengths = f"{odd.length} batches and rank {peer.wait.rank}'s has {peer.length}"
            return odd, f"rank {odd.wait.rank}'s loader has {lengths}", _LOADER_HELP, None, odd.moment
    for odd, peer in orders:
        if odd.is_conditional and odd.place is not None and not peer.is_conditional:
            origin = dataclasses.replace(odd.place, label=f"rank {peer.wait.rank} does not make this call")
            summary = f"rank {odd.wait.rank} has entered `{odd.wait.what}`, and rank {peer.wait.rank} has not"
            if odd.metric is not None:
                summary = f"rank {odd.wait.rank} syncs the metric `{odd.metric}`, and rank {peer.wait.rank} does not"
            return odd, summary, _ALONE_HELP, origin, odd.moment
    odd = other if one.wait.what in (BACKWARD, LEFT) and other.wait.what != LEFT else one
    summary = f"ranks {one.wait.rank} and {other.wait.rank} wait for each other in different places"
    return odd, summary, _HELP, None, odd.moment


def _skipped_alone(odd: Account, peer: Account) -> bool:
    """Return whether ``odd`` skipped a backward that ``peer`` did not.

    A peer that waits under a condition in the same batch may have been about to skip it too.
    """
    is_undecided = peer.in_batch and peer.batches == odd.batches and peer.is_conditional
    return odd.idle > peer.idle and not is_undecided


def _is_not_behind(peer: Account, odd: Account) -> bool:
    """Return whether ``peer`` has passed the point at which ``odd`` logged, so that it will not log the same."""
    is_in_step = peer.wait.what == LEFT or peer.length == odd.length
    return is_in_step and (peer.batches or 0) >= (odd.batches or 0)


def _has_run_out(account: Account) -> bool:
    return account.moment is not None and account.moment.batch_idx + 1 == account.length and not account.in_batch
