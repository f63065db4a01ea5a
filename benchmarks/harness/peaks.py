"""Peak tensor memory, to the byte, from the allocator's own records."""

from __future__ import annotations

import gc
from collections.abc import Callable

import torch
from torch.autograd import profiler

from benchmarks.harness.fit import Boundary, Fit
from benchmarks.harness.machine import Machine
from benchmarks.harness.workloads import Workload

HEALTHY_STEPS = 12  # the guard's inspected first steps, and ordinary ones, which alone are deferred

_BOUNDARY, _ALLOCATION = "step boundary", "[memory]"


def step_peaks(train: Callable[[Boundary], object], machine: Machine) -> list[int]:
    """The peak bytes after each boundary. Only what `train` allocates counts, so it should build its model too."""
    gc.collect()
    peaks = _cuda_peaks(train, machine.device) if machine.is_cuda else _cpu_peaks(train)
    return peaks[1:]  # the first is the set-up's


def healthy_peak(workload: Workload, contender: str, machine: Machine) -> int:
    """With the device to itself: weights, optimizer state, gradients, activations and batches."""
    return max(step_peaks(lambda mark: Fit(workload, contender, machine).run(HEALTHY_STEPS, mark), machine))


def _cuda_peaks(train: Callable[[Boundary], object], device: torch.device) -> list[int]:
    before, peaks = torch.cuda.memory_allocated(device), []

    def mark(_: int) -> None:
        peaks.append(torch.cuda.max_memory_allocated(device) - before)
        torch.cuda.reset_peak_memory_stats(device)

    train(mark)
    mark(-1)
    return peaks


def _cpu_peaks(train: Callable[[Boundary], object]) -> list[int]:
    """The profiler sees one thread, so under DDP a buffer that gloo's own thread frees stays counted."""

    def mark(_: int) -> None:
        with profiler.record_function(_BOUNDARY):
            pass

    with profiler.profile(profile_memory=True, use_kineto=True) as profile:
        train(mark)
        gc.collect()  # or the next profile would be credited with freeing this model
    events = [event for event in profile.kineto_results.events() if event.name() in (_BOUNDARY, _ALLOCATION)]
    held, peaks = 0, [0]
    for event in sorted(events, key=lambda event: event.start_ns()):
        if event.name() == _BOUNDARY:
            peaks.append(held)
        else:
            held += event.nbytes()
            peaks[-1] = max(peaks[-1], held)
    return peaks
