"""Real ranks on loopback, started as torchrun would start them."""

import os
import pickle
import tempfile
import time
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks import loopback
from tests.harness import DEVICE, state_of
from tests.processes import SERVER


@dataclass
class Result:
    findings: list
    error: str | None  # the exception's type
    text: str  # and its message with its notes
    state: dict
    steps: int

    @property
    def alarms(self):
        return [finding for finding in self.findings if finding.severity != "info"]


def result_of(outcome, state=state_of):
    error = outcome.error
    text = "".join(traceback.format_exception_only(error)) if error else ""
    findings = outcome.guard.findings if outcome.guard else []
    return Result(findings, error and type(error).__name__, text, state(outcome), outcome.trainer.global_step)


def _rank(program, arguments, rank, size, port, folder, results):
    os.chdir(folder)
    os.dup2(os.open(Path(results, f"{rank}.log"), os.O_WRONLY | os.O_CREAT), 2)
    os.environ.update(loopback.rank_environment(rank, size, port, DEVICE))
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    Path(results, f"{rank}.pickle").write_bytes(pickle.dumps(program(rank, *arguments)))
    os._exit(0)


def launch(program, *arguments, ranks=2, timeout=90, may_die=()):
    """Run ``program(rank, *arguments)`` on each rank. Returns their results, and all that they printed."""
    with tempfile.TemporaryDirectory() as results:
        port = loopback.free_port()
        processes = [
            SERVER.Process(target=_rank, args=(program, arguments, rank, ranks, port, os.getcwd(), results))
            for rank in range(ranks)
        ]
        end = time.monotonic() + timeout
        for process in processes:
            process.start()
        for process in processes:
            process.join(max(0, end - time.monotonic()))
        hung = [process for process in processes if process.is_alive()]
        for process in hung:
            process.kill()
        printed = "".join(path.read_text() for path in sorted(Path(results).glob("*.log")))
        assert not hung, f"the job hung\n{printed}"
        paths = [Path(results, f"{rank}.pickle") for rank in range(ranks) if rank not in may_die]
        assert all(path.exists() for path in paths), printed
        return [pickle.loads(path.read_bytes()) for path in paths], printed
