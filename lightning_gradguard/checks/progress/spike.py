"""`gradient_spike`: a finite gradient far outside its recent range."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lightning_gradguard.finding import Finding
from lightning_gradguard.monitor.spikes import Spike
from lightning_gradguard.support import words
from lightning_gradguard.support.nested import arrays_in, batch_size
from lightning_gradguard.support.tensors import Summary, floats_of
from lightning_gradguard.trace.rows import rows_where

_OUTLIER = 50  # times the median row's largest magnitude


def finding_for(spike: Spike, index: int, largest: Sequence[str], loss: float | None, batch: Any) -> Finding:
    evidence: dict[str, Any] = {
        "norm": f"{spike.norm:.4g}, before clipping",
        "usual": f"median {spike.median:.4g} and peak {spike.peak:.4g} over {spike.steps} steps",
        "ratio": spike.norm / spike.median,
        "loss": loss,
    }
    name, values, rows = outlier_in(batch)
    if values is not None:
        evidence[name] = Summary.of(values).as_json()
    return Finding(
        "gradient_spike",
        "warning",
        f"the gradient norm is {spike.norm / spike.median:.3g} times its recent median",
        "look at this batch for a fill value or a wrong unit; if the data is sound, lower the learning rate or clip "
        'gradients; `action="skip"` with `skip_spikes=True` drops such steps',
        "observed",
        optimizer=index,
        parameters=tuple(largest),
        samples=rows,
        evidence=evidence,
        notes=(f"`{name}` is far larger in {words.rows(rows)} than in the others",) if rows else (),
    )


def outlier_in(batch: Any) -> tuple[str, Tensor | None, tuple[int, ...]]:
    """The first field in which a few rows dwarf the rest."""
    size = batch_size(batch)
    for name, field in arrays_in(batch):
        if size and isinstance(field, Tensor) and floats_of(field) is field and field.shape[:1] == (size,):
            peaks = field.detach().abs().nan_to_num(0, 0, 0).reshape(size, -1).amax(1).float()
            if peaks.median() > 0 and (rows := rows_where(peaks > _OUTLIER * peaks.median(), size)):
                return name, field, rows
    return "", None, ()
