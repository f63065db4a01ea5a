"""Running one side of a case in fresh processes.

They come from a fork server, which pays for the imports once. Forking the caller would not be safe: it may have run
torch code, whose thread pools do not survive a fork.
"""

from __future__ import annotations

import json
import multiprocessing
import tempfile
import time
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.context import ForkServerContext
from pathlib import Path
from typing import Any, NoReturn

from benchmarks import loopback
from benchmarks.scoring.case import Case
from benchmarks.scoring.rank import PROGRAM_FILE, Ending, Job, train

# Installed packages only: the server does not get the caller's `sys.path`.
_PRELOADED = [
    "torch._dynamo",
    "lightning",
    "lightning_gradguard.frontends.lightning.guards",
    *(f"transformers.models.{model}.modeling_{model}" for model in ("bert", "gpt2", "t5", "vit")),
]


@dataclass(frozen=True)
class Outcome:
    endings: list[Ending]  # of the ranks that ended
    findings: list[dict[str, Any]]
    output: str
    complete: bool  # no rank hung or died

    @property
    def errors(self) -> list[str]:
        return [ending.error for ending in self.endings if ending.error]

    @property
    def alarms(self) -> list[dict[str, Any]]:
        return [finding for finding in self.findings if finding["severity"] != "info"]

    @property
    def finite(self) -> bool:
        return all(ending.finite for ending in self.endings)


def run(case: Case, *, fixed: bool, tool: str | None, device: str) -> Outcome:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # The cases name a device only for their scalers and autocast.
        (folder / PROGRAM_FILE).write_text(case.program.replace('"cpu"', f'"{device}"'), encoding="utf-8")
        in_time = _run_ranks(Job(folder, case.ranks, loopback.free_port(), fixed, tool, device), case.timeout)

        def texts(pattern: str) -> list[str]:
            return [path.read_text(encoding="utf-8", errors="replace") for path in sorted(folder.glob(pattern))]

        endings = [Ending(**json.loads(text)) for text in texts("*.ending")]
        findings = [json.loads(text, parse_constant=_reject) for text in texts("reports/**/finding.json")]
        return Outcome(endings, findings, "".join(texts("*.log")), in_time and len(endings) == case.ranks)


def fork_server() -> ForkServerContext:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    return context


def _run_ranks(job: Job, timeout: float) -> bool:
    processes = [fork_server().Process(target=train, args=(job, rank)) for rank in range(job.ranks)]
    for process in processes:
        process.start()
    deadline = time.monotonic() + timeout
    hung = [process for process in processes if not wait([process.sentinel], max(deadline - time.monotonic(), 0))]
    for process in hung:
        process.kill()
    for process in processes:
        process.join()
    return not hung


def _reject(constant: str) -> NoReturn:
    raise ValueError(f"a finding.json holds {constant}, which is not JSON")
