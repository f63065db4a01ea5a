"""Measure and test on this machine's GPUs, the most valuable part first, and write the tables of docs/performance.md.

python -m benchmarks.gpu_report              # every part that this commit has not finished on these cards
python -m benchmarks.gpu_report --parts ddp  # where one command may not run for long
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import torch

from benchmarks import results
from benchmarks.harness.estimates import spelled

ROOT = Path(__file__).parents[1]
MANUAL = ROOT / "docs" / "performance.md"
PARTS = ("sync", "tests", "loops", "ddp", "others")
_LIMIT = 470  # seconds for a part, so that all of them take under forty minutes
_CONTENDERS = ("gradguard", "deferred", "norm-check", "control")
_WORKLOADS = {
    "sync": ("resnet", "transformer"),
    "loops": ("resnet", "transformer", "mlp"),
    "ddp": ("resnet", "transformer"),
    "others": ("transformer-compiled", "transformer-fused", "mlp", "gan"),
}


def parse_arguments() -> argparse.Namespace:
    parser = results.new_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--size", choices=("toy", "full"), default="full", help="toy is for a rehearsal")
    parser.add_argument("--manual", type=Path, default=MANUAL, help="the page to write the tables into")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    if args.manual.resolve() == MANUAL.resolve() and (args.size == "toy" or hasattr(torch.cuda, "simulation")):
        parser.error("a rehearsal's figures mean nothing: give --manual a copy of the page")
    if missing := [part for part in args.parts if not _slot(part).search(args.manual.read_text(encoding="utf-8"))]:
        parser.error(f"{args.manual} has no place for the part {missing[0]}")
    return args


def command_for(part: str, folder: Path, is_toy: bool) -> list[str]:
    """Return the arguments of the Python process that runs one part."""
    if part == "tests":
        chosen = ["tests/gate/test_buffers.py"] if is_toy else ["-n", "4", "-m", "not pinned and not slow"]
        return ["-m", "pytest", "-q", *chosen, f"--junitxml={folder / 'tests.xml'}"]
    workloads = _WORKLOADS[part][-1:] if is_toy else _WORKLOADS[part]
    options = ["--device", "cuda", "--workloads", *workloads, "--out", str(folder)]
    options += ["--size", "toy", "--steps", "1", "--blocks", "1"] if is_toy else ["--steps", "8", "--blocks", "3"]
    options += [] if is_toy else ["--precision", "bf16-mixed"]
    if part == "loops":
        return ["-m", "benchmarks.plain_loop", *options]
    devices = ["--devices", str(torch.cuda.device_count())] if part == "ddp" else []
    return ["-m", "benchmarks.overhead", *options, *devices, "--contenders", *_CONTENDERS]


def run(arguments: list[str]) -> int | None:
    """Run Python with these arguments, and return its exit code, or None if it had to be ended at the time limit."""
    environment = os.environ | {"TEST_DEVICE": "cuda"}
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, start_new_session=True) as process:
        try:
            return process.wait(_LIMIT)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # pytest then writes what it has, and torchrun ends its ranks
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(8)
            return None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def table_of(part: str, folder: Path) -> str | None:
    """Return the table of what a part has written so far, or None if it has written nothing."""
    path = folder / {"tests": "tests.xml", "loops": "plain_loop.json"}.get(part, "overhead.json")
    if not path.exists():
        return None
    if part == "tests":
        cases = [{child.tag for child in case} for case in ElementTree.parse(path).iter("testcase")]
        failed, skipped = (sum(not tags.isdisjoint(of) for tags in cases) for of in (("failure", "error"), ["skipped"]))
        return results.table(["Passed", "Failed", "Skipped"], [[len(cases) - failed - skipped, failed, skipped]])
    record = json.loads(path.read_text(encoding="utf-8"))
    rows = []
    for name, workload in record["workloads"].items():
        each = [workload] if part == "loops" else [workload["contenders"][key] for key in _CONTENDERS]
        rows.append([name, f"{each[0]['blocks']['median_ms']:.2f}", *(spelled(e["blocks"]["ratio"]) for e in each)])
    header = ["LoopGuard"] if part == "loops" else ["GradGuard", 'With `sync="deferred"`', "norm-check", "Control"]
    return results.table(["Workload", "Guarded step, ms", *header], rows) + f"\n`{record['command']}`\n"


def setting() -> str:
    """Return the cards, the commit and the version of torch, in words."""
    cards = Counter(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
    commit = "unknown"
    with contextlib.suppress(OSError, subprocess.CalledProcessError):  # a copy need not be a clone
        commit = _git("rev-parse", "--short", "HEAD")
        commit += " with changes" * bool(_git("status", "--porcelain", "lightning_gradguard", "benchmarks"))
    names = " and ".join(f"{count} x {name}" for name, count in cards.items())
    return f"On {names}, at commit {commit}, with torch {torch.__version__}."


def _git(*arguments: str) -> str:
    return subprocess.run(["git", *arguments], cwd=ROOT, check=True, capture_output=True, text=True).stdout.strip()


def _slot(part: str) -> re.Pattern[str]:
    return re.compile(rf"(<!-- gpu-report: {part} -->\n).*?(<!-- end -->)", re.DOTALL)


def write_section(manual: Path, part: str, section: str) -> None:
    text = _slot(part).sub(lambda found: f"{found[1]}{section}{found[2]}", manual.read_text(encoding="utf-8"))
    manual.write_text(text, encoding="utf-8")


def main() -> int:
    args, unfinished = parse_arguments(), []
    where = setting()
    for part in args.parts:
        folder = args.out.resolve() / f"gpu-{args.size}" / part
        finished = folder / "finished.md"
        if part == "ddp" and torch.cuda.device_count() < 2:
            print("ddp: left out, since there is one GPU")
        elif finished.exists() and where in (section := finished.read_text(encoding="utf-8")):
            print(f"{part}: finished earlier")
            write_section(args.manual, part, section)
        else:
            folder.mkdir(parents=True, exist_ok=True)
            for stale in folder.iterdir():
                stale.unlink()
            code = run(command_for(part, folder, args.size == "toy"))
            unfinished += [part] * (code != 0)
            if (table := table_of(part, folder)) is not None:
                section = f"{table}\n{where}{' It was cut short at its time limit.' * (code is None)}\n"
                write_section(args.manual, part, section)
                if code == 0:
                    finished.write_text(section, encoding="utf-8")
    print(f"failed or cut short: {', '.join(unfinished)}" if unfinished else f"{args.manual.name} is up to date")
    return bool(unfinished)


if __name__ == "__main__":
    sys.exit(main())
