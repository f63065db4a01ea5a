"""A repro on disk: `repro.json` and `tensors.safetensors`, in a folder that appears whole or not at all.

Reading the manifest needs no torch, so torch is imported only where tensors are touched.
"""

from __future__ import annotations

import contextlib
import json
import shutil
import uuid
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_gradguard.report.files import read_at_most, write_durably
from lightning_gradguard.serialization import UnreadableFile

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 1
FOLDER, MANIFEST, TENSORS = "repro", "repro.json", "tensors.safetensors"
MOST_KEPT = 3  # under one report_dir

_LARGEST_MANIFEST = 2**28  # bytes
_FORMAT_KEY = "gradguard_repro"
_FIELDS = {
    "kind": str,
    "rank": int,
    "world_size": int,
    "versions": dict,
    "trainer": dict,
    "guard": dict,
    "steps": list,
    "state": dict,
    "left_out": list,
    "tensors": dict,
}
_OMISSION_FIELDS = {"what": str, "why": str, "names": list, "needed": bool}
_STEP_FIELDS = {"epoch": int, "batch_idx": int, "global_step": int, "random": dict}
_TRAINER_FIELDS = {"precision": str, "device": str, "accumulate_grad_batches": int, "callbacks": list}
_GUARD_FIELDS = {"ignore": list, "audit": bool, "baselines": dict}
_STATE_FIELDS = {"tensors": dict, "attributes": list, "requires_grad": dict, "training": dict, "optimizers": list}

Manifest = dict[str, Any]


def write(finding_folder: Path, manifest: Manifest, tensors: dict[str, Tensor]) -> Path:
    import safetensors.torch

    target, staging = finding_folder / FOLDER, finding_folder / f".{uuid.uuid4().hex}"
    try:
        staging.mkdir()
        safetensors.torch.save_file(tensors, staging / TENSORS)
        whole = {_FORMAT_KEY: FORMAT, **manifest, "tensors": _fingerprint(staging / TENSORS)}
        write_durably(staging / MANIFEST, json.dumps(whole, allow_nan=False, separators=(",", ":")).encode() + b"\n")
        shutil.copymode(staging / MANIFEST, staging / TENSORS)  # safetensors ignores the umask
        shutil.rmtree(target, ignore_errors=True)
        staging.rename(target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    _prune(target)
    return target


def _prune(newest: Path) -> None:
    """Remove the oldest repros of a report_dir. Their findings stay."""
    others = []
    for manifest in newest.parent.parent.glob(f"*/{FOLDER}/{MANIFEST}"):
        with contextlib.suppress(OSError, UnreadableFile):  # another rank got there first, or it is not ours
            if manifest.parent != newest and read_manifest(manifest.parent):
                others.append((manifest.stat().st_mtime_ns, manifest.parent))
    for _, folder in sorted(others, reverse=True)[MOST_KEPT - 1 :]:
        shutil.rmtree(folder, ignore_errors=True)


def read_manifest(folder: Path) -> Manifest:
    text = read_at_most(folder / MANIFEST, _LARGEST_MANIFEST)
    try:
        manifest = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UnreadableFile(f"{MANIFEST} is truncated or not JSON ({error})") from None
    if not isinstance(manifest, dict) or not isinstance(manifest.get(_FORMAT_KEY), int):
        raise UnreadableFile(f"{MANIFEST} is not a GradGuard repro: it has no format number")
    if manifest[_FORMAT_KEY] > FORMAT:
        raise UnreadableFile(
            f"its format is {manifest[_FORMAT_KEY]} and this release reads up to {FORMAT}; upgrade the package"
        )
    _require(manifest, _FIELDS)
    for omission in manifest["left_out"]:
        _require(omission, _OMISSION_FIELDS)
    for step in manifest["steps"]:
        _require(step, _STEP_FIELDS)
    _require(manifest["trainer"], _TRAINER_FIELDS)
    _require(manifest["guard"], _GUARD_FIELDS)
    _require(manifest["state"], _STATE_FIELDS if manifest["steps"] else {})
    return manifest


def read_tensors(folder: Path, manifest: Manifest) -> dict[str, Tensor]:
    import safetensors.torch

    path = folder / TENSORS
    if not path.is_file():
        raise UnreadableFile(f"{TENSORS} is missing; copy the whole folder")
    found, written = _fingerprint(path), manifest["tensors"]
    if found["bytes"] != written.get("bytes"):
        raise UnreadableFile(
            f"{TENSORS} is truncated or another repro's: it has {found['bytes']} bytes, not {written.get('bytes')}"
        )
    if found != written:
        raise UnreadableFile(f"{TENSORS} is damaged or another repro's: its checksum differs")
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise UnreadableFile(f"{TENSORS} is not a safetensors file ({error})") from None


def omissions(manifest: Manifest) -> list[str]:
    return [f"{omission['what']}: {omission['why']}" for omission in manifest["left_out"]]


def _require(record: object, fields: Mapping[str, type]) -> None:
    for name, kind in fields.items():
        if not isinstance(record, dict) or not isinstance(record.get(name), kind):
            raise UnreadableFile(f"{MANIFEST} is damaged: `{name}` is missing or malformed")


def _fingerprint(path: Path) -> dict[str, int]:
    size = checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            size, checksum = size + len(block), zlib.crc32(block, checksum)
    return {"bytes": size, "crc32": checksum}
