"""Every private name of torch that the package uses. The tests exercise each one."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo.eval_frame import skip_code
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes

_F = TypeVar("_F", bound=Callable[..., Any])

MODULE_CALL_CODE = nn.Module._call_impl.__code__
FUNCTION_APPLY_CODE = cast(Any, torch.autograd.Function.apply).__func__.__code__
# The attribute of `torch.autograd` through which `backward` and `grad` both reach the engine.
ENGINE_ENTRY = "_engine_run_backward"
run_engine = torch.autograd.graph._engine_run_backward
ENGINE_ENTRY_CODE = run_engine.__code__
MODULE_REGISTRIES = ("_parameters", "_buffers", "_modules")
_UNUSED_TAG = 2**30
WRAPPER_NAMES = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def uncompiled(function: _F) -> _F:
    """Keep Dynamo out of a function and all that it calls, for a fraction of what `compiler.disable` costs a call."""
    disabled = torch.compiler.disable(function)

    @functools.wraps(function)
    @transparent
    def eager(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return disabled(*args, **kwargs)
        callback = set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            set_eval_frame(callback)

    return cast(_F, eager)


def transparent(function: _F) -> _F:
    """Keep Dynamo out of a function's own frame, while what it calls compiles as it would without it."""
    skip_code(function.__code__)  # `disable(recursive=False)` would add a frame to every traceback
    return function


def anything_compiled() -> bool:
    frames = sys.modules.get("torch._dynamo.convert_frame")
    return frames is not None and bool(frames.input_codes.seen or frames.output_codes.seen)


def is_compiled_function(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


def without_function_modes() -> contextlib.AbstractContextManager[Any]:
    return cast(contextlib.AbstractContextManager[Any], torch._C.DisableTorchFunction())


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    with without_function_modes(), _disable_current_modes():
        yield


def running_node() -> Any:
    """The autograd node whose derivative is being computed, if any."""
    return torch._C._current_autograd_node()


def next_node_number() -> int:
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass, run ``callback`` when it ends, and after DDP has written its gradients."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))


def saved_tensor_errors(node: Any) -> Iterator[tuple[str, str]]:
    """The saved tensors that a node refuses to hand over, by the op's name for them, with torch's reason."""
    for name in dir(node):
        if name.startswith("_saved_") or name == "saved_tensors":
            try:
                getattr(node, name)
            except RuntimeError as error:
                yield name.removeprefix("_saved_"), str(error)


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def ids_and_versions(tensors: Sequence[Tensor | None]) -> list[tuple[int, int] | None]:
    try:
        return [None if tensor is None else (id(tensor), tensor._version) for tensor in tensors]
    except RuntimeError:  # one of them was made in inference mode
        return [None if tensor is None else (id(tensor), version(tensor)) for tensor in tensors]


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def preserve_version(tensor: Tensor) -> contextlib.AbstractContextManager[None]:
    """On exit, set the version counter back to what it is now, so that live graphs do not see our writes."""
    if tensor.is_inference():
        return contextlib.nullcontext()
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor)


def foreach_norm(tensors: Sequence[Tensor], dtype: torch.dtype | None) -> Sequence[Tensor]:
    return torch._foreach_norm(cast(list[Tensor], tensors), 2, dtype=dtype)


def foreach_copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def sparse_values(tensor: Tensor) -> Tensor:
    """The stored values, with no coalescing."""
    return tensor._values() if tensor.is_sparse else tensor.values()


def local_shard(tensor: Tensor) -> Tensor:
    """A DTensor's own part, with no collective and no op; any other tensor as it is."""
    return cast(Tensor, getattr(tensor, "_local_tensor", tensor))


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def op_schema(op: Any) -> Any:
    return op._schema


def unscales_itself(optimizer: object) -> bool:
    """Whether this is a fused optimizer, which is handed gradients that are still scaled."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def scale_tensor(scaler: Any) -> Tensor | None:
    """The scale where it lives, to be read with no wait of its own. None until the first backward."""
    return cast(Tensor | None, scaler._scale)


def inf_record(scaler: Any, optimizer: object) -> list[Tensor]:
    """One flag for each device, non-zero if unscaling met an overflow. Empty until the optimizer is unscaled."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    return list(state["found_inf_per_device"].values()) if state else []


def forget_step(scaler: Any) -> None:
    """Drop a scaler's record of a step that was abandoned, so that it can be used again."""
    scaler._per_optimizer_states.clear()


def reduction_is_incomplete(ddp: Any) -> bool:
    """Whether DDP has begun to reduce this backward's gradients and still waits for some."""
    try:
        ddp.reducer._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def reduction_of(boxed: Any) -> int | None:
    """The number of a collective op's ReduceOp. torch 2.6 does not tell."""
    return int(boxed.op()) if hasattr(boxed, "op") else None


def finished_work(result: object) -> Any:
    """What a collective op returns once it is done."""
    future: Any = torch.futures.Future()
    future.set_result(result)
    return cast(Any, torch._C._distributed_c10d)._create_work_from_future(future).boxed()


def abort_gloo_group(group: Any) -> None:
    """Break a group's connections, so that peers inside a collective get an error at once."""
    if "gloo" in str(torch.distributed.get_backend(group)):
        # gloo's `abort` leaves its sockets open, but a receive that times out closes them all.
        for peer in set(range(group.size())) - {group.rank()}:
            with contextlib.suppress(RuntimeError):
                group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def abort_nccl_groups() -> None:
    """End this process's NCCL kernels, from any thread. Unlike torch's own abort, it leaves the groups registered."""
    for group in reversed(list(torch.distributed.distributed_c10d._world.pg_names)):
        if "nccl" in str(torch.distributed.get_backend(group)):
            cast(Any, group._get_backend(torch.device("cuda"))).abort()
