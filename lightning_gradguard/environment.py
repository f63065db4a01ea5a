"""The callback factory that adds a guard to a Lightning Trainer when ``GRADGUARD=1`` is set.

Lightning calls it for every Trainer, so the guard itself is imported only if the variable asks for it.
"""

from __future__ import annotations

import logging
import os
from typing import Any

from lightning_gradguard.options import ACTIONS, PARSERS, not_one_of, parse_flag
from lightning_gradguard.support import words

_PREFIX = "GRADGUARD_"
_VARIABLES = {_PREFIX + name.upper(): name for name in PARSERS}
_LOG = logging.getLogger(__package__)  # not warnings, which a filter could turn into errors


def callbacks_from_environment() -> list[Any]:
    switch = os.environ.get("GRADGUARD", "").strip().lower()
    given = {name: value for name, value in os.environ.items() if name.startswith(_PREFIX) and value.strip()}
    if given and not switch:
        _LOG.warning("gradguard: %s had no effect, since GRADGUARD=1 is not set", words.listing(sorted(given)))
    if switch not in ACTIONS and not _is_on(switch):
        return []
    for name in given.keys() - _VARIABLES.keys():
        raise ValueError(not_one_of("a variable that GradGuard reads", name, _VARIABLES))
    options = {"action": switch} if switch in ACTIONS else {}
    try:
        from lightning_gradguard.frontends.lightning.guards import EnvironmentGuard
    except Exception as error:
        _LOG.warning("gradguard: off, since it cannot be imported: %r", error, exc_info=True)
        return []
    try:
        return [EnvironmentGuard(**options | {_VARIABLES[name]: value for name, value in given.items()})]  # type: ignore[arg-type]
    except ValueError as error:
        raise ValueError(f"In the environment ({words.listing(sorted(given))}): {error}") from None


def _is_on(switch: str) -> bool:
    try:
        return parse_flag("GRADGUARD", switch or "0")
    except ValueError:
        raise ValueError(f"GRADGUARD={switch!r} is not understood. Choose from: 1, 0, {', '.join(ACTIONS)}.") from None
