"""Writing a benchmark's results, with what it takes to repeat them and nothing that identifies the machine."""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import json
import os
import platform
import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

Record = dict[str, Any]

_PACKAGES = ("lightning-gradguard", "torch", "lightning", "transformers")


def new_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the results (default: results)")
    return parser


def at_least(smallest: int) -> Any:
    """An argparse type."""

    def count(text: str) -> int:
        if int(text) < smallest:
            raise argparse.ArgumentTypeError(f"must be at least {smallest}")
        return int(text)

    return count


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in [header, ["---"] * len(header), *rows])


def mebibytes(count: float) -> str:
    return f"{count / 2**20:.3f}"


def save(name: str, args: argparse.Namespace, results: Record, markdown: str) -> None:
    print(write(name, args, results, markdown))


def write(name: str, args: argparse.Namespace, results: Record, markdown: str) -> str:
    """Write ``name.json`` and ``name.md``, and return the latter's text."""
    command, hardware = _command(name, args), _hardware()
    versions = {"python": platform.python_version()} | {package: _version(package) for package in _PACKAGES}
    machine = ", ".join([f"{hardware['cpu']} ({hardware['cores']} cores)", *hardware["gpus"]])
    software = ", ".join(f"{package} {version}" for package, version in versions.items())
    markdown += f"\n`{command}` on {machine}; {software}.\n"
    record = {"command": command, "hardware": hardware, "versions": versions, **results}
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / f"{name}.json").write_text(json.dumps(record, indent=1, allow_nan=False) + "\n", encoding="utf-8")
    (args.out / f"{name}.md").write_text(markdown, encoding="utf-8")
    return markdown


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"  # a clone runs without it


def _command(name: str, args: argparse.Namespace) -> str:
    """Rebuilt from the options, so that it has the defaults and no path."""
    words = ["python", "-m", f"benchmarks.{name}"]
    for option, value in vars(args).items():
        if option != "out" and value is not None:
            words += [f"--{option.replace('_', '-')}", *map(str, value if isinstance(value, list) else [value])]
    return shlex.join(words)


def _hardware() -> Record:
    cpu = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        if model := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            cpu = model[1]
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return {"cpu": cpu, "cores": os.cpu_count(), "system": platform.system(), "gpus": gpus}
