"""The state that a replay could change and the sandbox could not put back."""

from __future__ import annotations

from torch import nn

from lightning_gradguard.monitor.partitioned import partitioned_among
from lightning_gradguard.replay.reachable import Reachable
from lightning_gradguard.replay.replayable import Replayable
from lightning_gradguard.support import words


def why_irreversible(host: Replayable, present: Reachable) -> str | None:
    """Return why the sandbox could not undo a replay, given what a step can reach, or None if it could."""
    if streams := [name for name, stream in present.streams.items() if not host.stands_in_for(stream)]:
        return f"a replay could use up items of {words.names(streams)}"
    if present.too_large:
        return f"there is no room for a copy of {words.names(present.too_large)}"
    # A second engine's, such as a reference model's. Those of the one that trains are taken out of a replay.
    isolated = {id(p) for engine in partitioned_among(host.optimizers) for p in engine.module.parameters()}
    if any("ds_tensor" in vars(tensor) and id(tensor) not in isolated for _, tensor in present.tensors.values()):
        return "a model that does not train is split by ZeRO stage 3, whose records the sandbox cannot put back"
    if any(_keeps_fp8_scales(module) for _, module in host.module_index.modules):
        return "a replay would move transformer-engine's fp8 scales"
    return None


def _keeps_fp8_scales(module: nn.Module) -> bool:
    """Return whether a module holds transformer-engine's fp8 scales.

    That library's kernels write to them unseen, and so does its process-wide registry.
    """
    is_from_library = any(cls.__module__.startswith("transformer_engine") for cls in type(module).__mro__)
    return (is_from_library or "fp8_meta" in vars(module)) and bool(vars(module).get("fp8", True))
