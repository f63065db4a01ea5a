"""Handing findings and statistics to the callbacks through which a Trainer logs."""

from __future__ import annotations

import copy
import textwrap
from pathlib import Path
from typing import Any

from lightning_gradguard.finding import Finding
from lightning_gradguard.report import files
from lightning_gradguard.report.shared_text import text_for_loggers
from lightning_gradguard.support.ownership import is_a


def log_finding(trainer: Any, finding: Finding, path: str | Path | None, count: int) -> None:
    """Log the number of findings so far, and this one's message wherever a logger takes text."""
    handler, logs = trainer.callback_handler, {"gradguard/findings": float(count)}
    # With a copy of the flags, since `Trainer.log` would call off a log that is due.
    handler.call_event("on_log", trainer.args, trainer.state, copy.copy(trainer.control), logs=logs)
    message, tag = text_for_loggers(finding, path), f"gradguard/{finding.kind}"
    for callback in handler.callbacks if trainer.state.is_world_process_zero else ():
        if is_a(callback, "TensorBoardCallback") and callback.tb_writer is not None:
            callback.tb_writer.add_text(tag, textwrap.indent(message, "    "), finding.global_step)  # not Markdown
            callback.tb_writer.flush()
        elif is_a(callback, "WandbCallback"):
            wandb = vars(callback)["_wandb"]
            wandb.log({tag: wandb.Table(columns=["global_step", "finding"], data=[[finding.global_step, message]])})
        elif is_a(callback, "MLflowCallback"):
            vars(callback)["_ml_flow"].log_text(message, f"gradguard/{next(files.folder_names(finding))}.txt")
