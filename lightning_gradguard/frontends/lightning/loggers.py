"""A finding as text in the run's loggers, for those that take text."""

from __future__ import annotations

import textwrap
from pathlib import Path
from typing import Any

from lightning_gradguard.finding import Finding
from lightning_gradguard.report import files, text
from lightning_gradguard.support.ownership import is_a


def log_finding(logger: Any, finding: Finding, path: str | Path | None) -> None:
    message, tag, step = text.render(finding, path), f"gradguard/{finding.kind}", finding.global_step
    if is_a(logger, "WandbLogger"):
        logger.log_text(tag, columns=["global_step", "finding"], data=[[step, message]])
    elif is_a(logger, "MLFlowLogger"):
        logger.experiment.log_text(logger.run_id, message, f"gradguard/{next(files.folder_names(finding))}.txt")
    elif is_a(logger, "TensorBoardLogger"):
        logger.experiment.add_text(tag, textwrap.indent(message, "    "), step)  # it would be read as Markdown
        logger.experiment.flush()
