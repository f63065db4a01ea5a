"""The budget for skipped steps, and their tally."""

from __future__ import annotations

import math
import shlex
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

from lightning_gradguard.finding import Finding
from lightning_gradguard.finding.text import cause, printable
from lightning_gradguard.options import Options
from lightning_gradguard.support import words

_LEAST_WINDOW, _LONGEST_WINDOW = 100, 10_000  # steps over which a share is taken
_MOST_CAUSES = 20


def _window(share: float) -> int:
    """Return the number of steps over which a share is measured: enough for the share to allow one skip."""
    return min(max(_LEAST_WINDOW, math.ceil(1 / share)), _LONGEST_WINDOW)


class Skips:
    """Counts skipped steps by cause. ``shares`` are the values of `max_skip_share` that it will be asked about."""

    def __init__(self, shares: Sequence[float]) -> None:
        self.by_cause: Counter[str] = Counter()
        self.by_scaler_too = 0  # steps that the scaler and the guard each count as theirs
        self._recent: deque[bool] = deque(maxlen=max(map(_window, shares)))
        self._in_a_row = 0
        self.clean = 0  # the updates that have been applied since `_recent` was brought up to date

    @property
    def total(self) -> int:
        return self.by_cause.total()

    def refusal(self, options: Options) -> str | None:
        """Return the reason why one more step may not be skipped, or None if it may."""
        self._catch_up()
        if self._in_a_row >= options.max_consecutive_skips:
            skipped = words.counted(self._in_a_row, "step")
            return f"{skipped} in a row had been skipped, the most that `max_consecutive_skips` allows"
        window = _window(options.max_skip_share)
        recent = sum(list(self._recent)[1 - window :])
        if recent + 1 > max(options.max_skip_share * window, 1):
            limit = f"`max_skip_share={options.max_skip_share:g}` allows in {window}"
            return (
                f"{recent} of the last {min(len(self._recent), window)} steps had been skipped, the most that {limit}"
            )
        return None

    def note_skip(self, finding: Finding, *, by_scaler_too: bool) -> None:
        self._catch_up()
        self._in_a_row += 1
        self._recent.append(True)
        self.by_scaler_too += by_scaler_too
        name = cause(finding)
        self.by_cause[name if name in self.by_cause or len(self.by_cause) < _MOST_CAUSES else "other causes"] += 1

    def summary(self, folder: str | None) -> str:
        lines = [f"  {count:>6}  {printable(name)}" for name, count in self.by_cause.most_common()]
        lines += [] if folder is None else [f"  by record: gradguard show {printable(shlex.quote(folder))}"]
        return "\n".join([f"gradguard: skipped {words.counted(self.total, 'optimizer step')}", *lines]) + "\n"

    def state_dict(self) -> dict[str, Any]:
        self._catch_up()
        skips = {"by_cause": dict(self.by_cause), "recent": list(self._recent), "in_a_row": self._in_a_row}
        return {"skips": skips, "both_skipped": self.by_scaler_too}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        skips, self.by_scaler_too = state["skips"], state["both_skipped"]
        self.by_cause, self._in_a_row = Counter(skips["by_cause"]), skips["in_a_row"]
        self._recent = deque(skips["recent"], maxlen=self._recent.maxlen)

    def _catch_up(self) -> None:
        if self.clean:
            self._recent.extend([False] * min(self.clean, _LONGEST_WINDOW))
            self._in_a_row = self.clean = 0
