"""What a rewind tells the user, and the notices on where it cannot work."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lightning_gradguard.checks.context import Context
from lightning_gradguard.finding import Finding, with_notes
from lightning_gradguard.kinds import REWIND
from lightning_gradguard.monitor.draws import Draw
from lightning_gradguard.records.lookup import all_records
from lightning_gradguard.support import words

_MOST_RECORDS = 1024


class Batch(NamedTuple):
    """A batch that has been trained on, by its dataset indices."""

    global_step: int
    draws: Sequence[Draw]


def why_never(context: Context, lacking_bytes: int | None) -> str | None:
    """Return why this fit cannot be rewound at all, or None if it can."""
    if not context.peers.in_agreement:
        return "the ranks cannot reach each other"
    if context.host.parallelism.fsdp1 is not None:
        return "FSDP1 keeps the weights where they cannot be put back"
    for engine in context.host.parallelism.engines:
        return f"{engine.name} keeps the weights where they cannot be put back"
    if lacking_bytes is not None:
        needed = f"{lacking_bytes / 2**30:.2g} GiB"
        return f"two copies of the state would take {needed}, over half of a rank's share of the free host memory"
    return None


def why_no_trials(context: Context) -> str | None:
    """Return why old weights cannot be tried on a batch in this fit, or None if they can."""
    if len(context.host.optimizers) > 1:
        return "with several optimizers a rising loss may be a success"
    return "a sharded step cannot be run again" if context.host.sharded else context.replayer.never


def notice(why: str, *, is_on: bool) -> str:
    effect = "acts only on a NaN, a divergence or a poisoned state" if is_on else "is off"
    return f"gradguard: `rewind=True` {effect}: {why}\n"


def finding_for(
    context: Context, to: int, why: str, passed: Sequence[Batch], rates: Mapping[int, float], caps: Mapping[int, float]
) -> Finding:
    """Build the finding on a rewind to the state before global step ``to``. ``rates`` are those that were in force."""
    moment, requested = context.host.moment(), context.policy.options(REWIND).record_fields
    start = max((batch.global_step + 1 for batch in passed), default=moment.global_step)
    changes = [
        f"{rate:.3g}" + (f", and from now on at most {caps[index]:.3g}" if index in caps else "")
        for index, rate in rates.items()
    ]
    records = all_records([draw for batch in passed for draw in batch.draws], requested, _MOST_RECORDS)
    finding = Finding(
        REWIND,
        "warning",
        f"the run is rewound from step {start} to step {to}: {why}",
        "if it happens again at other batches, lower the learning rate or clip gradients; if at the same ones, look "
        "at their records",
        "observed",
        records=records,
        evidence={
            "rewound": {
                "text": f"the updates of {words.counted(len(passed), 'batch')} are undone",
                "from": start,
                "to": to,
            },
            "rate": "; ".join(changes),
        },
        weights=f"weights, buffers, optimizer state and averages of the weights are those from before step {to}",
    )
    return moment._replace(global_step=start).stamp(finding)


def as_last(finding: Finding, most: int) -> Finding:
    note = f"the run stops here, since {most} rewinds have not cured it"
    return dataclasses.replace(with_notes(finding, note), severity="error")
