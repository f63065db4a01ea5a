"""The diagnosis reaches the user however the ranks were started."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.loopback import free_port
from tests.harness import reports

JOB = str(Path(__file__).with_name("job.py"))


def start(*arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "GLOO_SOCKET_IFNAME": "lo"}
    environment |= {"MASTER_PORT": str(free_port())}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, *arguments], env=environment, **pipes)


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "ddp_fork"])
def test_lightnings_launchers(strategy):
    job = start(JOB, strategy, "1", "reports")
    output = job.communicate(timeout=180)[0]
    assert job.returncode and "error[nonfinite_input]" in output and "rank 1 of 2" in output, output
    assert "findings: ['nonfinite_input']" in output and "findings: []" not in output
    assert len(reports()) == 1


def test_two_torchrun_nodes_with_no_shared_disk():
    meeting = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    nodes = [
        start("-m", "torch.distributed.run", *meeting, f"--node-rank={n}", JOB, "ddp", "2", f"node{n}") for n in (0, 1)
    ]
    outputs = [node.communicate(timeout=180)[0] for node in nodes]
    assert all(node.returncode for node in nodes) and all("GradGuardError" in output for output in outputs), outputs
    (first,), (second,) = reports("node0"), reports("node1")
    assert first.read_text() == second.read_text()
    assert json.loads(first.read_text())["rank"] == 1
