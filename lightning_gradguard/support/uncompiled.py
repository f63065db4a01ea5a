"""Keeping the guard's own work out of what `torch.compile` compiles."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from lightning_gradguard.support import torch_private

_F = TypeVar("_F", bound=Callable[..., Any])


def uncompiled(function: _F) -> _F:
    """Keep Dynamo out of a function and of all that it calls. Unlike `torch.compiler.disable`, it adds no frame."""
    return function if torch_private.skip_with_callees(function) else cast(_F, torch.compiler.disable(function))
