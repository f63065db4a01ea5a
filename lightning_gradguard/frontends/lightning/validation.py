"""A record of a Trainer's validation loop, from which any of its batches can be loaded and replayed afterwards."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_gradguard.checks.context import Context
from lightning_gradguard.frontends.lightning import lightning_private
from lightning_gradguard.frontends.lightning.adapter import LightningAdapter
from lightning_gradguard.frontends.lightning.loaders import Loaders
from lightning_gradguard.frontends.lightning.packages import callbacks_of
from lightning_gradguard.monitor.draws import Draw
from lightning_gradguard.replay.reload import load_batch
from lightning_gradguard.replay.replayable import Actions, Moment
from lightning_gradguard.replay.step import ArrayCopier, KeptArguments, Step
from lightning_gradguard.support.ownership import is_a
from lightning_gradguard.support.patches import Patches
from lightning_gradguard.support.tensors import is_nonfinite

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_CLOSING_HOOK = "on_validation_epoch_end"
_MOST_BATCHES = 20_000  # that are noted


class _Batch(NamedTuple):
    """The record of one validation batch. Making it needs no tensor op and no read from the device."""

    batch_idx: int
    loader_idx: int
    draws: Sequence[Draw]
    running: dict[str, Tensor]  # the logged sums after it


class Validation:
    """The `Evaluation` of one run of a Trainer's validation loop."""

    def __init__(self, trainer: Trainer, adapter: LightningAdapter, loaders: Loaders, context: Context) -> None:
        self._trainer, self._adapter, self._module = trainer, adapter, trainer.lightning_module
        self._replayer, self._recorder = context.replayer, context.step_buffer.recorder
        self._loaders = loaders
        self._batches: list[_Batch] = []
        self._closing: Step | None = None
        self._numbers: set[str] = set()
        # Lightning keeps a sum for every name that was ever logged, and replaces it whenever more is added.
        self._at_start = lightning_private.logged_by_name(trainer)

    def note_batch(self, batch_idx: int, loader_idx: int) -> None:
        if len(self._batches) < _MOST_BATCHES:
            logged = lightning_private.logged_by_name(self._trainer).items()
            running = {name: v for name, v in logged if isinstance(v, Tensor) and v is not self._at_start.get(name)}
            self._batches.append(_Batch(batch_idx, loader_idx, self._loaders.draws(), running))

    def before_closing(self) -> None:
        """Snapshot the state before the user's `on_validation_epoch_end` sums up and clears what batches stored."""
        if self._adapter.has_hooks(_CLOSING_HOOK):
            self._closing = self._step(0)

    def values(self) -> dict[str, Tensor]:
        logged, metrics = lightning_private.logged_by_name(self._trainer), self._trainer.callback_metrics
        return {name: metrics[name] for name in logged if name in metrics}

    def consequences(self, name: str) -> list[str]:
        said = []
        for callback in (
            c for c in callbacks_of(self._trainer) if getattr(c, "monitor", None) in (name, f"{name}_epoch")
        ):
            if is_a(callback, "EarlyStopping"):
                effect = "stops the run for it" if getattr(callback, "check_finite", True) else "sees no progress"
            else:
                effect = "cannot tell which checkpoint is best" if is_a(callback, "Checkpoint") else "cannot judge it"
            said.append(f"`{type(callback).__name__}` monitors `{name}`, and {effect}")
        for config in self._trainer.lr_scheduler_configs:
            if config.reduce_on_plateau and config.monitor in (name, f"{name}_epoch"):
                said.append(
                    f"`{type(config.scheduler).__name__}` monitors `{name}`, and will keep cutting the learning rate"
                )
        return said

    def is_running(self, name: str) -> bool:
        return bool(self._batches) and name in self._batches[-1].running

    def was_a_number(self, name: str) -> bool:
        return name in self._numbers

    def first_bad_batch(self, name: str) -> int | None:
        return None if (batch := self._first_bad(name)) is None else batch.batch_idx

    def batches(self, name: str, only: int | None, also: Callable[[], list[Tensor]]) -> Iterator[Step]:
        for noted in filter(None, self._batches if only is None else [self._first_bad(name)]):
            sandbox = self._replayer.sandbox
            if len(noted.draws) != 1 or (batch := load_batch(noted.draws[0], noted.batch_idx, sandbox)) is None:
                return
            step = self._step(noted.batch_idx)
            others = lightning_private.validation_arguments(self._trainer, noted.batch_idx, noted.loader_idx)
            if (batch := self._transferred(step, batch, noted.loader_idx)) is None:
                return
            step.arguments, step.draws = KeptArguments((batch, *others), ArrayCopier(0, 0)), noted.draws
            step.run = partial(self._replay_batch, name, also)
            yield step

    def _transferred(self, step: Step, batch: object, loader_idx: int) -> object:
        """Return a batch after the user's transfer hooks, which run in the sandbox, or None if they raise."""
        results: list[object] = []
        with self._replayer.open(step, alone=True) as stage:
            stage.call(lambda: results.append(lightning_private.transfer(self._trainer, batch, loader_idx)))
        return next(iter(results), None)

    def closing(self, name: str) -> Step:
        step = self._closing or self._step(0)
        step.run = partial(self._replay_closing, name)
        return step

    def _first_bad(self, name: str) -> _Batch | None:
        having = [batch for batch in self._batches if name in batch.running]
        finite = torch.stack([batch.running[name].isfinite().all() for batch in having]).tolist() if having else []
        return next(itertools.compress(having, (not each for each in finite)), None)

    def _step(self, batch_idx: int) -> Step:
        step = Step(Moment(self._trainer.current_epoch, batch_idx, self._trainer.global_step))
        step.arguments = KeptArguments((None,), ArrayCopier(0, 0))
        self._recorder.keep_all_state(step)
        return step

    def _replay_batch(
        self, name: str, also: Callable[[], list[Tensor]], arguments: tuple[Any, ...], actions: Actions, **_: bool
    ) -> None:
        for _name, module in self._adapter.module_index.modules:
            if isinstance(module, Metric):
                module.reset()
        before = {id(tensor): tensor for tensor in also()}
        with self._offering(name, actions), self._trainer.precision_plugin.val_step_context():
            self._module.validation_step(*arguments)
        for tensor in sorted(also(), key=lambda tensor: id(tensor) in before):  # what this batch has stored comes first
            if id(tensor) not in before or is_nonfinite(tensor):
                actions.note_loss(tensor)

    def _replay_closing(self, name: str, arguments: tuple[Any, ...], actions: Actions, **_: bool) -> None:
        if isinstance(metric := lightning_private.logged_by_name(self._trainer).get(name), Metric):
            actions.note_loss(type(metric).compute(metric))  # past its cache
        with self._offering(name, actions):
            self._adapter.call_hook(True, _CLOSING_HOOK)

    def _offering(self, name: str, actions: Actions) -> Patches:
        """Patch `log` and `log_dict` so that a value logged under ``name`` counts as the loss. Return the patches."""

        def log_dict(values: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
            value = dict(values.items()).get(name.partition("/dataloader_idx")[0])
            if isinstance(value, Tensor | Real):
                self._numbers.update([name] * isinstance(value, Real))
                actions.note_loss(torch.as_tensor(value))

        patches = Patches()
        for owner in (self._module, *callbacks_of(self._trainer)):
            patches.set(owner, "log", lambda name, value, *args, **kwargs: log_dict({name: value}))
            patches.set(owner, "log_dict", log_dict)
        return patches
