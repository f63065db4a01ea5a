"""The private names of DeepSpeed. They follow the rules of `torch_private`, and nothing here imports DeepSpeed."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_gradguard.support.private import attribute

TAKE_STEP = "_take_model_step"  # the engine's method that clips and updates, once gradients have accumulated

_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_PARAMETER_HOOKS = ("_post_accumulate_grad_hooks", "_backward_hooks")


def is_split(parameter: Tensor) -> bool:
    """Return whether ZeRO stage 3 keeps a parameter in partitions, and gathers it only while it is used."""
    return "ds_tensor" in vars(parameter) and "ds_process_group" in vars(parameter)


def own_part(parameter: Tensor) -> Tensor:
    """Return the values of a parameter that this rank stores: all of them, unless it `is_split`."""
    if not is_split(parameter):
        return parameter
    return _without_padding(parameter, vars(parameter)["ds_tensor"]).requires_grad_(parameter.requires_grad)


def whole_bytes(parameter: Any) -> int:
    return int(parameter.ds_numel * parameter.element_size())


def is_in_memory(parameter: Any) -> bool:
    """Return whether a split parameter's partitions stay in memory, and are never swapped out to a disk."""
    return getattr(parameter.ds_tensor, "final_location", None) != "nvme"


def gather(parameter: Any) -> Tensor:
    """Return a copy of all of a split parameter. Unlike DeepSpeed's own gathers, this moves none of its records."""
    part = parameter.ds_tensor.detach().to(parameter.device).flatten()
    parts = part.new_empty(dist.get_world_size(parameter.ds_process_group), len(part))
    dist.all_gather(list(parts), part, group=parameter.ds_process_group)
    whole: Tensor = parts.flatten()[: parameter.ds_numel].view(parameter.ds_shape)
    return whole


def complete_gradients(zero: Any) -> None:
    """Clear the partitions of the parameters that had no gradient this time, as the step is about to."""
    getattr(zero, "_fill_missing_grad_partitions", tuple)()


def gradient_part(zero: Any, parameter: Any) -> Tensor | None:
    """Return this rank's part of a gradient, or a tensor with its norm, or None if the rank has no part."""
    if is_split(parameter) and zero.swap_optimizer:  # the values are on a disk
        return torch.as_tensor(zero.norm_for_param_grads.get(zero.get_param_id(parameter), 0.0))
    if is_split(parameter):
        return _without_padding(parameter, attribute(zero, "_get_fp32_grad_state_partition")(parameter, True)[0])
    if (mapping := attribute(parameter, "_hp_mapping")) is None:
        return None
    part, place = (
        mapping.get_lp_grad_fragment(attribute(parameter, "_index_in_param_group")),
        mapping.lp_fragment_address,
    )
    gradient: Tensor = part.flatten()
    return gradient.narrow(0, place.start, place.numel) if len(gradient) == parameter.numel() else gradient


def has_partitions(parameter: Tensor) -> bool:
    return is_split(parameter) or "_hp_mapping" in vars(parameter)


def state_parts(zero: Any, parameter: Any) -> dict[str, Tensor]:
    """Return this rank's part of a parameter's fp32 master copy and of its optimizer state, by name."""
    if (mapping := vars(parameter).get("_hp_mapping")) is not None:
        return {"master copy": mapping.hp_fragment, **(mapping.optim_fragment or {})}
    if not is_split(parameter) or zero.swap_optimizer:
        return {}
    group, start, length = zero.grad_position[zero.get_param_id(parameter)]
    flat = zero.fp32_partitioned_groups_flat[group]
    whole = {"master copy": flat, **zero.optimizer.state.get(flat, {})}
    return {
        name: _without_padding(parameter, value.detach().narrow(0, start, length))
        for name, value in whole.items()
        if isinstance(value, Tensor) and value.shape == flat.shape
    }


def trained_groups(zero: Any) -> list[list[Tensor]] | None:
    """Return the model's parameters that a wrapper of an optimizer trains, or None if it is a plain optimizer."""
    names = ("bit16_groups", "bf16_groups", "fp16_groups")
    if (groups := next(filter(None, map(vars(zero).get, names)), None)) is None:
        return None
    merged: list[list[Tensor]] = [[] for _ in zero.param_groups]
    for at, group in enumerate(groups):  # stage 3 cuts large groups into several
        merged[vars(zero).get("sub_group_to_group_id", {}).get(at, at)] += group
    return merged


def skips_nonfinite(zero: Any, *, is_bf16: bool) -> bool:
    """Return whether an optimizer with no loss scale skips a step whose gradients are not finite."""
    if (is_asked := getattr(zero, "check_grad_overflow", None)) is not None and (is_asked or is_bf16):
        return bool(is_asked)
    return hasattr(sys.modules[type(zero).__module__], "is_invalid_grad_norm")  # older releases let it through


def hook_registries(module: nn.Module) -> Iterator[dict[int, Any]]:
    """Yield the dicts in which torch keeps the hooks of a model's modules and parameters."""
    for part in module.modules():
        yield from filter(None, map(vars(part).get, _MODULE_HOOKS))
    for parameter in module.parameters():
        yield from filter(None, (getattr(parameter, name, None) for name in _PARAMETER_HOOKS))


def _without_padding(parameter: Any, part: Tensor) -> Tensor:
    """Cut the padding off the last ranks' parts, since it may be memory that nothing has written."""
    before = dist.get_rank(parameter.ds_process_group) * parameter.ds_tensor.ds_numel
    return part.detach().flatten()[: max(parameter.ds_numel - before, 0)]
