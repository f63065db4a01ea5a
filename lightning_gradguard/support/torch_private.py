"""The private names of torch's tensors, autograd, compiler, scaler and loaders.

Each is resolved on first use. It has a fallback on public API, or raises `MissingName`, which costs only the part of
the guard that asked. They are written as strings, so that a test can take each one away.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from types import CodeType
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.autograd.graph import Node
from torch.optim import Optimizer

from lightning_gradguard.support.private import attribute, find, require

_F = TypeVar("_F", bound=Callable[..., Any])

# The attribute of `torch.autograd` through which `backward` and `grad` both reach the engine.
ENGINE_ENTRY = "_engine_run_backward"
WRAPPER_NAMES = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_VERSION, _SCALE = "_version", "_scale"


def skip_with_callees(function: Callable[..., Any]) -> bool:
    """Tell Dynamo neither to inline a function nor to compile anything below it. Return whether this torch can."""
    home = "torch._C._dynamo.eval_frame"
    names = ("set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction")
    set_strategy, strategy, action = (find(f"{home}:{name}") for name in names)
    if set_strategy is None or strategy is None or action is None:
        return False
    set_strategy(function.__code__, strategy(action.SKIP, action.SKIP))
    vars(function)["_torchdynamo_disable"] = True
    return True


def transparent(function: _F) -> _F:
    """Keep Dynamo out of a function's own frame, while what it calls compiles as it would without it."""
    if (skip_code := find("torch._dynamo.eval_frame:skip_code")) is None:
        return cast(_F, torch.compiler.disable(function, recursive=False))  # it adds a frame to every traceback
    skip_code(function.__code__)
    return function


def anything_compiled() -> bool:
    """Return whether Dynamo has compiled any code in this process, or True if that cannot be told."""
    frames = "torch._dynamo.convert_frame"
    seen = [find(f"{frames}:input_codes"), find(f"{frames}:output_codes")] if frames in sys.modules else []
    return any(getattr(codes, "seen", True) for codes in seen)


def is_compiled(callee: object) -> bool:
    """Return whether a function or module has been through `torch.compile`, though it may not have run yet."""
    held = getattr(callee, "__dict__", {})
    return "_torchdynamo_orig_callable" in held or held.get("_compiled_call_impl") is not None or "dynamo_ctx" in held


def compiler_stance() -> tuple[object, str, object] | None:
    """Return the owner and name of Dynamo's global stance, and a stance that forces eager mode; None if missing."""
    home, name = find("torch._dynamo:eval_frame"), "_stance"
    stance = find("torch._dynamo.eval_frame:DynamoStance")
    return (home, name, stance("force_eager")) if stance is not None and hasattr(home, name) else None


def compiled_entry() -> tuple[object, str] | None:
    """Return the owner and name of the function that every call of compiled code passes its compiler to.

    Code for which compilation is disabled passes None. Return None if this torch has no such function.
    """
    home, name = find("torch._dynamo:eval_frame"), "_callback_from_stance"
    return (home, name) if hasattr(home, name) else None


def function_modes() -> list[object]:
    """Return this thread's function modes, innermost last. torch takes one off while it handles a call."""
    modes: list[object] = (find("torch.overrides:_get_current_function_mode_stack") or list)()
    return modes


def innermost_function_mode() -> object:
    return next(reversed(function_modes()), None)


def dispatch_mode_class() -> Any:
    return require("torch.utils._python_dispatch:TorchDispatchMode")


def route_higher_order_ops(mode_class: Any) -> None:
    """Send higher-order ops to a dispatch mode. Older releases refuse them under a mode with no rule for them."""
    if not hasattr(dispatch_mode_class(), "supports_higher_order_operators"):
        for op in (find("torch._ops:_higher_order_ops") or {}).values():
            if mode_class not in op.python_key_table:
                op.py_impl(mode_class)(functools.partial(_dispatch_whole, op))


def _dispatch_whole(op: object, mode: Any, *args: object, **kwargs: object) -> object:
    return mode.__torch_dispatch__(op, (), args, kwargs)


def is_fake_mode_active() -> bool:
    """Return whether ops are only being run for their shapes, as DTensor does when it first meets one on a thread."""
    key, mode_for = find("torch._C:_TorchDispatchModeKey.FAKE"), find("torch._C:_get_dispatch_mode")
    return key is not None and mode_for is not None and mode_for(key) is not None


def has_backward_hooks(owner: object) -> bool:
    """Return whether a tensor or a module has a hook that backward calls."""
    names = "_backward_hooks", "_backward_pre_hooks", "_post_accumulate_grad_hooks"
    return any(getattr(owner, name, None) for name in names)


def without_function_modes() -> contextlib.AbstractContextManager[object]:
    return cast(contextlib.AbstractContextManager[object], require("torch._C:DisableTorchFunction")())


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    with without_function_modes(), require("torch.utils._python_dispatch:_disable_current_modes")():
        yield


