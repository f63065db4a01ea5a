"""The device and the ranks that a benchmark runs on."""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import os
import platform
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from benchmarks import quiet, results

_T = TypeVar("_T")

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from glibc's malloc.h


def new_parser(description: str | None) -> argparse.ArgumentParser:
    parser = results.new_parser(description)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=["32-true", "bf16-mixed", "16-mixed"], default="32-true")
    parser.add_argument("--size", choices=["toy", "full"], default="full", help="toy only shows that the code runs")
    return parser


@dataclass(frozen=True)
class Machine:
    device: torch.device
    precision: str
    size: str  # a key of `Workload.shapes`
    rank: int = 0
    world_size: int = 1
    local_ranks: int = 1

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    def prepare_thread(self) -> None:
        """These settings belong to a thread, and a new one does not reliably inherit them."""
        torch.set_num_threads(1)  # a pool per contender would spin during the others' turns
        torch.set_flush_denormal(True)  # or a step's time would depend on its values
        if self.is_cuda:
            torch.cuda.set_device(self.device)

    def line_up(self) -> None:
        """Wait until every rank is here, with an idle device."""
        if self.world_size > 1:
            dist.barrier()
        if self.is_cuda:
            torch.cuda.synchronize(self.device)

    def gather(self, value: _T) -> list[_T]:
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def start_clock(self) -> Callable[[], float]:
        """Returns a function that gives the seconds since, once the device has done all that it was given."""
        if not self.is_cuda:
            began = time.perf_counter()
            return lambda: time.perf_counter() - began
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()

        def read() -> float:
            end.record()
            end.synchronize()
            return float(start.elapsed_time(end)) / 1000

        return read


def under_torchrun() -> bool:
    return dist.is_available() and dist.is_torchelastic_launched()


@contextlib.contextmanager
def opened(args: argparse.Namespace, *, distributed: bool = False) -> Iterator[Machine]:
    if args.device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("--device cuda: torch sees no GPU")
    quiet.silence_lightning()
    _keep_freed_memory()
    os.environ.pop("GRADGUARD", None)  # it would guard the baseline too
    layout = [int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")] if distributed else []
    index = int(os.environ["LOCAL_RANK"]) if distributed else 0
    device = torch.device("cuda", index) if args.device == "cuda" else torch.device("cpu")
    machine = Machine(device, args.precision, "toy" if args.size == "toy" else args.device, *layout)
    machine.prepare_thread()
    if machine.world_size > 1:
        dist.init_process_group("nccl" if machine.is_cuda else "gloo", device_id=device if machine.is_cuda else None)
    yield machine
    # Not after an error: that would wait for peers which are still inside a collective.
    if machine.world_size > 1:
        dist.destroy_process_group()


def glibc() -> Any:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def _keep_freed_memory() -> None:
    """By default each thread has its own heap, which shrinks and regrows: page faults would differ by contender."""
    if (library := glibc()) is not None:
        library.mallopt(_M_ARENA_MAX, 1)
        library.mallopt(_M_MMAP_THRESHOLD, 2**25)
        library.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
