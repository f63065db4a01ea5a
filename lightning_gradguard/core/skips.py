"""The budget for skipped steps, and their tally."""

from __future__ import annotations

from collections import Counter, deque
from typing import Any

from lightning_gradguard.finding import Finding
from lightning_gradguard.options import Options
from lightning_gradguard.report.text import printable, short_path
from lightning_gradguard.support import words

_RECENT = 100  # steps over which the share is taken
_MOST_CAUSES = 20


class Skips:
    def __init__(self) -> None:
        self.by_cause: Counter[str] = Counter()
        self._recent: deque[bool] = deque(maxlen=_RECENT)
        self._in_a_row = 0

    @property
    def total(self) -> int:
        return self.by_cause.total()

    def note_clean_step(self) -> None:
        self._in_a_row = 0
        self._recent.append(False)

    def refusal(self, options: Options) -> str | None:
        """Why one more step may not be skipped, if it may not."""
        if self._in_a_row >= options.max_consecutive_skips:
            skipped = words.counted(self._in_a_row, "step")
            return f"{skipped} in a row had been skipped, the most that `max_consecutive_skips` allows"
        recent = sum(list(self._recent)[1 - _RECENT :])
        if recent + 1 > options.max_skip_share * _RECENT:
            limit = f"`max_skip_share={options.max_skip_share:g}` allows in {_RECENT}"
            return f"{recent} of the last {len(self._recent)} steps had been skipped, the most that {limit}"
        return None

    def note_skip(self, finding: Finding) -> None:
        origin = finding.origin
        place = f" at {short_path(origin.file)}:{origin.line}" if origin is not None and origin.file else ""
        cause = finding.kind + (place or (f" in {finding.evidence['field']}" if "field" in finding.evidence else ""))
        self.by_cause[cause if cause in self.by_cause or len(self.by_cause) < _MOST_CAUSES else "other causes"] += 1
        self._in_a_row += 1
        self._recent.append(True)

    def summary(self) -> str:
        lines = [f"  {count:>6}  {printable(cause)}" for cause, count in self.by_cause.most_common()]
        return "\n".join([f"gradguard: skipped {words.counted(self.total, 'optimizer step')}", *lines]) + "\n"

    def state_dict(self) -> dict[str, Any]:
        return {"by_cause": dict(self.by_cause), "recent": list(self._recent), "in_a_row": self._in_a_row}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.by_cause, self._in_a_row = Counter(state["by_cause"]), state["in_a_row"]
        self._recent = deque(state["recent"], maxlen=_RECENT)
