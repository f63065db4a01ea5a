"""Whether memory stays flat over a long healthy run of the tiny MLP.

Tracing allocations for so long would be too slow, so the run takes a census at even intervals.
"""

from __future__ import annotations

import ctypes
import gc
import sys

import torch

from benchmarks import results
from benchmarks.harness.contenders import CONTENDERS, GUARD
from benchmarks.harness.fit import Fit
from benchmarks.harness.machine import Machine, glibc, new_parser, opened
from benchmarks.harness.workloads import WORKLOADS
from benchmarks.results import Record

_CENSUSES = 10
_STEPS = {"toy": 100, "full": 100_000}


class _MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for part in ("arena ordblks smblks hblks hblkhd", "usmblks fsmblks uordblks fordblks keepcost")
        for name in part.split()
    )


def malloc_bytes() -> int | None:
    """In use, not merely mapped. It sees what Python cannot, such as autograd graphs that are kept alive."""
    read = getattr(glibc(), "mallinfo2", None)
    if read is None:
        return None
    read.restype = _MallocInfo
    info = read()
    return int(info.uordblks + info.hblkhd)


def tensor_bytes(machine: Machine) -> int:
    if machine.is_cuda:
        return torch.cuda.memory_allocated(machine.device)
    storages = [item.untyped_storage() for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def measure(contender: str, steps: int, machine: Machine) -> list[Record]:
    due, censuses = {steps * part // _CENSUSES for part in range(1, _CENSUSES + 1)}, []

    def take_census(done: int) -> None:
        if done in due:
            gc.collect()
            census = {"step": done, "tensor_bytes": tensor_bytes(machine), "python_blocks": sys.getallocatedblocks()}
            censuses.append(census | {"malloc_bytes": malloc_bytes()})

    fit = Fit(WORKLOADS["mlp"], contender, machine)
    fit.run(steps, take_census)
    fit.require_healthy()
    return censuses


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=[GUARD])
    parser.add_argument("--steps", type=results.at_least(_CENSUSES), help="default: 100,000 at full size")
    args = parser.parse_args()
    with opened(args) as machine:
        contenders = {name: measure(name, args.steps or _STEPS[args.size], machine) for name in args.contenders}
    header = ["Contender", "Step", "Bytes in live tensors", "Python's allocated blocks", "Bytes in use by malloc"]
    rows = [[name, *census.values()] for name, censuses in contenders.items() for census in censuses]
    results.save("endurance", args, {"contenders": contenders}, results.table(header, rows))


if __name__ == "__main__":
    main()
