"""A `ModelCheckpoint`'s best and last paths, as they would be if it had never saved non-finite weights."""

from __future__ import annotations

from typing import Any


class SoundRanking:
    """Tracks which of one `ModelCheckpoint`'s files still exist and are free of non-finite weights."""

    def __init__(self, callback: Any) -> None:
        self._callback = callback
        self._scores: dict[str, Any] = dict(callback.best_k_models)  # oldest first; None where nothing is monitored
        self._last = callback.last_model_path
        if callback.best_model_path:
            self._scores.setdefault(callback.best_model_path, callback.best_model_score)

    def note_written(self, path: str) -> None:
        """Record a good file, if it is this callback's. A callback enters a path in its lists before it saves."""
        callback = self._callback
        if path == callback.last_model_path:
            self._last = path
        if path == callback.best_model_path or path in callback.best_k_models:
            self._scores.pop(path, None)
            self._scores[path] = callback.best_k_models.get(path)

    def note_removed(self, path: str) -> None:
        self._scores.pop(path, None)

    def put_back(self) -> None:
        """Make the callback name only good files, so that `ckpt_path="best"` and `last_model_path` load one."""
        callback = self._callback
        callback.last_model_path = self._last
        scored = [path for path, score in self._scores.items() if score is not None]
        if callback.monitor is None or not scored:
            callback.best_model_path = next(reversed(self._scores), "")
            callback.best_k_models, callback.best_model_score, callback.kth_best_model_path = {}, None, ""
            return
        ranked = sorted(scored, key=lambda path: float(self._scores[path]), reverse=callback.mode == "max")
        ranked = ranked[: callback.save_top_k] if callback.save_top_k > 0 else ranked
        callback.best_k_models = {path: self._scores[path] for path in ranked}
        callback.best_model_path, callback.best_model_score = ranked[0], self._scores[ranked[0]]
        callback.kth_best_model_path, callback.kth_value = ranked[-1], self._scores[ranked[-1]]
