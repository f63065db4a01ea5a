"""The table of the kinds of finding. Each kind is documented in `report/kinds/<name>.md`."""

from __future__ import annotations

from typing import Literal, NamedTuple

Family = Literal["nonfinite", "autograd", "scaler", "guard"]
Severity = Literal["info", "warning", "error"]


class Kind(NamedTuple):
    """The properties of a kind of finding that decide which guard reports it and how the guard can respond."""

    family: Family  # which callback reports it
    severity: Severity  # the highest that it can have
    # Whether dropping the update cures it: "unless stored" if no weight holds it yet, "on request" with `skip_spikes`.
    cured_by_skip: Literal["yes", "no", "unless stored", "on request"]


INTERNAL, REWIND = "internal_error", "rewind"

KINDS = {
    "nonfinite_input": Kind("nonfinite", "error", "yes"),
    "nonfinite_forward": Kind("nonfinite", "error", "yes"),
    "nonfinite_backward": Kind("nonfinite", "error", "yes"),
    "nonfinite_state": Kind("nonfinite", "error", "unless stored"),
    "gradient_spike": Kind("nonfinite", "warning", "on request"),
    "invalid_input": Kind("nonfinite", "error", "no"),
    "odd_batch": Kind("nonfinite", "error", "no"),
    "inplace_conflict": Kind("autograd", "error", "no"),
    "graph_cut": Kind("autograd", "error", "no"),
    "graph_freed": Kind("autograd", "error", "no"),
    "unused_parameters": Kind("autograd", "error", "no"),
    "unoptimized_parameters": Kind("autograd", "warning", "no"),
    "optimizer_without_gradients": Kind("scaler", "error", "no"),
    "scaler_misuse": Kind("scaler", "error", "no"),
    "scale_collapse": Kind("scaler", "error", "no"),
    "divergence": Kind("nonfinite", "error", "no"),
    REWIND: Kind("nonfinite", "error", "no"),
    "nonfinite_validation": Kind("nonfinite", "warning", "no"),
    "zero_gradient": Kind("autograd", "warning", "no"),
    "stalled_update": Kind("autograd", "warning", "no"),
    "stale_gradient": Kind("autograd", "warning", "no"),
    "graph_leak": Kind("autograd", "warning", "no"),
    "eval_mode_training": Kind("autograd", "warning", "no"),
    "loss_input_mismatch": Kind("autograd", "warning", "no"),
    "train_mode_evaluation": Kind("autograd", "warning", "no"),
    "validation_overlap": Kind("autograd", "warning", "no"),
    "resume_mismatch": Kind("autograd", "warning", "no"),
    "inference_tensor": Kind("autograd", "error", "no"),
    "reduction_conflict": Kind("autograd", "error", "no"),
    "replica_drift": Kind("autograd", "warning", "no"),
    "duplicate_data": Kind("autograd", "warning", "no"),
    "rank_desync": Kind("autograd", "error", "no"),
    INTERNAL: Kind("guard", "warning", "no"),
}

# The kinds that a non-finite loss or gradient can turn out to be.
VALUE_KINDS = tuple(name for name, kind in KINDS.items() if (kind.family, kind.cured_by_skip) == ("nonfinite", "yes"))

# Those kinds, and the one for non-finite values that have reached stored state.
NONFINITE_KINDS = (*VALUE_KINDS, "nonfinite_state")
# Their causes lie outside the step, so no repro could show a cure.
WITHOUT_REPRO = ("odd_batch", INTERNAL)
# No single training step shows their warnings, so a repro of one would pass.
SILENT_KINDS = (
    "divergence",
    REWIND,
    "nonfinite_validation",
    "zero_gradient",
    "stalled_update",
    "stale_gradient",
    "graph_leak",
    "eval_mode_training",
    "loss_input_mismatch",
    "train_mode_evaluation",
    "validation_overlap",
    "resume_mismatch",
    "replica_drift",
    "duplicate_data",
)


def kinds_in(*families: Family) -> tuple[str, ...]:
    return tuple(name for name, kind in KINDS.items() if kind.family in families)