def module_call_code() -> CodeType | None:
    """Return the code object of the frame in which torch calls a module's `forward`."""
    return getattr(find("torch.nn:Module._call_impl"), "__code__", None)


class Registries(NamedTuple):
    """The names of the attributes in which a module keeps its parameters, buffers and submodules."""

    parameters: str
    buffers: str
    modules: str


@functools.cache
def module_registries() -> Registries:
    """Return the names of a module's registries. They are found by probing a module, which needs no private name."""
    probe = nn.Module()
    probe.register_parameter("parameters_", None)
    probe.register_buffer("buffers_", None)
    probe.register_module("modules_", None)
    holders = {key: name for name, held in vars(probe).items() if isinstance(held, dict) for key in held}
    return Registries(*(holders[f"{field}_"] for field in Registries._fields))


class _ScriptedBuffers(MutableMapping[str, Tensor | None]):
    """The buffers of a TorchScript module, whose own registry has only some of a dict's methods."""

    def __init__(self, registry: Any) -> None:
        self._registry = registry

    def __getitem__(self, key: str) -> Tensor | None:
        return cast(Tensor | None, self._registry[key])

    def __setitem__(self, key: str, value: Tensor | None) -> None:
        self._registry[key] = value

    def __delitem__(self, key: str) -> None:
        del self._registry[key]

    def __iter__(self) -> Iterator[str]:
        yield from self._registry.keys()

    def __len__(self) -> int:
        return len(self._registry)


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    registry = getattr(module, module_registries().buffers)
    return cast(dict[str, Tensor | None], registry if isinstance(registry, dict) else _ScriptedBuffers(registry))


def engine_entry() -> Any:
    """Return torch's own, unpatched function that starts a backward pass."""
    return require(f"torch.autograd.graph:{ENGINE_ENTRY}")


def running_node() -> Node | None:
    """Return the autograd node whose derivative is being computed, if any."""
    return cast("Node | None", require("torch._C:_current_autograd_node")())


def next_node_number() -> int:
    return int(require("torch._C:_autograd._get_sequence_nr")())


def node_number(node: object) -> int:
    return int(attribute(node, "_sequence_nr")())


def compiles_backward() -> bool:
    """Return whether Dynamo traces backward passes, and so any hook in them."""
    switches = ("torch._dynamo:config.compiled_autograd", "torch._dynamo:compiled_autograd.compiled_autograd_enabled")
    owners = ((find(path), name) for path, _, name in (switch.rpartition(".") for switch in switches))
    return any(getattr(owner, name, False) for owner, name in owners)


def after_last_node(callback: Callable[[], None]) -> None:
    """Run ``callback`` after a backward pass's last node, before DDP waits for its reductions.

    Call this from the pass's first node.
    """
    require("torch.autograd:Variable._execution_engine.queue_callback")(callback)


def after_backward(callback: Callable[[], None]) -> None:
    """Run ``callback`` when the current backward pass ends, after DDP has written its gradients."""
    after_last_node(lambda: after_last_node(callback))


def saved_tensor_errors(node: object) -> Iterator[tuple[str, str]]:
    """Yield the name of each saved tensor that an autograd node refuses to unpack, with torch's error message."""
    prefix = "_saved_"
    for name in dir(node):
        if name.startswith(prefix) or name == "saved_tensors":
            try:
                getattr(node, name)
            except RuntimeError as error:
                yield name.removeprefix(prefix), str(error)


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else int(attribute(tensor, _VERSION))


def ids_and_versions(tensors: Sequence[Tensor | None]) -> list[tuple[int, int] | None]:
    try:
        return [None if tensor is None else (id(tensor), getattr(tensor, _VERSION)) for tensor in tensors]
    except (RuntimeError, AttributeError):  # one of them was made in inference mode, or the name is gone
        return [None if tensor is None else (id(tensor), version(tensor)) for tensor in tensors]


def view_base(tensor: Tensor) -> Tensor | None:
    return getattr(tensor, "_base", None)


def preserve_version(tensor: Tensor) -> contextlib.AbstractContextManager[None]:
    """Return a context that restores a tensor's version counter on exit, so that live graphs do not see writes."""
    if tensor.is_inference():
        return contextlib.nullcontext()
    preserve = require("torch.autograd.grad_mode:_unsafe_preserve_version_counter")
    return cast(contextlib.AbstractContextManager[None], preserve(tensor))


def foreach_norm(tensors: Sequence[Tensor], dtype: torch.dtype | None) -> Sequence[Tensor]:
    if (fused := find("torch:_foreach_norm")) is None:
        return [torch.linalg.vector_norm(tensor, dtype=dtype) for tensor in tensors]
    return cast("Sequence[Tensor]", fused(tensors) if dtype is None else fused(tensors, 2, dtype=dtype))


