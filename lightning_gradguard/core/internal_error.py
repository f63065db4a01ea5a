"""`internal_error`: the guard could not do part of its job."""

from __future__ import annotations

import traceback

from lightning_gradguard.finding import Finding
from lightning_gradguard.support import words


def finding_for(check: str, error: BaseException) -> Finding:
    return Finding(
        "internal_error",
        "warning",
        f"the guard could not finish {check}: {type(error).__name__}: {words.first_line(error)}",
        "training goes on under the checks that still work; if the cause is not the machine's, please report it with "
        "this finding.json",
        "observed",
        evidence={"check": check, "traceback": traceback.format_exception(error)[-12:]},
    )
