"""Trainers that take turns, so that a machine's drift hits them all alike.

`Trainer.fit` cannot be stepped from outside, so each runs in its own thread, and only the one with the baton runs.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence

import numpy as np
import torch

from benchmarks.harness.fit import Fit
from benchmarks.harness.machine import Machine

BLOCK = 50  # steps that run free in one turn
WARM_UP = 8  # steps; past compilation, DDP's bucket rebuild and the steps that the guard watches closely


def running_order(count: int, round_number: int) -> list[int]:
    """A Williams design: over `2 * count` rounds, each runner has each place and each predecessor equally often.

    Plain rotation would always leave a runner the caches of the same predecessor.
    """
    zigzag = [(place + 1) // 2 if place % 2 else -(place // 2) for place in range(count)]
    order = [(runner + round_number) % count for runner in zigzag]
    return order[::-1] if round_number // count % 2 else order


class Runner:
    """One fit, run in turns of the given numbers of steps."""

    def __init__(self, fit: Fit, turns: Sequence[int], machine: Machine) -> None:
        self.seconds: list[float] = []
        self._fit, self._machine = fit, machine
        self._stops = {0, *itertools.accumulate(turns)}
        self._baton, self._returned = threading.Semaphore(0), threading.Semaphore(0)
        self._clock: Callable[[], float] | None = None
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._train, daemon=True)
        self._thread.start()

    def take_turn(self) -> None:
        self._machine.line_up()
        self._baton.release()
        self._returned.acquire()
        if self._error is not None:
            raise self._error

    def finish(self) -> None:
        self.take_turn()
        self._thread.join()
        self._fit.require_healthy()

    def _train(self) -> None:
        self._baton.acquire()
        try:
            self._machine.prepare_thread()
            self._fit.run(max(self._stops), self._between_steps)
        except BaseException as error:
            self._error = error
        self._returned.release()

    def _between_steps(self, done: int) -> None:
        if done not in self._stops:
            return
        if self._clock is not None:
            self.seconds.append(self._clock())
        detects_anomalies = torch.is_anomaly_enabled()  # global, unlike grad mode and autocast
        torch.set_anomaly_enabled(False)
        self._returned.release()
        self._baton.acquire()
        torch.set_anomaly_enabled(detects_anomalies)
        self._clock = self._machine.start_clock()


def race(fits: Sequence[Fit], turns: Sequence[int], machine: Machine) -> np.ndarray:
    """Seconds per step, by fit and turn, on the slowest rank. Every rank follows the same order."""
    turns_with_warm_up = [WARM_UP, *turns]
    runners = [Runner(fit, turns_with_warm_up, machine) for fit in fits]
    for runner in runners:
        runner.take_turn()  # set-up, as far as the first batch
    for round_number in range(len(turns_with_warm_up)):
        for index in running_order(len(runners), round_number):
            runners[index].take_turn()
    for runner in runners:
        runner.finish()
    by_rank = machine.gather([runner.seconds[1:] for runner in runners])
    return np.max(by_rank, axis=0) / np.array(turns)
