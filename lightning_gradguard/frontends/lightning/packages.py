"""One callback base class for both of Lightning's packages, which imports neither of them.

`lightning.pytorch` and `pytorch_lightning` each accept only their own `Callback`. Importing either points a logger and
a warning class that they share at itself, so importing the one that a program does not use would take over its log.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def package_of(instance: object, submodule: str = "") -> Any:
    """Return the package that a Trainer or LightningModule comes from, or one of its submodules."""
    homes = (cls.__module__ for cls in reversed(type(instance).__mro__))
    name = next(package for home in homes for package in _PACKAGES if home.startswith(package))
    return importlib.import_module(f"{name}.{submodule}".rstrip("."))


def callbacks_of(trainer: object) -> list[Callback]:
    """Return a Trainer's callbacks. Lightning sets them outside the class, where type checkers do not see them."""
    return list(vars(trainer)["callbacks"])


class _NoPackageYet:
    """A placeholder base. Python lets a class change its bases only if it does not derive directly from `object`."""


if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback
else:

    class Callback(_NoPackageYet):
        """Derives from the `Callback` of each package that has been imported."""


def _derive_from_imported() -> None:
    homes = (sys.modules.get(f"{package}.callbacks") for package in _PACKAGES)
    bases = tuple(base for home in homes if (base := getattr(home, "Callback", None)) is not None)
    if bases and bases != Callback.__bases__:
        Callback.__bases__ = bases


class _ImportListener:
    """An import finder that runs an action whenever a matching module is imported. It finds no module itself."""

    def __init__(self, prefixes: str | tuple[str, ...], action: Callable[[], None]) -> None:
        self._prefixes, self._action = prefixes, action

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name.startswith(self._prefixes):
            self._action()


def on_import(prefixes: str | tuple[str, ...], action: Callable[[], None]) -> None:
    """Run the action now, and whenever a module with such a name is about to be imported."""
    action()
    sys.meta_path.insert(0, _ImportListener(prefixes, action))


on_import(_PACKAGES, _derive_from_imported)
