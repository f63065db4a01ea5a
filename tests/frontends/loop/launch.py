"""Runs a program in a process of its own, forked from this one so that torch is imported only once."""

import atexit
import json
import os
import re
import runpy
import shutil
import signal
import socket
import sys
import textwrap
import threading
import time
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path

import lightning_gradguard.frontends.loop.guard
import lightning_gradguard.frontends.loop.marked_loops  # noqa: F401
from lightning_gradguard import cli
from tests.harness import DEVICE
from tests.processes import in_new_process

SCRIPTS = Path(__file__).parent / "scripts"
PATIENCE = 60  # seconds


@dataclass
class Run:
    codes: list[int]
    output: str
    findings: list[dict]
    source: str
    folder: Path

    @property
    def code(self):
        return max(self.codes, key=abs)

    @property
    def alarms(self):
        return [finding for finding in self.findings if finding["severity"] != "info"]

    @property
    def weights(self):
        return re.findall(r"weights ([0-9a-f]{64})", self.output)

    @property
    def blamed(self):
        """Each alarm's kind, and whether it names a line marked `# origin`; None if it names no line."""
        marked = [number for number, line in enumerate(self.source.splitlines(), 1) if line.endswith("# origin")]
        lines = [(finding["kind"], (finding["origin"] or {}).get("line")) for finding in self.alarms]
        return {(kind, line and line in marked) for kind, line in lines}

    def value(self, name):
        """What the program printed after this name."""
        return re.findall(rf"(?m)^{name} (.*)$", self.output)[-1]


def run(source, *arguments, guard=(), ranks=1, command=None, beside=()):
    """``guard`` holds the options of `gradguard run`; with None, the program is run as Python would."""
    call = textwrap.dedent(source), arguments, guard, ranks, command, beside
    return _run(*call) if DEVICE == "cpu" else in_new_process(_run, *call)


def _run(source, arguments, guard, ranks, command, beside):
    folder = Path(f"run{len(list(Path().glob('run*')))}").absolute()
    folder.mkdir()
    for file in (SCRIPTS / "kit.py", *beside):
        shutil.copy(file, folder)
    (folder / "program.py").write_text(source)
    command = command or ["program.py"]
    argv = [*command, *arguments] if guard is None else ["run", *guard, *command, *arguments]
    environments = [{}] if ranks == 1 else _rank_environments(ranks)
    children = [_fork(folder, argv, guard is not None, environment) for environment in environments]
    deadline = time.monotonic() + PATIENCE
    codes = [_wait(child, deadline) for child in children]
    findings = [json.loads(path.read_text()) for path in sorted(folder.rglob("finding.json"))]
    output = re.sub(r"(?m)^gradguard is on.*\n", "", (folder / "output").read_text())
    return Run(codes, output, findings, source, folder)


def _rank_environments(ranks):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    return [shared | {"WORLD_SIZE": str(ranks), "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


def _fork(folder, argv, guarded, environment):
    with warnings.catch_warnings(action="ignore"):
        if child := os.fork():
            return child
    code = 1
    try:
        os.chdir(folder)
        os.environ.update(environment, HF_HUB_OFFLINE="1")
        sys.stdout = sys.stderr = open("output", "a", buffering=1)  # noqa: SIM115
        os.dup2(sys.stderr.fileno(), 2)
        sys.path[0], sys.excepthook, sys.dont_write_bytecode = str(folder), sys.__excepthook__, False
        warnings.resetwarnings()
        warnings.simplefilter("ignore")
        atexit._clear()
        code = cli.main(argv) if guarded else _as_python(argv)
    except SystemExit as exit:
        code = exit.code or 0
    except BaseException as error:
        sys.last_value = error
        traceback.print_exc()
    finally:
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(code)


def _as_python(argv):
    sys.argv = argv
    runpy.run_path(os.path.abspath(argv[0]), run_name="__main__")
    return 0


def _wait(child, deadline):
    while not (status := os.waitpid(child, os.WNOHANG))[0]:
        if time.monotonic() > deadline:
            os.kill(child, signal.SIGKILL)
        time.sleep(0.005)
    return os.waitstatus_to_exitcode(status[1])
