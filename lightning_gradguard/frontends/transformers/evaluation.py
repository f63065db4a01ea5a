"""A record of a Trainer's evaluation, from which the batch that spoiled its loss is replayed."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_gradguard.frontends.loop.batches import draws_of
from lightning_gradguard.frontends.loop.fit import LoopFit
from lightning_gradguard.frontends.loop.interception import Interception
from lightning_gradguard.frontends.reloaded_evaluation import MOST_BATCHES, ReloadedEvaluation, Scored
from lightning_gradguard.monitor.draws import Draw
from lightning_gradguard.replay.replayable import Actions
from lightning_gradguard.source.stack import boundary


class TrainerEvaluation:
    """Keeps each batch's indices and loss, with no read from the device, until the evaluation's metrics are known."""

    def __init__(self, trainer: Any, interception: Interception) -> None:
        self._trainer, self._origins = trainer, interception.origins
        self._batches: list[Scored] = []
        self._predict: Callable[[Any], Any] | None = None
        self._number = 0

    def note_batch(self, predict: Callable[[Any], Any], inputs: object, outputs: Any) -> None:
        """Record a call of `prediction_step`, which ``predict`` makes again for another batch."""
        origin = self._origins.origins_of({"inputs": inputs})["inputs"]
        names = {id(origin.loader()): "get_eval_dataloader()"} if origin else {}
        draws = draws_of({"inputs": origin}, names, by_position=False)
        loss = outputs[0] if isinstance(outputs, tuple | list) and outputs else None  # a subclass may return anything
        if draws and isinstance(loss, Tensor) and len(self._batches) < MOST_BATCHES:
            # Indices that are sought by value would keep the batch.
            self._batches.append(Scored(self._number, draws[0]._replace(drawn=draws[0].indices), loss.detach()))
        self._predict, self._number = predict, self._number + 1

    def end(self, fit: LoopFit, metrics: Mapping[str, object]) -> None:
        """Have the metrics checked, and begin a new record."""
        batches, self._batches, self._number = self._batches, [], 0
        values = {name: torch.tensor(value, device="cpu") for name, value in metrics.items() if type(value) is float}
        watched = self._trainer.args.metric_for_best_model or ""
        watched = watched if watched.startswith("eval_") else f"eval_{watched}"
        watchers = {watched: f"`metric_for_best_model` is `{watched}`, so the best checkpoint cannot be told"}
        losses = [batch.loss.float().mean() for batch in batches if batch.loss is not None]
        if losses and all(math.isfinite(value) for name, value in values.items() if name.endswith("_loss")):
            values["loss"] = torch.stack(losses).mean()
            watchers["loss"] = "the Trainer leaves such batches out of the loss that it reports"
        if batches:
            evaluation = ReloadedEvaluation(fit.session.context, values, batches, self._score, watchers=watchers)
            fit.session.on_evaluation(evaluation)
        self._predict = None

    @boundary
    def _score(self, name: str, batch: Any, draw: Draw | None, actions: Actions) -> None:
        assert self._predict is not None
        self._trainer.model.eval()
        if name.endswith("loss"):
            actions.note_loss(self._predict(batch)[0])
