"""The epoch, batch and global step of a loop that keeps no such counts in any known place."""

from __future__ import annotations

from lightning_gradguard.frontends.loop.call import Call
from lightning_gradguard.replay.replayable import Moment


class Clock:
    """Counts a loop's steps. An epoch is a pass of the loop with an update, unless a variable `epoch` gives it."""

    def __init__(self) -> None:
        self._pass: object = None
        self._epoch = self._batch = self._global_step = 0
        self.pass_has_updated = self.step_has_updated = False

    def tick(self, call: Call) -> Moment:
        """Count a step that begins, and return its position in the run."""
        run = None
        for name, origin in reversed(call.origins.items()):
            run = origin.run if origin and name.isidentifier() else run
        key = call.block, call.epoch, call.position, run
        self._global_step += self.step_has_updated
        self._batch, self.step_has_updated = self._batch + 1, False
        if key != self._pass:
            self._epoch += self.pass_has_updated
            self._pass, self._batch, self.pass_has_updated = key, call.index, False
        return call.moment or Moment(self._epoch if call.epoch is None else call.epoch, self._batch, self._global_step)
