"""Reading any kind of tensor safely, and describing tensors in one notation."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from lightning_gradguard.support import torch_private

_V = TypeVar("_V")

_FLOAT4 = getattr(torch, "float4_e2m1fn_x2", None)  # it has no NaN
_DTYPE_WORDS = (("bfloat", "bf"), ("float", "f"), ("complex", "c"), ("uint", "u"), ("int", "i"))


def values_of(tensor: Tensor) -> Tensor | None:
    """Return the values that this process holds as an ordinary dense tensor, or None if there are none to read."""
    if torch.nn.parameter.is_lazy(tensor):
        return None
    tensor = torch_private.local_shard(tensor)
    if tensor.layout is torch.jagged:
        tensor = torch_private.jagged_values(tensor)
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.is_mkldnn:
        return None
    if tensor.layout != torch.strided:
        tensor = torch_private.sparse_values(tensor)
    return tensor if is_plain(tensor) and storage_of(tensor) is not None else None


def is_plain(tensor: Tensor) -> bool:
    """Return False for a subclass that implements its own ops, and whose storage is therefore not its data."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    try:
        storage = tensor.untyped_storage()
    except (RuntimeError, ValueError):  # sparse, lazy and functorch tensors have none
        return None
    return storage if storage.nbytes() or not tensor.numel() else None  # FSDP frees storage under live tensors


def can_be_nonfinite(tensor: Tensor) -> bool:
    return (tensor.is_floating_point() and tensor.dtype is not _FLOAT4) or tensor.is_complex()


def floats_of(tensor: Tensor) -> Tensor | None:
    """Return `values_of` a tensor that could hold a NaN, or else None. Few ops run on float8, so it is upcast."""
    values = values_of(tensor) if can_be_nonfinite(tensor) else None
    if values is None or not values.numel():
        return None
    return values if values.dtype.itemsize > 1 else values.detach().to(torch.bfloat16)


def all_finite(values: Tensor) -> bool:
    if values.is_complex():
        return bool(values.isfinite().all())
    # A sum is the quickest pass, and can only err by overflowing.
    return math.isfinite(values.sum().item()) or all(math.isfinite(end.item()) for end in torch.aminmax(values))


def is_nonfinite(tensor: Tensor) -> bool:
    values = floats_of(tensor)
    return values is not None and not all_finite(values.detach())


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Yield the tensors among a call's arguments or results."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, dict):
        yield from tensors_in(list(value.values()))


def overwrite(target: Tensor, source: Tensor) -> None:
    """Copy ``source`` into ``target`` without autograd noticing.

    Memory that already holds the right values may be read-only, so it is left alone.
    """
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        if values_of(target) is target and target.shape == source.shape:
            if source.dtype is target.dtype and torch.equal(_bytes_of(target), _bytes_of(source.to(target.device))):
                return
            once = tuple(slice(None) if stride else slice(1) for stride in target.stride())  # it may be expanded
            target.data[once].copy_(source[once])  # `data` has a version counter of its own
        else:
            with torch_private.preserve_version(target):
                target.copy_(source)


def _bytes_of(tensor: Tensor) -> Tensor:
    flat = tensor.resolve_conj().resolve_neg().reshape(-1)
    return (flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)


def size_of(tensor: Tensor) -> int:
    """Return the number of bytes that holding a tensor keeps from being freed."""
    values = tensor if type(tensor) is Tensor and tensor.layout is torch.strided else values_of(tensor)
    return 0 if values is None else values.numel() * values.element_size()


def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    return next((name.replace(long, short) for long, short in _DTYPE_WORDS if name.startswith(long)), name)


def notation(tensor: Tensor) -> str:
    return f"{dtype_name(tensor.dtype)}[{','.join(map(str, tensor.shape))}]"


@dataclass(frozen=True)
class Summary:
    """The statistics that a trace keeps of a tensor."""

    notation: str
    dtype: torch.dtype
    size: int
    nan: int
    positive_inf: int
    negative_inf: int
    lowest: float | None
    highest: float | None

    @classmethod
    def of(cls, values: Tensor) -> Summary:
        real = values.detach().abs() if values.is_complex() else values.detach()
        finite = real[real.isfinite()]
        lowest, highest = (float(end) for end in torch.aminmax(finite)) if finite.numel() else (None, None)
        counts = [int(mask.sum()) for mask in (real.isnan(), real == math.inf, real == -math.inf)]
        return cls(notation(values), values.dtype, values.numel(), counts[0], counts[1], counts[2], lowest, highest)

    @property
    def nonfinite(self) -> int:
        return self.nan + self.positive_inf + self.negative_inf

    @property
    def word(self) -> str:
        """The non-finite values by name, such as "NaN and -inf"."""
        return " and ".join(word for word, _ in self._counts())

    def _counts(self) -> list[tuple[str, int]]:
        counts = (("NaN", self.nan), ("inf", self.positive_inf), ("-inf", self.negative_inf))
        return [(word, count) for word, count in counts if count]

    def __str__(self) -> str:
        parts = [f"{count} {word}" for word, count in self._counts()]
        if self.lowest is not None:
            same = self.lowest == self.highest
            extent = f"{self.lowest:.4g}" if same else f"from {self.lowest:.4g} to {self.highest:.4g}"
            parts.append(f"the rest {extent}" if parts else f"all {extent}" if same and self.size > 1 else extent)
        return f"{self.notation}: {', '.join(parts) or 'empty'}"

    def as_json(self) -> dict[str, Any]:
        counts = {"nan": self.nan, "posinf": self.positive_inf, "neginf": self.negative_inf}
        extent = {"min": self.lowest, "max": self.highest}
        return {"text": str(self), "tensor": self.notation, "size": self.size, **counts, **extent}


class IdentityMap(Generic[_V]):
    """A weak map keyed by identity, since tensors compare by value. A trace must not keep its tensors alive."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], _V]] = {}

    def get(self, key: object) -> _V | None:
        entry = self._entries.get(id(key))
        return entry[1] if entry is not None and key is not None and entry[0]() is key else None

    def set(self, key: object, value: _V) -> None:
        if key is not None:
            entries, number = self._entries, id(key)
            entries[number] = weakref.ref(key, lambda _: entries.pop(number, None)), value

    def clear(self) -> None:
        self._entries.clear()
