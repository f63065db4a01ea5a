"""Wrappers on one Trainer. Its `training_step`, which includes backward, is the step of a plain loop."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch

from lightning_gradguard.finding import Finding
from lightning_gradguard.frontends.loop.call import Call
from lightning_gradguard.frontends.loop.supervision import supervised
from lightning_gradguard.frontends.loop.tracker import Tracker
from lightning_gradguard.frontends.transformers import checkpoints
from lightning_gradguard.frontends.transformers.evaluation import TrainerEvaluation
from lightning_gradguard.frontends.transformers.loggers import log_finding
from lightning_gradguard.kinds import INTERNAL
from lightning_gradguard.replay.replayable import Moment
from lightning_gradguard.source.stack import boundary
from lightning_gradguard.support.ownership import is_a
from lightning_gradguard.support.patches import Patches

_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]


def is_event(name: str) -> bool:
    """Return whether a Trainer may call the method with this name on its callbacks."""
    callback = getattr(sys.modules.get("transformers.trainer_callback"), "TrainerCallback", None)
    return name.startswith("on_") and hasattr(callback, name)


def running_trainer() -> Any:
    """Return the Trainer that is calling a callback. It is found on the stack, since callbacks are not given it."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",) and is_a(owner := frame.f_locals.get("self"), "Trainer"):
            return owner
        frame = frame.f_back
    raise TypeError("on_train_begin is for transformers' Trainer to call.")


class _BatchCall(NamedTuple):
    """A call of a Trainer's method with a model and a batch, which can be made again with another batch."""

    model: object
    inputs: object
    with_batch: Callable[[Any], Any]

    @classmethod
    def of(cls, method: Callable[..., Any], args: _Args, kwargs: _Kwargs) -> _BatchCall | None:
        """Find those two by position or by transformers' names. Return None if a subclass passes them otherwise."""
        if len(args) > 1:
            return cls(args[0], args[1], lambda batch: method(args[0], batch, *args[2:], **kwargs))
        if "inputs" in kwargs:
            model = args[0] if args else kwargs.get("model")
            return cls(model, kwargs["inputs"], lambda batch: method(*args, **kwargs | {"inputs": batch}))
        return None


class TrainerHooks:
    """Wrappers that report each call of one Trainer's `training_step` to a `Tracker` as a step."""

    def __init__(self, trainer: Any, tracker: Tracker) -> None:
        self._trainer, self.tracker = trainer, tracker
        self._epoch = self._batch = -1
        self._evaluation = TrainerEvaluation(trainer, tracker.interception)

    def install(self, patches: Patches) -> None:
        patches.wrap(self._trainer, "training_step", self._training_step)
        patches.wrap(self._trainer.callback_handler, "on_step_end", self._after_update)
        patches.wrap(self._trainer, "prediction_step", self._prediction_step)
        patches.wrap(self._trainer.callback_handler, "on_evaluate", self._after_evaluation)
        if hasattr(self._trainer, checkpoints.SAVE) and hasattr(self._trainer, checkpoints.OUTPUT_DIR):
            patches.wrap(self._trainer, checkpoints.SAVE, self._save_checkpoint)
        if hasattr(self._trainer, checkpoints.FINISH):
            patches.wrap(self._trainer, checkpoints.FINISH, self._finish)
        if self.tracker.policy.guards[0].log_statistics:
            patches.wrap(self._trainer, "log", self._log)
        patches.set(self.tracker.publisher, "after_show", self._log_finding)

    @boundary
    def _training_step(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.tracker.is_idle or not self._begin(original, args, kwargs):
            return original(*args, **kwargs)
        try:
            loss = original(*args, **kwargs)
        except BaseException as error:
            if not self.tracker.end_step(error):
                raise
            return torch.zeros((), device=self._trainer.args.device)
        self.tracker.end_step()
        return loss

    def _after_update(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        control = original(*args, **kwargs)
        if (fit := self.tracker.fit) is not None:
            fit.end_batch()
            control.should_training_stop |= fit.adapter.is_stopped
        return control

    @boundary
    def _prediction_step(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outputs = original(*args, **kwargs)
        if not self.tracker.is_idle:
            self._note_prediction(original, args, kwargs, outputs)
        return outputs

    @supervised
    def _note_prediction(self, method: Callable[..., Any], args: _Args, kwargs: _Kwargs, outputs: object) -> None:
        if (call := _BatchCall.of(method, args, kwargs)) is not None:
            self._evaluation.note_batch(call.with_batch, call.inputs, outputs)

    def _after_evaluation(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (fit := self.tracker.fit) is not None:
            metrics = args[3] if len(args) > 3 else kwargs.get("metrics")
            fit.session.attempt("noting the validation", self._evaluation.end, fit, metrics or {})
            fit.session.attempt("noting the validation", fit.held_out.finish)
            self._trainer.control.should_training_stop |= fit.adapter.is_stopped
        return original(*args, **kwargs)

    def _save_checkpoint(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if (fit := self.tracker.fit) is None:
            original(*args, **kwargs)
        else:
            checkpoints.save_checkpoint(fit, self._trainer, partial(original, *args, **kwargs))

    def _finish(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with checkpoints.keeping_last_good(self.tracker.fit):
            return original(*args, **kwargs)

    def _log(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if "loss" in (logs := args[0] if args else kwargs.get("logs", {})):
            logs |= self.tracker.supervisor.attempt("logging its statistics", self.tracker.metrics) or {}
        return original(*args, **kwargs)

    def _log_finding(self, finding: Finding, path: str | Path | None) -> None:
        count = len(self.tracker.publisher.alarms)
        if finding.kind != INTERNAL:  # which may be about a logger
            self.tracker.supervisor.attempt(
                "handing a finding to a logger", log_finding, self._trainer, finding, path, count
            )

    @supervised
    def _begin(self, method: Callable[..., Any], args: _Args, kwargs: _Kwargs) -> bool:
        if (step := _BatchCall.of(method, args, kwargs)) is None:
            return False
        trainer, call, model, inputs = self._trainer, Call(function=step.with_batch), step.model, step.inputs
        if self.tracker.fit is None:
            self.tracker.interception.find_older_optimizers()
        epoch = int(trainer.state.epoch or 0)
        self._epoch, self._batch = epoch, self._batch + 1 if epoch == self._epoch else 0
        call.moment = Moment(epoch, self._batch, trainer.state.global_step)
        call.variables = {"model": model, "trainer": trainer}
        origin = self.tracker.interception.origins.origins_of({"inputs": inputs})["inputs"]
        call.loader_names = {id(origin.loader()): "get_train_dataloader()"} if origin else {}
        call.note_origins({"inputs": origin})
        self.tracker.begin_step(call, inputs, sees_errors=True).follow(is_possible=True)
        return True
