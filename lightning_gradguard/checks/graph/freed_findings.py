"""The findings of `graph_freed`: backward ran into a graph that an earlier backward had freed."""

from __future__ import annotations

import dataclasses
from typing import Any

from lightning_gradguard.checks.nonfinite.value_findings import op_name
from lightning_gradguard.finding import Finding, Span
from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.source.stack import Locator
from lightning_gradguard.trace.graph import Pass, walk
from lightning_gradguard.trace.observer import Op

_SUMMARY = "backward ran into a graph that an earlier backward had freed"
_NOT_RETAIN = "`retain_graph=True` would only hide this"


def within_step(earlier: Pass, failing: Pass, shared: Any, maker: Op | None, locator: Locator) -> Finding:
    behind = {id(node.variable) for node in walk([shared]) if hasattr(node, "variable")}
    if not earlier.followed_by:
        help = (
            "add the losses and call backward once; if both passes are needed, give the first `retain_graph=True`, "
            "which is sound here because no weights change between them"
        )
    elif any(id(parameter) in behind for optimizer in earlier.followed_by for parameter in parameters_of(optimizer)):
        help = f"repeat the forward pass after the optimizer step; {_NOT_RETAIN}, as the graph holds the old weights"
    else:
        help = f"`.detach()` the shared tensor in the first loss, whose optimizer does not train it; {_NOT_RETAIN}"
    freed = locator.span(earlier.stack, "this backward frees the graph")
    spans = [
        *([freed] if freed is not None else []),
        *_shared(maker, locator),
        *locator.related(failing.stack, "this backward needs it again", "failed"),
    ]
    return _finding(spans, help, ())


def across_batches(name: str | None, earlier: Pass, maker: Op | None, locator: Locator) -> Finding:
    subject = "the tensor" if name is None else f"`{name}`"
    spans = [*_shared(maker, locator), *locator.related(earlier.stack, "the last batch's backward freed it", "freed")]
    help = f"detach {subject} before the next batch uses it; {_NOT_RETAIN}, and grow the graph with every batch"
    return _finding(spans, help, (f"{subject} is carried from one batch to the next with its graph",))


def made_outside(name: str, assignments: list[Span], used: tuple[Span, ...]) -> Finding:
    """Build the finding on an attribute computed before the step. Several ``assignments`` are only candidates."""
    made = [dataclasses.replace(span, label=f"`{name}` is assigned here", role="shared") for span in assignments]
    help = f"compute `{name}` inside every step if its parameters should train, or else detach it; {_NOT_RETAIN}"
    note = f"`{name}` was computed from trainable parameters once, before this step, and every batch shares its graph"
    finding = _finding([*made, *used], help, (note,))
    if len(made) == 1:
        return dataclasses.replace(finding, certainty="observed")
    return dataclasses.replace(finding, origin=None, related=(*made, *used), certainty="unlocated")


def unlocated(why: str) -> Finding:
    help = "look for a tensor that is kept from one backward to the next, and detach it or compute it anew"
    return Finding("graph_freed", "error", _SUMMARY, help, "unlocated", notes=(why,))


def _shared(maker: Op | None, locator: Locator) -> tuple[Span, ...]:
    if maker is None:
        return ()
    source, stack = maker.source
    return locator.related(stack, "both passes share this tensor", "shared", op=op_name(source.name))


def _finding(spans: list[Span], help: str, notes: tuple[str, ...]) -> Finding:
    blamable = bool(spans) and spans[0].role != "failed"
    return Finding(
        "graph_freed",
        "error",
        _SUMMARY,
        help,
        "reproduced" if blamable else "unlocated",
        origin=dataclasses.replace(spans[0], role="origin") if blamable else None,
        related=tuple(spans[1:] if blamable else spans),
        notes=notes,
    )
