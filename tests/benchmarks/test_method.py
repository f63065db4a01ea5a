"""The parts that decide whether a comparison is fair, and whether a wrong answer is caught."""

import itertools
from collections import Counter

import pytest
import torch

from benchmarks.harness.fit import Fit
from benchmarks.harness.machine import Machine
from benchmarks.harness.peaks import step_peaks
from benchmarks.harness.relay import race, running_order
from benchmarks.harness.workloads import WORKLOADS
from benchmarks.scoring.case import load
from benchmarks.scoring.launch import Outcome
from benchmarks.scoring.rank import Ending
from benchmarks.scoring.verdicts import broken_problems, healthy_problems

MACHINE = Machine(torch.device("cpu"), "32-true", "toy")


@pytest.mark.parametrize("count", range(2, 8))
def test_every_runner_has_every_place_and_predecessor_equally_often(count):
    orders = [running_order(count, number) for number in range(2 * count)]
    places = Counter(pair for order in orders for pair in enumerate(order))
    neighbours = Counter(pair for order in orders for pair in itertools.pairwise(order))
    assert places == dict.fromkeys(itertools.product(range(count), repeat=2), 2)
    assert neighbours == dict.fromkeys(itertools.permutations(range(count), 2), 2)


def test_contenders_do_the_same_work_and_anomaly_mode_stays_with_its_own():
    fits = [Fit(WORKLOADS["mlp"], name, MACHINE) for name in ("unguarded", "detect-anomaly", "gradguard")]
    modes = [set() for _ in fits]
    for fit, seen in zip(fits, modes, strict=True):
        fit.module.network.register_forward_hook(lambda *_, seen=seen: seen.add(torch.is_anomaly_enabled()))
    assert race(fits, [1, 1, 3], MACHINE).shape == (3, 3)
    assert modes == [{False}, {True}, {False}]
    assert not torch.is_anomaly_enabled()
    for fit in fits[1:]:
        assert all(map(torch.equal, fit.module.parameters(), fits[0].module.parameters()))


def test_peaks_are_exact():
    def train(mark):
        kept = torch.empty(1000, dtype=torch.uint8)
        for size in (500, 20):
            mark(0)
            torch.empty(size, dtype=torch.uint8)
        del kept

    assert step_peaks(train, MACHINE) == [1500, 1020]


@pytest.mark.parametrize(
    ("change", "passes"),
    [
        ({}, True),
        ({"kind": "nonfinite_backward"}, False),
        ({"severity": "info"}, False),
        ({"batch_idx": 4}, False),
        ({"origin": {"file": "program.py", "line": 1}}, False),
        ({"origin": None}, False),
    ],
)
def test_only_the_right_finding_passes(change, passes):
    case = load("forward_log_of_saturated_sigmoid")
    origin = {"file": "program.py", "line": min(case.origin_lines)}
    finding = {"kind": "nonfinite_forward", "severity": "error", "batch_idx": 3, "origin": origin} | change
    outcome = Outcome([Ending(finite=True)], [finding], "", complete=True)
    assert (list(broken_problems(case, outcome)) == []) == passes


def test_a_changed_healthy_run_fails():
    one, other = (Outcome([Ending(finite=True, fingerprint=mark)], [], "", complete=True) for mark in "ab")
    assert not list(healthy_problems(one, one))
    assert list(healthy_problems(one, other))


def test_a_program_keeps_its_lines_but_not_its_answers():
    case = load("forward_log_of_saturated_sigmoid")
    assert "EXPECT" not in case.program
    assert "# <-" not in case.program
    assert [".log()" in case.program.splitlines()[line - 1] for line in case.origin_lines] == [True, True]
