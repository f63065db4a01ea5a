"""A repro on disk: `repro.json` and `tensors.safetensors`, in a folder that appears whole or not at all.

Reading the manifest needs no torch, so torch is imported only where tensors are touched.
"""

from __future__ import annotations

import contextlib
import json
import shutil
import uuid
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_gradguard.report.files import write_durably
from lightning_gradguard.repro.manifest import State, Whole
from lightning_gradguard.serialization.reading import MIB, UnreadableFile, conform, parse, read_bytes

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 1
FOLDER, MANIFEST, TENSORS = "repro", "repro.json", "tensors.safetensors"
MOST_KEPT = 3  # under one report_dir

_LARGEST_MANIFEST = 256 * MIB
_FORMAT_KEY, _CHECKSUM_KEY = "gradguard_repro", "values_crc32"

Manifest = dict[str, Any]


def write(finding_folder: Path, manifest: Manifest, tensors: dict[str, Tensor]) -> Path:
    import safetensors.torch

    target, staging = finding_folder / FOLDER, finding_folder / f".{uuid.uuid4().hex}"
    try:
        staging.mkdir()
        safetensors.torch.save_file(tensors, staging / TENSORS)
        whole = {_FORMAT_KEY: FORMAT, **manifest, "tensors": _fingerprint(staging / TENSORS)}
        whole[_CHECKSUM_KEY] = _checksum_of_values(whole)
        write_durably(staging / MANIFEST, json.dumps(whole, allow_nan=False, separators=(",", ":")).encode() + b"\n")
        shutil.copymode(staging / MANIFEST, staging / TENSORS)  # safetensors ignores the umask
        shutil.rmtree(target, ignore_errors=True)
        staging.rename(target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    _prune(target)
    return target


def _prune(newest: Path) -> None:
    """Remove the oldest repros of a `report_dir`, and keep their findings."""
    others = []
    for manifest in newest.parent.parent.glob(f"*/{FOLDER}/{MANIFEST}"):
        with contextlib.suppress(OSError, UnreadableFile):  # another rank got there first, or it is not ours
            if manifest.parent != newest and read_manifest(manifest.parent):
                others.append((manifest.stat().st_mtime_ns, manifest.parent))
    for _, folder in sorted(others, reverse=True)[MOST_KEPT - 1 :]:
        shutil.rmtree(folder, ignore_errors=True)


def read_manifest(folder: Path) -> Manifest:
    data = read_bytes(folder / MANIFEST, _LARGEST_MANIFEST)
    manifest = parse(data, "a GradGuard repro", _FORMAT_KEY, FORMAT)
    conform(manifest, Whole)
    if manifest["steps"]:
        conform(manifest["state"], State, "state")
    if _CHECKSUM_KEY in manifest and manifest[_CHECKSUM_KEY] != _checksum_of_values(manifest):  # 0.1 wrote none
        raise UnreadableFile("it is damaged: the checksum of its `steps` and `state` differs")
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


def _checksum_of_values(manifest: Manifest) -> int:
    """Return the CRC-32 of the steps and state. A tensor may have any shape, so nothing else would reveal a swap."""
    return zlib.crc32(json.dumps([manifest.get("steps"), manifest.get("state")]).encode())


def _fingerprint(path: Path) -> dict[str, int]:
    size = checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            size, checksum = size + len(block), zlib.crc32(block, checksum)
    return {"bytes": size, "crc32": checksum}
