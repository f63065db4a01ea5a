"""Using the run's loggers for findings: their directory for files, and their text logging where they have it."""

from __future__ import annotations

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_gradguard.finding import Finding
from lightning_gradguard.report import files
from lightning_gradguard.report.shared_text import text_for_loggers
from lightning_gradguard.support.ownership import is_a
from lightning_gradguard.support.patches import Patches

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def own_log_dir(trainer: Trainer) -> str:
    """Return the log directory as this rank sees it, or the root directory if the logger has none to share."""
    with Patches() as patches:  # a rank without the guard would not join the broadcast in `log_dir`
        patches.set(trainer.strategy, "broadcast", lambda own: own)
        folder = trainer.log_dir
    # MLflow takes every folder in its store for an experiment, and logs a traceback for one that is not.
    return str(folder if folder and not is_a(trainer.logger, "MLFlowLogger") else trainer.default_root_dir)


def log_finding(logger: Any, finding: Finding, path: str | Path | None) -> None:
    """Log a finding's message, if this logger takes text."""
    message = text_for_loggers(finding, path)
    tag, step = f"gradguard/{finding.kind}", finding.global_step
    if is_a(logger, "WandbLogger"):
        logger.log_text(tag, columns=["global_step", "finding"], data=[[step, message]])
    elif is_a(logger, "MLFlowLogger"):
        logger.experiment.log_text(logger.run_id, message, f"gradguard/{next(files.folder_names(finding))}.txt")
    elif is_a(logger, "TensorBoardLogger"):
        logger.experiment.add_text(tag, textwrap.indent(message, "    "), step)  # it would be read as Markdown
        logger.experiment.flush()
