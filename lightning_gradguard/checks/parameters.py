"""`unused_parameters` and `unoptimized_parameters`: parameters that one half of training does not know about."""

from __future__ import annotations

from collections.abc import Sequence

from lightning_gradguard.checks.graph.cut_findings import ignore_entries
from lightning_gradguard.finding import Finding
from lightning_gradguard.support import words


def unused(names: Sequence[str]) -> Finding:
    return Finding(
        "unused_parameters",
        "error",
        f"{words.counted(len(names), 'trainable parameter')} took no part in the loss, and DDP waits for all of them",
        "freeze what never trains with `requires_grad_(False)`; if a part is only idle on some batches, keep it in "
        'the loss with a zero weight, or use `strategy="ddp_find_unused_parameters_true"`',
        "observed",
        parameters=tuple(names),
        notes=("this rank's gradients were never reduced, so the job would hang or fail on the next batch",),
    )


def unoptimized(names: Sequence[str], *, in_eval_mode: bool) -> Finding:
    entries = ", ".join(f'"{entry}"' for entry in ignore_entries("unoptimized_parameters", names))
    return Finding(
        "unoptimized_parameters",
        "info" if in_eval_mode else "warning",
        f"gradients reach {words.counted(len(names), 'parameter')} that no optimizer holds",
        "add them in `configure_optimizers`; if they should stay fixed, `requires_grad_(False)` saves their gradients' "
        "time and memory",
        "observed",
        parameters=tuple(names),
        notes=("their values have not changed", f"if this is meant: `ignore=[{entries}]`"),
    )
