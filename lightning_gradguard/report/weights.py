"""The sentence with which a finding says what became of the weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from lightning_gradguard.finding import FIRST_SIGN, POISONED, Finding
from lightning_gradguard.monitor.weights import WeightsState
from lightning_gradguard.support import words


def with_state(finding: Finding, state: WeightsState, outcome: Sequence[str], *, is_untouched: bool) -> Finding:
    """Fill in ``finding.weights``. ``outcome`` says what was done; ``is_untouched``, that no update was applied."""
    signs = state.suspect_since, finding.evidence.get(FIRST_SIGN, {}).get("global_step")
    since, text = min((step for step in signs if step is not None), default=None), "; ".join(outcome)
    if state.values == "poisoned" and state.buffers:
        text = "; ".join([f"poisoned: the weights are finite, but not {words.names(state.buffers, most=3)}", *outcome])
    elif state.values == "poisoned":
        text = POISONED
    elif state.values == "finite":
        verdict = "intact" if is_untouched else "finite"
        verdict = verdict if since is None else f"finite, but not to be trusted since step {since}"
        text = ": ".join(filter(None, [f"weights are {verdict}", text]))
    elif since is not None:
        text = ": ".join(filter(None, [f"weights are not to be trusted since step {since}", text]))
    return dataclasses.replace(finding, weights=text)
