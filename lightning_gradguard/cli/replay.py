"""`gradguard replay`: run a repro's steps on the user's own model."""

from __future__ import annotations

import argparse
import importlib
import operator
import pdb
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_gradguard.checks.context import Context
from lightning_gradguard.cli import debugger
from lightning_gradguard.cli.lookup import BadCall, find_repro, reading, unreadable
from lightning_gradguard.finding import Finding, GradGuardError, text
from lightning_gradguard.frontends.lightning import repro_model
from lightning_gradguard.frontends.lightning.repro_replay import Request, replay
from lightning_gradguard.report import files
from lightning_gradguard.repro import files as repro_files
from lightning_gradguard.repro.decode import Decoder
from lightning_gradguard.repro.errors import CannotReplay, blaming_the_file
from lightning_gradguard.serialization.reading import UnreadableFile
from lightning_gradguard.support import words
from lightning_gradguard.support.ownership import Ownership, is_a

_EXIT_CODES = {"passes": 0, "fails": 1, "unknown": 2}


def run(arguments: argparse.Namespace) -> int:
    folder = find_repro(arguments.path)
    # A damaged finding warns of a bad copy. The repro's own folder can still be replayed, by naming it.
    if arguments.path != folder and (finding_file := folder.parent / files.FILE_NAME).exists():
        with reading(finding_file):
            files.load(finding_file)
    with reading(folder / repro_files.MANIFEST):
        manifest = repro_files.read_manifest(folder)
    with reading(folder):
        tensors = repro_files.read_tensors(folder, manifest)
    if not manifest["steps"]:
        raise BadCall(f"this repro cannot be replayed, since it lacks {'; '.join(repro_files.omissions(manifest))}")
    try:
        module, callbacks = _build(arguments.model, arguments.config, manifest, tensors)
    except CannotReplay as error:
        raise BadCall(str(error)) from None
    except UnreadableFile as error:
        raise unreadable(folder / repro_files.MANIFEST, error) from None
    request = Request(module, callbacks, arguments.keep, arguments.precision, arguments.device)
    stopped = False

    def on_alarm(context: Context, finding: Finding, is_failure: bool) -> None:
        nonlocal stopped
        print(text.render(finding, colour=text.wants_colour(sys.stdout)), flush=True)
        if arguments.pdb and is_failure and not stopped:
            stopped = debugger.stop_at(context, finding)

    try:
        outcome = replay(manifest, tensors, request, on_alarm)
    except CannotReplay as error:
        raise BadCall(str(error)) from None
    except UnreadableFile as error:
        raise unreadable(folder / repro_files.MANIFEST, error) from None
    raised = None if isinstance(outcome.error, GradGuardError) else outcome.error
    if raised is not None and outcome.verdict == "unknown":
        traceback.print_exception(raised)
    notes = [f"left out: {omission}" for omission in repro_files.omissions(manifest)]
    notes += [f"note: {note}" for note in outcome.notes]
    if arguments.pdb and not stopped and outcome.verdict != "passes":
        if raised is not None:
            pdb.post_mortem(raised.__traceback__)
        else:
            notes.append("note: no op is to blame for this, so `--pdb` had nowhere to stop")
    print(*map(text.printable, [*notes, f"replay: {outcome.message}"]), sep="\n")
    return _EXIT_CODES[outcome.verdict]


def _build(
    target: str | None, config_file: Path | None, manifest: repro_files.Manifest, tensors: dict[str, Tensor]
) -> tuple[Any, Sequence[Any] | None]:
    """Build what ``target`` or the config names, and return its LightningModule and its callbacks, if it has any."""
    config = None if config_file is None else repro_model.read_config(config_file)
    target = target or ":".join((repro_model.class_path_in(config or {}) or "").rsplit(".", 1))
    if not target or target.startswith("__main__:"):
        lacks = "the config names no class that can be imported, so " * (config is not None)
        raise BadCall(f"{lacks}name your LightningModule's class, as in `--model train:Net`")
    source, _, name = target.rpartition(":")
    if not source or not name:
        raise BadCall(f"--model takes `package.module:factory` or `file.py:factory`, not {target!r}")
    imported = _import(source)
    try:
        factory = operator.attrgetter(name)(imported)
    except AttributeError:
        raise BadCall(f"`{source}` has no `{name}`") from None
    try:
        if isinstance(factory, type) and any(cls.__name__ == "LightningModule" for cls in factory.__mro__):
            built = _instance_of(factory, config, manifest, tensors)
        elif config is not None:
            raise CannotReplay(
                f"with --config, --model must name the class of a LightningModule, which `{name}` is not"
            )
        else:
            built = factory if is_a(factory, "LightningModule") else factory()
    except (CannotReplay, UnreadableFile):
        raise
    except (Exception, SystemExit) as error:
        traceback.print_exception(error)
        raise BadCall(f"`{name}()` raised {type(error).__name__}: {words.first_line(error)}") from None
    module, callbacks = built if isinstance(built, tuple) and len(built) == 2 else (built, None)
    listed = callbacks is None or (isinstance(callbacks, list | tuple) and all(is_a(c, "Callback") for c in callbacks))
    if is_a(module, "OptimizedModule"):  # `torch.compile` wraps the LightningModule as its only child
        module = next(module.children())
    if not is_a(module, "LightningModule") or not listed:
        raise BadCall(
            f"`{name}()` must return a LightningModule, or one and a list of callbacks; it gave {type(built).__name__}"
        )
    return module, callbacks


def _instance_of(
    cls: type, config: dict[str, Any] | None, manifest: repro_files.Manifest, tensors: dict[str, Tensor]
) -> Any:
    decoder = Decoder(tensors, Ownership(cls), torch.device("cpu"))
    with blaming_the_file("its hyperparameters are damaged"):
        saved = {name: decoder.decode(node) for name, node in manifest.get("hyperparameters", {}).items()}
    if config is None:
        return repro_model.from_hyperparameters(cls, saved)
    return repro_model.from_config(cls, config, saved, [each["class"] for each in manifest["trainer"]["callbacks"]])


def _import(source: str) -> Any:
    folder, name = (Path(source).parent, Path(source).stem) if source.endswith(".py") else (Path(), source)
    if source.endswith(".py") and not Path(source).is_file():
        raise BadCall(f"{source} does not exist")
    # As `python -m` does, and an installed script does not.
    sys.path[:0] = dict.fromkeys([str(folder.absolute()), str(Path.cwd())])
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if not (isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}.")):
            traceback.print_exception(error)
        raise BadCall(f"`{source}` could not be imported: {type(error).__name__}: {words.first_line(error)}") from None
