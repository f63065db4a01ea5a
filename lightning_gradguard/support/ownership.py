"""Telling the user's code from the libraries that it calls."""

from __future__ import annotations

import functools
import os
import re
import sys
import sysconfig

# Libraries by name, for when one is installed from a checkout and so lies outside site-packages.
_LIBRARIES = frozenset(
    {"torch", "lightning", "pytorch_lightning", "lightning_fabric", "torchmetrics", "lightning_gradguard", "numpy"}
    | {"transformers", "timm", "torchvision", "torchaudio", "diffusers", "peft", "accelerate"}
)
_TEMPORARY = re.compile(r"(.+)_\w{8}\.py")  # a module's name, and what `tempfile` adds
_GENERATED = ("<frozen", "<eval_with_key", "<einops")
_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")  # now, since it imports, and the import hook asks
_claimed: set[str] = set()
_claimed_packages: set[str] = set()


def _package_folder(name: str) -> str | None:
    module = sys.modules.get(name)
    folders = list(getattr(module, "__path__", ()))
    return os.path.join(folders[0], "") if folders else getattr(module, "__file__", None)


def in_package(filename: str, *packages: str) -> bool:
    return any((folder := _package_folder(name)) and filename.startswith(folder) for name in packages)


def _is_from_template(filename: str) -> bool:
    """Return whether a library wrote this module to a temporary file, as PyTorch Geometric does for message passing."""
    match = _TEMPORARY.fullmatch(os.path.basename(filename))
    return match is not None and getattr(sys.modules.get(match[1]), "__file__", None) == filename


def _is_installed(filename: str) -> bool:
    standard = filename.startswith((_STANDARD, *_GENERATED))
    return standard or not {"site-packages", "dist-packages"}.isdisjoint(filename.split(os.sep))


def is_users_module(name: str, filename: str) -> bool:
    """Return whether a module that is about to be imported is the user's: neither a known library nor installed."""
    if any(f"{name}.".startswith(f"{package}.") for package in _claimed_packages):
        return True
    return name.partition(".")[0] not in _LIBRARIES and not _is_installed(filename)


@functools.cache
def is_own_file(filename: str) -> bool:
    """Return whether a file that has been loaded is the user's."""
    if filename in _claimed or in_package(filename, *_claimed_packages):
        return True
    return not (_is_installed(filename) or in_package(filename, *_LIBRARIES) or _is_from_template(filename))


def claim(filename: str) -> None:
    """Count the file that holds the training program as the user's, wherever it lies."""
    _claimed.add(filename)
    is_own_file.cache_clear()


def claim_package(name: str) -> None:
    """Count an installed package as the user's. Call this before it is imported."""
    _claimed_packages.add(name)
    is_own_file.cache_clear()


class Ownership:
    """The test for user code: whatever is not installed, plus the program's file and the LightningModule's package."""

    def __init__(self, module_type: type) -> None:
        package = module_type.__module__.partition(".")[0]
        self._own_package = () if package in _LIBRARIES else (package,)
        self.owns_file = functools.cache(self._owns_file)

    def _owns_file(self, filename: str) -> bool:
        return in_package(filename, *self._own_package) or is_own_file.__wrapped__(filename)

    def owns_type(self, cls: type) -> bool:
        if cls.__module__.partition(".")[0] in sys.stdlib_module_names:
            return False
        return self.owns_file(getattr(sys.modules.get(cls.__module__), "__file__", None) or "<interactive>")


def is_a(instance: object, *class_names: str) -> bool:
    """Test `isinstance` by class name, for classes that may not be imported, or that two packages each define."""
    return any(cls.__name__ in class_names for cls in type(instance).__mro__)


def is_metric(instance: object) -> bool:
    """Return whether an object is a torchmetrics `Metric`, without importing that package."""
    return isinstance(instance, getattr(sys.modules.get("torchmetrics.metric"), "Metric", ()))
