"""Tracking where each non-finite element came from.

Every NaN and infinity carries a label that names its cause, and labels follow the data element by element. So a value
that is masked away takes its label with it, and the label that reaches the loss names the op that is really at fault.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_gradguard.support.tensors import Summary, all_finite, floats_of, tensors_in, values_of
from lightning_gradguard.trace import uninitialised
from lightning_gradguard.trace.hazards import Hazard, hazard_of
from lightning_gradguard.trace.observer import Observer, Op, OpCall
from lightning_gradguard.trace.places import Place, Places
from lightning_gradguard.trace.reach import Reach
from lightning_gradguard.trace.rows import Rows
from lightning_gradguard.trace.taints import Taint, Taints, covers_storage

_MOST_CAUSES = 2**15 - 1  # labels are int16
_MOST_RIVALS = 4  # the most causes for which one op is run again


@dataclass(eq=False)
class Cause:
    """The point at which some values stopped being finite.

    ``computed``: an op made them. ``written``: the program asked for them, as in `masked_fill(mask, -inf)`.
    ``found``: they were there before the step. ``received``: another rank sent them. ``allocated``: they lay in
    memory that nothing has filled.
    """

    how: Literal["computed", "written", "found", "received", "allocated"]
    values: Summary
    op: Op | None = None
    place: Place | None = None
    # A deliberate infinity. It is blamed only for reaching the loss as it is; an op that makes NaN of it takes over.
    is_mask: bool = False
    mask: Cause | None = None
    hazard: Hazard | None = None
    operands: tuple[Summary, ...] = ()
    rows: tuple[int, ...] = ()
    fields: frozenset[str] = frozenset()  # of the batch, that went into the op
    path: list[Op] = field(default_factory=list)  # the ops that passed it on


class Provenance(Observer):
    """Labels each non-finite element with its `Cause`, and passes the labels on from op to op."""

    def __init__(self, places: Places, rows: Rows) -> None:
        self._places, self._rows = places, rows
        self._causes: list[Cause] = []
        self._taints = Taints()
        self._hazards: dict[int, Hazard] = {}
        self._before: dict[int, Tensor] = {}  # what the running op is about to overwrite
        self.sent: Cause | None = None  # of the first non-finite gradient that was reduced and scattered
        self._contributed: Cause | None = None  # of what this rank brings to the running collective
        self._escaped: int | None = None  # the label of the last NaN that left as a Python number

    def cause_of(self, *tensors: Tensor) -> Cause | None:
        """Return the earliest cause of these tensors' non-finite elements, or None. Deliberate masks rank last."""
        bad = [(t, values) for t in tensors if (values := floats_of(t)) is not None and not all_finite(values)]
        labels = [label for t, values in bad for label in self._elements_by_label(_memory_of(t), values)]
        return self._causes[min(labels, key=self._precedence)] if labels else None

    def writer_of(self, tensor: Tensor) -> Op | None:
        """Return the op that first put a non-finite value into this tensor's memory, or None."""
        taint = self._taints.of(tensor)
        return None if taint is None else taint.writer

    def before_op(self, call: OpCall) -> None:
        if call.signature.is_view:
            return
        if call.signature.is_collective:
            # Those of `c10d` take their outputs first, unless they work in place.
            contributed = list(tensors_in(call.args[1:] if call.signature.namespace == "c10d" else call.args[:1]))
            self._contributed = self.cause_of(*(contributed or call.inputs))
            if "reduce_scatter" in call.op.name:
                self.sent = self.sent or self._contributed
        if call.op.node is None and (hazard := hazard_of(call.op.name, call.args, self._rows)) is not None:
            self._hazards[call.op.index] = hazard
        written = (tensor for tensor in (*call.written, *call.statistics) if floats_of(tensor) is not None)
        self._before = {id(tensor): tensor.clone() for tensor in written}

    def after_op(self, call: OpCall) -> None:
        if call.signature.is_view:
            return
        before, self._before = self._before, {}
        if isinstance(call.result, float) and math.isnan(call.result) and call.inputs:
            self._escaped = min(self._elements_by_label(call.inputs[0], call.inputs[0]), default=None)
        bad = [t for t in call.outputs if (values := floats_of(t)) is not None and not all_finite(values)]
        if call.signature.is_collective:
            self._receive(call)
        elif call.op.name == "lift_fresh" and bad:
            self._lift(call, bad[0])
        elif call.op.name in uninitialised.ALLOCATIONS and bad:
            self._allocate(call, bad[0])
        elif bad:
            self._attribute(call, bad, before)

    def _attribute(self, call: OpCall, bad: list[Tensor], before: dict[int, Tensor]) -> None:
        """Label each non-finite element of an op's outputs, with an input's label or with a new cause."""
        sources: dict[int, dict[int, Tensor]] = {}  # for each label: for each input, the elements that carry it
        for tensor in _read_by(call):
            earlier = floats_of(before.get(id(tensor), tensor))
            if earlier is not None and not all_finite(earlier):
                for label, elements in self._elements_by_label(_memory_of(tensor), earlier).items():
                    sources.setdefault(label, {})[id(tensor)] = elements
        ranked = sorted(sources, key=self._precedence)
        reach = Reach(call, before, sources)
        for output in bad:
            values = floats_of(output)
            assert values is not None
            shares = self._share_out(output, values, ranked, reach)
            labelled = []
            for inherited, elements in shares:
                label = self._begin(call, values, elements, before) if inherited is None else inherited
                if inherited is not None and self._causes[label].is_mask:
                    label = self._follow_mask(call, label, values, elements, before)
                if call.op not in (path := self._causes[label].path)[-1:]:
                    path.append(call.op)
                labelled.append((label, elements))
            self._taints.write(_memory_of(output), labelled, call.op)

    def _share_out(
        self, output: Tensor, values: Tensor, ranked: list[int], reach: Reach
    ) -> list[tuple[int | None, Tensor]]:
        """Split an output's non-finite elements among its inputs' labels. None labels those that the op created."""
        left = ~values.isfinite()
        if not ranked:
            return [(None, left)]
        shares: list[tuple[int | None, Tensor]] = []

        def claim(label: int | None, elements: Tensor | None) -> None:
            nonlocal left
            if elements is not None and (taken := left & elements).any():
                shares.append((label, taken))
                left = left & ~taken

        claim(None, reach.of_op_itself(output))
        if len(ranked) > 1:
            masks = [label for label in ranked if self._causes[label].is_mask]
            for label in [label for label in ranked if label not in masks][:_MOST_RIVALS]:
                claim(label, reach.of_labels(output, [label]) if left.any() else None)
            if masks and len(masks) < len(ranked) and left.any():
                claim(masks[0], reach.of_labels(output, masks))
        claim(ranked[0], left)
        return shares

    def _begin(self, call: OpCall, values: Tensor, elements: Tensor, before: dict[int, Tensor]) -> int:
        """Add a cause for non-finite elements that no input explains, and return its label."""
        literals = [v for v in (*call.args, *call.kwargs.values()) if isinstance(v, float) and not math.isfinite(v)]
        made_nan = bool(values[elements].isnan().any())
        if any(math.isnan(literal) for literal in literals) and self._escaped is not None:
            return self._escaped
        cause = self._computed(call, values, elements, before)
        if call.op.node is None and literals and made_nan == any(math.isnan(literal) for literal in literals):
            cause.how, cause.is_mask = "written", not made_nan
        elif call.op.node is None and values.numel() > 1 and _is_additive_mask(values):
            cause.is_mask = True  # such as the log of a 0/1 mask, or the lowest float cast to half
        return self._add(cause)

    def _follow_mask(
        self, call: OpCall, label: int, values: Tensor, elements: Tensor, before: dict[int, Tensor]
    ) -> int:
        """Return the label for elements that come from a deliberate infinity: a new one if this op misused it."""
        mask, carried = self._causes[label], values[elements]
        if carried.isnan().any():
            if mask.how == "computed" and mask.mask is None and "softmax" not in call.op.name:
                mask.is_mask = False  # it only looked like one: a mask goes into a softmax
                return label
            cause = self._computed(call, values, elements, before)
        else:
            # Still infinite. Should it reach the loss so, the op to name is the one that stopped using it as a mask.
            had_negative = bool(mask.values.negative_inf)
            flipped = not values.is_complex() and bool((carried < 0).any()) != had_negative
            fills_output = bool(elements.all()) and mask.mask is None
            spent = mask.mask is not None and mask.values.nonfinite == mask.values.size
            if (mask.how == "computed" and mask.mask is None) or spent or not (flipped or fills_output):
                return label
            cause = self._computed(call, values, elements, before)
            cause.is_mask = True
        cause.mask = mask.mask or mask
        return self._add(cause)

    def _computed(self, call: OpCall, values: Tensor, elements: Tensor, before: dict[int, Tensor]) -> Cause:
        hazard = self._hazards.get(call.op.source[0].index)
        operands = [values_of(before.get(id(tensor), tensor)) for tensor in _read_by(call)[:3]]
        return Cause(
            "computed",
            Summary.of(values),
            call.op,
            hazard=None if call.op.custom_node else hazard,
            operands=tuple(Summary.of(operand) for operand in operands if operand is not None),
            rows=self._rows.of(values, elements) or (hazard.rows if hazard else ()),
            fields=self._rows.fields_behind(call.op.source[0]),
        )

    def _lift(self, call: OpCall, tensor: Tensor) -> None:
        """Label the non-finite values of a tensor that was just made from Python or NumPy data."""
        summary = Summary.of(tensor)
        if self._places.of(tensor) is not None:
            return
        if summary.nan and self._escaped is not None:
            label = self._escaped
        else:
            deliberate = not summary.nan and (not summary.positive_inf or not tensor.ndim)
            label = self._add(Cause("written", summary, call.op, is_mask=deliberate))
        self._taints.write(tensor, [(label, ~tensor.isfinite())], call.op)

    def _allocate(self, call: OpCall, values: Tensor) -> None:
        if values.element_size() == 1:  # float8 has no NaN to spare for a mark, and new memory may as well be zero
            values.view(torch.uint8).zero_()
            return
        uninitialised.mark(values)
        label = self._add(Cause("allocated", Summary.of(values), call.op))
        self._taints.replace(values, Taint(label, call.op, unfilled=True))

    def _receive(self, call: OpCall) -> None:
        """Label a collective's non-finite results. If this rank contributed none, they came from another rank."""
        own, self._contributed = self._contributed, None
        if own is not None and own.how == "allocated":
            own = None  # the target of a broadcast
        for values in (values for tensor in (*call.inputs, *call.outputs) if (values := floats_of(tensor)) is not None):
            taint = self._taints.of(values)
            if not all_finite(values) and (own is None or taint is None or taint.unfilled):
                label = self._causes.index(own) if own else self._add(Cause("received", Summary.of(values), call.op))
                self._taints.write(values, [(label, ~values.isfinite())], call.op)

    def _elements_by_label(self, tensor: Tensor, values: Tensor) -> dict[int, Tensor]:
        """Group the non-finite elements of ``values``, which are or were those of ``tensor``, by their label."""
        elements = ~values.isfinite()
        if (taint := self._taints.of(tensor)) is not None:
            groups = taint.split(tensor, elements)
            if not (taint.unfilled and taint.label in groups) or uninitialised.is_untouched(
                values[groups[taint.label]]
            ):
                return groups
        # One slice says little about whether its owner is a mask.
        place, owner = self._places.of(tensor), self._places.owner_of(tensor)
        summary = Summary.of(owner if owner is not None and values is tensor else values)
        label = self._add(Cause("found", summary, place=place, is_mask=_looks_deliberate(summary, place)))
        if values is not tensor or covers_storage(tensor) or place is None or place.role != "batch field":
            self._taints.replace(tensor, Taint(label, None))  # batch fields may be slices of one table
        return {label: elements}

    def _add(self, cause: Cause) -> int:
        if len(self._causes) >= _MOST_CAUSES:
            raise OverflowError("the step makes too many distinct non-finite values to follow")
        self._causes.append(cause)
        return len(self._causes) - 1

    def _precedence(self, label: int) -> tuple[bool, bool, int]:
        cause = self._causes[label]
        return cause.is_mask, cause.how == "received", label


