"""The scan of weights, buffers and optimizer state for non-finite values. All statements on them come from here."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard.monitor.digests import Digest, digests_of
from lightning_gradguard.monitor.history import Entry, History
from lightning_gradguard.monitor.module_index import BufferSlot, ModuleIndex, parameters_of
from lightning_gradguard.monitor.norms import join_vectors, read_norms
from lightning_gradguard.support.deepspeed_private import own_part
from lightning_gradguard.support.tensors import Summary, floats_of

Role = Literal["parameter", "buffer", "optimizer state"]

_JUMP = 10  # times the norm that the weights had when they were last known good
_OUTSIZED = 30  # times the usual size of an update
_RECENT = 8  # updates


@dataclass(frozen=True)
class Poison:
    """A weight, buffer or optimizer state that is not finite."""

    role: Role
    name: str
    tensor: Tensor
    values: Summary
    optimizer: int | None = None
    key: str | None = None  # within the optimizer's state, such as `exp_avg_sq`

    @property
    def label(self) -> str:
        return self.name if self.key is None else f"{self.name} ({self.key})"

    @property
    def stops_training(self) -> bool:
        """Whether the values cannot be intended. A parameter may use -inf as a mask; a frozen one may be unused."""
        if self.role == "parameter":
            return self.tensor.requires_grad and self.values.nonfinite > self.values.negative_inf
        return self.role == "optimizer state"

    @property
    def is_mask(self) -> bool:
        """Whether the tensor holds nothing but 0 and -inf."""
        values = self.values
        return values.nonfinite == values.negative_inf and values.lowest == values.highest == 0


class WeightsState(NamedTuple):
    """The result of one scan. "poisoned" means harmful non-finite values in weights, buffers or optimizer state."""

    values: Literal["finite", "poisoned", "unknown"] = "unknown"
    suspect_since: int | None = None  # the global step at which the weights' norm jumped
    is_dated: bool = False  # one update accounts for that jump; otherwise the step is only the earliest possible
    growth: float = 1.0  # how many times that norm has grown since it was last known good
    buffers: tuple[str, ...] = ()  # the poisoned ones, if nothing else is
    unexplained: Sequence[Poison] = ()  # non-finite values not yet recorded as intended or harmful


class _Baseline(NamedTuple):
    """The norms of the trainable weights, and the loss, when the weights were last known good."""

    global_step: int
    norms: dict[str, float]
    loss: float | None


class Weights:
    """Scans the model's state, and remembers which non-finite values are intended and which are harmful."""

    def __init__(
        self, module_index: ModuleIndex, history: History, optimizers: Callable[[], Sequence[Optimizer]]
    ) -> None:
        self._index, self._history, self._optimizers = module_index, history, optimizers
        self.known: dict[str, bool] = {}  # what is non-finite and explained, by label: whether it holds NaN
        self.condemned: dict[str, Role] = {}  # those of them that are poison
        self.is_let_through = False  # a harmful update was applied, and explains whatever is poisoned since
        self.is_readable = True  # not after a kernel has failed
        self._doubtful: set[str] = set()
        self._good: _Baseline | None = None
        self._digests: tuple[int, dict[str, Digest]] = -1, {}

    def scan(self) -> WeightsState:
        """Read every weight, buffer and optimizer state, and return whether training could go on from them."""
        if not self.is_readable:
            return WeightsState()
        entries = list(self._entries())
        norms, _ = read_norms([entry[2] for entry in entries])
        found = [self._poison(*entry, norm=norm) for entry, norm in zip(entries, norms, strict=True)]
        new = [poison for poison in found if poison is not None]
        if self.is_let_through:
            self.condemn(poison for poison in new if poison.role != "buffer" or self.is_statistic(poison))
            new = [poison for poison in new if poison.label not in self.condemned]
            self.is_let_through = bool(self.condemned)
        sure = [p for p in new if p.stops_training or p.values.nan or self.is_statistic(p)]
        if poisoned := self.condemned | {poison.label: poison.role for poison in sure}:
            only_buffers = set(poisoned.values()) == {"buffer"}
            return WeightsState("poisoned", buffers=tuple(poisoned) if only_buffers else (), unexplained=new)
        self._doubtful &= self.known.keys()
        if self._doubtful or not (self._index.is_complete and all(poison.is_mask for poison in new)):
            return WeightsState("unknown", unexplained=new)
        now = {entry[1]: norm for entry, norm in zip(entries, norms, strict=True) if entry[0] == "parameter"}
        return WeightsState("finite", *self._jump(now), unexplained=new)

    def accept(self, poisons: Iterable[Poison], *, is_sure: bool = True) -> None:
        """Record these non-finite values as intended. Unless that ``is_sure``, scans say "unknown" while they last."""
        for poison in poisons:
            self.known[poison.label] = bool(poison.values.nan)
            self._doubtful.update([poison.label] * (not is_sure))

    def condemn(self, poisons: Iterable[Poison]) -> None:
        """Record these non-finite values as harmful and already reported."""
        for poison in poisons:
            self.known[poison.label], self.condemned[poison.label] = bool(poison.values.nan), poison.role

    def is_statistic(self, poison: Poison) -> bool:
        """Return whether a tensor is a running statistic of a norm layer, which is never meant to be non-finite."""
        return poison.role == "buffer" and self._index.tracks_statistics(poison.name)

    def to_read(self, slots: Sequence[BufferSlot]) -> tuple[list[tuple[str, Tensor]], list[Tensor]]:
        """Return the buffers in these slots that can hold a NaN, and the tensors whose norms would show it."""
        buffers, tensors = [], []
        for name, registry, key in slots:
            if (buffer := registry.get(key)) is not None and buffer.is_floating_point():
                buffers.append((name, buffer))
                tensors.append(buffer)
        # While all of them are finite, they need not be told apart.
        return buffers, tensors if self.known else join_vectors(tensors)

    def among_buffers(self, buffers: Sequence[tuple[str, Tensor]], norms: Sequence[float]) -> list[Poison]:
        """Return the buffers that have turned non-finite. ``norms`` are those of the tensors from `to_read`."""
        if len(norms) != len(buffers):
            norms, _ = read_norms([buffer for _, buffer in buffers])
        poisons = [self._poison("buffer", *buffer, norm=norm) for buffer, norm in zip(buffers, norms, strict=True)]
        return [poison for poison in poisons if poison is not None]

    def after_rewind(self) -> None:
        """Forget what was known of weights that have been replaced by earlier ones."""
        self._good, self._digests = None, (-1, {})
        self.scan()

    def digests(self, batches: int) -> dict[str, Digest]:
        """Return the trainable weights' digests after this many batches. They are read once for each count."""
        if self._digests[0] != batches:
            trainable = {name: own_part(p) for name, p in self._index.parameters.items() if p.requires_grad}
            self._digests = batches, digests_of(trainable)
        return self._digests[1]

    def checkup(self, batches: int, global_step: int) -> None:
        """Record the weights as known good, unless their norm has jumped and the loss has not stayed near its level."""
        norms = {name: digest.norm for name, digest in self.digests(batches).items() if math.isfinite(digest.norm)}
        since, good = self._jump(norms)[0], self._good
        recent = [entry for entry in list(self._history.entries)[-_RECENT:] if entry.was_applied]
        losses = [e.loss for e in recent if e.loss is not None and (since is None or e.global_step > since)]
        loss = statistics.median(losses) if losses else None
        if since is None or (
            good and good.loss is not None and loss is not None and loss <= good.loss + abs(good.loss)
        ):
            self._good = _Baseline(global_step, norms, loss)

    def _jump(self, norms: dict[str, float]) -> tuple[int | None, bool, float]:
        """Return the step at which the weights' norm jumped, if it did, whether that is certain, and the growth."""
        if (good := self._good) is None:
            return None, False, 1.0
        names = [name for name in good.norms if name in norms and name in self._index.parameters]
        # Weights that start at zero may grow to any multiple of that.
        before, now = (
            max(math.hypot(*map(good.norms.__getitem__, names)), 1.0),
            math.hypot(*map(norms.__getitem__, names)),
        )
        if not now > _JUMP * before:
            return None, False, now / before
        entries = [entry for entry in self._history.entries if entry.was_applied]
        since = [entry for entry in entries if entry.global_step >= good.global_step]
        # An adaptive optimizer moves each value by up to its learning rate in every update.
        rate = min(statistics.median(max(entry.rates, default=0) for entry in entries), 1) if entries else 0
        values = sum(own_part(self._index.parameters[name]).numel() for name in names)
        updates = since[-1].global_step + 1 - good.global_step if since else 0  # the history may not reach back so far
        if now <= before + updates * rate * math.sqrt(values):
            return None, False, now / before
        step = (
            since[0].global_step if len(since) == 1 and not entries[:-1] else _first_outsized(entries, good.global_step)
        )
        return good.global_step if step is None else step, step is not None, now / before

    def _poison(
        self,
        role: Role,
        name: str,
        tensor: Tensor,
        optimizer: int | None = None,
        key: str | None = None,
        *,
        norm: float,
    ) -> Poison | None:
        label = name if key is None else f"{name} ({key})"
        if math.isfinite(norm):
            self.known.pop(label, None)
            self.condemned.pop(label, None)
            return None
        values = floats_of(tensor)
        if values is None or self.known.get(label, -1) >= math.isnan(norm):
            return None
        return Poison(role, name, tensor, Summary.of(values), optimizer, key)

    def _entries(self) -> Iterator[tuple[Role, str, Tensor, int | None, str | None]]:
        for name, parameter in self._index.parameters.items():
            yield "parameter", name, own_part(parameter), None, None
        for name, buffer in self._index.buffers().items():
            yield "buffer", name, buffer, None, None
        for index, optimizer in enumerate(self._optimizers()):
            for position, parameter in enumerate(parameters_of(optimizer)):
                name = self._index.name_of(parameter) or f"parameter {position} of optimizer {index}"
                if name not in self._index.parameters:
                    yield "parameter", name, parameter, index, None
                state = getattr(optimizer, "state", {}).get(parameter)
                for key, value in state.items() if isinstance(state, dict) else ():
                    if isinstance(value, Tensor):
                        yield "optimizer state", name, value, index, str(key)


def _first_outsized(entries: Sequence[Entry], earliest: int) -> int | None:
    """Return the step of the first update from ``earliest`` on that dwarfs those before it, if any does."""
    sizes = [max(entry.rates, default=1) * entry.norm for entry in entries]
    for at, entry in enumerate(entries):
        if at and entry.global_step >= earliest and sizes[at] > _OUTSIZED * max(sizes[max(at - _RECENT, 0) : at]):
            return entry.global_step
    return None
