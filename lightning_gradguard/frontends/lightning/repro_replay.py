"""Running a repro on the user's model, and judging the result."""

from __future__ import annotations

import contextlib
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_gradguard.checks.context import Context
from lightning_gradguard.finding import Finding
from lightning_gradguard.frontends.lightning.repro_callback import MOST_PASSES, ReproCallback
from lightning_gradguard.frontends.lightning.repro_trainer import trainer_for
from lightning_gradguard.kinds import kinds_in
from lightning_gradguard.repro.decode import Decoder
from lightning_gradguard.repro.errors import CannotReplay, blaming_the_file
from lightning_gradguard.repro.files import Manifest
from lightning_gradguard.repro.restore import Restorer
from lightning_gradguard.serialization.reading import UnreadableFile
from lightning_gradguard.support import words
from lightning_gradguard.support.ownership import Ownership, is_a
from lightning_gradguard.support.patches import Patches

_UNWANTED_CALLBACKS = ("Guard", "Checkpoint", "EarlyStopping", "ProgressBar")


@dataclass
class Outcome:
    """The result of replaying a repro."""

    verdict: Literal["fails", "passes", "unknown"]
    message: str
    error: BaseException | None = None  # what ended the fit, if anything did
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Request:
    """What the user asks of a replay, beyond the repro itself."""

    module: Any
    callbacks: Sequence[Any] | None  # None if the factory said nothing about them
    keep: Sequence[str] = ()
    precision: str | None = None
    device: str | None = None


def replay(
    manifest: Manifest,
    tensors: dict[str, Tensor],
    request: Request,
    on_alarm: Callable[[Context, Finding, bool], None],
) -> Outcome:
    """Run a repro's steps on the user's module, and return whether the fault recurs.

    ``on_alarm`` gets each warning or error while its step is still at hand, and whether it counts as a failure.
    """
    settings, module, kind = manifest["trainer"], request.module, manifest["kind"]
    device = request.device or ("cuda" if settings["device"] == "cuda" and torch.cuda.is_available() else "cpu")
    decoder = Decoder(tensors, Ownership(type(module)), torch.device(device))
    restorer = Restorer(manifest, decoder, request.keep)

    def on_finding(context: Context, finding: Finding) -> None:
        if finding.severity != "info":
            on_alarm(context, finding, _is_failure(finding, kind))

    positions = range(MOST_PASSES * max(len(manifest["steps"]), settings["accumulate_grad_batches"]))
    error: BaseException | None = None
    with _quiet_lightning(), Patches() as patches, contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        with blaming_the_file("the stored settings are damaged, or do not fit your callbacks"):
            feeder = ReproCallback(manifest, decoder, restorer, on_finding)
            opening = trainer_for(
                module,
                manifest,
                precision=request.precision or settings["precision"],
                scaler=decoder.decode(settings["scaler"]),
                device=device,
                default_root_dir=scratch,
                callbacks=[feeder, *_wanted(request.callbacks)],
            )
            trainer = stack.enter_context(opening)
        patches.wrap(module, "configure_callbacks", lambda original: _wanted(original()))
        try:
            trainer.fit(module, DataLoader(positions, batch_size=None))  # type: ignore[arg-type]
        except (CannotReplay, UnreadableFile):
            raise
        except (Exception, SystemExit) as raised:
            error = raised
    present = {type(callback).__name__ for callback in trainer.callbacks}
    absent = [callback for callback in settings["callbacks"] if callback["class"] not in present]
    outcome = _judge(feeder, kind, error, _gaps(manifest, restorer, absent if request.callbacks is None else []))
    outcome.notes = [*restorer.notes.values(), *_differences(manifest, device, absent, decoder)]
    return outcome


def _wanted(callbacks: Any) -> list[Any]:
    listed = list(callbacks) if isinstance(callbacks, Sequence) else [callbacks] if callbacks else []
    return [callback for callback in listed if not is_a(callback, *_UNWANTED_CALLBACKS)]


def _is_failure(finding: Finding, stored_kind: str) -> bool:
    """Return whether a finding fails the replay. Unrelated warnings, except on values, may be due to its shortness."""
    grave = finding.severity == "error" or finding.kind in (stored_kind, "scale_collapse", *kinds_in("nonfinite"))
    return grave and finding.severity != "info" and finding.kind != "internal_error"


def _judge(feeder: ReproCallback, kind: str, error: BaseException | None, gaps: list[str]) -> Outcome:
    failures = [finding.kind for finding in feeder.findings if _is_failure(finding, kind)]
    if kind in failures:
        return Outcome("fails", f"the failure recurs: {kind}", error)
    if failures:
        return Outcome("fails", f"the steps still fail, now with {failures[0]} in place of {kind}", error)
    if error is not None:
        raised = f"{type(error).__name__}: {words.first_line(error)}"
        return Outcome("unknown", f"the replay raised something other than the stored fault: {raised}", error)
    if any(finding.kind == "internal_error" for finding in feeder.findings):
        return Outcome("unknown", "one of the guard's checks failed, so the fault may have gone unseen")
    ran = words.counted(feeder.steps_run, "step")
    if not feeder.finished:
        return Outcome("unknown", f"the fit ended after {ran}, before the stored ones had all led to an update")
    if gaps:
        return Outcome("unknown", f"{ran} passed, but that proves nothing without {'; or '.join(gaps)}")
    return Outcome("passes", f"the failure did not recur: {ran} ran and passed")


def _gaps(manifest: Manifest, restorer: Restorer, absent: list[dict[str, Any]]) -> list[str]:
    """List what the fault may have depended on, and neither the repro nor the user has supplied."""
    gaps = [
        f"the callback `{callback['class']}` (have the factory return `module, callbacks`)"
        for callback in absent
        if callback["blamed"]
    ]
    for omission in (omission for omission in manifest["left_out"] if omission["needed"]):
        if not omission["names"]:
            gaps.append(omission["what"])
        elif names := [name for name in omission["names"] if not restorer.keeps(name)]:
            glob = names[0] if len(names) == 1 else "'*'"
            gaps.append(f"{omission['what']} (if the factory's will do, pass `--keep {glob}`)")
    return gaps


def _differences(manifest: Manifest, device: str, absent: list[dict[str, Any]], decoder: Decoder) -> Iterator[str]:
    settings, then = manifest["trainer"], str(manifest["versions"].get("torch"))
    if settings["device"] != device:
        yield f"the run used {settings['device']} and this is {device}: kernels and random draws differ"
    if then.partition("+")[0] != torch.__version__.partition("+")[0]:
        yield f"the run used torch {then} and this is {torch.__version__}"
    if settings["compiled"]:
        yield "the run's step was compiled; a fault of the compiled kernels may not show here"
    if manifest["world_size"] > 1:
        yield f"this is rank {manifest['rank']} of {manifest['world_size']} alone: collectives see only its own data"
    if absent:
        yield f"the run had the callbacks {words.names([callback['class'] for callback in absent])}, and this has not"
    if decoder.missing_classes:
        yield f"stand-ins with no methods replace {words.names(decoder.missing_classes)}; import them in the factory"


@contextlib.contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Silence Lightning's advice on loaders and accelerators, which is about a Trainer that the user never made."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module="(pytorch_)?lightning[._]")
        for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        yield