def _memory_of(tensor: Tensor) -> Tensor:
    """Return the tensor whose storage the labels are keyed by. `floats_of` would give only a copy for float8."""
    values = values_of(tensor)
    return tensor if values is None else values


def _read_by(call: OpCall) -> list[Tensor]:
    """Return the inputs whose values the op reads: not `out=`, a copy's target or the template of `empty_like`."""
    name = call.op.name
    if name.endswith("_like") or name.startswith("new_"):
        return []
    unread = call.written if name in ("copy_", "fill_", "zero_") or not name.endswith("_") else []
    # Attention kernels keep this for their own backward, and pad it with infinities.
    unread = [*unread, call.argument("logsumexp")]
    return [tensor for tensor in call.inputs if not any(tensor is other for other in unread)]


def _is_additive_mask(values: Tensor) -> bool:
    summary = Summary.of(values)
    return summary.nonfinite == summary.negative_inf and summary.lowest == summary.highest == 0


def _looks_deliberate(values: Summary, place: Any) -> bool:
    """Return whether infinities that the step did not compute look like a mask or an initial minimum or maximum."""
    if values.nan:
        return False
    if place is not None and place.role == "batch field":
        return not values.positive_inf and values.lowest == values.highest == 0
    return not values.positive_inf or (values.lowest == values.highest and getattr(place, "role", "") != "parameter")
