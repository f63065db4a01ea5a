"""What optimizers, scalers and the autograd engine do during a replay."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_gradguard.monitor.module_index import parameters_of, raw_optimizer
from lightning_gradguard.replay.replayable import Replayable
from lightning_gradguard.replay.undo import OldGraphDetacher
from lightning_gradguard.support import torch_private
from lightning_gradguard.support.patches import Patches, do_nothing
from lightning_gradguard.trace.graph import hides_leaves, leaves_of, nodes_of
from lightning_gradguard.trace.tracer import Tracer


class StandIns:
    """Replacements for optimizer, scaler and backward calls, which notify observers but change no weight or scaler."""

    def __init__(self, host: Replayable, tracer: Tracer, detacher: OldGraphDetacher) -> None:
        self._host, self._tracer, self._detacher = host, tracer, detacher
        self.loss_scale = 1.0
        self.convert: Callable[[Any], Any] = lambda value: value

    def install(self, patches: Patches, optimizers: Iterable[Optimizer], scalers: Iterable[GradScaler]) -> None:
        for optimizer in optimizers:
            # A bound method, as a scheduler that the step builds expects.
            patches.set(optimizer, "step", MethodType(lambda *args, **kwargs: self.step(*args, **kwargs), optimizer))
        for scaler in scalers:
            patches.set(scaler, "scale", self._scale_own)
            patches.set(scaler, "unscale_", self.unscale)
            patches.set(scaler, "step", self._scaler_step)
            patches.set(scaler, "update", do_nothing)
            patches.set(scaler, "get_scale", lambda: self.loss_scale)
        patches.set_for_thread(torch.autograd, torch_private.ENGINE_ENTRY, self._backward)

    def note_loss(self, loss: Tensor) -> None:
        self._tracer.announce("on_loss", loss)

    def scale(self, loss: Tensor) -> Tensor:
        scaled = loss * torch.full((), self.loss_scale, dtype=torch.float32, device=loss.device)
        self._tracer.announce("on_scale", scaled)
        return scaled

    def unscale(self, optimizer: Optimizer) -> None:
        self._tracer.announce("on_unscale", raw_optimizer(optimizer))

    def step(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None, **_: Any) -> Any:
        optimizer = raw_optimizer(optimizer)
        result = None if closure is None else closure()
        self._tracer.announce("on_optimizer_step", optimizer)
        with torch_private.without_modes():
            # Autograd must see the write, as it would have. It does not see a fused optimizer's.
            if not any(group.get("fused") for group in optimizer.param_groups):
                torch.autograd.graph.increment_version([p for p in parameters_of(optimizer) if p.grad is not None])
        return result

    def _scale_own(self, outputs: Any) -> Any:
        if not isinstance(outputs, Tensor):
            return type(outputs)(map(self._scale_own, outputs))
        self.note_loss(outputs)
        return self.scale(outputs)

    def _scaler_step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        self.unscale(optimizer)
        self.step(optimizer)

    def _backward(
        self, roots: Any, seeds: Any, retains: bool, creates: bool, inputs: Any, *rest: Any, **flags: Any
    ) -> Any:
        engine = torch_private.engine_entry()
        accumulates = flags.get("accumulate_grad", False)
        self._tracer.announce("before_backward", roots, accumulates=accumulates, retains=retains)
        with torch_private.without_modes():
            # A custom function can lead into a live graph past the detacher.
            retains = retains or any(map(self._detacher.is_old_node, nodes_of(roots)))
            bypass = accumulates and self._host.ddp is not None and not hides_leaves(roots)
            leaves = (list(inputs) or leaves_of(roots)) if bypass else []
        if leaves:
            # DDP counts every accumulation into `.grad`, even when idle, so get the gradients without one.
            flags.update(accumulate_grad=False, allow_unreachable=True)
            for leaf, gradient in zip(
                leaves, engine(roots, seeds, retains, creates, tuple(leaves), **flags), strict=True
            ):
                if gradient is not None:
                    leaf.grad = gradient.clone() if leaf.grad is None else leaf.grad + gradient
            result: Any = ()
        else:
            result = engine(roots, seeds, retains, creates, inputs, *rest, **flags)
        self._tracer.announce("after_backward")
        return result
