import itertools
import logging
import os

os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch

from lightning_gradguard.support.torch_private import anything_compiled
from tests.harness import DEVICE, SIMULATION

SLOW = tuple(
    f"tests/{name}"
    for name in (
        "benchmarks",
        "checks/ranks",
        "cli/test_end",
        "distributed",
        "frontends/test_deepspeed",
        "gate/test_agreement",
        "test_manual",
        "test_examples",
        "untouched",
    )
)
PINNED = (
    *(
        f"tests/{name}"
        for name in (
            "benchmarks/test_commands",
            "benchmarks/test_method",
            "checks/test_same_verdict",
            "cli/test_end",
            "frontends/loop/test_parity",
            "frontends/test_deepspeed",
            "test_examples",
            "test_manual",
            "test_structure",
        )
    ),
    "tests/checks/rewind/test_rewind.py::test_twin",
    "tests/gate/test_fail_closed.py::test_weights_stay_finite",
    "tests/records/test_graphs.py::test_replay_rebuilds",
    "tests/records/test_lookup.py::test_index_is_the_bad_record_or_none",
    "tests/gate/test_skips.py::test_ten_thousand",
    "tests/distributed/test_launchers.py::test_lightnings_launchers",
    "tests/untouched/test_habits.py",
    "tests/support/test_releases.py::test_lightnings_logger",
    "tests/support/test_releases.py::test_no_private_name",
)

HOST_ONLY = (
    "tests/checks/graph/test_cuts.py::test_silent_cut",
    "tests/checks/progress/test_divergence.py::test_a_noisy",
    "tests/checks/progress/test_divergence.py::test_healthy_course",
    "tests/checks/ranks/test_desync.py::test_a_slow_rank",
    "tests/checks/ranks/test_desync.py::test_one_rank_ends",
    "tests/checks/ranks/test_pages",
    "tests/cli/test_replay_config",
    "tests/distributed/test_launchers",
    "tests/frontends/loop/test_around_the_step.py::test_pass_",
    "tests/frontends/loop/test_around_the_step.py::test_guard_left",
    "tests/frontends/loop/test_frameworks.py::test_one_rank_has_more",
    "tests/frontends/loop/test_frameworks.py::test_training_outlives",
    "tests/frontends/test_transformers",
    "tests/replay/test_budget.py::test_very_deep",
    "tests/checks/progress/test_divergence.py::test_objective_that_changes",
    "tests/checks/progress/test_schedule",
    "tests/checks/rewind/test_rewind.py::test_loss_that_jumps",
    "tests/cli/test_damaged_files",
    "tests/cli/test_viewing",
    "tests/distributed/test_traffic",
    "tests/distributed/test_watchdog",
    "tests/finding",
    "tests/frontends/test_last_good",
    "tests/frontends/loop/test_command",
    "tests/frontends/loop/test_marking",
    "tests/frontends/loop/test_several",
    "tests/frontends/loop/test_shapes",
    "tests/gate/test_stop_on",
    "tests/released",
    "tests/report/test_verdict",
    "tests/support/test_releases.py::test_import_failure",
    "tests/test_options",
)

# Long, and the newest torch meets the same code in shorter tests.
NEVER_TWICE = (
    "tests/checks/ranks/test_desync.py",
    "tests/checks/rewind/test_elsewhere",
    "tests/distributed/test_channel",
    "tests/distributed/test_records",
    "tests/gate/test_agreement",
    "tests/trace/test_provenance",
)

for package in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
    logging.getLogger(package).setLevel(logging.WARNING)


def is_run_on_the_simulation(item):
    return not {"pinned", "host_only", "cpu", "unsimulated"} & {marker.name for marker in item.iter_markers()}


def mark_repeats(items):
    """Mark what CI leaves to the simulation: three in four of a test's variants, or all of a long test's."""
    simulated = filter(is_run_on_the_simulation, items)
    for _, variants in itertools.groupby(simulated, lambda item: item.nodeid.partition("[")[0]):
        for at, item in enumerate(variants):
            if at % 4 or item.nodeid.startswith(NEVER_TWICE):
                item.add_marker(pytest.mark.repeat_of_simulated)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(SLOW):
            item.add_marker(pytest.mark.slow)
        if item.nodeid.startswith(PINNED) or item.path.name.endswith("advice.py"):
            item.add_marker(pytest.mark.pinned)
        if item.nodeid.startswith(HOST_ONLY):
            item.add_marker(pytest.mark.host_only)
        marker = item.get_closest_marker("cuda")
        if marker is not None and torch.cuda.device_count() < marker.kwargs.get("devices", 1):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("simulated") is not None and SIMULATION is None:
            item.add_marker(pytest.mark.skip(reason="needs the simulated devices"))
        if (marker := item.get_closest_marker("unsimulated")) is not None and SIMULATION is not None:
            item.add_marker(pytest.mark.skip(reason=marker.kwargs["reason"]))
        if (marker := item.get_closest_marker("cpu")) is not None and DEVICE != "cpu":
            item.add_marker(pytest.mark.skip(reason=marker.kwargs["reason"]))
    mark_repeats(items)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Reports and logs go to the working directory by default."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GRADGUARD", raising=False)
    torch.manual_seed(0)
    torch.distributions.Distribution.set_default_validate_args(True)  # `torch.compile` turns it off for good
    yield
    if anything_compiled():  # the guard follows no live step after that
        torch.compiler.reset()


@pytest.fixture(autouse=True)
def no_kernel_fails(request):
    """On a GPU one failed kernel ends the process, so no replay or experiment may ever cause one."""
    yield
    if SIMULATION is not None:
        has_failed = SIMULATION.simulated_has_asserted()
        SIMULATION.simulated_revive()
        assert not has_failed or request.node.get_closest_marker("fails_a_kernel")
