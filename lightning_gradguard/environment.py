"""``GRADGUARD=1``: Lightning's callbacks factory. It runs for every Trainer, so it imports nothing until asked."""

import logging
import os
from typing import Any

from lightning_gradguard.options import ACTIONS, parse_flag


def callbacks_from_environment() -> list[Any]:
    value = os.environ.get("GRADGUARD", "").strip().lower()
    if value not in ACTIONS:
        try:
            enabled = parse_flag("GRADGUARD", value or "0")
        except ValueError:
            raise ValueError(
                f"GRADGUARD={value!r} is not understood. Choose from: 1, 0, {', '.join(ACTIONS)}."
            ) from None
        if not enabled:
            return []
        value = "raise"

    try:
        from lightning_gradguard.frontends.lightning.guards import EnvironmentGuard
    except Exception as error:
        # Not a warning, which a filter could turn into an error.
        logging.getLogger(__package__).warning("gradguard: off, since it cannot be imported: %r", error, exc_info=True)
        return []
    return [EnvironmentGuard(value)]
