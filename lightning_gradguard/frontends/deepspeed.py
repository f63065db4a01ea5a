"""A DeepSpeed engine, presented to the session as one optimizer. It serves every front end."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.monitor.partitioned import PartitionedOptimizer
from lightning_gradguard.replay.errors import ReplayRefused
from lightning_gradguard.support import deepspeed_private
from lightning_gradguard.support.ownership import is_a
from lightning_gradguard.support.patches import Patches, do_nothing
from lightning_gradguard.support.torch_private import transparent

_SPLIT = "under ZeRO stage 3 a step can be replayed only when all ranks have gathered the weights for it"
_TOO_LARGE = "under ZeRO stage 3 a replay needs the whole model on each rank, and this one is too large for that"
_PIPELINE = "a step of a pipeline spans several ranks, and cannot be replayed"


def is_training_engine(value: object) -> bool:
    """Return whether a value is a DeepSpeed engine that has an optimizer."""
    return is_a(value, "DeepSpeedEngine") and isinstance(vars(value).get("basic_optimizer"), Optimizer)


class _State:
    """The optimizer's state by parameter, as views of the engine's flat tensors."""

    def __init__(self, zero: Any) -> None:
        self._zero = zero

    def get(self, parameter: Tensor, default: object = None) -> object:
        if deepspeed_private.has_partitions(parameter):
            return deepspeed_private.state_parts(self._zero, parameter)
        return self._zero.state.get(parameter, default)


class EngineOptimizer(PartitionedOptimizer):
    """One engine's updates, at any stage of ZeRO."""

    name = "DeepSpeed"

    def __init__(self, engine: Any) -> None:  # not torch's, which would announce a new optimizer to the program's hooks
        self._engine, self._zero, self.module = engine, engine.optimizer, engine.module
        self._inner = [engine.basic_optimizer, *filter(None, [vars(self._zero).get("backup_optimizer")])]
        groups = deepspeed_private.trained_groups(self._zero) or [group["params"] for group in self._zero.param_groups]
        self.param_groups = [{"params": list(group)} for group in groups]
        self.defaults, self.state = {}, _State(self._zero)  # type: ignore[assignment]
        self._is_partitioned = any(map(deepspeed_private.has_partitions, parameters_of(self)))
        self.copies = 1 if self._is_partitioned else dist.get_world_size()
        self.replicas = engine.dp_world_size // getattr(engine, "sequence_parallel_size", 1)
        self._scaler = getattr(engine, "torch_autocast_z0_gradscaler", None) or vars(self._zero).get(
            "torch_autocast_gradscaler"
        )
        is_scaled = engine.fp16_enabled() or self._scaler is not None
        self.skips_nonfinite = is_scaled or deepspeed_private.skips_nonfinite(
            self._zero, is_bf16=engine.bfloat16_enabled()
        )
        self._split = list(filter(deepspeed_private.is_split, self.module.parameters()))
        self._refusal = _SPLIT if self._split else None
        self._nothing = torch.zeros(1, device=engine.device)
        self._pending: Callable[[], object] | None = None
        self._read_rates()

    @property
    def loss_scale(self) -> float | None:
        if self._scaler is not None:
            return float(self._scaler.get_scale())
        if not self._engine.fp16_enabled():
            return None
        return float(self._zero.loss_scale if self._is_partitioned else self._zero.cur_scale)

    @property
    def unreplayable(self) -> str | None:
        return _PIPELINE if is_a(self._engine, "PipelineEngine") else self._refusal

    def install(self, patches: Patches) -> None:
        patches.wrap(self._engine, deepspeed_private.TAKE_STEP, self._take_step)
        patches.wrap(self._engine, "backward", self._backward)

    def drives(self, optimizer: object) -> bool:
        return any(each is optimizer for each in (self._zero, *self._inner)) or (
            vars(optimizer).get("optimizer") is self._zero
        )

    def gradient_of(self, parameter: Tensor) -> Tensor | None:
        if not self._is_partitioned:
            return parameter.grad
        part = deepspeed_private.gradient_part(self._zero, parameter)
        return self._nothing if part is None or not part.numel() else part

    @transparent
    def step(self, closure: object = None) -> None:  # type: ignore[override]
        if not self.must_skip and (pending := self._pending) is not None:
            self._pending = None
            pending()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in parameters_of(self):
            parameter.grad = None

    @contextlib.contextmanager
    def whole_weights(self, room: int) -> Iterator[None]:
        # Weights and gradients. The ranks' budgets are alike, as their devices are.
        fits = 2 * sum(map(deepspeed_private.whole_bytes, self._split)) <= room
        fits = fits and all(map(deepspeed_private.is_in_memory, self._split))
        with Patches() as patches:
            patches.set(self, "_refusal", None if fits else _TOO_LARGE)
            for parameter in self._split if fits else ():
                whole = deepspeed_private.gather(parameter)
                patches.on_undo(partial(setattr, parameter, "data", parameter.data))
                parameter.data = whole
                patches.set(parameter, "ds_status", type(vars(parameter)["ds_status"]).AVAILABLE)
                for name in ("all_gather", "partition"):  # which the step's own code may ask for
                    patches.set(parameter, name, do_nothing)
            yield

    def isolate(self, patches: Patches, step: Callable[[Optimizer], object]) -> None:
        if (why := self.unreplayable) is not None:
            raise ReplayRefused(why)
        for hooks in deepspeed_private.hook_registries(self.module):
            for key, hook in list(hooks.items()):
                if _is_deepspeeds(hook):
                    patches.on_undo(partial(hooks.__setitem__, key, hook))
                    hooks[key] = do_nothing
        patches.set(self._engine, "forward", self._plain_forward)
        patches.set(self._engine, "backward", self._plain_backward)
        patches.set(self._engine, "scale", lambda loss: loss)
        patches.set(self._engine, "step", lambda *args, **kwargs: step(self))
        patches.set(self._engine, "set_gradient_accumulation_boundary", do_nothing)

    @transparent
    def _take_step(self, original: Callable[..., object], *args: object, **kwargs: object) -> None:
        self._pending, self.must_skip = partial(original, *args, **kwargs), False
        try:
            self._read_rates()
            deepspeed_private.complete_gradients(self._zero)
            self.step()
            if self._pending is not None:  # it was cancelled, and the engine must still clear its gradients
                with Patches() as patches:
                    for optimizer in self._inner:
                        patches.set(optimizer, "step", do_nothing)
                    self._pending()
        finally:
            self._pending = None

    @transparent
    def _backward(self, original: Callable[..., object], loss: Tensor, *args: object, **kwargs: object) -> object:
        self.loss = loss
        try:
            return original(loss, *args, **kwargs)
        finally:
            self.loss = None

    def _read_rates(self) -> None:
        for own, theirs in zip(self.param_groups, self._inner[0].param_groups, strict=False):
            own["lr"] = theirs.get("lr")

    def _plain_forward(self, *args: object, **kwargs: object) -> object:
        engine = self._engine
        if not getattr(engine, "torch_autocast_enabled", bool)():
            return self.module(*args, **kwargs)
        with torch.autocast(engine.device.type, engine.torch_autocast_dtype()):
            return self.module(*args, **kwargs)

    def _plain_backward(self, loss: Tensor, retain_graph: bool = False, **_: object) -> Tensor:
        loss.backward(retain_graph=retain_graph)
        return loss


def _is_deepspeeds(hook: Any) -> bool:
    return (getattr(inspect.unwrap(hook), "__module__", None) or "").partition(".")[0] == "deepspeed"
