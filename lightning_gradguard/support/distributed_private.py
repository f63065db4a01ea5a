"""The private names of DDP and of torch's process groups, each resolved on first use."""

from __future__ import annotations

import pickle
from datetime import timedelta
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lightning_gradguard.support.private import attribute, find, require

_UNUSED_TAG = 2**30


def reduction_is_incomplete(ddp: DistributedDataParallel) -> bool:
    """Return whether DDP has begun to reduce this backward's gradients and still waits for some."""
    try:
        attribute(ddp, "reducer._check_reducer_finalized")()
    except RuntimeError:
        return True
    return False


def finish_forward(ddp: DistributedDataParallel, output: Tensor) -> Tensor:
    """Prepare DDP for a backward pass, as the end of its forward pass does."""
    return cast(Tensor, attribute(ddp, "_post_forward")(output))


def comm_hook_states(ddp: DistributedDataParallel) -> list[object]:
    return [state for _, state in getattr(ddp, "_comm_hooks", ()) if state is not None]


def has_comm_hook(ddp: DistributedDataParallel) -> bool:
    return bool(getattr(ddp, "_comm_hooks", True))


def reduced_parameter_count(ddp: DistributedDataParallel) -> int | None:
    """Return how many parameters were trainable when DDP wrapped the model."""
    read: Any = getattr(ddp, "_get_ddp_logging_data", dict)
    return cast(int | None, read().get("num_parameter_tensors"))


def default_store() -> Any:
    return require("torch.distributed.distributed_c10d:_get_default_store")()


def default_group_setter() -> tuple[object, str] | None:
    """Return the owner and name of the function that sets the default process group, or None if it is missing.

    `destroy_process_group` calls it with None, so a patch there works however the program imported that function.
    """
    home, name = find("torch.distributed:distributed_c10d"), "_update_default_pg"
    return (home, name) if hasattr(home, name) else None


def is_joining(ddp: DistributedDataParallel) -> bool:
    """Return whether the model is used with `join()`, under which the ranks may take different numbers of steps."""
    return bool(getattr(getattr(ddp, "_join_config", None), "enable", False))


def reduction_of(boxed: Any) -> int | None:
    """Return the number of a collective op's `ReduceOp`, or None on torch 2.6, which does not expose it."""
    return int(boxed.op()) if hasattr(boxed, "op") else None


def finished_work(result: object) -> Any:
    """Return a completed `Work` object that holds ``result``, as a collective op would."""
    future: Any = torch.futures.Future()
    future.set_result(result)
    return require("torch._C:_distributed_c10d._create_work_from_future")(future).boxed()


def group_named(name: str) -> Any:
    """Return the process group that a functional collective refers to by name."""
    return require("torch.distributed.distributed_c10d:_resolve_process_group")(name)


def gloo_pair(store: Any, rank: int, device: Any, seconds: float) -> Any:
    """Create a gloo group of two ranks, outside torch's registry of groups."""
    options = require("torch.distributed:ProcessGroupGloo._Options")()
    for name, value in {"_devices": [device], "_threads": 1, "_timeout": timedelta(seconds=seconds)}.items():
        setattr(options, name, value)
    return torch.distributed.ProcessGroupGloo(store, rank, 2, options)


def _backend(group: Any, name: str) -> Any:
    """Return a group's "gloo" or "nccl" backend, or None if it has no such backend."""
    # After a bare `init_process_group()`, the group's `get_backend()` is "undefined".
    pairs = (part.partition(":") for part in str(torch.distributed.get_backend_config(group)).split(","))
    device = next((device for device, _, backend in pairs if backend == name), None)
    return None if device is None else attribute(group, "_get_backend")(torch.device(device))


def backends_of(group: Any) -> list[Any]:
    """Return a group's gloo and NCCL backends, whose counts of collectives stay readable after it is destroyed."""
    return [backend for name in ("gloo", "nccl") if (backend := _backend(group, name)) is not None]


def collectives_begun(backend: Any) -> int:
    """Return how many collectives this rank has begun on a backend. Safe from any thread."""
    return int(attribute(backend, "_get_sequence_number_for_group")())


def collectives_by_group() -> dict[str, int]:
    """Return how many collectives this rank has begun on each group that it belongs to, by the group's name."""
    names = list(require("torch.distributed.distributed_c10d:_world").pg_names.items())
    return {name: sum(map(collectives_begun, backends_of(group))) for group, name in names}


def flight_record(backend: str, *, entries: bool) -> dict[str, Any]:
    """Return torch's own record of a backend's recent collectives, which is empty if this release keeps none."""
    dump = find("torch._C:_distributed_c10d." + ("_dump_nccl_trace" if backend == "nccl" else "_dump_fr_trace"))
    return {} if dump is None else cast(dict[str, Any], pickle.loads(dump(entries, entries, True)))


def break_connections(backend: Any) -> None:
    """Close a gloo backend's sockets, so that its collectives raise at once, here and on its peers."""
    # gloo's `abort` leaves them open, but a receive that times out closes them all.
    for peer in range(backend.size()):
        try:
            if peer != backend.rank():
                backend.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
        except RuntimeError as error:
            if "Timed out" in str(error):
                return


def abort_gloo_groups() -> None:
    for group in list(require("torch.distributed.distributed_c10d:_world").pg_names):
        if (backend := _backend(group, "gloo")) is not None:
            break_connections(getattr(backend, "wrapped_pg", backend))


def abort_nccl_groups() -> None:
    """End this process's NCCL kernels, from any thread. Unlike torch's own abort, it leaves the groups registered."""
    groups = reversed(list(require("torch.distributed.distributed_c10d:_world").pg_names))
    found = (_backend(group, "nccl") for group in groups)
    backends = [getattr(backend, "wrapped_pg", backend) for backend in found if backend is not None]
    if not backends:
        return
    # One by one, the aborts can wait for each other (pytorch issue 119797).
    attribute(backends[-1], "_group_start")()
    try:
        for backend in backends:
            backend.abort()
    finally:
        attribute(backends[-1], "_group_end")()
