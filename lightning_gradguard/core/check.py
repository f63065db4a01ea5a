"""What a family of faults plugs in to: the events of a fit, and the alarm that holds up an update."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_gradguard.core.evaluation import Evaluation
from lightning_gradguard.core.symptoms import Symptoms
from lightning_gradguard.core.update import PendingUpdate
from lightning_gradguard.finding import Finding
from lightning_gradguard.monitor.history import Entry, Event
from lightning_gradguard.replay.step import Step
from lightning_gradguard.trace.stack import Stack

Findings = Iterable[Finding] | None


@dataclass(frozen=True)
class Alarm:
    """A doubt about an update that all ranks share, since it follows from their summed numbers."""

    finding: Finding  # what those numbers say; it stands if a harmful alarm cannot be explained
    explain: Callable[[], Finding | None]  # this rank's account; None if there is nothing wrong after all
    harmful: bool = False
    signature: Hashable = None  # alarms that share one are not explained every time
    fingerprint: Callable[[], float] | None = None  # tells causes apart further, by a look into the batch
    mark: Event = "fault"
    # Whether the check keeps back a finding on an update that goes ahead, to report it later or never.
    withholds: Callable[[Finding], bool] = lambda finding: False
    # For the list of skipped batches: a finding for each of this rank's that is to blame. It is given the job's
    # finding, and whether that is about this very update.
    itemize: Callable[[Finding, bool], list[Finding]] | None = None


class Check:
    """Detects and explains one family of faults. It overrides the events that it observes, and is sent no others.

    Findings that an event returns are reported at once. An event that raises costs one `internal_error` and a `reset`,
    and the check is asked again at the next event.
    """

    name = "a check"  # as in "the guard could not finish ..."
    width = 0  # how many numbers `measure` gives, the same on all ranks
    is_local = False  # those numbers may stay on a rank whose gradients are sound; they are 0 unless something is wrong
    # While it is not due, it is sent the `ROUTINE` events only in inspected batches.
    due = True
    sees_every_batch = False  # `begin_step` and `end_batch` are sent to it around ordinary updates too
    reads_gradients = False  # in `review` or `after_update`, so that no update is deferred while it is due
    inspecting = False  # set for it: this batch is the time for what costs more than every batch may

    def begin_step(self, step: Step) -> Findings:
        """Before `training_step`."""

    def ordinary_up_to(self) -> float:
        """While it is due: the gradient norm up to which the next updates may pass without its events.

        Such an update is all finite, with as many gradients as the last, and rates that add up to at most 1.
        """
        return 0.0

    def after_ordinary(self, entries: Sequence[Entry], members: int) -> None:
        """The updates that have passed so, with the job's count of parameters that had a gradient."""

    def suits_a_flag(self, update: PendingUpdate) -> bool | None:
        """Whether any non-finite value in what it has included would be an error, so that no host need judge it."""

    def before_backward(self, loss: Tensor) -> None:
        """Only in a job whose ranks have a channel."""

    def before_scaled_backward(self) -> None: ...

    def after_scaled_backward(self, scaler: GradScaler, site: Stack) -> None: ...

    def after_backward(self, loss: Tensor) -> Findings: ...

    def before_unscale(self, scaler: GradScaler, handle: Optimizer, site: Stack) -> None: ...

    def after_unscale(self, handle: Optimizer) -> None: ...

    def before_scale_update(self, site: Stack) -> None: ...

    def after_scale_update(self, scaler: GradScaler, site: Stack) -> None: ...

    def before_read(self, update: PendingUpdate) -> None:
        """The chance to have more tensors read in the same pass."""

    def review(self, update: PendingUpdate) -> Findings:
        """With this rank's statistics, for faults that no skip cures."""

    def measure(self, update: PendingUpdate) -> Sequence[float]:
        """Numbers of its own, to be summed over the ranks."""
        return ()

    def judge(self, update: PendingUpdate, total: Symptoms, sums: Sequence[float]) -> Alarm | None:
        """From numbers alone; ``sums`` are those of `measure`. While not due, it is spared ordinary finite updates."""

    def settle(
        self, update: PendingUpdate, total: Symptoms, finding: Finding | None, undo: bool
    ) -> Iterable[str] | None:
        """An alarm has been decided. With ``undo``, take back what its steps did. Returns what to say of the state."""

    def after_skip(self, steps: Sequence[Step]) -> None:
        """These steps have been given up, and the run goes on."""

    def after_update(self, update: PendingUpdate) -> Findings:
        """The step has been taken, vetoed, or skipped by the scaler."""

    def end_batch(self) -> Findings: ...

    def review_history(self, entries: Sequence[Entry]) -> Findings:
        """The updates since the last call, which comes every few of them."""

    def checkup(self, batches: int) -> Findings:
        """After this many batches, at growing intervals and after the last: the time to look at the state."""

    def after_validation(self, evaluation: Evaluation) -> Findings: ...

    def in_view_of_history(self, finding: Finding) -> Finding | None:
        """Any check's finding, with what led up to it."""

    def scan_state(self) -> Findings:
        """The state is about to be saved, or trusted again."""

    def end_fit(self) -> Findings:
        """After the last step of a fit that has not failed."""

    def explain_error(self, error: Exception, in_step: bool) -> Finding | None:
        """The program has raised, in a step or else in a hook or the loop."""

    def explain_device_error(self, error: Exception) -> Finding | None:
        """A kernel has failed, so nothing on the device can be read or run any more."""

    def state_is_sound(self) -> bool | None:
        """What a scan of the weights as they are now has shown; None if there has been none."""

    def metrics(self) -> dict[str, float] | None:
        """For the loggers. Those of one name are added up."""

    def state_dict(self) -> dict[str, Any] | None:
        """Its entries of the callback's state, in plain types."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def close(self) -> Findings:
        """The fit is over, in whichever way. Take off any hook, and give up what was kept back."""

    def reset(self) -> None:
        """One of its events has raised: drop what that may have left half done."""


ROUTINE = frozenset({Check.begin_step, Check.after_backward, Check.before_read, Check.after_update, Check.end_batch})
PER_BATCH = ROUTINE | {Check.review, Check.measure, Check.judge}