def foreach_copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if (fused := find("torch:_foreach_copy_")) is not None:
        fused(targets, sources)
        return
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def sparse_values(tensor: Tensor) -> Tensor:
    """Return a sparse tensor's stored values, with no coalescing where that can be avoided."""
    if not tensor.is_sparse:
        return tensor.values()
    stored = getattr(tensor, "_values", None)
    return tensor.coalesce().values() if stored is None else cast(Tensor, stored())


def jagged_values(tensor: Tensor) -> Tensor:
    """Return a jagged tensor's packed values, with no op where that can be avoided."""
    stored = getattr(tensor, "__dict__", {}).get("_values")
    return tensor.values() if stored is None else cast(Tensor, stored)


def local_shard(tensor: Tensor) -> Tensor:
    """Return a DTensor's local shard, with no collective and no op. Return any other tensor as it is."""
    if type(tensor) is Tensor or not hasattr(type(tensor), "to_local"):
        return tensor
    local = getattr(tensor, "_local_tensor", None)
    return cast(Tensor, cast(Any, tensor).to_local() if local is None else local)


def op_schema(op: object) -> Any:
    """Return an op's schema, or None for a higher-order op, which has neither a schema nor overloads."""
    return attribute(op, "_schema") if hasattr(op, "overloadpacket") else None


def unscales_itself(optimizer: object) -> bool:
    """Return whether an optimizer unscales gradients itself, as a fused one does, and so gets them still scaled."""
    fused = getattr(optimizer, "defaults", {}).get("fused")
    return bool(getattr(optimizer, "_step_supports_amp_scaling", fused))


def count_as_stepped(optimizer: Optimizer) -> None:
    """Mark an optimizer as stepped, so that its scheduler does not warn of having been stepped first."""
    vars(optimizer)["_opt_called"] = True


def scale_tensor(scaler: GradScaler) -> Tensor | None:
    """Return the scaler's scale tensor without synchronizing its device, or None before the first backward."""
    try:
        return cast("Tensor | None", getattr(scaler, _SCALE))
    except AttributeError:
        return torch.tensor(scaler.get_scale(), device="cpu")


def inf_record(scaler: GradScaler, optimizer: object) -> list[Tensor] | None:
    """Return the scaler's flag for each device, non-zero if unscaling met an overflow; None if they cannot be read."""
    if (states := getattr(scaler, "_per_optimizer_states", None)) is None:
        return None
    flags = states[id(optimizer)].get("found_inf_per_device") if id(optimizer) in states else {}
    return None if flags is None else list(map(Tensor.squeeze, flags.values()))  # ShardedGradScaler's are vectors


def forget_step(scaler: GradScaler) -> None:
    """Drop a scaler's record of a step that was abandoned, so that it can be used again."""
    if (states := getattr(scaler, "_per_optimizer_states", None)) is None:
        scaler.update(scaler.get_scale())
    else:
        states.clear()


def zip_writer() -> tuple[object, str]:
    """Return the owner and name under which `torch.save` looks up the C++ class that writes its file."""
    require("torch._C:PyTorchFileWriter")
    return require("torch:_C"), "PyTorchFileWriter"


def index_drawer() -> tuple[type, str]:
    """Return the class and method name through which every `DataLoader` asks its sampler for the next indices."""
    cls, name = require("torch.utils.data.dataloader:_BaseDataLoaderIter"), "_next_index"
    attribute(cls, name)
    return cls, name


def failed_fetch(error: BaseException) -> tuple[object, int] | None:
    """Return the loader's iterator whose dataset or collate function has raised, with the number of that batch."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    inside = [frame for frame in frames if frame.f_globals.get("__name__", "").startswith("torch.utils.data")]
    names = {frame.f_code.co_name for frame in inside}
    iterator = next((frame.f_locals.get("self") for frame in inside if frame.f_code.co_name == "__next__"), None)
    if (numbers := batch_numbers(iterator)) is None or names.isdisjoint(("fetch", "_process_data")):
        return None
    return iterator, numbers[1] - ("_process_data" in names)  # a worker's batch has been counted


def count_batch(iterator: Any) -> None:
    """Count a batch that was made outside an iterator as one that it has yielded."""
    iterator._num_yielded = attribute(iterator, "_num_yielded") + 1


def batch_numbers(iterator: object) -> tuple[int, int] | None:
    """Return how many batches a loader's iterator has requested and yielded; None if unknown or out of order."""
    held = getattr(iterator, "__dict__", {})
    if not held.get("_num_workers"):
        return None if (given := held.get("_num_yielded")) is None or "_num_workers" not in held else (given, given)
    asked, given = held.get("_send_idx"), held.get("_rcvd_idx")
    return None if asked is None or given is None or not held.get("_in_order", True) else (asked, given)


def clippers() -> list[tuple[object, str]]:
    """Return where to find the function that scales gradients for `clip_grad_norm_`, however that was imported."""
    places = (torch.nn.utils.clip_grad, "_clip_grads_with_norm_"), (torch.nn.utils, "clip_grads_with_norm_")
    return [(owner, name) for owner, name in places if hasattr(owner, name)]
