"""Each command at toy size, in a process of its own, since they change process-wide settings. No timing is judged."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import loopback
from benchmarks.harness.contenders import CONTENDERS
from benchmarks.harness.faults import FAULTS
from benchmarks.scoring.launch import fork_server
from tests.harness import DEVICE

ROOT = Path(__file__).parents[2]
TIMEOUT = 600


def call_main(module, arguments):
    sys.argv = [module, *arguments]
    sys.exit(importlib.import_module(module).main())


def run_benchmark(name, options, launcher=None):
    """Without a launcher it is forked, which saves importing torch again."""
    out = Path.cwd()
    module, arguments = f"benchmarks.{name}", [*options.split(), "--out", str(out)]
    if launcher is None:
        process = fork_server().Process(target=call_main, args=(module, arguments), daemon=True)
        process.start()
        process.join(TIMEOUT)
        assert process.exitcode == 0
    else:
        environment = os.environ | loopback.GLOO_ENVIRONMENT
        subprocess.run([*launcher, "-m", module, *arguments], cwd=ROOT, env=environment, check=True, timeout=TIMEOUT)
    text = (out / f"{name}.json").read_text()
    results = json.loads(text)
    assert str(out) not in text
    assert str(ROOT) not in text
    assert results["command"] in (out / f"{name}.md").read_text()
    assert results["hardware"]["cpu"]
    assert results["versions"]["torch"]
    return results


def assert_measured(result, *, steps, ranks):
    ratio = result["turns"]["ratio"]
    assert len(result["turns"]["ms"]) == steps
    assert ratio["low"] <= ratio["median"] <= ratio["high"]
    assert len(result["peak_bytes_by_rank"]) == ranks
    assert min(result["peak_bytes_by_rank"]) > 0


def test_overhead_in_one_process():
    results = run_benchmark("overhead", f"--device {DEVICE} --size toy --workloads mlp gan --steps 3 --blocks 0")
    assert results["workloads"]["gan"]["precision"] == "16-mixed"
    for workload in results["workloads"].values():
        contenders = workload["contenders"]
        assert list(contenders) == list(CONTENDERS)
        assert contenders["control"]["peak_bytes_by_rank"] == contenders["unguarded"]["peak_bytes_by_rank"]
        for result in contenders.values():
            assert_measured(result, steps=3, ranks=1)
    assert Path("overhead.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda(devices=2))])
def test_overhead_on_two_ranks_under_torchrun(device):
    options = f"--device {device} --size toy --workloads resnet --contenders gradguard --steps 2 --blocks 1"
    results = run_benchmark("overhead", options, loopback.torchrun(2))
    assert results["ranks"] == 2
    for workload in results["workloads"].values():
        assert list(workload["contenders"]) == ["unguarded", "gradguard"]
        for result in workload["contenders"].values():
            assert_measured(result, steps=2, ranks=2)
            assert len(result["blocks"]["ms"]) == 1


def test_memory():
    measured = run_benchmark("memory", "--size toy --workloads mlp --loads usual")
    result, usual = measured["workloads"]["mlp"], measured["budgets"]["usual"]
    assert 4 * 2**22 < usual["healthy_bytes"] < usual["healthy_budget"] and usual["found"] == ["nonfinite_input"]
    assert result["peak_tensor_bytes"]["gradguard"] >= result["peak_tensor_bytes"]["unguarded"] > result["batch_bytes"]
    assert result["peak_tensor_bytes"]["deferred"] > result["peak_tensor_bytes"]["gradguard"]  # it holds more
    assert min(result["peak_python_bytes"].values()) > 0


def test_endurance():
    censuses = run_benchmark("endurance", "--size toy --steps 20")["contenders"]["gradguard"]
    assert [census["step"] for census in censuses] == list(range(2, 21, 2))
    assert all(census["tensor_bytes"] > 0 and census["python_blocks"] > 0 for census in censuses)


def test_diagnosis():
    faults = run_benchmark("diagnosis", "--size toy --repeats 1")["faults"]
    assert list(faults) == list(FAULTS)
    for result in faults.values():
        assert result["certainty"] == "reproduced"
        assert len(result["seconds"]) == len(result["step_seconds"]) == 1
        assert min(result["peak_bytes"], result["step_peak_bytes"]) > 0


def test_growth():
    results = run_benchmark("growth", "--size toy --steps 2 --repeats 1")
    steps = results["steps"]
    assert steps["more parameters"]["parameters"] > steps["base"]["parameters"]
    assert steps["more modules"]["modules"] > steps["base"]["modules"]
    assert [small["ops"] < large["ops"] for small, large in results["diagnoses"].values()] == [True, True]


def test_accuracy():
    options = "--jobs 2 --cases forward_log_of_saturated_sigmoid healthy_lbfgs_closure"
    totals = run_benchmark("accuracy", options, [sys.executable])["totals"]
    assert totals["gradguard"]["right_line"] == {"count": 1, "of": 1}
    assert totals["gradguard"]["false_alarm"] == {"count": 0, "of": 2}
    assert totals["detect-anomaly"]["right_line"]["of"] == 1
