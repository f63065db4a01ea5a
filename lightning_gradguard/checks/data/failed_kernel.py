"""`invalid_input` on a GPU, where a failed assertion is reported late and leaves nothing to read or replay."""

from __future__ import annotations

import dataclasses

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.data.invalid_input import KIND
from lightning_gradguard.checks.roles import Explainer
from lightning_gradguard.finding import Finding, with_notes
from lightning_gradguard.records.lookup import all_records
from lightning_gradguard.replay.step import Step
from lightning_gradguard.support import devices, words


class FailedKernel(Explainer):
    """Explains a failed assertion by the records of every batch that the device was not known to have finished."""

    name, is_for_failed_device = "the search for values out of range", True

    def __init__(self, context: Context) -> None:
        self._context = context

    def explain(self, error: Exception, step: Step | None) -> Finding | None:
        context, buffer = self._context, self._context.step_buffer
        if not devices.is_failed_assertion(error, context.host.device):
            return None
        # A loss that has been read proves that its step's kernels had finished.
        steps = [each for each in (buffer.previous, *buffer.steps) if each and (each.unread_losses or each is step)]
        evaluated, requested = context.in_flight.batches, context.policy.options(KIND).record_fields
        draws = [draw for batches in (evaluated, steps) for batch in batches for draw in batch.draws]
        finding = Finding(
            KIND,
            "error",
            "a kernel failed an assertion, which most often means that a label or an index is out of range",
            "run the same batches on a CPU, where the guard names the field and the row of a training step; "
            "`CUDA_LAUNCH_BLOCKING=1` makes the traceback name the op",
            "unlocated",
            records=all_records(draws, requested),
        )
        numbers = {"validation": [b.number for b in evaluated], "training": [s.moment.batch_idx for s in steps]}
        places = [f"{loop} {_batches(each)}" for loop, each in numbers.items() if each]
        if not places:
            return with_notes(finding, "the last training step had finished, so the kernel was launched after it")
        finding = with_notes(finding, f"the kernel was launched in {' or in '.join(places)}")
        if finding.records:
            finding = with_notes(finding, "nothing on the device can be read after that, so all records are listed")
            finding = dataclasses.replace(finding, help=f"check these records, or {finding.help}")
        moment = context.host.moment()._replace(batch_idx=evaluated[0].number) if evaluated else steps[0].moment
        return moment.stamp(finding)


def _batches(numbers: list[int]) -> str:
    return f"batch {numbers[0]}" if len(numbers) == 1 else f"batches {words.listing(numbers)}"
