"""A trial: the loss that earlier weights give on the batch of the last step."""

from __future__ import annotations

from torch import Tensor

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.rewind.copies import Copy
from lightning_gradguard.kinds import REWIND
from lightning_gradguard.replay.replayer import NotRun
from lightning_gradguard.replay.stage import stop
from lightning_gradguard.replay.step import Step
from lightning_gradguard.trace.observer import Observer


class _FirstLoss(Observer):
    """Reads the first loss of a replay, and ends the replay there."""

    value: float | None = None

    def on_loss(self, loss: Tensor) -> None:
        self.value = float(loss.detach().float().mean())
        stop()


def loss_with(context: Context, weights: Copy, step: Step) -> float | NotRun:
    """Run a step's forward pass again in the sandbox, with the same random state and with these weights."""

    def trial() -> float | NotRun:
        with context.replayer.open(step, alone=True) as stage, weights.tried(context.host):
            stage.observe(loss := _FirstLoss())
            error = stage.run()
        if loss.value is None:
            return NotRun("the step gave no loss") if error is None else NotRun.after(error)
        return loss.value

    why = context.replayer.why_not(step)
    return NotRun(why) if why is not None else context.replayer.search(REWIND, trial)
