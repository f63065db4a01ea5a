"""The two roles in which code under `checks/` takes part in the decision on an update: `Rule` and `Restorer`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lightning_gradguard.finding import Finding
from lightning_gradguard.gate.numbers import Numbers
from lightning_gradguard.gate.update import Update
from lightning_gradguard.monitor.history import Event
from lightning_gradguard.replay.step import Step


@dataclass(frozen=True)
class Alarm:
    """A rule's objection to an update. All ranks raise the same one, since it follows from their summed numbers."""

    finding: Finding  # what those numbers say; it stands if a harmful alarm cannot be explained
    explain: Callable[[], Finding | None]  # this rank's account; None if there is nothing wrong after all
    harmful: bool = False
    signature: Hashable = None  # alarms that share one are not explained every time
    fingerprint: Callable[[], float] | None = None  # tells causes apart further, by a look into the batch
    mark: Event = "fault"
    # Whether the rule keeps back a finding on an update that goes ahead, to report it later or never.
    withholds: Callable[[Finding], bool] = lambda finding: False
    # For the list of skipped batches: a finding for each of this rank's that is to blame. It is given the job's
    # finding, and whether that is about this very update.
    itemize: Callable[[Finding, bool], list[Finding]] | None = None


class Part:
    """The base class of all checks. A method that raises causes one `internal_error` and a `reset`, and is retried."""

    name = "a check"  # as in "the guard could not finish ..."

    def reset(self) -> None:
        """Drop whatever a method that has raised may have left half done."""


class Rule(Part):
    """A check that tests each update's measurements before the update is applied."""

    width = 0  # how many numbers `measure` gives, the same on all ranks; with none it is not called
    is_measuring = True  # if False, those numbers are all taken as 0
    is_local = False  # those numbers are 0 unless something is wrong, and need not leave a rank with sound gradients
    tests_sound_updates = True  # if False, `test` sees only updates with a fault in their numbers

    def measure(self, update: Update) -> Sequence[float]:
        """Return the rule's own measurements, to be summed over the ranks."""
        return ()

    def test(self, update: Update, total: Numbers, sums: Sequence[float]) -> Alarm | None:
        """Return an `Alarm` if the numbers alone speak against an update. ``sums`` are `measure`'s, over all ranks."""

    def after_decision(self, finding: Finding | None, *, is_undone: bool) -> None:
        """Receive the result of any rule's alarm. ``finding`` is None if there was none, or if it is ignored."""


class Undoing(NamedTuple):
    """Steps whose update will not be applied."""

    steps: Sequence[Step]
    is_skip: bool  # they are given up and the run goes on; otherwise it stops, or a scaler has dropped the update
    spoiled_gradients: bool = False


class Restorer(Part):
    """A part that undoes what steps have done to one kind of state besides the weights."""

    saves = False  # whether `save` is called

    def save(self, step: Step) -> None:
        """Save what `restore` will need. This is called before each step."""

    def restore(self, undoing: Undoing) -> Iterable[str] | None:
        """Undo the steps. Return phrases for the finding that say what was done."""
